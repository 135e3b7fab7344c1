"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints, packed by hand."""

import re

import gguf
import numpy as np
import pytest
import torch

import kvgrove
from kvgrove.checkpoint import open_checkpoint
from kvgrove.models import build_model, ops
from kvgrove.models.tensors import StoredPart, input_order
from tests.models.test_adapters import adapt
from tests.support.checks import assert_same_bits, work
from tests.support.families import float32_model, logits_of
from tests.support.packed import Form, write_packed
from tests.support.tiny import random_ids, write_tiny

IDS = random_ids(90)
SIZES = {"hidden": 128, "intermediate": 256, "layers": 1, "attention_bias": True}
DOWN = "model.layers.0.mlp.down_proj"
PARTS = ("qweight", "qzeros", "scales", "g_idx")
# Each form, and the type that its matrices take.
FORMS = {
    "gptq": (Form("gptq"), "q4_1"),
    "gptq symmetric 128": (Form("gptq", group=128, symmetric=True), "q4_0"),
    "gptq whole columns": (Form("gptq", group=-1), "q4_1"),
    "gptq act-order": (Form("gptq", group=128, symmetric=True, act_order="shared"), "q4_0"),
    "gptq act-order by gptqmodel": (Form("gptqmodel", act_order="shared"), "q4_1"),
    "gptq v2": (Form("gptq_v2"), "q4_1"),
    "gptq 8 symmetric": (Form("gptq", 8, symmetric=True, act_order="shared"), "q8_0"),
    "gptq 8": (Form("gptqmodel", 8, 128), "q8_0"),
    "gptq groups of 16": (Form("gptq", group=16), "q8_0"),
    "awq": (Form("awq"), "q4_1"),
    "awq 128": (Form("awq", group=128), "q4_1"),
    "awq whole columns": (Form("awq", group=-1), "q4_1"),
    "words": (Form("words", group=128, symmetric=True), "q4_0"),
    "words asymmetric act-order": (Form("words", act_order="shared"), "q4_1"),
    "words whole columns": (Form("words", group=-1), "q4_1"),
    "words 8": (Form("words", 8, -1, symmetric=True), "q8_0"),
    "words 8 asymmetric": (Form("words", 8), "q8_0"),
    "int8": (Form("bytes", 8, -1, symmetric=True), "q8_0"),
    "int8 asymmetric": (Form("bytes", 8, -1), "q8_0"),
    "fp8 blocks": (Form("fp8", 8, 96, True, rows=48), "q8_0"),
    "fp8 one scale": (Form("fp8", 8, -1, True, rows=-1), "q8_0"),
    "fp8 by channel": (Form("fp8 bytes", 8, -1, True), "q8_0"),
    "fp8 by block": (Form("fp8 bytes", 8, 128, True, rows=128), "q8_0"),
}
MAIN = ["gptq act-order by gptqmodel", "gptq 8", "awq", "words", "fp8 blocks"]


@pytest.fixture
def pack(tiny_model, tmp_path):
    return lambda form, **more: write_packed(tiny_model(**SIZES), tmp_path, form, **more)


def assert_near(ours, theirs):
    """Inputs are rounded to 8 bits, which costs about 2%. A misplaced code costs about 100%."""
    assert np.median(abs(ours - theirs).mean(axis=1)) < 0.05 * theirs.std()


@pytest.mark.parametrize("name", FORMS)
def test_the_blocks_hold_the_weights(pack, name):
    form, kind = FORMS[name]
    matrix = ops.Matrix((ops.MatrixPart(f"{DOWN}.weight", 128),), 256)
    packed, floats = pack(form)

    with open_checkpoint(packed) as checkpoint, open_checkpoint(floats) as original:
        part, order = StoredPart(checkpoint, matrix, *matrix.parts), input_order(checkpoint, matrix)
        blocks = np.concatenate(list(part.blocks(20)))
        expected = original.tensor(f"{DOWN}.weight").read_float32()
    values = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[kind.upper()])

    assert part.dtype == kind
    assert (order is not None) == bool(form.act_order)
    is_exact = form.symmetric and "fp8" not in name
    limit = 0 if is_exact else 2**-10 if kind == "q4_1" else 2**-7  # An f16 offset, or a code.
    error = values - (expected if order is None else expected[:, order[0]])
    assert abs(error).max() <= limit * abs(expected).max()


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_its_model_with_equal_bits_cold_warm_and_in_chunks(pack, new_engine, name):
    packed, floats = pack(FORMS[name][0])
    engine = new_engine(packed)
    engine.logits([*IDS[:70], 5])

    with work(engine) as counts:
        warm = engine.logits(IDS, last=20)
    cold = new_engine(packed).logits(IDS, last=90)

    assert counts.computed == 20
    assert_same_bits(warm, cold[-20:])
    assert_same_bits(new_engine(packed, chunk_size=7).logits(IDS, last=90), cold)
    assert_near(cold, new_engine(floats).logits(IDS, last=90))


