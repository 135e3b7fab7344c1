"""Against transformers in float32."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.checks import assert_same_bits
from tests.support.families import float32_model, logits_of, mean_kl
from tests.support.reference import Reference, agreement, natural_ids
from tests.support.shapes import SHAPES
from tests.support.tiny import random_ids

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
TINY = {
    **SHAPES,
    "llama3-rope": {"rope_scaling": LLAMA3, "rope_theta": 5e5, "rope_form": "rope_parameters"},
    "llama-f32-sharded": {"dtype": "f32", "shards": 2, "kv_heads": 4},
    "llama-large-epsilon": {"config": {"rms_norm_eps": 0.1}},
    "gpt2-scaled-by-layer": {"family": "gpt2", "config": {"scale_attn_by_inverse_layer_idx": True}},
    "gpt2-untied": {"family": "gpt2", "name_prefix": "transformer.", "tied": False},
}


@pytest.mark.parametrize("name", TINY)
def test_tiny_models(new_engine, tiny_model, name):
    folder = tiny_model(**TINY[name])
    reference = Reference(folder, random_ids(600))

    for precision in ("portable", "auto"):
        engine = new_engine(folder, precision=precision)
        errors = np.abs(engine.logits(reference.ids, last=600) - reference.logits())

        # Logits spread by about 2, and rounding K and V to f16 costs 0.002. A wrong position, mask
        # or head costs about 1.
        assert errors.mean() < 0.005
        assert errors.max() < 0.1


def assert_close(new_engine, folder, tokens, rope_scaling=None, kl_limit=2e-4):
    reference = Reference(folder, natural_ids(folder, tokens), rope_scaling)
    checked = set()
    for precision in ("portable", "auto"):
        engine = new_engine(folder, precision=precision, threads=2, rope_scaling=rope_scaling)
        if engine.fingerprint in checked:  # This CPU has one kind of arithmetic.
            continue
        checked.add(engine.fingerprint)
        found = agreement(engine, reference)
        for part in {0, tokens - 700}:  # A good start must not hide a bad end.
            kl, same = found.kl[part:].mean(), found.same_top[part:].mean()
            print(f"{precision}, tokens {part} to {tokens}: KL {kl:.1e}, same top {same:.2%}")
            assert kl <= kl_limit
            assert same >= 0.99


@pytest.mark.parametrize("model", ["smollm_folder", "gpt2_folder"])
def test_700_tokens_of_natural_text(request, new_engine, model):
    assert_close(new_engine, request.getfixturevalue(model), 700, kl_limit=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "rope_scaling", [None, {"rope_type": "linear", "factor": 4.0}], ids=["plain", "linear"]
)
def test_8000_tokens_of_natural_text(new_engine, smollm_folder, rope_scaling):
    assert_close(new_engine, smollm_folder, 8000, rope_scaling)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_real_mixture_of_experts(new_engine):
    from huggingface_hub import snapshot_download

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    ids = natural_ids(folder, 400)
    theirs = logits_of(float32_model(folder), ids)

    for precision in ("portable", "auto"):
        with new_engine(folder, precision=precision, threads=2, backend="native") as engine:
            alone = engine.logits(ids, last=400)
            engine.clear()
            together = engine.logits([ids[50:250], ids, [*ids[:90], 7]], last=90)[1]
            same = (alone.argmax(axis=1) == theirs.argmax(axis=1)).mean()
            print(f"{precision}: KL {mean_kl(alone, theirs):.1e}, same top {same:.2%}")
            assert same >= 0.98
            assert_same_bits(together, alone[-90:])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_real_weights_of_other_families(new_engine, name):
    """SmolLM3-3B needs 8 GB."""
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    reference = Reference(folder, natural_ids(folder, 200), by_layer=True)

    found = agreement(new_engine(folder, threads=2, backend="native"), reference)

    print(f"{name}: KL {found.kl.mean():.1e}, same top {found.same_top.mean():.2%}")
    assert found.kl.mean() <= 1e-5
    assert found.same_top.mean() >= 0.99
