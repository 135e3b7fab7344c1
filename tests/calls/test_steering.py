"""Steering and the logit lens match transformers with hooks, and are as exact as logits."""

import numpy as np
import pytest

import kvgrove
from tests.support.checks import assert_same_bits, work
from tests.support.families import assert_close, float32_model, mean_kl
from tests.support.tiny import random_ids

PROMPT = random_ids(70)
KINDS = ["llama", "qwen3_5_text", "qwen3_moe"]  # Dense, hybrid, and a mixture of experts.


def random_steering(engine, numbers, seed=0):
    """Vectors about half as large as the states that they are added to."""
    states, random = engine.hidden_states(PROMPT[:3], layers=[1]), np.random.default_rng(seed)
    return {n: np.float32(0.5 * states.std() * random.normal(size=states.size)) for n in numbers}


def hooked_lens(folder, steering):
    """transformers' logit lens at each number, as [number, token, vocab], with steering hooks."""
    import torch

    model, states = float32_model(folder), []
    decoder = model.base_model
    norm = decoder.ln_f if hasattr(decoder, "h") else decoder.norm
    stages = [*(decoder.h if hasattr(decoder, "h") else decoder.layers), norm]

    def steer(module, arguments):
        vector = torch.tensor(steering.get(len(states), 0))
        states.append(arguments[0] + vector)
        return states[-1], *arguments[1:]

    hooks = [stage.register_forward_pre_hook(steer) for stage in stages]
    with torch.inference_mode():
        final = model(torch.tensor([PROMPT]), use_cache=False).logits
        for hook in hooks:
            hook.remove()
        logits = torch.cat([model.lm_head(norm(state)) for state in states[:-1]])
        if cap := getattr(model.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
    return torch.cat([logits / getattr(model.config, "logits_scaling", 1), final]).numpy()


def write_control_vector(path, tensors):
    import gguf

    writer = gguf.GGUFWriter(path, "controlvector")
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "native") for family in (*KINDS, "gemma4_text", "granite", "gpt2")),
        *((family, "transformers") for family in ("granite", "gemma3_text", "gpt2")),
    ],
)
def test_both_match_hooks(new_engine, family_folder, tiny_gpt2_folder, family, backend):
    folder = tiny_gpt2_folder if family == "gpt2" else family_folder(family)
    base = new_engine(folder, backend=backend, precision="portable")
    numbers = range(base.layer_count + 1)
    steering = random_steering(base, [0, 1, numbers[-1]])
    expected = hooked_lens(folder, steering)

    steered = base.variant(steer=steering)
    lens = steered.logits(PROMPT, layers=numbers, last=len(PROMPT))

    assert max(map(mean_kl, lens, expected)) < 2e-4
    assert_close(steered.logits(PROMPT, last=len(PROMPT)), expected[-1])
    assert mean_kl(base.logits(PROMPT, last=len(PROMPT)), expected[-1]) > 2e-2


@pytest.mark.parametrize("family", KINDS)
def test_both_have_equal_bits_cold_and_warm(new_engine, family_folder, family):
    folder = family_folder(family)
    base = new_engine(folder)
    steering = random_steering(base, [0, 2, -1])
    cold = base.variant(steer=steering).logits(PROMPT, layers=[2, -1, 0, 1], last=len(PROMPT))
    warm = new_engine(folder, steer=steering, chunk_size=7, threads=2)
    warm.context(PROMPT[:50])

    with work(warm) as counts:
        lens = warm.logits(PROMPT, layers=[2, -1, 0, 1], last=5)

    assert counts.cached > 40
    assert counts.computed < 30  # One pass serves all the layers.
    assert_same_bits(lens, cold[:, -5:])
    assert_same_bits(warm.logits([PROMPT[:9], PROMPT], layers=[1])[1], cold[3:, -1])
    assert_same_bits(warm.logits(PROMPT), cold[1, -1])
    assert warm.logits(PROMPT, layers=[0, -1], last=0).shape == (2, 0, warm.vocab_size)


