"""State that goes to transformers and comes from it. Its arithmetic is not ours: no equal bits."""

import copy
import gc
import inspect

import numpy as np
import pytest

import kvgrove
from tests.support.checks import wait_until, work
from tests.support.reference import log_softmax, natural_ids
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

IDS, MORE = random_ids(70), random_ids(6, 1)
MOST_KL = {"f16": 1e-5, "bf16": 2e-3}


def theirs(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def continuing(model, past):
    """transformers is renaming this argument."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if renamed else "past_key_values": past}


def forward(model, ids, past=None):
    import torch

    output = model(torch.tensor([ids]), use_cache=True, **continuing(model, past))
    return output.logits[0].float().numpy(), output.past_key_values


def kl(expected, actual):
    expected, actual = log_softmax(expected), log_softmax(actual)
    return (np.exp(expected) * (expected - actual)).sum(axis=-1).max()


def both_ways(engine, model, ids, more):
    """The largest KL from transformers alone, after an export and after an import."""
    expected = forward(model, ids + more)[0][len(ids) :]
    exported = forward(model, more, engine.context(ids).to_transformers())[0]
    context = engine.from_transformers(ids, forward(model, ids)[1])
    with work(engine) as done:
        imported = engine.logits(context + more, last=len(more))
    assert done.computed == len(more)
    return kl(expected, exported), kl(expected, imported)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return theirs(tiny_folder)


@pytest.fixture
def past(model):
    return forward(model, IDS)[1]


@pytest.mark.parametrize("options", [{}, {"family": "gpt2"}, {"head_dim": 10}], ids=str)
@pytest.mark.parametrize("target", ["portable", "avx2_int16"])
def test_state_continues_on_the_other_side(new_engine, tiny_model, monkeypatch, options, target):
    if target in kvgrove._core.supported_targets():
        monkeypatch.setenv("KVGROVE_ISA", target)
    engine, model = new_engine(tiny_model(**options)), theirs(tiny_model(**options))
    assert max(both_ways(engine, model, IDS, MORE)) < MOST_KL[engine._instance.layout.dtype]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_real_state_continues_on_the_other_side(request, name):
    engine, folder = (request.getfixturevalue(fixture) for fixture in (name, f"{name}_folder"))
    ids = natural_ids(folder, 232)
    divergences = both_ways(engine, theirs(folder), ids[:200], ids[200:])
    print(name, divergences)
    assert max(divergences) < 10 * MOST_KL[engine._instance.layout.dtype]


def test_an_export_serves_generate_and_a_model_of_any_type(engine, model, tiny_folder):
    import torch
    from transformers import DynamicCache

    past = engine.context(IDS[:-1]).to_transformers()
    assert isinstance(past, DynamicCache)
    assert past.layers[1].keys.shape == (1, 2, 69, 16)

    output = model.generate(
        torch.tensor([IDS]), max_new_tokens=5, **continuing(model, copy.deepcopy(past))
    )
    narrow, _ = forward(theirs(tiny_folder, "bfloat16"), IDS[-1:], past)

    assert output[0, 70:].tolist() == list(engine.generate(IDS, max_tokens=5).tokens)
    assert kl(engine.logits(IDS), narrow) < 0.02


def test_a_round_trip_keeps_every_bit(engine, assert_same):
    context = engine.from_transformers(IDS, engine.context(IDS).to_transformers())
    assert_same(engine.logits(context + MORE), engine.logits(IDS + MORE))


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_output_of_generate_is_taken_as_it_is(engine, model, kind):
    import torch
    from transformers import StaticCache

    given = StaticCache(model.config, max_cache_len=90) if kind == "static" else None
    output = model.generate(
        torch.tensor([IDS]),
        max_new_tokens=3,
        return_dict_in_generate=True,
        **continuing(model, given),
    )
    context = engine.from_transformers(output.sequences, output.past_key_values)

    assert engine.generate(context, max_tokens=1).cached_tokens == 72
    assert kl(engine.logits(context.tokens), engine.logits(context)) < 2e-3


def test_imported_state_reaches_no_other_prompt_no_tier_and_no_file(
    new_engine, past, tmp_path, assert_same
):
    past.layers[0].values *= -1
    cold = new_engine().logits(IDS)
    with new_engine(cache_dir=tmp_path / "cache") as engine:
        context = engine.from_transformers(IDS, past)
        assert kl(cold, engine.logits(context)) > 0.01
        engine.generate(context, max_tokens=40)
        context.save(tmp_path / "s")
        assert engine.explain(IDS).cached_tokens == 0
        assert not (tmp_path / "cache").exists()
        assert (tmp_path / "s").stat().st_size < 2000

        assert_same(engine.logits(engine.restore(tmp_path / "s")), cold)
        assert kl(cold, engine.logits(context)) > 0.01


def test_imported_state_lives_as_long_as_any_context_that_grew_from_it(engine, past):
    context = engine.from_transformers(IDS, past) + MORE
    gc.collect()
    engine.clear()
    assert engine.generate(context, max_tokens=3).cached_tokens == 70

    del context

    wait_until(lambda: engine.stats().memory_used == 0, seconds=10)


def _spoil(change):
    def spoiled(past):
        past.layers[1].keys = change(past.layers[1].keys)
        return IDS, past

    return spoiled


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda past: (IDS, None), "transformers Cache"),
        (lambda past: (IDS, type(past)()), "holds 0 tokens"),
        (lambda past: (IDS[:50], past), "holds 70 tokens and ids has 50"),
        (lambda past: ([IDS, IDS], past), "one sequence"),
        (lambda past: ([*IDS, 448], past), "out of range"),
        (lambda past: (IDS, past.layers.pop() and past), "1 layers"),
        (_spoil(lambda keys: keys.repeat(2, 1, 1, 1)), r"layer 1 .*\[2, 2, 70, 16\]"),
        (_spoil(lambda keys: keys[:, :, -32:]), "every token"),
        (_spoil(lambda keys: None), "shape None"),
        (_spoil(lambda keys: keys * 1e6), "not finite in f16"),
    ],
)
def test_state_that_does_not_fit_is_refused(new_engine, past, arguments, message):
    engine = new_engine(precision="portable")
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        engine.from_transformers(*arguments(past))
    assert engine.stats().memory_used == 0


def test_state_larger_than_memory_is_refused(new_engine, past):
    with pytest.raises(kvgrove.CacheFull):
        new_engine(memory=20_000).from_transformers(IDS, past)


def test_without_torch_the_error_names_the_extra(engine, monkeypatch):
    monkeypatch.setattr("kvgrove.runtime.exchange.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install torch"):
        engine.context(IDS).to_transformers()
