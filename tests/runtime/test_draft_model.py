"""A draft model saves steps, changes no bit, and stays within its memory and its time.

Most drafters here are the model itself. It is rounded to int8, and so is wrong now and then.
"""

import json
import math
import re
from types import SimpleNamespace

import pytest

import kvgrove
from kvgrove.cluster.shares import with_whole_paths
from tests.support import chats
from tests.support.checks import assert_same_reply
from tests.support.commands import assert_refused, run_here
from tests.support.drafts import Clock
from tests.support.gguf_files import write_quantized
from tests.support.tiny import VOCAB_SIZE, random_ids

PROMPT = random_ids(45)
LONG = {"max_tokens": 60, "ignore_eos": True}
SAMPLED = {"temperature": 0.3, "seed": 5}
# In the proportions of a quantised model on a CPU, where a draft gains least.
COSTLY = {"model": (21, 11), "drafter": (6, 0.9)}
CHEAP_ROWS = {"model": (115, 4), "drafter": (6, 0.9)}


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def pair(new_engine, tiny_folder, clock):
    """An engine with a drafter and one without. Neither drafts from text, unless it is asked to."""

    def load(folder=tiny_folder, draft=None, costs=None, **keywords):
        keywords = {"speculate": False, **keywords}
        engine = new_engine(folder, draft=draft or folder, **keywords)
        plain = new_engine(folder, **keywords)
        steps, guesses = clock.watch(engine, **costs or {})
        plain_steps, _ = clock.watch(plain, **costs or {})
        return SimpleNamespace(
            engine=engine, plain=plain, steps=steps, guesses=guesses, plain_steps=plain_steps
        )

    return load


def generate_on_both(pair, prompts, **keywords):
    """Asserts equal replies, and returns the share of the model's steps that the drafter left."""
    replies, expected = (each.generate(prompts, **keywords) for each in (pair.engine, pair.plain))
    for ours, theirs in zip(replies, expected, strict=True):
        assert_same_reply(ours, theirs)
        assert ours.top_logprobs == theirs.top_logprobs
    return len(pair.steps) / len(pair.plain_steps)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        SAMPLED,
        {"temperature": 0.8, "top_k": 3, "top_p": 0.9, "seed": 1, "top_logprobs": 2},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {70: -math.inf}},
        {"presence_penalty": 1.0, "prompt_logprobs": True, **SAMPLED},
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 3])
def test_drafts_save_steps_and_change_no_bit_and_no_count(pair, keywords, count):
    both, prompts = pair(), [random_ids(45, seed) for seed in range(count)]

    assert generate_on_both(both, prompts, **LONG, **keywords) < (0.5 if count == 1 else 0.75)
    ours, theirs = both.engine.stats(), both.plain.stats()
    assert ours.computed_tokens == theirs.computed_tokens
    assert (ours.cached_tokens, ours.evicted_tokens) == (theirs.cached_tokens, 0)
    assert both.engine.fingerprint == both.plain.fingerprint


@pytest.mark.parametrize("keywords", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("regex", [r"[^!]*", r"([^!]{4,14}! and then [0-9]{2})+"])
def test_drafts_under_a_grammar(pair, regex, keywords):
    both = pair()

    share = generate_on_both(both, [PROMPT], regex=regex, **LONG, **keywords)

    # A sampled row counts only if its mask is that of the row before, as in free text.
    assert share <= 1 if keywords and "then" in regex else share < 0.9


def test_a_guess_never_replaces_the_tag_that_closes_the_thinking(pair, tmp_path):
    both = pair(chats.write_chat_model(tmp_path, chats.TEMPLATES["xml"]))
    go = [{"role": "user", "content": "Go on."}]

    for most in range(8, 14):
        ours, theirs = (
            each.generate(each.chat(go), max_thinking_tokens=most, max_tokens=30, ignore_eos=True)
            for each in (both.engine, both.plain)
        )
        assert_same_reply(ours, theirs)
        assert "</think>" in ours.text
    assert len(both.steps) < 0.6 * len(both.plain_steps)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "gemma4_text"])
@pytest.mark.parametrize("keywords", [SAMPLED, {"regex": r"([^!]{9,30}! and so)+"}], ids=str)
def test_hybrids_and_sliding_windows_draft_and_are_drafted_for(
    pair, family_folder, family, keywords
):
    both = pair(family_folder(family))

    assert generate_on_both(both, [PROMPT, random_ids(70, 1)], **LONG, **keywords) < 0.9
    # The drafter goes on from its last guess, and does not read the text again.
    assert sum(size > 24 for size in both.guesses) <= 2