@pytest.mark.all_backends
def test_hidden_states_have_the_vector_at_its_place_in_the_variant(engine):
    steering, plain = random_steering(engine, [3]), engine.variant(layers=[0, 1, 0, 1])

    steered = engine.variant(layers=[0, 1, 0, 1], steer=steering)

    change = steered.hidden_states(PROMPT, [2, 3]) - plain.hidden_states(PROMPT, [2, 3])
    np.testing.assert_allclose(change, [0 * steering[3], steering[3]], atol=1e-4)


def test_the_vectors_are_part_of_the_fingerprint_and_are_copied(engine):
    vector = random_steering(engine, [1])[1]
    given = [{1: vector}, {-2: vector.tolist()}, {2: vector}, {1: 2 * vector}, {}]
    first, same, moved, larger, none = (engine.variant(steer=each) for each in given)
    before = first.logits(PROMPT)
    vector *= 5

    assert first.fingerprint == same.fingerprint
    assert len({each.fingerprint for each in (first, moved, larger, none)}) == 4
    assert none.fingerprint == first.variant(steer={}).fingerprint == engine.fingerprint
    assert_same_bits(first.variant().logits(PROMPT), before)


def test_an_inherited_vector_stays_after_its_layer(engine):
    first, second = random_steering(engine, [0, 1]).values()

    inherited = engine.variant(steer={0: first, 1: second}).variant(layers=[1, 0, 0])

    spelled = engine.variant(layers=[1, 0, 0], steer={0: first, 2: second, 3: second})
    assert inherited.fingerprint == spelled.fingerprint
    assert inherited.layers == (1, 0, 0)
    assert repr(inherited).endswith(", layers 1,0,0, steered at 0,2-3>")


def test_a_control_vector_is_added_to_the_output_of_its_layer(engine, tmp_path):
    vector = random_steering(engine, [2])[2]
    path = write_control_vector(tmp_path / "happy.gguf", {"direction.1": vector})

    for given, scale in ((path, 1), (f"{path}:-0.5", -0.5)):
        expected = engine.variant(steer={2: scale * vector})
        assert engine.variant(steer=given).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"direction.2": np.ones(64, "f4")}, "direction.2, but the last layer here is 1"),
        ({"direction.0": np.ones(64, "f4")}, "'direction.0', which is no F32"),
        ({"direction.1": np.ones(64, "f2")}, "no F32"),
        ({"direction.1": np.ones(32, "f4")}, "32 values"),
        ({"direction.1": np.full(64, np.nan, "f4")}, "NaN"),
        ({}, "no directions"),
    ],
)
def test_a_control_vector_that_does_not_fit_is_refused(engine, tmp_path, tensors, cause):
    with pytest.raises(kvgrove.Error, match=cause):
        engine.variant(steer=write_control_vector(tmp_path / "v.gguf", tensors))


@pytest.mark.all_backends
@pytest.mark.parametrize(
    ("steer", "cause"),
    [
        ({1: [1.0] * 63}, "63 values"),
        ({3: [1.0] * 64}, "from -3 to 2"),
        ({2: [1.0] * 64, -1: [1.0] * 64}, "two vectors"),
        ({1: np.ones((1, 64))}, r"shape \[1, 64\]"),
        ({1: [1e300] * 64}, "too large"),
        ({1: ["1"] * 64}, "vector of numbers"),
        ({1: [[1], [1, 2]]}, "vector of numbers"),
        (np.ones(64), "a dict from layer numbers"),
        ("missing.gguf:0.8", "Cannot read the control vector missing.gguf:"),
        (__file__, "not a GGUF file"),
    ],
    ids=range(10),
)
def test_bad_steering_is_refused(engine, steer, cause):
    with pytest.raises(kvgrove.Error, match=cause):
        engine.variant(steer=steer)
