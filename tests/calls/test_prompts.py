"""What callers give as prompts: padded batches, long batches, huge text and common slips."""

import enum
import io
import sys
import tracemalloc
import warnings

import numpy as np
import pytest

import kvgrove
from kvgrove import frontend
from kvgrove.calls import context
from kvgrove.text import tokenizer
from tests.support.checks import assert_same_bits, assert_same_reply
from tests.support.tiny import random_ids

pytestmark = pytest.mark.filterwarnings("error", "ignore::kvgrove.LowMassWarning")

ROWS = [[50, 51, 52, 53], [60, 61]]
LEFT = {"input_ids": [ROWS[0], [2, 2, 60, 61]], "attention_mask": [[1, 1, 1, 1], [0, 0, 1, 1]]}
RIGHT = {"input_ids": [ROWS[0], [60, 61, 2, 2]], "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]]}
CALLS = {
    "generate": lambda e, *a, **k: [r.logprobs for r in e.generate(*a, max_tokens=2, **k)],
    "stream": lambda e, *a, **k: [j.result().logprobs for j in e.stream(*a, max_tokens=2, **k)],
    "logits": lambda e, *a, **k: [each.tolist() for each in e.logits(*a, **k)],
    "logprobs": lambda e, *a, **k: [each.tolist() for each in e.logprobs(*a, **k)],
    "hidden_states": lambda e, *a, **k: [each.tolist() for each in e.hidden_states(*a, **k)],
    "score": lambda e, *a, **k: [each.logprobs for each in e.score(*a, ["A", "B"], **k)],
}


@pytest.mark.parametrize("call", CALLS)
def test_padding_under_a_mask_is_left_out(engine, call):
    run = CALLS[call]
    ids, mask = map(np.array, RIGHT.values())

    assert run(engine, LEFT) == run(engine, ids, attention_mask=mask) == run(engine, ROWS)


def test_the_output_of_a_transformers_tokenizer_is_a_batch_or_a_prompt(engine, tiny_folder):
    from transformers import AutoTokenizer

    theirs, texts = AutoTokenizer.from_pretrained(tiny_folder), ["the good story", "so"]
    batch = theirs(texts, padding=True, padding_side="left", return_tensors="pt")

    assert_same_bits(engine.logits(batch), engine.logits(texts))
    assert_same_bits(engine.logits(theirs(texts[0])), engine.logits(texts[0]))
    with pytest.warns(UserWarning, match="looks padded"):
        engine.logits(batch.input_ids)


@pytest.mark.parametrize("padded", [LEFT, RIGHT])
def test_a_batch_that_looks_padded_warns(engine, padded):
    with pytest.warns(UserWarning, match="attention_mask") as caught:
        engine.logits(np.array(padded["input_ids"]))
    engine.logits(np.array([[2, 50, 51, 2], [2, 60, 61, 2]]))

    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("prompt", "mask"),
    [([[5, 6]], [[1]]), ([[5, 6]], [[1, 1]] * 2), ([5, 6], [1, 2]), ("so", [1]), ([5], 1)],
)
def test_a_bad_mask_is_refused(engine, prompt, mask):
    with pytest.raises(kvgrove.InvalidRequest, match="attention_mask"):
        engine.logits(prompt, attention_mask=mask)


def test_a_context_in_a_string_warns(engine):
    rubric = engine.context("Rate it. ")
    with pytest.warns(UserWarning, match=r"Join it with \+"):
        _ = f"{rubric}Story"
    with pytest.warns(UserWarning, match=r"Join it with \+"):
        engine.logits(str(rubric) + "Story")


def test_sampling_settings_at_temperature_0_warn_and_change_nothing(engine):
    greedy = engine.generate("a tree", max_tokens=3, top_p=1, top_k=0, seed=1)
    with pytest.warns(UserWarning, match="all samples are equal"):
        replies = engine.sample("a tree", n=3, max_tokens=3)
    with pytest.warns(UserWarning, match="top_p has no effect") as caught:
        replies += [engine.generate("a tree", max_tokens=3, top_p=0.9) for _ in range(3)]
    engine.sample("a tree", n=2, max_tokens=1, temperature=1, top_p=0.9)
    frontend.start_samples(
        engine, "a tree", samples=2, max_tokens=1, top_p=0.9
    )  # As a server does.

    assert [reply.tokens for reply in replies] == [greedy.tokens] * 6
    assert len(greedy.tokens) == 3
    assert len(caught) == 1


def test_an_enum_is_scored_by_its_values(engine):
    mood = enum.Enum("Mood", {"pos": "good", "neg": "bad"})
    scores, spelt = engine.score("it is ", mood), engine.score("it is ", ["good", "bad"])

    assert scores.logprobs == {member: spelt.logprobs[member.value] for member in mood}
    with pytest.warns(UserWarning, match="not text"):
        engine.score("it is ", enum.Enum("Numbered", "pos neg"))