def test_a_hybrid_drafter_keeps_one_snapshot_for_a_reply(pair, family_folder):
    both = pair(family_folder("lfm2"))

    assert generate_on_both(both, [PROMPT], **LONG) < 0.6
    assert both.engine._instance.loop.drafter.instance.tree.slots.count <= 3


def test_variants_share_the_drafter(pair, tiny_model, clock):
    both = pair(tiny_model(layers=3), draft=tiny_model(layers=2))
    keywords = {"layers": [0, 1]}  # These are the drafter's two layers.

    with both.engine.variant(**keywords) as ours, both.plain.variant(**keywords) as theirs:
        steps = clock.charge(ours._instance.backend, 1000, 10)
        jobs = ours.stream(PROMPT, **LONG), both.engine.stream(PROMPT, **LONG)
        for job, plain in zip(jobs, (theirs, both.plain), strict=True):
            assert_same_reply(job.result(), plain.generate(PROMPT, **LONG))
    assert len(steps) < 40


def test_a_reply_that_is_cached_is_drafted_from_the_cache(pair):
    both = pair(speculate=True)
    assert generate_on_both(both, [PROMPT], **LONG) < 0.6
    first = len(both.guesses)

    generate_on_both(both, [PROMPT], **LONG)

    assert len(both.guesses) - first <= 4  # At the end, too little is left for a long text draft.


def test_a_window_that_slides_and_a_drafter_with_a_short_context(pair, tiny_model):
    both = pair(draft=tiny_model(positions=100), context_size=150)

    assert (
        generate_on_both(both, [random_ids(80)], overflow="slide", **LONG | {"max_tokens": 200})
        < 0.95
    )


@pytest.mark.parametrize(("model", "drafter"), [(64, 0), (0, 64)])
def test_the_two_may_pad_their_vocabularies_differently(pair, tiny_model, model, drafter):
    both = pair(tiny_model(vocab_padding=model), draft=tiny_model(vocab_padding=drafter))
    banned = dict.fromkeys(range(VOCAB_SIZE, VOCAB_SIZE + model), -math.inf)

    assert generate_on_both(both, [PROMPT], regex="[^!]*", logit_bias=banned, **LONG) < 0.8
    generate_on_both(both, [[*PROMPT, VOCAB_SIZE + model - 1]], repetition_penalty=1.2, **LONG)


@pytest.mark.parametrize("pages", [4, 6, 9])
def test_the_drafter_gives_way_when_memory_is_short(pair, engine, pages):
    both = pair(memory=pages * engine._instance.backend.page_bytes)
    budget = both.engine._instance.loop.budget

    assert generate_on_both(both, [PROMPT], **LONG) < 1  # It needs four pages at its end.
    generate_on_both(both, [random_ids(45, seed) for seed in (1, 2, 3)], **LONG)

    assert (budget.held, budget.used <= budget.limit) == (0, True)


def test_the_drafters_state_is_counted_and_cleared_without_its_wrong_guesses(pair, tiny_model):
    both = pair(draft=tiny_model(seed=1))
    generate_on_both(both, [PROMPT], **LONG)

    own = both.plain.stats().memory_used
    assert len(both.guesses) > 10
    assert own < both.engine.stats().memory_used <= 2 * own
    both.engine.clear()
    assert both.engine.stats().memory_used == 0


def test_the_drafter_reuses_a_prompt_only_in_its_scope(pair):
    both, read = pair(), {}
    for name, scope in [("first", "a"), ("again", "a"), ("other", "b")]:
        both.guesses.clear()
        both.engine.generate(both.engine.context(PROMPT, scope=scope), **LONG)
        read[name] = max(both.guesses)

    assert read["again"] < 10 < len(PROMPT) < min(read["first"], read["other"])


def test_the_disk_tier_gets_only_the_models_state(new_engine, tiny_folder, clock, tmp_path):
    for name, draft in [("with", tiny_folder), ("without", None)]:
        with new_engine(draft=draft, cache_dir=tmp_path / name, speculate=False) as engine:
            steps, _ = clock.watch(engine)
            engine.generate(random_ids(300), **LONG)
            assert (len(steps) < 40) == bool(draft)

    ours, theirs = (
        {p.name for p in tmp_path.glob(f"{n}/*/*.kvblock")} for n in ("with", "without")
    )
    assert ours == theirs != set()


