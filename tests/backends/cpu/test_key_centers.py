"""Key biases as large as Qwen2.5's, which the int16 family keeps out of the stored keys."""

import numpy as np
import pytest

from kvgrove import _core
from kvgrove.backends.cpu import key_centers
from tests.backends.cpu.test_exact_golden import INT16_TARGETS, hash_of_results
from tests.support.checks import assert_same_bits, work
from tests.support.families import copy_model, float32_model, logits_of, mean_kl, read_config
from tests.support.tiny import random_ids, write_tiny

pytestmark = pytest.mark.skipif(not INT16_TARGETS, reason="This CPU has no int16 kernels.")

IDS = random_ids(900)
GOLDEN = "9b1afc297a799a77"


def enlarge(bias, head_dim):
    """In place, the two slowest pairs of each head."""
    bias.reshape(-1, head_dim // 2)[:, -2:] *= 2048


@pytest.fixture(autouse=True)
def default_arithmetic(monkeypatch):
    monkeypatch.delenv("KVGROVE_ISA", raising=False)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    def edit(weights):
        for layer in (0, 2):
            enlarge(weights[f"model.layers.{layer}.self_attn.k_proj.bias"], 40)

    options = {"attention_bias": True, "layers": 3, "head_dim": 40, "rope_theta": 1e6}
    return write_tiny(tmp_path_factory.mktemp("biased"), edit=edit, **options)


def error_of(engine, folder):
    return mean_kl(engine.logits(IDS, last=len(IDS)), logits_of(float32_model(folder), IDS))


def test_large_biases_cost_little_accuracy(new_engine, biased, monkeypatch):
    centered = error_of(new_engine(biased), biased)
    monkeypatch.setattr(key_centers, "_LARGE", np.inf)

    assert centered < 1e-5
    assert error_of(new_engine(biased), biased) > 100 * centered


# A query's rounding, times the bias, moves all scores alike. That shows only beside a sink.
@pytest.mark.parametrize(
    ("family", "most"), [("qwen2", 1e-5), ("smollm3", 1e-5), ("gpt_oss", 2e-4)]
)
def test_with_windows_sinks_scaled_rope_and_none(
    new_engine, family_folder, tmp_path, monkeypatch, family, most
):
    def weights(tensors):
        for name in tensors:
            if name.endswith("k_proj.bias"):
                enlarge(tensors[name], 32)
            elif name.endswith("sinks"):  # Where scores are this large, a small one has no effect.
                tensors[name] *= 100
        return tensors

    # With every expert in use, rounding cannot change a token's choice of them.
    plain = family_folder(family, head_dim=32, attention_bias=True, num_experts_per_tok=7)
    rope = {**read_config(plain)["rope_parameters"], "rope_theta": 1e6}
    folder = copy_model(plain, tmp_path / "copy", lambda c: c | {"rope_parameters": rope}, weights)
    centered = error_of(new_engine(folder), folder)
    monkeypatch.setattr(key_centers, "_LARGE", np.inf)

    assert centered < most
    assert error_of(new_engine(folder), folder) > 10 * centered


def test_without_rope_the_center_is_the_whole_bias(new_engine, tmp_path):
    def edit(weights):
        weights["h.0.attn.c_attn.bias"][64:128] *= 2048

    folder = write_tiny(tmp_path, family="gpt2", edit=edit)

    assert error_of(new_engine(folder), folder) < 1e-5


@pytest.mark.parametrize("target", INT16_TARGETS)
def test_each_target_gives_the_golden_bits(new_engine, biased, monkeypatch, target):
    monkeypatch.setenv("KVGROVE_ISA", target)

    assert hash_of_results(new_engine(biased), 600) == GOLDEN


def test_chunks_threads_a_context_size_and_a_restore_change_no_bit(new_engine, biased, tmp_path):
    cold = new_engine(biased).logits(IDS, last=3)
    small = new_engine(biased, chunk_size=7, threads=5, context_size=600)
    small.context(IDS[:530]).save(tmp_path / "state")
    restored = new_engine(biased, chunk_size=1, threads=3)
    restored.restore(tmp_path / "state")
    with work(restored) as counts:
        warm = restored.logits(IDS, last=3)

    assert counts.computed == 370
    assert_same_bits(warm, cold)


def test_only_large_biases_change_a_fingerprint(new_engine, biased, tiny_model, monkeypatch):
    def fingerprints():
        engines = new_engine(tiny_model(attention_bias=True)), new_engine(biased)
        portable, variant = new_engine(biased, precision="portable"), engines[1].variant(layers=[1])
        return np.array([engine.fingerprint for engine in (*engines, portable, variant)])

    centered = fingerprints()
    monkeypatch.setattr(key_centers, "_LARGE", np.inf)

    assert list(fingerprints() == centered) == [True, False, True, True]


def test_state_with_whole_keys_is_computed_again(new_engine, biased, tmp_path, monkeypatch):
    engine = new_engine(biased)
    with monkeypatch.context() as patch:
        patch.setattr(key_centers, "_LARGE", np.inf)
        new_engine(biased).context(IDS[:300]).save(tmp_path / "state")
    with pytest.warns(RuntimeWarning, match="centered keys"):
        engine.restore(tmp_path / "state")

    assert_same_bits(engine.logits(IDS), new_engine(biased).logits(IDS))


def test_transformers_gives_and_takes_whole_keys(new_engine, biased):
    import torch

    engine, model, head = new_engine(biased), float32_model(biased), IDS[:600]
    expected = logits_of(model, IDS, last=300)
    with torch.inference_mode():
        theirs = model(torch.tensor([head])).past_key_values
        ours = engine.context(head).to_transformers()
        continued = model(torch.tensor([IDS[600:]]), past_key_values=ours).logits[0].numpy()
    imported = engine.from_transformers(IDS, theirs)
    with work(engine) as counts:
        on_theirs = engine.logits(imported, last=300)

    assert counts.computed == 300
    assert mean_kl(continued, expected) < 1e-5
    assert mean_kl(on_theirs, expected) < 1e-5


@pytest.mark.parametrize(
    ("target", "size", "cause"),
    [("portable", 32, "only the int16"), *[(name, 33, "do not fit") for name in INT16_TARGETS[:1]]],
)
def test_the_core_refuses_centers_that_it_cannot_use(target, size, cause):
    program, head = _core.Program(_core.Target(target), [32, 32], [(1, 32)]), (0, 0, 32)
    with pytest.raises(ValueError, match=cause):
        program.attend(
            *(head, head, head, 1, _core.NO_BUFFER, 0, 9, 1), key_centers=np.ones(size, np.float32)
        )
