"""A model as it is stored: its configs, and its weights by name."""

from collections.abc import Collection, Container, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from kvgrove.checkpoint import renaming
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    no_weights_error,
    read_index,
    read_json,
    weights_files,
)
from kvgrove.checkpoint.packed.layouts import Layout, find_layouts
from kvgrove.checkpoint.packed.scheme import Scheme, UnsupportedSchemeError, read_scheme
from kvgrove.checkpoint.packed.tensor import PackedTensor
from kvgrove.checkpoint.tensor import WEIGHT_TYPES, GainPlusOne, Tensor, WeightsFile
from kvgrove.errors import ModelError

_COMPARED_ROWS = 256


class Checkpoint(AbstractContextManager["Checkpoint"]):
    """A model's configs and weights. Every header is checked on opening; no tensor is read.

    Tensors have the names and the forms that transformers gives to float weights, whichever tool
    saved them. A packed matrix is one tensor of GGUF's blocks.
    """

    config_name = CONFIG

    def __init__(self, path: Path) -> None:
        self.path = self.folder = path
        self.config: dict[str, Any] = {}
        self.generation_config: dict[str, Any] = {}
        self.stored_names: dict[str, str] = {}  # Of each tensor of a folder, by its usual name.
        self._scheme: Scheme | None = None
        self._layouts: dict[str, type[Layout]] = {}
        self._adds_one = False  # MLX has added 1 to the gains of a Qwen hybrid's norms.
        self._files: list[WeightsFile] = []
        self._file_of: dict[str, WeightsFile] = {}
        self._tensors: dict[str, Tensor] = {}
        self._assumed: dict[str, str] = {}
        try:
            self._open(path)
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: object) -> bool:
        return name in self._file_of or name in self._layouts

    @property
    def names(self) -> list[str]:
        return sorted({*self._file_of, *self._layouts})

    @property
    def is_packed_in_four_bits(self) -> bool:
        groupings = self._scheme.groupings if self._scheme and self._layouts else ()
        return any(grouping.bits == 4 for grouping in groupings)

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            if self._scheme and name in self._layouts:
                layout = self._layouts[name](name, self._scheme, self._open_tensor)
                self._tensors[name] = PackedTensor(layout)
            elif tensor := self._open_tensor(name):
                self._tensors[name] = tensor
            else:
                raise self._missing_error(name)
        return self._tensors[name]

    def equal(self, first: str, second: str) -> bool:
        """Whether two tensors are stored as the same bytes."""
        one, other = self.tensor(first), self.tensor(second)
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        pairs = zip(one.blocks(_COMPARED_ROWS), other.blocks(_COMPARED_ROWS), strict=True)
        return all(a.tobytes() == b.tobytes() for a, b in pairs)

    def weights_digest(self, without: Container[str] = ()) -> str:
        """Hash the tensors that were read, whatever their order and their sharding."""
        digests = self.tensor_digests()
        return digest(*(digests[name] for name in sorted(digests) if name not in without))

    def tensor_digests(self) -> dict[str, str]:
        """The hash of each tensor that was read."""
        read = {name: each.digest() for name, each in self._tensors.items() if each.was_read}
        return self._assumed | read

    def assume_read(self, digests: Mapping[str, str]) -> None:
        """Count the tensors that an earlier load of the same files has read."""
        self._assumed = dict(digests)

    def file_stamps(self) -> dict[Path, tuple[int, ...]]:
        """For each file of weights, numbers that change when it is written or replaced."""
        return {file.path: file.stamp() for file in self._files}

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _open(self, folder: Path) -> None:
        self.config = read_json(folder / CONFIG)
        if (folder / GENERATION_CONFIG).exists():
            self.generation_config = read_json(folder / GENERATION_CONFIG)
        if (named := self.config.get("transformers_weights")) not in (None, WEIGHTS, WEIGHTS_INDEX):
            raise ModelError(
                f"In {folder / CONFIG}, transformers_weights is unsupported. Rename "
                f"{str(named)[:200]!r} to {WEIGHTS} or {WEIGHTS_INDEX}, and remove that field."
            )
        for path in weights_files(folder):
            self._files.append(WeightsFile(path))
        if not self._files:
            raise no_weights_error(folder)
        self._find_files(read_index(folder) if len(self._files) > 1 else {})
        self.stored_names = renaming.usual_names(self._file_of)
        self._file_of = {name: self._file_of[stored] for name, stored in self.stored_names.items()}
        entries = {
            name: self._file_of[name].entries[old] for name, old in self.stored_names.items()
        }
        self._adds_one = any(
            ".linear_attn." in name and renaming.is_mlx_convolution(name, entry.shape)
            for name, entry in entries.items()
        )
        with suppress(UnsupportedSchemeError):  # The transformers backend may know the scheme.
            self._scheme = read_scheme(self.config)
        if self._scheme:
            types = {name: entry.dtype for name, entry in entries.items()}
            self._layouts = find_layouts(self._scheme, types)

    def _open_tensor(self, name: str, types: Collection[str] = WEIGHT_TYPES) -> Tensor | None:
        if name not in self.stored_names:
            return None
        tensor = Tensor(self.stored_names[name], self._file_of[name], types)
        tensor.name = name  # A prefix then leaves the fingerprint as it is.
        if renaming.is_mlx_convolution(name, tensor.shape):
            tensor.shape = (tensor.shape[0], 1, tensor.shape[1])
        return GainPlusOne(tensor) if self._adds_one and renaming.is_mlx_gain(name) else tensor

    def _missing_error(self, name: str) -> ModelError:
        module = name.removeprefix("model.").rpartition(".")[0]
        alike = [repr(stored[:200]) for stored in self.stored_names.values() if module in stored]
        return ModelError(
            f"Tensor {name!r} is missing from the weights in {self.folder}"
            + (f", which have {', '.join(alike[:3])}" if alike else "")
            + f". Check that they belong to its {CONFIG}."
        )

    def _find_files(self, index: Mapping[str, str]) -> None:
        """Find each tensor's file. Where two shards hold one tensor, `index` decides."""
        for file in self._files:
            own = file.path.name
            self._file_of |= {name: file for name in file.entries if index.get(name) == own}
        assigned = set(self._file_of)
        for file in self._files:
            for name in file.entries:
                if name not in assigned and self._file_of.setdefault(name, file) is not file:
                    raise ModelError(
                        f"The weights are damaged: tensor {name!r} is in both "
                        f"{self._file_of[name].path} and {file.path.name}. Download it again."
                    )
