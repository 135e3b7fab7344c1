"""Sliding windows free their past, and a cramped engine still gives a roomy one's bits."""

import random
from pathlib import Path

import pytest

import kvgrove
from kvgrove.state_file.file import open_state
from tests.support.checks import assert_same_bits, assert_same_reply, work
from tests.support.families import WINDOW
from tests.support.tiny import random_ids

LENGTH = 1500
TEXT = random_ids(LENGTH)
FIVE_TO_ONE = {
    "head_dim": 32,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}


@pytest.fixture
def folder(family_folder):
    return family_folder("gemma3_text", **FIVE_TO_ONE)


@pytest.fixture
def cramped(new_engine, folder):
    """`cramped(**keywords)` has a third of the memory that all state of `TEXT` would take."""

    def load(**keywords):
        memory = LENGTH * 6 * 4 * 32 // 3
        return new_engine(folder, **{"memory": memory, "chunk_size": 32, **keywords})

    return load


@pytest.fixture
def cold(new_engine, folder):
    return lambda tokens: new_engine(folder).logits(tokens)


def computed_for(engine, cold, tokens):
    with work(engine) as done:
        assert_same_bits(engine.logits(tokens), cold(tokens))
    return done.computed


def test_a_long_text_runs_in_a_part_of_its_state_and_its_next_turn_hits(cramped, cold):
    engine = cramped()
    reply = engine.generate(TEXT, max_tokens=20, ignore_eos=True)

    assert computed_for(engine, cold, [*TEXT, *reply.tokens[:-5], 7, 8]) == 2
    assert computed_for(engine, cold, [*TEXT[:-20], 7, 8]) <= 2 + 32


def test_with_memory_to_spare_every_cut_hits(new_engine, folder, cold):
    engine = new_engine(folder)
    engine.context(TEXT)

    assert [computed_for(engine, cold, [*TEXT[:cut], 7]) for cut in (9, 500, 1024)] == [1, 1, 1]


def test_an_edit_replays_once_and_explain_says_so(cramped, cold):
    engine = cramped()
    engine.context(TEXT)
    edited = [*TEXT[:1200], 7]

    explanation = engine.explain(edited)
    first, second = (computed_for(engine, cold, [*edited, token]) for token in (8, 9))

    assert "sliding windows was freed" in str(explanation)
    assert first == 1202 - explanation.cached_tokens == 1202 - 1024  # From the last interval.
    assert second == 1


def test_a_pin_keeps_its_window_under_pressure(cramped, cold):
    engine = cramped()
    with engine.context(TEXT[:600], prefill=False).pin():
        for seed in range(1, 4):
            engine.context(random_ids(700, seed=seed))
        assert engine.stats().evicted_tokens

        assert computed_for(engine, cold, [*TEXT[:590], 7]) == 1


def test_a_batch_computes_its_prefix_once(cramped, cold):
    engine, prompts = cramped(), [[*TEXT[:1100], *random_ids(90, seed=n)] for n in range(1, 9)]

    with work(engine) as done:
        rows = engine.logits(prompts)

    assert done.computed <= 1100 + 8 * 90
    assert_same_bits(rows[-1], cold(prompts[-1]))


def test_a_file_holds_only_the_last_window(cramped, cold, tmp_path):
    cramped().context(TEXT).save(tmp_path / "state")
    engine = cramped()

    with work(engine) as restoring:
        engine.restore(tmp_path / "state")

    with open_state(tmp_path / "state") as file:
        lengths = [file.state_specs[f"layers.{n}.keys"].shape[2] for n in (0, 5)]
    assert WINDOW <= lengths[0] < WINDOW + 64 < lengths[1] == LENGTH
    assert restoring.computed == 0
    assert computed_for(engine, cold, [*TEXT[:-8], 7]) == 1
    assert computed_for(engine, cold, [*TEXT[:700], 7]) == 701


