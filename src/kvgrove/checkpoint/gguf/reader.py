"""A GGUF file, or the parts of a split one, as a `Checkpoint`."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.gguf import names, ollama
from kvgrove.checkpoint.gguf.config import head_size, layer_count, read_config
from kvgrove.checkpoint.gguf.files import all_parts
from kvgrove.checkpoint.gguf.header import SUPPORTED_TYPES, GgufHeader, read_header
from kvgrove.checkpoint.gguf.keys import DEFAULTS, refuse_unread
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.header import Entry
from kvgrove.checkpoint.stored import Checkpoint
from kvgrove.checkpoint.tensor import GainPlusOne, Tensor, WeightsFile
from kvgrove.errors import ModelError

# A file names one end, where a model has several. llama.cpp knows these by their text,
# whatever their type.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|tool_response>", "<|endoftext|>", "<|end_of_text|>", "<eos>"),
)


class GgufCheckpoint(Checkpoint):
    """A GGUF model, with the config, tensor names and row order that transformers would have."""

    config_name = "the file's metadata"

    def _open(self, path: Path) -> None:
        self.folder = path.parent
        parts = all_parts(path)
        for part in parts:
            self._files.append(file := _GgufFile(part))
            if part == parts[0]:
                self.metadata = Metadata(part, file.metadata)
        if (count := self.metadata.values.get("split.count") or 1) != len(parts):
            raise ModelError(
                f"{path} is one of {str(count)[:40]} parts. Keep them in one folder, with their "
                "names ending like -00001-of-00002.gguf."
            )
        self._find_files({})
        stored_name, entries = self.metadata.text("general.architecture"), self._files[0].entries
        name = _architecture(self.metadata)
        translated = ollama.translate_keys(stored_name, self.metadata.values, entries)
        self.metadata = Metadata(parts[0], translated)
        keys = self.metadata.under(name, DEFAULTS.get(name))
        _check_types(path, (entry for file in self._files for entry in file.entries.values()))
        self._rename(name, keys)
        self.config = read_config(names.ARCHITECTURES[name].model_type, keys, self._tensors)
        refuse_unread(keys)
        self.generation_config = {
            "eos_token_id": _eos_ids(self.metadata.under("tokenizer")),
            "suppress_tokens": self.metadata.values.get("tokenizer.ggml.suppress_tokens"),
        }

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self.metadata.damaged(f"the tensor that holds {name} is missing")
        return self._tensors[name]

    def _rename(self, architecture_name: str, keys: Metadata) -> None:
        if self.metadata.under("prism.hadamard").values:
            raise keys.unsupported("the rotation of weights that prism.hadamard describes")
        architecture = names.ARCHITECTURES[architecture_name]
        if self._has_tiled_heads(architecture, keys):
            architecture = architecture.with_tiled_heads()
        layers, stored, self._file_of = layer_count(keys), self._file_of, {}
        for old, file in stored.items():
            usual = ollama.tensor_name(architecture_name, old)
            if usual is None or layers <= (names.block_of(old) or 0) < keys.size("block_count"):
                continue
            name = architecture.name_of(usual, layers)
            if (
                name is None or name in self._file_of
            ):  # To leave it out would compute another model.
                raise keys.unsupported(f"the tensor {old[:200]!r}")
            tensor = Tensor(old, file)
            if architecture.interleaved and (".attn_q." in old or ".attn_k." in old):
                tensor = _InterleavedTensor(old, file, keys)
            elif architecture.gains_plus_one and "norm." in old and "ssm_norm" not in old:
                tensor = GainPlusOne(tensor)
            elif names.lacks_an_axis(old, tensor.shape):
                tensor.shape = (*tensor.shape[:-1], 1, tensor.shape[-1])
            self._file_of[name], self._tensors[name] = file, tensor

    def _has_tiled_heads(self, architecture: names.Architecture, keys: Metadata) -> bool:
        # Ollama files Qwen3-Next under Qwen3.5's name, with its own tensors in their own order.
        is_next = any(name.endswith(".ssm_ba.weight") for name in self._file_of)
        return keys.flag(
            "ssm.v_head_reordered", architecture.tiles_value_heads and not is_next
        ) and (keys.size("ssm.group_count") not in (1, keys.size("ssm.time_step_rank")))


class _GgufFile(WeightsFile):
    def _read_entries(self, file: io.RawIOBase) -> dict[str, Entry]:
        entries, self.metadata = read_header(file)
        return entries


class _InterleavedTensor(Tensor):
    """A query or key matrix, whose rows are put back in transformers' order as they are read."""

    def __init__(self, name: str, file: WeightsFile, keys: Metadata) -> None:
        super().__init__(name, file)
        self._head_dim = head_size(keys)
        if self._head_dim % 2 or self.shape[0] % self._head_dim:
            raise keys.damaged(f"{name} holds no whole heads of {self._head_dim} rows, in pairs")

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """As in `Tensor`, but `rows` is rounded up to whole heads."""
        for block in super().blocks(rows + -rows % self._head_dim):
            heads = len(block) // self._head_dim
            pairs = block.view(np.uint8).reshape(heads, self._head_dim // 2, 2, -1)
            yield pairs.swapaxes(1, 2).ravel().view(block.dtype).reshape(block.shape)


def check_header(path: Path, header: GgufHeader) -> None:
    """Refuse an unsupported architecture or type from one part's header, before a download."""
    if "general.architecture" in header.metadata:
        _architecture(Metadata(path, header.metadata))
    _check_types(path, header.entries.values())


def _architecture(metadata: Metadata) -> str:
    name = ollama.architecture_name(metadata.text("general.architecture"))
    if name not in names.ARCHITECTURES:
        raise metadata.unsupported(
            f"the architecture {name[:80]!r}", f"Supported: {', '.join(names.ARCHITECTURES)}."
        )
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ModelError(
            f"{metadata.path} holds no model: its type is {kind[:40]!r}. Give a model."
        )
    return name


def _check_types(path: Path, entries: Iterable[Entry]) -> None:
    if others := sorted({entry.dtype for entry in entries}.difference(SUPPORTED_TYPES)):
        raise ModelError(
            f"{path} has tensors of the unsupported type {', '.join(others[:8])}. "
            "Try the model's Q4_K_M, Q5_K_M, Q6_K or Q8_0 file. "
            f"Supported: {', '.join(SUPPORTED_TYPES)}."
        )


def _eos_ids(keys: Metadata) -> list[int]:
    tokens = keys.array("ggml.tokens", str)
    if "ggml.eos_token_id" not in keys:  # A chat template would then leave its end out.
        raise keys.wrong("ggml.eos_token_id", "a token id")
    ends = {end: tokens.index(end) for end in _ENDS if end in tokens}
    if "<|return|>" in ends and "<|call|>" in ends:
        ends.pop("<|end|>", None)  # In gpt-oss it ends the thinking, and the answer follows.
    named = (keys.token_id(f"ggml.{end}_token_id", len(tokens)) for end in ("eos", "eot", "eom"))
    listed = keys.array("ggml.eos_token_ids", int) if "ggml.eos_token_ids" in keys else []
    ids = {*ends.values(), *named, *listed}
    return sorted(token for token in ids if token is not None and 0 <= token < len(tokens))
