"""Each type's blocks, from the file's bytes to the core's products."""

import hashlib

import gguf
import numpy as np
import pytest

import kvgrove
from kvgrove import system
from kvgrove.backends.cpu.panels import Piece
from kvgrove.backends.quant_layout import dequantize
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import round_rows
from tests.support.checks import assert_same_bits
from tests.support.families import float32_model, logits_of
from tests.support.gguf_files import QUANTIZED, random_blocks, write_gguf, write_quantized
from tests.support.tiny import random_ids, write_tiny

IDS = random_ids(70)


def error(ours, theirs):
    return np.abs(ours - theirs).mean() / theirs.std()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_blocks_decode_to_the_values_of_the_gguf_package(kind):
    stored = random_blocks(kind, (37, 768))

    ours = dequantize(kind.lower(), stored.view(BLOCKS[kind.lower()].layout))

    theirs = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
    assert_same_bits(ours + 0, theirs + 0)  # The kernels add an offset, which makes each -0 a 0.


def test_mxfp4_has_the_gguf_packages_scale_for_every_exponent_that_stays_finite():
    stored = random_blocks("MXFP4", (251, 32))
    stored[:, 0] = range(251)

    ours = dequantize("mxfp4", stored.view(BLOCKS["mxfp4"].layout))

    assert_same_bits(ours + 0, gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4) + 0)


@pytest.mark.parametrize("kind", [*QUANTIZED, "F16", "BF16"])
def test_the_core_reads_the_same_values_from_its_panels(kind, new_engine, tmp_path):
    # An embedding is read without a product, so equal values give equal bits.
    def only_the_embedding(name):
        return kind if name == "token_embd.weight" else "F32"

    path = write_quantized(tmp_path, only_the_embedding, tied=False, layers=1, intermediate=32)
    weights = write_gguf(tmp_path / "wide.gguf", tmp_path)
    assert len(np.unique(weights["model.embed_tokens.weight"])) > (22 if kind == "MXFP4" else 1000)
    every_token = list(range(448))

    ours, wide = (new_engine(file) for file in (path, tmp_path / "wide.gguf"))

    assert_same_bits(ours.logits(every_token, last=448), wide.logits(every_token, last=448))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_model_matches_transformers(kind, new_engine, tmp_path):
    ours = new_engine(write_quantized(tmp_path, kind)).logits(IDS, last=len(IDS))

    # Inputs are rounded to 8 bits. A misplaced code or scale is off by about 1.
    assert error(ours, logits_of(float32_model(tmp_path), IDS)) < 0.03


def packed_types(engine):
    packings = engine._instance.backend.shared.weights.matrices.values()
    return [[piece.kind for piece in packing.pieces] for packing in packings]


MIXES = {
    "values": ("attn_v", 64, 2),
    "keys": ("attn_k", 64, 3),
    "inside a panel": ("attn_k", 40, 3),
    "gated": ("ffn_up", 64, 2),
}


def write_mix(folder, mix, odd_one="Q6_K"):
    other, head_dim, _ = MIXES[mix]
    options = {"head_dim": head_dim, "attention_bias": True, "layers": 1}
    return write_quantized(folder, lambda name: odd_one if other in name else "Q5_0", **options)


@pytest.mark.parametrize("mix", MIXES)
def test_fused_parts_may_differ_in_type_and_stay_quantized(mix, new_engine, tmp_path):
    engine = new_engine(write_mix(tmp_path, mix))

    ours, theirs = (each.logits(IDS, last=len(IDS)) for each in (engine, new_engine(tmp_path)))

    assert error(ours, theirs) < 0.03
    assert max(map(len, packed_types(engine))) == MIXES[mix][2]
    assert ["f32"] not in packed_types(engine)


def test_portable_precision_keeps_a_newer_type_beside_another(new_engine, tmp_path):
    engine = new_engine(write_mix(tmp_path, "gated", "IQ4_XS"), precision="portable")

    assert ["q5_0", "iq4_xs"] in packed_types(engine)


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(new_engine, monkeypatch):
    for name in ("free_memory", "total_memory"):
        monkeypatch.setattr(system, name, lambda: 50_000)
    monkeypatch.setattr(Piece, "pack", None)

    with pytest.raises(kvgrove.ModelError, match=r"too large for this machine.*quantize="):
        new_engine()


@pytest.mark.parametrize(("kind", "steps"), [("q8_0", 254), ("q4_1", 15)])
def test_rounding_is_off_by_half_a_step_at_most(kind, steps):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(9, 96)) * 10.0 ** rng.integers(-2, 3, (9, 1))).astype(np.float32)
    rows[0], rows[1] = 0, -0.0

    stored = round_rows(kind, rows).view(np.uint8)

    decoded = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind.upper()])
    reach = 2 * np.abs(rows).max(axis=1, keepdims=True)
    assert (np.abs(decoded - rows) <= 0.52 * reach / steps).all()
    assert not stored[:2].any()


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.05), ("int4", 0.4)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantize_stays_near_the_stored_model(quantize, most, family, new_engine, tiny_model):
    folder = tiny_model(family=family)
    stored, rounded = new_engine(folder), new_engine(folder, quantize=quantize)

    assert 1e-3 < error(rounded.logits(IDS, last=70), stored.logits(IDS, last=70)) < most
    assert rounded.fingerprint != stored.fingerprint


@pytest.mark.parametrize(
    ("quantize", "golden"), [("int8", "5bfb4c1437cb2aa7"), ("int4", "5709a0e338297eca")]
)
def test_quantize_gives_the_same_bits_on_every_cpu(quantize, golden, new_engine, tiny_model):
    engine = new_engine(tiny_model(dtype="f32"), quantize=quantize, precision="portable")

    assert hashlib.sha256(engine.logits(IDS, last=70).tobytes()).hexdigest()[:16] == golden


def test_a_matrix_of_no_whole_blocks_keeps_its_type(new_engine, tiny_model):
    folder = tiny_model(hidden=40, intermediate=50)

    assert_same_bits(
        new_engine(folder, quantize="int4").logits(IDS), new_engine(folder).logits(IDS)
    )


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("weight", [np.nan, np.inf, 1e30])
def test_a_weight_that_cannot_be_rounded_is_not_hidden(quantize, weight, new_engine, tmp_path):
    def spoil(weights):
        weights["model.layers.0.mlp.down_proj.weight"][3, 5] = weight

    engine = new_engine(write_tiny(tmp_path, edit=spoil), quantize=quantize)

    with pytest.raises(kvgrove.ModelError, match="finite"):
        engine.logits(IDS)


def test_only_a_file_of_floats_takes_quantize(convert, new_engine):
    floats = new_engine(convert(kind="BF16"), quantize="int8")
    assert_same_bits(floats.logits(IDS), new_engine(quantize="int8").logits(IDS))

    with pytest.raises(kvgrove.InvalidRequest, match=r"quantised already.*Q8_0"):
        new_engine(convert(kind="Q8_0"), quantize="int4")
