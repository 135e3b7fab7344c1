"""Reads a config's `quantization_config`, and refuses the schemes that kvgrove cannot run."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvgrove.checkpoint.fields import TypedValues
from kvgrove.errors import ModelError

SUPPORTED = (
    "GPTQ of 4 or 8 bits, AWQ's GEMM form, compressed-tensors of 4 or 8 bits, FP8, "
    "gpt-oss's MXFP4, and GGUF files"
)
ALL = 2**24  # As a size of a group: all of a matrix's rows, or all of its columns.


class UnsupportedSchemeError(ModelError):
    """A quantisation that kvgrove does not read. The message only names the setting."""


class Grouping(NamedTuple):
    """The size of a matrix's codes, and how many of its outputs and inputs share one scale."""

    bits: int
    outputs: int
    inputs: int
    symmetric: bool = True


class Scheme(NamedTuple):
    """How a checkpoint is quantised. A matrix has the one of `groupings` that fits its tensors."""

    method: str
    groupings: tuple[Grouping, ...]
    act_order: bool = False  # Each matrix must list the group of each of its inputs.
    lowers_zeros: bool = False  # GPTQ's first format stores each zero point less 1.
    borrows: bool = False  # GPTQModel lowers whole words, so a 0 borrows from its neighbour.


class _SchemeFields(TypedValues):
    def choice(self, name: str, *supported: object) -> Any:
        """The field's value, which must be one of these. The first is the default."""
        value = self.get(name, supported[0])
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise UnsupportedSchemeError(f"{name} = {reprlib.repr(value)} in quantization_config")
        return value

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                raise UnsupportedSchemeError(f"{name} in quantization_config")

    def group_size(self) -> int:
        return ALL if self.get("group_size") == -1 else self.size("group_size")

    def block(self, name: str) -> tuple[int, int]:
        sizes = self.get(name)
        is_pair = isinstance(sizes, list) and len(sizes) == 2
        if not is_pair or not all(type(size) is int and 0 < size <= ALL for size in sizes):
            raise self.wrong(name, "two positive whole numbers")
        return sizes[0], sizes[1]

    def inner(self, name: str) -> "_SchemeFields":
        if not isinstance(fields := self.get(name) or {}, Mapping):
            raise self.wrong(name, "an object")
        return _SchemeFields(fields)

    def wrong(self, name: str, expected: str) -> ModelError:
        return ModelError(
            f"In the model's quantization_config, {name} must be {expected}, "
            f"but is {self._found(name)}."
        )


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """The scheme of a model's config, or None if its matrices need no unpacking here."""
    outer = _SchemeFields(config)
    text = outer.inner("text_config") if isinstance(config.get("text_config"), Mapping) else outer
    own = outer if outer.get("quantization_config") else text
    fields = own.inner("quantization_config").fields or outer.inner("compression_config").fields
    if isinstance(config.get("quantization"), Mapping) and "quant_method" not in fields:
        raise UnsupportedSchemeError("MLX's quantization")
    if not fields:
        return None
    if fields.get("quant_method") == "mxfp4" and text.get("model_type") == "gpt_oss":
        return None  # The family reads these blocks as they are.
    scheme = _SchemeFields({"quant_method": "missing", **fields})
    return _READERS[scheme.choice("quant_method", *_READERS)](scheme)


def _gptq(fields: _SchemeFields) -> Scheme:
    form = fields.choice(
        "checkpoint_format" if fields.get("checkpoint_format") else "format", "gptq", "gptq_v2"
    )
    by_gptqmodel = "gptqmodel" in str(fields.inner("meta").get("quantizer"))
    act_order = fields.flag("desc_act", False) and fields.get("group_size") != -1
    return Scheme("gptq", _word_groupings(fields, (4, 8)), act_order, form == "gptq", by_gptqmodel)


def _awq(fields: _SchemeFields) -> Scheme:
    for name in ("version", "format", "checkpoint_format"):
        fields.choice(name, "gemm")
    if fields.get("backend") == "llm-awq":
        raise UnsupportedSchemeError("backend = 'llm-awq' in quantization_config")
    symmetric = not fields.flag("zero_point", True)
    return Scheme("awq", _word_groupings(_SchemeFields({"sym": symmetric, **fields.fields}), (4,)))


def _word_groupings(fields: _SchemeFields, bits: tuple[int, ...]) -> tuple[Grouping, ...]:
    """The grouping of GPTQ or AWQ, and those that `dynamic` gives to some modules."""
    fields.forbid("is_marlin_format", "rotation", "adapter")
    fields.choice("pack_dtype", "int32")
    dynamic = fields.inner("dynamic")
    changes = [{}, *(dynamic.inner(pattern).fields for pattern in dynamic.fields)]
    each = [_SchemeFields({"group_size": 128, **fields.fields, **change}) for change in changes]
    return tuple(
        Grouping(int(own.choice("bits", *bits)), 1, own.group_size(), own.flag("sym", True))
        for own in each
    )


def _fp8(fields: _SchemeFields) -> Scheme:
    fields.choice("fmt", "e4m3")
    blocks = [fields.block("weight_block_size")] if fields.get("weight_block_size") else []
    sizes = blocks or [(ALL, ALL), (1, ALL)]
    return Scheme("fp8", tuple(Grouping(8, *size) for size in sizes))


def _compressed_tensors(fields: _SchemeFields) -> Scheme:
    fields.forbid("transform_config")
    fields.inner("sparsity_config").choice("format", "dense")
    groups, groupings, act_orders = fields.inner("config_groups"), [], []
    for group in map(groups.inner, groups.fields):
        if not (weights := group.inner("weights")).fields:  # It quantises only activations.
            continue
        forms = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        (group if group.get("format") else fields).choice("format", *forms)
        is_float = weights.choice("type", "int", "float") == "float"
        bits = int(weights.choice("num_bits", *((8,) if is_float else (8, 4))))
        usual = "group" if weights.get("group_size") else "tensor"
        strategy = weights.choice("strategy", usual, "tensor", "channel", "group", "block")
        if strategy == "block":
            size = weights.block("block_structure")
        elif strategy == "group":
            size = 1, weights.group_size()
        else:
            size = (ALL if strategy == "tensor" else 1), ALL
        groupings.append(Grouping(bits, *size, weights.flag("symmetric", True)))
        act_orders.append(weights.get("actorder") in (True, "group", "dynamic"))
    return Scheme("compressed-tensors", tuple(groupings), all(act_orders))


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}