def test_a_loop_of_scores_warns_once(engine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(5):
            engine.score(f"{number}", ["XYZ", f"Z{number}"])

    assert [warning.category for warning in caught] == [kvgrove.LowMassWarning]


HUGE_CALLS = {
    "generate": lambda engine, text: engine.generate(text),
    "batch": lambda engine, text: engine.logprobs(["so", text]),
    "context": lambda engine, text: engine.context(text),
    "added": lambda engine, text: engine.score(engine.context("so") + text + "!", [1, 2]),
    "pin": lambda engine, text: engine.context(text, prefill=False).pin(),
    "option": lambda engine, text: engine.score("so", [text, "no"]),
    "cell": lambda engine, text: list(engine.fill("So {a} {b:1..2}", [{"a": text}])),
    "late cell": lambda engine, text: list(engine.fill("So {b:1..2} {a} {c:1..2}", [{"a": text}])),
    "template": lambda engine, text: list(engine.fill(text + "{b:1..2}", [{}])),
    "subject": lambda engine, text: engine.ask(text, {"q": "So?"}),
    "question": lambda engine, text: engine.ask("so", {"q": text}),
    "instructions": lambda engine, text: engine.ask("so", {"q": "So?"}, instructions=text),
}


@pytest.mark.parametrize("call", HUGE_CALLS)
def test_huge_text_is_refused_without_being_tokenized(new_engine, monkeypatch, call):
    engine, run = new_engine(context_size=256), tokenizer._run

    def run_short(backend, text):
        assert len(text) < 100_000
        return run(backend, text)

    monkeypatch.setattr(tokenizer, "_run", run_short)
    with pytest.raises(kvgrove.ContextOverflow, match="256"):
        HUGE_CALLS[call](engine, "the good story " * 20_000)


def peak_bytes(call, *arguments):
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def narrow(engine, monkeypatch):
    """An engine with a small window, so that a short batch is many windows long."""
    monkeypatch.setattr(context, "_KEPT_TOKENS", 0)
    engine._instance.window = 8
    return engine


@pytest.mark.parametrize("call", ["generate", "score", "logprobs"])
def test_more_prompts_behind_a_long_prefix_add_only_their_results(narrow, call):
    prefix = narrow.context(random_ids(1500)).tokens
    run = {
        "generate": lambda prompts: narrow.generate(prompts, max_tokens=1),
        "score": lambda prompts: narrow.score(prompts, [1, 2]),
        "logprobs": lambda prompts: narrow.logprobs(prompts, last=1),
    }[call]
    prompts = [[*prefix, 50 + n // 100, 50 + n % 100] for n in range(320)]

    assert peak_bytes(run, prompts) - peak_bytes(run, prompts[:20]) < 300 * 4000  # A copy is 12 kB.


def test_options_share_their_prompt(narrow):
    prompt = narrow.context(random_ids(1500))
    assert peak_bytes(narrow.score, prompt, [f"{n:03}AB" for n in range(200)]) < 200 * 4000


def test_a_batch_of_many_windows_equals_each_prompt_alone(narrow):
    prompts = [
        [[*random_ids(9), n], f"so {n}", narrow.context("a") + str(n)][n % 3] for n in range(20)
    ]
    alone = [narrow.generate(each, max_tokens=2, temperature=1, seed=3) for each in prompts]
    replies = narrow.generate(prompts, max_tokens=2, temperature=1, seed=3)
    prompts[3].clear()

    for reply, expected in zip(replies, alone, strict=True):
        assert_same_reply(reply, expected)
        assert reply.context == expected.context


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("call", "count"),
    [
        (lambda e, **k: e.generate(["a", "b", "c"], max_tokens=2, **k), "3/3"),
        (lambda e, **k: e.generate([5, 6, 7], max_tokens=2, ignore_eos=True, **k), "5/5"),
        (lambda e, **k: e.sample("a", n=4, max_tokens=1, temperature=1, **k), "4/4"),
        (lambda e, **k: e.logits(["a", "b"], **k), "2/2"),
        (lambda e, **k: e.logprobs(random_ids(40), window=20, **k), "3/3"),
        (lambda e, **k: e.score(["a", "b"], ["XY", "YX"], **k), "2/2"),
        (lambda e, **k: e.context(random_ids(70), **k), "70/70"),
        (lambda e, **k: list(e.fill("So {a:1..2}", [{}] * 21, calibrate=True, **k)), "21/21"),
        (lambda e, **k: list(e.ask(iter("abc"), {"q": "So?"}, **k)), "3row"),
    ],
)
def test_a_bar_shows_on_a_terminal_when_it_is_asked_for(engine, monkeypatch, call, count):
    def shown(stream, **keywords):
        monkeypatch.setattr(sys, "stderr", stream)
        call(engine, **keywords)
        return stream.getvalue()

    assert count in shown(Terminal(), progress=True).rpartition("\r")[2]
    assert shown(Terminal()) == shown(io.StringIO(), progress=True) == ""


def test_the_facts_about_an_engine(new_engine, tiny_model):
    folder = tiny_model(eos=[2, 0], vocab_padding=8)
    engine = new_engine(folder, context_size=100)

    assert (engine.name, engine.context_size, engine.eos_tokens) == (str(folder), 100, (0, 2))
    assert engine.vocab_size == len(engine.logits("so")) == 456
    assert (engine.layer_count, engine.variant(layers=[0, 1, 1]).layer_count) == (2, 3)
    assert engine.kernels.isidentifier()
