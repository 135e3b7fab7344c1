"""Each kind of RoPE scaling matches transformers, and never makes a cached key stale."""

import pytest

import kvgrove
from tests.support.checks import work
from tests.support.families import assert_close, float32_model, logits_of
from tests.support.tiny import random_ids

pytestmark = pytest.mark.all_backends

SWITCH = 64  # The positions before scaling.
PROMPT = random_ids(4 * SWITCH)
ORIGINAL = {"original_max_position_embeddings": SWITCH}
SCALINGS = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    "yarn-tuned": {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 4.0,
        "beta_slow": 0.5,
        "mscale": 2.0,
        "mscale_all_dim": 0.7,
        **ORIGINAL,
    },
    "longrope": {
        "rope_type": "longrope",
        "factor": 4.0,
        "short_factor": [1 + pair / 20 for pair in range(8)],
        "long_factor": [1.0 + pair for pair in range(8)],
        **ORIGINAL,
    },
}


@pytest.fixture
def load(new_engine):
    return lambda folder, **keywords: new_engine(folder, precision="portable", **keywords)


@pytest.mark.parametrize("length", [SWITCH, SWITCH + 30, 4 * SWITCH])
@pytest.mark.parametrize("kind", SCALINGS)
def test_a_full_context_matches_transformers(load, tiny_model, kind, length):
    # transformers takes its regime from the prompt's length, and we from the context's.
    folder = tiny_model(positions=SWITCH, rope_scaling=SCALINGS[kind])
    ours = load(folder, context_size=length).logits(PROMPT[:length], last=length)
    assert_close(ours, logits_of(float32_model(folder), PROMPT[:length]))


@pytest.mark.parametrize("kind", SCALINGS)
def test_a_prompt_that_grows_past_the_switch_equals_a_cold_run(load, tiny_model, kind, assert_same):
    folder = tiny_model(positions=SWITCH, rope_scaling=SCALINGS[kind])
    engine = load(folder, context_size=len(PROMPT))
    engine.logits(PROMPT[:20])

    with work(engine) as counts:
        warm = engine.logits(PROMPT)

    assert counts.cached == 20
    assert_same(warm, load(folder, context_size=len(PROMPT)).logits(PROMPT))


@pytest.mark.parametrize("kind", SCALINGS)
def test_a_keyword_and_a_variant_equal_the_config(load, tiny_model, kind, assert_same):
    scaling, plain = SCALINGS[kind], tiny_model(positions=SWITCH)
    configured = load(tiny_model(positions=SWITCH, rope_scaling=scaling), context_size=len(PROMPT))
    base = load(plain)
    base.logits(PROMPT[:SWITCH])

    for engine in (load(plain, rope_scaling=scaling), base.variant(rope_scaling=scaling)):
        assert engine.fingerprint == configured.fingerprint != base.fingerprint
        assert_same(engine.logits(PROMPT), configured.logits(PROMPT))
        assert engine.stats().cached_tokens == 0


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_another_regime_is_another_fingerprint(load, tiny_model, kind):
    folder = tiny_model(positions=SWITCH, rope_scaling=SCALINGS[kind])
    prints = [load(folder, context_size=size).fingerprint for size in (10, SWITCH, SWITCH + 1)]
    assert prints[0] == prints[1] != prints[2]


def test_phi3_as_published_with_long_rope(load, family_folder):
    scaling = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2, 3, 5, 8, 13]}
    folder = family_folder("phi3", rope_scaling=scaling, max_position_embeddings=256, **ORIGINAL)
    model, short = float32_model(folder), PROMPT[:20]

    assert_close(load(folder).logits(short, last=20), logits_of(model, short))
    assert_close(load(folder, context_size=256).logits(PROMPT, last=256), logits_of(model, PROMPT))


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_configs_own_scaling_is_unstretched_by_default(load, tiny_model, kind):
    folder = tiny_model(positions=SWITCH, rope_scaling=SCALINGS[kind])
    engine, short = load(folder), PROMPT[:20]

    assert_close(engine.logits(short, last=20), logits_of(float32_model(folder), short))
    assert engine.context_size == SWITCH
    with pytest.raises(kvgrove.ContextOverflow, match="larger context_size"):
        engine.logits(PROMPT)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"long_factor": [1.0]}, "long_factor"),
        ({"long_factor": [0] * 8}, "long_factor"),
        ({"factor": 0.5}, "factor"),
        ({"rope_type": "yarn", "beta_fast": "32"}, "beta_fast"),
        ({"rope_type": "spiral"}, "spiral"),
    ],
)
def test_a_bad_scaling_is_named(load, tiny_folder, change, named):
    with pytest.raises(kvgrove.InvalidRequest, match=named):
        load(tiny_folder, rope_scaling=SCALINGS["longrope"] | change)