@pytest.mark.parametrize("costs", [COSTLY, CHEAP_ROWS], ids=["costly rows", "cheap rows"])
@pytest.mark.parametrize(
    ("length", "tokens", "count"), [(45, 100, 1), (1500, 100, 1), (300, 4, 1), (45, 60, 3)]
)
def test_a_drafter_that_is_always_wrong_costs_at_most_5_percent(
    pair, tiny_model, clock, costs, length, tokens, count
):
    both, seconds = pair(draft=tiny_model(seed=1), costs=costs), []
    for engine in (both.engine, both.plain):
        began = clock.now
        for call in range(2):
            prompts = [random_ids(length, (call, each)) for each in range(count)]
            engine.generate(prompts, max_tokens=tokens, ignore_eos=True)
        seconds.append(clock.now - began)

    assert seconds[0] <= 1.05 * seconds[1]
    assert both.guesses or tokens < 100


def test_drafts_are_shorter_where_rows_cost_more(pair):
    sizes = []
    for model in [(1000, 10), (500, 150)]:
        both = pair(costs={"model": model})
        assert generate_on_both(both, [PROMPT], **LONG, **SAMPLED) < 0.9
        sizes.append(sum(both.steps[1:]) / len(both.steps[1:]))

    assert sizes[0] > 1.3 * sizes[1]


def test_a_large_batch_and_other_calls_get_no_drafts(pair):
    both = pair()

    assert generate_on_both(both, [random_ids(20, seed) for seed in range(5)], **LONG) == 1
    both.engine.logits(PROMPT)
    both.engine.generate(PROMPT, max_tokens=4, use_cache=False)
    assert not both.guesses


def test_a_drafter_that_fails_only_costs_its_drafts(pair):
    both = pair()
    both.engine._instance.loop.drafter.instance.backend.launch = lambda batch: 1 / 0

    assert generate_on_both(both, [PROMPT], **LONG) == 1
    assert both.engine._instance.loop.budget.held == 0


def test_floats_are_rounded_and_a_quantised_drafter_is_taken_as_it_is(
    pair, new_engine, tiny_folder, tmp_path
):
    quantised = write_quantized(tmp_path, "Q8_0")
    for folder, expected in [(tiny_folder, {"quantize": "int8"}), (quantised, {})]:
        both = pair(folder)
        drafter = both.engine._instance.loop.drafter.instance

        assert drafter.fingerprint.digest == new_engine(folder, **expected).fingerprint
        assert generate_on_both(both, [PROMPT], **LONG) < 0.6
        both.engine.close()
        assert drafter.closed


def test_a_bad_drafter_is_refused_by_name(new_engine, tiny_model, tmp_path):
    other = tiny_model(vocab=VOCAB_SIZE - 8)
    with pytest.raises(kvgrove.ModelError, match=f"{re.escape(repr(str(other)))} has other tokens"):
        new_engine(draft=other)
    with pytest.raises(kvgrove.ModelError, match=r"draft=.*cannot be loaded"):
        new_engine(draft=tmp_path)
    for value in (True, ""):
        with pytest.raises(kvgrove.InvalidRequest, match="draft"):
            new_engine(draft=value)


@pytest.mark.slow
def test_the_transformers_backend_takes_no_drafter(new_engine, tiny_folder):
    with pytest.raises(kvgrove.InvalidRequest, match=r"draft=.*needs the native backend"):
        new_engine(draft=tiny_folder, backend="transformers")


def test_the_flag_reaches_load_and_replicas(engine, tiny_folder, tiny_model, monkeypatch):
    command = ["generate", "A tree", "-m", tiny_folder, "--raw", "--json", "--max-tokens", 9]

    result = run_here([*command, "--draft", tiny_folder])

    assert json.loads(result.out)["logprobs"] == list(
        engine.generate("A tree", max_tokens=9).logprobs
    )
    assert_refused(
        run_here([*command, "--draft", tiny_model(vocab=VOCAB_SIZE - 8)]), "other tokens"
    )
    monkeypatch.chdir(tiny_folder.parent)
    assert with_whole_paths("a/b", {"draft": tiny_folder.name})[1] == {"draft": str(tiny_folder)}
    assert with_whole_paths("a/b", {"draft": "a/c"})[1] == {"draft": "a/c"}
