"""How much a hybrid computes, replays included. The toy model's answers show any wrong state."""

import contextlib
import random

import pytest

from kvgrove.text.load import read_tokenizer_folder
from tests.support import toy


def ids(count, seed):
    return random.Random(seed).choices(toy.TOKENS, k=count)


PREFIX = ids(397, "prefix")


@pytest.fixture
def new_hybrid(tiny_folder):
    tokenizer = read_tokenizer_folder(tiny_folder)
    with contextlib.ExitStack() as engines:
        yield lambda **options: engines.enter_context(
            toy.toy_engine(tokenizer, recurrent=True, **options)
        )


@pytest.fixture
def hybrid(new_hybrid):
    return new_hybrid()


def computed_for(engine, prompts):
    """Check the logits of one call, and count the tokens that it computed."""
    before = engine.stats().computed_tokens
    assert [row.tolist() for row in engine.logits(prompts)] == [*map(toy.next_logits, prompts)]
    return engine.stats().computed_tokens - before


def snapshots(engine):
    tree = engine._instance.tree
    return tree.slots.count - len(tree.slots.free)


@pytest.mark.parametrize("chunk_size", [16, 288, 4096])
@pytest.mark.parametrize("items", [2, 12, 300])
def test_items_behind_a_cold_prefix_compute_it_once(new_hybrid, chunk_size, items):
    prompts = [PREFIX + ids(40, item) for item in range(items)]

    assert computed_for(new_hybrid(chunk_size=chunk_size), prompts) <= 397 + items * 40 + 64


def test_items_behind_a_prefix_without_a_snapshot_replay_it_once(hybrid):
    computed_for(hybrid, [PREFIX + ids(40, "first")])

    assert computed_for(hybrid, [PREFIX + ids(40, n) for n in range(12)]) <= 397 + 12 * 40 + 64


def test_calls_that_fork_at_a_new_place_compute_the_prefix_twice(hybrid):
    counts = [computed_for(hybrid, [PREFIX + ids(40, item)]) for item in range(10)]

    assert counts[:2] == [397 + 40] * 2
    assert max(counts[2:]) <= 40 + 32


def test_one_off_items_leave_no_snapshots(hybrid):
    for item in range(50):
        computed_for(hybrid, [PREFIX + ids(40, item)])
    before = snapshots(hybrid)
    heads = [PREFIX + ids(40, item) for item in range(50, 60)]
    computed_for(hybrid, [head + [token] * 3 for head in heads for token in toy.TOKENS])

    assert snapshots(hybrid) <= before <= 2


def test_a_fork_that_many_calls_share_gets_a_snapshot_at_its_very_token(hybrid):
    hybrid.context(PREFIX)

    counts = [computed_for(hybrid, [[*PREFIX, token]]) for token in toy.TOKENS]

    assert counts[0] <= 32
    assert counts[-1] == 1


def test_a_pin_keeps_its_snapshot_through_pressure(new_hybrid):
    hybrid = new_hybrid(memory=40)
    with hybrid.context(PREFIX).pin():
        for other in range(6):
            hybrid.context(ids(300, other))

        assert computed_for(hybrid, [[*PREFIX[:-3], 1, 1, 1, 1]]) <= 32
        assert hybrid.stats().evicted_tokens > 0
        assert hybrid.stats().memory_used <= 40


def test_a_context_on_cached_pages_replays_them_for_its_snapshot(hybrid):
    computed_for(hybrid, [PREFIX])
    hybrid.context(PREFIX)

    assert computed_for(hybrid, [[*PREFIX, 0]]) <= 32


@pytest.mark.parametrize(("kept", "length"), [(90, 90), (80, 90), (-20, 90), (3, 3)])
def test_the_next_turn_replays_at_most_32_tokens(hybrid, kept, length):
    """The history may lack the end of the reply, or all of it and what opened it."""
    reply = hybrid.generate(PREFIX, max_tokens=length)
    history = (PREFIX + reply.tokens)[: len(PREFIX) + kept]

    assert computed_for(hybrid, [history + ids(30, "turn")]) <= 30 + 32
    assert snapshots(hybrid) <= 4


def test_samples_share_the_state_of_their_prompt(hybrid):
    hybrid.generate([PREFIX] * 8, max_tokens=1)

    assert hybrid.stats().computed_tokens <= 397 + 8


def test_a_long_prompt_leaves_snapshots_at_intervals(hybrid):
    long = ids(3000, "long")
    computed_for(hybrid, [long])

    assert computed_for(hybrid, [[*long[:2900], 0, 0]]) <= 1024 + 288


def test_memory_for_one_state_is_enough(new_hybrid):
    hybrid, prompt = new_hybrid(memory=5 + 4, chunk_size=16), ids(70, "short")
    hybrid.context(prompt)

    reply = hybrid.generate(prompt, max_tokens=80)

    assert reply.tokens == new_hybrid().generate(prompt, max_tokens=80).tokens
    assert reply.cached_tokens == 0  # There was no room for a snapshot beside its own state.


def test_a_long_prompt_leaves_snapshots_at_intervals_when_memory_is_full_too(new_hybrid):
    hybrid, long = new_hybrid(memory=200), ids(4000, "long")
    for seed in range(40):
        hybrid.context(ids(200, seed))
    assert hybrid.stats().evicted_tokens

    hybrid.context(long)

    assert computed_for(hybrid, [[*long[:3900], 0, 0]]) <= 1024 + 288