@pytest.mark.parametrize("name", [name for name, (_, kind) in FORMS.items() if kind != "q8_0"])
def test_four_bits_take_at_most_a_quarter_more_than_their_file(pack, name):
    packed, _ = pack(FORMS[name][0])

    with open_checkpoint(packed) as checkpoint:
        model = build_model(checkpoint.config, checkpoint, None)
        matrices = {matrix for op in model.ops for matrix in ops.matrices_of(op)}
        parts = [StoredPart(checkpoint, each, part) for each in matrices for part in each.parts]
        size = sum(block.nbytes for part in parts for block in part.blocks(64))

    assert {part.dtype for part in parts} == {FORMS[name][1], "q8_0"}  # The latter is the head.
    assert size <= 1.25 * (packed / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", MAIN)
def test_an_adapter_and_a_scaled_rope(pack, new_engine, tmp_path, name):
    packed, floats = pack(FORMS[name][0])
    adapt(floats, tmp_path / "adapter")
    changes = {"adapter": tmp_path / "adapter", "rope_scaling": {"type": "linear", "factor": 4}}

    ours, theirs = (new_engine(each).variant(**changes) for each in (packed, floats))

    assert_near(ours.logits(IDS, last=90), theirs.logits(IDS, last=90))


@pytest.mark.parametrize(
    ("options", "form"),
    [
        (SIZES, Form("gptq", act_order="own")),
        (SIZES, Form("gptq", act_order="shared", skip="k_proj|gate_proj")),
        (SIZES | {"tied": False}, Form("gptq", act_order="shared", skip="nothing")),
        ({"family": "gpt2"}, Form("gptq", act_order="shared")),
        ({"hidden": 72, "intermediate": 80}, Form("words")),
    ],
    ids=["orders differ", "some floats", "head", "gpt2", "no whole blocks"],
)
def test_unusual_layers(tiny_model, new_engine, tmp_path, options, form):
    packed, floats = write_packed(tiny_model(**options), tmp_path, form)

    assert_near(new_engine(packed).logits(IDS, last=90), logits_of(float32_model(floats), IDS))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen3_moe", name) for name in MAIN),
        ("qwen3_next", "gptq act-order by gptqmodel"),
        ("gemma4_text", "fp8 blocks"),
    ],
)
def test_experts_and_hybrids(family_folder, new_engine, tmp_path, family, name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
    sizes |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64)
    sizes |= {"linear_value_head_dim": 16, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    packed, floats = write_packed(family_folder(family, **sizes), tmp_path, FORMS[name][0])
    with open_checkpoint(packed) as checkpoint:
        names = (name for name in checkpoint.names if re.search(r"experts.*proj(.weight)?$", name))
        assert all(checkpoint.tensor(name).dtype.startswith("q") for name in names)

    cold = new_engine(packed).logits(IDS, last=90)
    exact, int8 = (new_engine(floats, quantize=q).logits(IDS, last=90) for q in (None, "int8"))

    # Routers magnify the rounding of inputs, so the measure is what `quantize` costs this model.
    error, usual = (np.median(abs(each - exact).mean(axis=1)) for each in (cold, int8))
    assert error < 1.3 * usual < 0.15 * exact.std()
    assert_same_bits(new_engine(packed, chunk_size=7).logits(IDS, last=90), cold)


def test_some_layers_may_have_other_bits(tiny_model, new_engine, tmp_path):
    first = write_packed(tiny_model(**SIZES), tmp_path / "a", Form("gptq", 8, skip="attn"))
    dynamic = {r"+:.*\.mlp\..*": {"bits": 8}, "-:.*lm_head": {}}
    packed, _ = write_packed(first[0], tmp_path / "b", Form("gptq"), dynamic=dynamic)
    _, floats = write_packed(first[1], tmp_path / "c", Form("gptq", skip="mlp"))

    assert_near(new_engine(packed).logits(IDS, last=90), new_engine(floats).logits(IDS, last=90))


def test_the_fingerprint_covers_every_tensor_and_how_it_is_read(tiny_model, new_engine, tmp_path):
    edits = [lambda t, n=n: t[f"{DOWN}.{n}"].copy_(t[f"{DOWN}.{n}"].flip(0)) for n in PARTS]
    options = [{}, {"checkpoint_format": "gptq_v2"}, *({"edit": edit} for edit in edits)]
    folders = (
        write_packed(tiny_model(**SIZES), tmp_path / str(i), Form("gptq"), **own)[0]
        for i, own in enumerate(options)
    )

    assert len({new_engine(folder).fingerprint for folder in folders}) == len(options)


@pytest.mark.parametrize(
    ("name", "tensor", "damage", "cause"),
    [
        ("gptq", "g_idx", lambda t: t + 1, "group index outside 0 to 7"),
        ("gptq", "g_idx", lambda t: t - 1, "group index outside"),
        ("gptq", "g_idx", lambda t: t[1:], r"shape \[255\]"),
        ("gptq act-order", "g_idx", None, "is missing"),
        ("gptq", "scales", lambda t: t.T, r"shape \[128, 8\].* imply \[8, 128\]"),
        ("gptq", "scales", lambda t: t / 0, "not finite"),
        ("gptq", "scales", None, "is missing"),
        ("gptq", "qzeros", lambda t: t[:, 1:], "shape"),
        ("gptq", "qweight", lambda t: t[1:], "imply"),
        ("gptq", "qweight", lambda t: t.float(), "type F32"),
        ("awq", "qweight", lambda t: t.flatten(), "shape"),
        ("awq", "qzeros", None, "is missing"),
        ("words", "weight_scale", lambda t: t[:, :1], "shape"),
        ("words", "weight_shape", lambda t: -t, "no shape of a matrix"),
        ("words", "weight_packed", lambda t: t[:, 1:], "shape"),
        ("words asymmetric act-order", "weight_zero_point", lambda t: t.T, "shape"),
        ("words asymmetric act-order", "weight_g_idx", lambda t: t * 9, "group index"),
        ("fp8 blocks", "weight_scale_inv", lambda t: t[1:], "shape"),
        ("fp8 by channel", "weight_scale", None, "is missing"),
        ("fp8 blocks", "weight", lambda t: torch.full(t.shape, torch.nan).to(t.dtype), "NaN"),
        ("fp8 blocks", "weight", lambda t: t.float().to(torch.float8_e5m2), "type F8_E5M2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tensor_is_named(pack, new_engine, name, tensor, damage, cause):
    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{tensor}")
        tensors |= {f"{DOWN}.{tensor}": damage(old)} if damage else {}

    with pytest.raises(kvgrove.ModelError, match=cause) as caught:
        new_engine(pack(FORMS[name][0], edit=edit)[0])
    assert f"{DOWN}.{tensor}'" in str(caught.value)


def weights(**fields):
    groups = {"g": {"weights": {"num_bits": 4, "group_size": 32} | fields}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "dynamic": {"+:mlp": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "group_size": "all"}, "group_size must be"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be"),
        ({"quant_method": "modelopt"}, "'modelopt'"),
        (weights() | {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        (weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (weights() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (weights(num_bits=3), "num_bits = 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_named_before_the_download(hub, new_engine, tmp_path, config, cause):
    hub.publish("owner/tiny", write_tiny(tmp_path / "hub", config={"quantization_config": config}))

    with pytest.raises(kvgrove.ModelError, match=cause):
        new_engine("owner/tiny", backend="native")
    assert "model.safetensors" not in hub.downloads
