"""Packs a tiny model's linear layers as GPTQ, AWQ, compressed-tensors or FP8, with random codes."""

import re
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.families import copy_model

_LINEAR = re.compile(r"(.*layers\..*(_proj\w*|w[123])|lm_head|.*\.c_(attn|proj|fc))\.weight")
_FP8_STACK = re.compile(r".*experts\.\w+_proj")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The output in each nibble.


@dataclass(frozen=True)
class Form:
    method: str  # "gptq", "gptq_v2", "gptqmodel", "awq", "words", "bytes", "fp8" or "fp8 bytes"
    bits: int = 4
    group: int = 32  # Inputs that share a scale. -1 is all.
    symmetric: bool = False
    act_order: str | None = None  # "shared" by the layers with one input, or each one's "own".
    rows: int = 1  # Outputs that share a scale. -1 is all.
    skip: str = "lm_head"  # A pattern for the layers that stay floats.


def write_packed(folder, room, form, edit=lambda tensors: None, **config):
    """Return a packed copy of `folder`, and a copy with the same weights in float32."""
    floats = {}

    def pack(weights):
        stored = {}
        for name, weight in weights.items():
            is_stack = form.method == "fp8" and _FP8_STACK.fullmatch(name)
            if re.search(form.skip, name) or not (_LINEAR.fullmatch(name) or is_stack):
                stored[name], floats[name] = weight, weight.float()
                continue
            is_gpt2 = ".c_" in name
            tensors, values = _matrix(name, weight.T.shape if is_gpt2 else weight.shape, form)
            stored |= {key: torch.as_tensor(value) for key, value in tensors.items()}
            floats[name] = torch.from_numpy(values.T if is_gpt2 else values)
        edit(stored)
        return stored

    fields = {"quantization_config": _config(form) | config}
    packed = copy_model(folder, room / "packed", lambda old: old | fields, pack)
    return packed, copy_model(folder, room / "floats", weights=lambda _: floats)


def _matrix(name, shape, form):
    rng, (*stack, outputs, inputs) = np.random.default_rng(list(name.encode())), shape
    groups = np.arange(inputs) // (inputs if form.group < 0 else form.group)
    blocks = np.arange(outputs) // (outputs if form.rows < 0 else form.rows)
    if form.act_order:
        shared = re.sub(r"[qkv]_proj|gate_proj|up_proj", "", name)
        seed = shared if form.act_order == "shared" else name
        groups = np.random.default_rng(list(seed.encode())).permutation(groups)
    grid, middle = (*stack, blocks[-1] + 1, groups.max() + 1), 2 ** (form.bits - 1)
    scales = (rng.uniform(0.1, 0.3, grid) / middle).astype(np.float16)
    zeros = np.full(grid, middle) + (0 if form.symmetric else rng.integers(-3, 4, grid))
    if form.method in ("gptqmodel", "gptq_v2") and not form.symmetric:
        zeros[1, 0] = 0  # The first format cannot lower this one by itself.
    codes = rng.integers(0, 2 * middle, shape)
    values = codes - zeros[..., blocks, :][..., groups]
    if "fp8" in form.method:
        codes = torch.from_numpy(rng.normal(0, 70, shape).clip(-448, 448)).to(torch.float8_e4m3fn)
        values = codes.float().numpy()
    values = values.astype(np.float32) * scales[..., blocks, :][..., groups]
    return _tensors(name, codes, scales, zeros, groups.astype(np.int32), form), values


def _tensors(name, codes, scales, zeros, groups, form):
    module, bits, middle = name.removesuffix("weight"), form.bits, 2 ** (form.bits - 1)
    if form.method == "fp8":
        return {name: codes, f"{name}_scale_inv": scales.astype(np.float32).squeeze()}
    if form.method == "fp8 bytes":
        return {name: codes, f"{name}_scale": scales, f"{module}input_scale": np.ones(1)}
    if form.method == "awq":
        own = {"qweight": _words(codes.T, 4, _AWQ_ORDER), "qzeros": _words(zeros.T, 4, _AWQ_ORDER)}
        own["scales"] = scales.T
    elif form.method.startswith("gptq"):
        own = {"qweight": _words(codes, bits).T, "scales": scales.T, "g_idx": groups}
        own["qzeros"] = _words(zeros.T - (form.method == "gptq"), bits)
        if form.method == "gptqmodel":
            own["qzeros"] -= _words(np.ones_like(zeros.T), bits)
    else:
        if form.method == "words":
            own = {"weight_packed": _words(codes, bits), "weight_shape": np.array(codes.shape)}
            points = _words(zeros.T, bits).T
        else:
            own = {"weight": (codes - middle).astype(np.int8)}
            points = (zeros - middle).astype(np.int8)
        own["weight_scale"] = scales
        own |= {} if form.symmetric else {"weight_zero_point": points}
        own |= {"weight_g_idx": groups} if form.act_order else {}
    return {module + key: value for key, value in own.items()}


def _words(codes, bits, order=None):
    """Pack each row into 32-bit words, lowest bits first."""
    count = 32 // bits
    fields = np.pad(codes, ((0, 0), (0, -codes.shape[1] % count))).reshape(len(codes), -1, count)
    fields = fields[..., order] if order else fields
    return (fields << bits * np.arange(count)).sum(-1).astype(np.uint32).view(np.int32)


def _config(form):
    if form.method == "fp8":
        block = [form.rows, form.group] if form.group > 0 else None
        return {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"}
    sizes = {"bits": form.bits, "group_size": form.group}
    if form.method == "awq":
        return sizes | {"quant_method": "awq", "version": "GEMM", "zero_point": True}
    if form.method.startswith("gptq"):
        config = {"quant_method": "gptq", "sym": form.symmetric, "desc_act": bool(form.act_order)}
        own = {
            "gptq_v2": {"checkpoint_format": "gptq_v2"},
            "gptqmodel": {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:5.0.0"]}},
        }
        return sizes | config | own.get(form.method, {})
    weights = {"num_bits": form.bits, "symmetric": form.symmetric, "type": "int"}
    weights["actorder"] = form.act_order and "group"
    if form.rows > 1:
        weights |= {"strategy": "block", "block_structure": [form.rows, form.group]}
    elif form.group > 0:
        weights |= {"strategy": "group", "group_size": form.group}
    else:
        weights["strategy"] = "tensor" if form.rows < 0 else "channel"
    stored = {"words": "pack-quantized", "bytes": "int-quantized"}.get(form.method)
    if stored is None:
        stored, weights["type"] = "float-quantized", "float"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": groups}
