"""Golden hashes: the same bits on every CPU, from every kernel target, in every release.

If a change of the kernels moves them, raise ARITHMETIC_VERSION and record them anew: state saved
by earlier releases must never be taken for the new arithmetic's.
"""

import hashlib

import numpy as np
import pytest

from kvgrove import _core
from kvgrove.backends.cpu import targets
from kvgrove.backends.cpu.targets import ARITHMETIC_VERSION
from tests.support.checks import work
from tests.support.gguf_files import write_quantized
from tests.support.shapes import SHAPES
from tests.support.tiny import random_ids

# By ARITHMETIC_VERSION.
PORTABLE = {
    1: {
        "llama": "5d706a32a9cb255f",
        "llama-odd": "aa59f92a15420898",
        "llama-wide": "81a44ed2a91524a2",
        "llama-deep": "6222de99749a59cd",
        "gpt2-odd": "853b92f05e549356",
        "smollm": "32807ffc79fec9dc",
        "gpt2": "0fa6e4ebe2506e2c",
    }
}
INT16 = {
    1: {
        "llama": "29088d0277506ff5",
        "llama-wide": "69413b61fc68c14a",
        "llama-deep": "dd99f2bf2029fbc3",
        "Q8_0": "fc9cd80c777c7bab",
        "Q4_K_M": "4d9a5d8c364fbd0b",
    }
}
SEEDED_TOKENS = {1: [[411, 329, 370, 198, 422, 181], [285, 245, 43, 156, 177, 18]]}

TARGETS, INT16_TARGETS = (
    [name for name in _core.supported_targets() if _core.Target(name).family is family]
    for family in (_core.Family.portable, _core.Family.int16)
)


def hash_of_results(engine, length):
    prompt = random_ids(length)
    reply = engine.generate(prompt, max_tokens=3, temperature=1, seed=0, ignore_eos=True)
    parts = [engine.logits(prompt, last=9), engine.logprobs(prompt), reply.tokens, reply.logprobs]
    values = np.concatenate([np.asarray(part, "<f4").ravel() for part in parts])
    assert np.isfinite(values).all()
    assert engine.stats().cached_tokens > 0
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_target_gives_the_golden_bits(new_engine, tiny_model, monkeypatch, shape):
    fingerprints = set()
    for target in TARGETS:
        monkeypatch.setenv("KVGROVE_ISA", target)
        engine = new_engine(tiny_model(**SHAPES[shape]), precision="portable")
        assert engine._instance.backend.shared.target.name == target  # It did not fall back.
        assert hash_of_results(engine, 600) == PORTABLE[ARITHMETIC_VERSION][shape], target
        fingerprints.add(engine.fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("model", ["smollm", "gpt2"])
def test_real_models_give_the_golden_bits(request, new_engine, model):
    folder = request.getfixturevalue(f"{model}_folder")
    engine = new_engine(folder, precision="portable", threads=2)
    assert hash_of_results(engine, 40) == PORTABLE[ARITHMETIC_VERSION][model]


def write_int16_model(name, tiny_model, folder):
    if name in SHAPES:
        return tiny_model(**SHAPES[name])
    mix = {"Q8_0": ("Q8_0", "Q8_0"), "Q4_K_M": ("Q4_K", "Q6_K")}[name]
    return write_quantized(folder, lambda tensor: mix["attn_v" in tensor or "down" in tensor])


@pytest.mark.parametrize("name", INT16[ARITHMETIC_VERSION] if INT16_TARGETS else [])
def test_int16_is_the_default_and_each_of_its_targets_has_the_same_state(
    new_engine, tiny_model, monkeypatch, tmp_path, name
):
    model, prompt = write_int16_model(name, tiny_model, tmp_path), random_ids(600)
    monkeypatch.delenv("KVGROVE_ISA", raising=False)
    default = new_engine(model)
    default.context(prompt[:500]).save(tmp_path / "state")
    assert default._instance.backend.shared.target.name == INT16_TARGETS[-1]
    assert default.fingerprint != new_engine(model, precision="portable").fingerprint

    for target in INT16_TARGETS:
        monkeypatch.setenv("KVGROVE_ISA", target)
        engine, restored = new_engine(model), new_engine(model)
        restored.restore(tmp_path / "state")
        with work(restored) as counts:
            warm = restored.logits(prompt)

        assert engine._instance.backend.shared.target.name == target
        assert engine.fingerprint == default.fingerprint
        assert hash_of_results(engine, 600) == INT16[ARITHMETIC_VERSION][name], target
        assert counts.computed == 100
        assert warm.tobytes() == engine.logits(prompt).tobytes()


@pytest.mark.parametrize(
    ("cpu", "for_pairs", "for_floats"),
    [
        ("avx2 avx2_int16", "avx2_int16", "avx2"),
        ("avx2 avx2_int16 avx2_vnni_int16", "avx2_vnni_int16", "avx2"),
        ("avx2 avx2_int16 avx512", "avx2_int16", "avx512"),
        (
            "avx2 avx2_int16 avx2_vnni_int16 avx512 avx512_int16",
            "avx512_int16",
            "avx512",
        ),
        ("avx2 avx512 avx512_int16 avx512_zen5_int16", "avx512_zen5_int16", "avx512"),
        ("neon neon_int16 neon_dot_int16", "neon_dot_int16", "neon"),
        ("neon neon_int16 neon_dot_int16 neon_i8mm_int16", "neon_i8mm_int16", "neon"),
        ("", "portable", "portable"),
    ],
)
def test_each_kind_of_cpu_gets_its_target(monkeypatch, cpu, for_pairs, for_floats):
    monkeypatch.delenv("KVGROVE_ISA", raising=False)
    supported = ["portable", *cpu.split()]

    assert targets.candidates(supported, allow_pairs=True)[0] == for_pairs
    assert targets.candidates(supported, allow_pairs=False)[0] == for_floats


if "avx2" in _core.supported_targets():

    def test_int16_kernels_that_give_wrong_numbers_are_not_used(new_engine, monkeypatch):
        trial = targets._trial
        monkeypatch.setattr(
            targets, "_trial", lambda name: trial(name) + (name != "portable") / 1e5
        )
        monkeypatch.setenv("KVGROVE_ISA", "avx2_int16")

        with pytest.warns(RuntimeWarning, match="avx2_int16"):
            engine = new_engine()

        assert engine._instance.fingerprint.arithmetic.startswith("portable")


def test_a_seed_draws_the_same_tokens_everywhere(new_engine):
    keywords = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    replies = new_engine(precision="portable").sample("ABC", n=2, max_tokens=6, seed=7, **keywords)
    assert [reply.tokens for reply in replies] == SEEDED_TOKENS[ARITHMETIC_VERSION]


def test_a_target_that_gives_wrong_numbers_is_not_used(new_engine, monkeypatch):
    trial = targets._trial
    monkeypatch.setattr(targets, "_trial", lambda name: trial(name) + (name != "portable"))
    monkeypatch.setenv("KVGROVE_ISA", TARGETS[-1])

    with pytest.warns(RuntimeWarning, match=TARGETS[-1]):
        engine = new_engine(precision="portable")

    assert engine._instance.backend.shared.target.name == "portable"
