"""Reads a LoRA adapter, as PEFT saves it."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.folder import ADAPTER_CONFIG, read_json, read_text
from kvgrove.checkpoint.tensor import Tensor, WeightsFile, as_float32
from kvgrove.checks import refuse
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.settings import ConfigFields

COMPARED_ROWS = 256

_WEIGHTS = "adapter_model.safetensors"
_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# PEFT stores these whole if the head is among the targets, whether or not they were trained.
_WHOLE = re.compile(r"(?:.+\.)?(lm_head|embed_tokens|wte)(?:\.base_layer)?\.weight")
# Parts of a model that never see a prompt of text.
_NOT_TEXT = re.compile(
    r"(^|\.)(vision_tower|vision_model|visual|multi_modal_projector|embed_vision"
    r"|audio_tower|embed_audio|mtp)\."
)
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|language_model)\.)+")
# Each of these makes an adapter more than a sum of low-rank products.
_OTHER_METHODS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_MERGE = "Merge the adapter into the model with PEFT, and load that."
_HARMLESS_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # Others change the base.


class Lora(NamedTuple):
    """One pair of LoRA matrices, which adds scale * b @ a to a weight."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's pairs, and the whole matrices in its file, which must be the model's own."""

    pairs: Mapping[str, Lora]  # By module, such as "model.layers.0.self_attn.q_proj".
    digest: str
    path: Path
    copies: Mapping[str, str]  # The stored name of a copy of the "head" or the "embedding".
    chat_template: str | None  # The one that it was trained with, if its folder has it.

    def match(self, model: ops.Model) -> dict[ops.Linear, list[Lora | None]]:
        """For each op that it adapts, the pair of each part. Raises ModelError unless all fit."""
        unused = {bare_name(module): pair for module, pair in self.pairs.items()}
        matched = {}
        for op in (op for op in model.ops if isinstance(op, ops.Linear)):
            pairs, inputs = [], op.matrix.in_features
            for name, size, _ in op.matrix.parts:
                is_head = op.output == ops.LOGITS
                module = "lm_head" if is_head else bare_name(name.removesuffix(".weight"))
                pairs.append(pair := unused.pop(module, None))
                if pair is not None and (len(pair.b), pair.a.shape[1]) != (size, inputs):
                    raise ModelError(
                        f"The adapter is for another model: its {module} is {len(pair.b)} by "
                        f"{pair.a.shape[1]}, and this model's is {size} by {inputs}."
                    )
            if any(pairs):
                matched[op] = pairs
        if unused:
            missing = next(iter(unused))
            raise ModelError(f"The adapter is for another model: this one has no {missing}.")
        return matched

    def check_copy(self, role: str, own: Iterable[NDArray[np.float32]]) -> None:
        """Raise ModelError unless a copy equals the model's matrix, in blocks of `COMPARED_ROWS`.

        It may have been rounded to 16 bits for training.
        """
        name = self.copies[role]
        with closing(WeightsFile(self.path)) as file:
            stored = map(as_float32, Tensor(name, file).blocks(COMPARED_ROWS))
            for a, b in zip_longest(stored, own, fillvalue=np.empty(0, np.float32)):
                if a.shape != b.shape or not np.allclose(a, b, rtol=2**-8, atol=2**-24):
                    raise ModelError(
                        f"The adapter replaces the model's {role} with {name!r}, which is "
                        f"unsupported. {_MERGE}"
                    )


def bare_name(module: str) -> str:
    """Without the prefixes that checkpoints of one model differ in."""
    return _WRAPPERS.sub("", module)


def read_adapter(path: str | os.PathLike[str]) -> Adapter:
    if not isinstance(path, str | os.PathLike):
        raise refuse("adapter", path, "the path of a folder that PEFT wrote")
    folder = Path(os.path.expanduser(path))
    for name in (ADAPTER_CONFIG, _WEIGHTS):
        if not os.path.isfile(folder / name):
            raise ModelError(
                f"{folder / name} is missing. Give the folder that PEFT's save_pretrained wrote."
            )
    config = ConfigFields(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
    _check_method(config)
    file = WeightsFile(folder / _WEIGHTS)
    try:
        halves: dict[str, dict[str, Tensor]] = {}
        copies = {}
        for name in sorted(file.entries):
            if _NOT_TEXT.search(name):
                continue
            if whole := _WHOLE.fullmatch(name):
                copies["head" if whole[1] == "lm_head" else "embedding"] = name
                continue
            if (parsed := _NAME.fullmatch(name)) is None:
                raise ModelError(
                    f"The adapter's tensor {name!r} is unsupported: only lora_A and lora_B of "
                    f"linear layers are. {_MERGE}"
                )
            halves.setdefault(parsed[1], {})[parsed[2]] = Tensor(name, file)
        if not halves:
            raise ModelError(f"The adapter in {folder} has no LoRA weights for text.")
        pairs = {module: _read_pair(config, module, pair) for module, pair in halves.items()}
        fields = [tensor.digest() for pair in halves.values() for tensor in pair.values()]
    finally:
        file.close()
    scales = (repr(pair.scale) for pair in pairs.values())
    return Adapter(
        pairs, digest(*fields, *scales), folder / _WEIGHTS, copies, _read_template(folder)
    )


def _read_template(folder: Path) -> str | None:
    """Trainers save the tokenizer beside an adapter, with the template in either of two files."""
    template = None
    if (path := folder / "chat_template.jinja").exists():
        template = read_text(path).replace("\r\n", "\n")
    elif (path := folder / "tokenizer_config.json").exists():
        template = read_json(path).get("chat_template")
    return template if isinstance(template, str) and template.strip() else None


def _check_method(config: ConfigFields) -> None:
    if config.fields.get("peft_type") != "LORA":
        raise config.unsupported(f"the peft_type {config.fields.get('peft_type')!r}", "LORA")
    plain = "plain LoRA; merge this one into the model with PEFT, and load that"
    for name in _OTHER_METHODS:
        if config.fields.get(name):
            raise config.unsupported(name, plain)
    if (start := config.fields.get("init_lora_weights")) not in _HARMLESS_STARTS:
        raise config.unsupported(f"init_lora_weights={start!r}", plain)


def _read_pair(config: ConfigFields, module: str, pair: Mapping[str, Tensor]) -> Lora:
    shapes = [pair[half].shape if half in pair else () for half in "AB"]
    if list(map(len, shapes)) != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
        raise ModelError(
            f"The adapter is damaged: lora_A and lora_B of {module} do not fit together."
        )
    rank = shapes[0][0]
    alpha = _alpha(config, module)
    scale = alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
    return Lora(pair["A"].read_float32(), pair["B"].read_float32(), scale)


def _alpha(config: ConfigFields, module: str) -> float:
    patterns: Any = config.fields.get("alpha_pattern") or {}
    try:
        own = [key for key in patterns.keys() if re.fullmatch(rf"(.*\.)?({key})", module)]  # noqa: SIM118
    except (AttributeError, re.error):
        raise config.wrong(
            "alpha_pattern", "an object whose keys are regular expressions"
        ) from None
    if own:
        return ConfigFields(patterns, "the adapter's alpha_pattern").number(own[0])
    return config.number("lora_alpha")