def test_the_disk_tier_gives_windows_that_memory_has_freed(
    cramped, new_engine, folder, cold, tmp_path
):
    with new_engine(folder, cache_dir=tmp_path) as roomy:
        roomy.context(TEXT)
    engine = cramped(cache_dir=tmp_path)

    assert computed_for(engine, cold, [*TEXT, 7]) == 1
    assert computed_for(engine, cold, [*TEXT[:700], 7]) == 1


def test_a_cramped_engine_writes_its_windows_to_the_tier_before_they_go(cramped, cold, tmp_path):
    with cramped(cache_dir=tmp_path) as first:
        first.context(TEXT)

    assert computed_for(cramped(cache_dir=tmp_path), cold, [*TEXT, 7]) == 1


def test_state_for_transformers_has_the_freed_windows_again(cramped, new_engine, folder):
    ours, whole = (each.context(TEXT).to_transformers() for each in (cramped(), new_engine(folder)))

    for layer, expected in zip(ours.layers, whole.layers, strict=True):
        assert layer.keys.shape[2] == LENGTH
        assert_same_bits(layer.values.numpy(), expected.values.numpy())
    with pytest.raises(kvgrove.CacheFull):
        cramped().from_transformers(TEXT, whole)


def test_the_default_memory_counts_only_the_windows(new_engine, folder):
    model = new_engine(folder)._instance.model

    assert model.context_bytes < 2048 * 6 * 4 * 32 / 2.5


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gpt_oss", "mistral"])
@pytest.mark.parametrize("seeds", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_any_mix_under_pressure_gives_a_roomy_engines_replies(
    new_engine, family_folder, tmp_path, family, seeds
):
    folder = family_folder(family)
    roomy = new_engine(folder, speculate=False)
    for seed in range(seeds):
        chance, tree, texts = random.Random(seed), roomy._instance.tree, [TEXT[:500]]
        memory = 24 * tree.page_bytes + 9 * tree.window_pages.size
        tier = {"cache_dir": tmp_path / str(seed)} if seed % 2 else {}
        engine = new_engine(folder, memory=memory, chunk_size=chance.choice([17, 64]), **tier)
        for _ in range(12):
            prompts = []
            for _ in range(chance.choice([1, 1, 4])):
                text = chance.choice(texts)
                cut = chance.choice([len(text), len(text) - 9, chance.randrange(1, len(text))])
                prompts.append([*text[: min(cut, 500)], *text[:6] * chance.randrange(2, 5)])
            if chance.random() < 0.3:
                engine.context(prompts[0][:-2]).save(Path(tmp_path, "state"))
                engine.clear()
                engine.restore(Path(tmp_path, "state"))
            how = {"max_tokens": chance.choice([2, 60]), "ignore_eos": True}
            replies = engine.generate(prompts, **how)
            for prompt, reply in zip(prompts, replies, strict=True):
                roomy.clear()
                assert_same_reply(reply, roomy.generate(prompt, **how))
                texts.append([*prompt, *reply.tokens])
        assert engine.stats().cached_tokens > 500


@pytest.mark.slow
def test_32_windows_of_1024_run_in_a_quarter_of_their_state(new_engine, family_folder, tmp_path):
    length = 32 * 1024
    sizes = {"sliding_window": 1024, "max_position_embeddings": 2 * length}
    folder, text = family_folder("gemma3_text", **FIVE_TO_ONE, **sizes), random_ids(length)
    engine, later = (new_engine(folder, memory=length * 6 * 4 * 32 // 4) for _ in range(2))
    cold = new_engine(folder).logits

    with engine.context(text[: length // 2]).pin():
        reply = engine.generate(text, max_tokens=8, ignore_eos=True)
        assert computed_for(engine, cold, [*text, *reply.tokens, 7]) <= 1 + 32
        reply.context.save(tmp_path / "state")
        assert computed_for(engine, cold, [*text[: length // 2], 7]) <= 1 + 32
    with work(later) as restoring:
        later.restore(tmp_path / "state")

    assert restoring.computed + computed_for(later, cold, [*text, *reply.tokens, 7]) <= 1 + 32
