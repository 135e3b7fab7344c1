"""Questions about a text: what is asked, what is reused, and what is refused."""

import copy
import datetime
import enum
import math
import pickle
import shutil
import warnings

import numpy as np
import pytest

import kvgrove
from kvgrove import Question
from kvgrove.chat import render
from kvgrove.labels.wording import wordings
from tests.support.checks import assert_same_bits, work
from tests.support.tiny import VOCAB_SIZE, write_tiny
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

TEXT = "I was charged twice."
QUESTIONS = {
    "refund": "Does the customer ask for money back?",
    "team": Question("Which team should handle it?", ["billing", "technical", "shipping"]),
    "tone": Question("What is its tone?", {"calm": "polite, no demands", "angry": None}),
    "urgency": Question("How urgent is it, from 1 to 5?", range(1, 6)),
}
SHORT = {"good": "Good?", "kind": Question("Kind?", ["a", "b"])}


def numbers(row, name):
    return [*row.scores[name].logprobs.values(), row.scores[name].mass]


def test_answers_are_the_options_as_given(engine):
    row = engine.ask(TEXT, QUESTIONS)

    assert [list(scores.probs) for scores in row.scores.values()] == [
        [True, False],
        ["billing", "technical", "shipping"],
        ["calm", "angry"],
        [1, 2, 3, 4, 5],
    ]
    assert row.values == {name: scores.best for name, scores in row.scores.items()}
    assert [type(value) for value in row.values.values()] == [bool, str, str, int]
    assert [s.expected is not None for s in row.scores.values()] == [False, False, False, True]
    assert (row.record, row.cut, row.error) == (TEXT, (), None)


def test_scores_are_the_mean_over_the_orders_of_what_score_gives(engine):
    question = Question("Which?", ["the", "story", "water"])
    row = engine.ask(TEXT, {"q": question}, instructions="Read it.")
    orders = []
    for wording in wordings(question):
        content = f"Read it.\n\nText: {TEXT}\n\nQuestion: {wording}"
        chat = [{"role": "user", "content": content}, {"role": "assistant", "content": "Answer:"}]
        spelt = [f" {word}" for each in question.options for word in (each, each.title())]
        scores = engine.score(engine.chat(chat, continue_final_message=True), spelt)
        orders.append(np.exp([*scores.logprobs.values()]).reshape(3, 2).sum(axis=1))

    assert len(orders) == 3
    expected = [*np.log(orders).mean(axis=0), np.mean(np.sum(orders, axis=1))]
    assert numbers(row, "q") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("question", "orders"),
    [
        (Question("Is it?"), 1),
        (Question("Is it?", {True: "it is", False: None}), 2),
        (Question("Which?", ["a", "b", "c", "d"]), 4),
        (Question("Which?", ["low", "high"], ordered=True), 1),
        (Question("How much?", [0.5, 2, 1]), 1),
        (Question("Which?", [f"kind {n}" for n in range(77)]), 6),
    ],
)
def test_options_are_rotated_unless_their_order_has_a_meaning(question, orders):
    assert len(set(wordings(question))) == orders


def test_the_order_in_which_options_are_given_has_no_effect(engine):
    one, other = (engine.ask(TEXT, {"q": Question("Which?", list(o))}) for o in ("abc", "bac"))
    assert one.scores["q"].probs == other.scores["q"].probs


def test_an_answer_has_equal_bits_alone_beside_others_and_in_any_batch(new_engine):
    engine, texts = new_engine(), [f"{n} " + "the story " * n for n in range(12)]
    with work(engine) as done:
        batch = list(engine.ask(texts, QUESTIONS))
    backwards = new_engine(chunk_size=7).ask(texts[5], dict(reversed(QUESTIONS.items())))

    assert done.cached > done.computed
    for name, question in QUESTIONS.items():
        alone = new_engine().ask(texts[5], {name: question})
        assert_same_bits(numbers(batch[5], name), numbers(alone, name))
        assert_same_bits(numbers(backwards, name), numbers(alone, name))


def test_three_questions_compute_a_long_text_once_and_little_more(
    new_engine, smollm_folder, tmp_path
):
    """A tiny model with a real tokenizer and chat template, whose tokens are what counts."""
    write_tiny(tmp_path, vocab_padding=49152 - VOCAB_SIZE)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, tmp_path)
    engine = new_engine(tmp_path)
    text = "The parcel came late and it was" + " very" * 692 + " wet"
    with work(engine) as done:
        row = engine.ask(text, {name: QUESTIONS[name] for name in ("refund", "team", "tone")})

    assert len(engine.tokenize(text)) == 700
    assert row.prompt_tokens < done.computed <= 700 + 250


def test_a_row_ends_after_the_subject_and_counts_that_part(engine):
    cold, warm = (engine.ask(TEXT, SHORT, instructions="Read it.") for _ in range(2))
    other = engine.ask("Another.", SHORT, instructions="Read it.")

    assert cold.text == f"<|im_start|>user\nRead it.\n\nText: {TEXT}"
    assert cold.context.tokens == tuple(engine.tokenize(cold.text))
    assert (cold.prompt_tokens, cold.cached_tokens) == (len(cold.context), 0)
    assert warm.cached_tokens == warm.prompt_tokens
    assert len(engine.tokenize("<|im_start|>user\nRead it.\n\n")) <= other.cached_tokens
    assert engine.ask(TEXT, SHORT, instructions="Read it.", scope="alice").cached_tokens == 0


@pytest.mark.parametrize(
    ("record", "columns", "seen"),
    [
        ({"id": 7, "text": "Hi"}, None, "id: 7\ntext: Hi"),
        ({"id": 7, "text": "Hi"}, ["text"], "Hi"),
        ({"id": 7, "text": "Hi"}, "text", "Hi"),
        ({"id": math.nan, "text": "Hi"}, ["text", "id"], "text: Hi\nid: "),
    ],
)
def test_of_a_record_the_model_sees_the_columns(engine, record, columns, seen):
    row = engine.ask(record, SHORT, columns=columns)
    assert (row.text, row.record) == (f"<|im_start|>user\nText: {seen}", record)


def test_nothing_that_the_caller_wrote_becomes_a_control_token(engine, monkeypatch):
    end, submitted, submit = "<|im_end|>", [], engine._instance.submit
    monkeypatch.setattr(engine._instance, "submit", lambda w, *a: submitted.extend(w) or submit(w))
    engine.ask({end: end, "b": 1}, {"q": Question(end, {end: end, "b": None})}, instructions=end)

    assert max(work.tokens.count(*engine.tokenize(end)) for work in submitted) == 1


def test_thinking_is_off(new_engine, tiny_model):
    template = (
        "{{ 'ponder ' if enable_thinking is not false }}{% for m in messages %}"
        "[{{ m.role }}]{{ m.content | trim }}{% endfor %}"
        "{{ '[assistant]<think>' if add_generation_prompt }}"
    )
    engine = new_engine(tiny_model(chat_template=template))
    row = engine.ask("Hi", {"q": "Good?"})

    assert row.text == "[user]Text: Hi"
    asked = row.context + "\n\nQuestion: Good?[assistant]The answer is"
    assert engine.explain(asked).reason == "hit"


def test_an_answer_has_equal_bits_on_two_days_unless_today_is_given(
    new_engine, tiny_model, monkeypatch
):
    folder = tiny_model(chat_template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    rows = []
    for day in (datetime.datetime(2027, 3, 4), datetime.datetime(2027, 3, 5)):
        clock = type("Clock", (datetime.datetime,), {"now": classmethod(lambda _, day=day: day)})
        monkeypatch.setattr(render, "datetime", clock)
        engine = new_engine(folder)
        assert engine.chat([{"role": "user", "content": "Hi"}]).text.startswith(f"{day:%d %b}")
        rows.append(engine.ask(TEXT, SHORT))
    dated = new_engine(folder, today=datetime.date(2030, 6, 7)).ask(TEXT, SHORT)

    assert_same_bits(numbers(rows[0], "good"), numbers(rows[1], "good"))
    assert dated.text.startswith("07 Jun 2030")
    assert numbers(dated, "good") != numbers(rows[0], "good")


def test_a_model_without_a_chat_template_is_asked_in_plain_text(new_engine, tiny_model):
    engine = new_engine(tiny_model(chat_template=None, add_bos=True))
    row = engine.ask("Hi", {"q": "Good?"})

    assert row.context.tokens == tuple(engine.tokenize("Text: Hi"))
    assert engine.explain("Text: Hi\n\nQuestion: Good?\nThe answer is").reason == "hit"


def test_an_enum_is_asked_by_its_values(engine):
    mood = enum.Enum("Mood", {"pos": "good", "neg": "bad"})
    given, spelt = (engine.ask(TEXT, {"q": Question("?", o)}) for o in (mood, ["good", "bad"]))

    assert list(given.scores["q"].probs) == [mood.pos, mood.neg]
    assert numbers(given, "q") == numbers(spelt, "q")


def test_a_row_is_pickled_without_its_context_and_copied_with_it(engine):
    row = engine.ask({"text": TEXT}, SHORT)
    back = pickle.loads(pickle.dumps(row))

    assert (back, back.record) == (row, row.record)
    assert copy.copy(row).context is copy.deepcopy(row).context is row.context
    with pytest.raises(kvgrove.Error, match="pickled"):
        _ = back.context


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Which?", []), "options is empty"),
        (("Which?", ["a", "a"]), "'a' is given twice"),
        (("Which?", [1, "1"]), "read the same"),
        (("Which?", ["a", "a "]), "read the same"),
        (("Which?", ["a", " "]), "empty"),
        (("Which?", "ab"), "a list"),
        (("Which?", {"a": 5}), "description of 'a'"),
        (("Which?", range(10**12)), "at most"),
        (("",), "text"),
        ((None, ["a", "b"]), "text"),
    ],
)
def test_a_bad_question_is_refused(arguments, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        Question(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"questions": {}}, "questions must be"),
        ({"questions": "Good?"}, "questions must be"),
        ({"questions": {"q": ["a", "b"]}}, "'q' must be a str or a Question"),
        ({"questions": {"text": "Good?"}}, "'text' is named like a column"),
        ({"columns": ["Text"]}, "no column 'Text'. The columns are: 'text'"),
        ({"columns": []}, "columns must be"),
        ({"subject": "Hi", "columns": ["text"]}, "is a text"),
        ({"subject": b"Hi"}, "subject must be"),
        ({"subject": {}}, "no columns"),
        ({"subject": [{"other": 1}, {"text": 1}], "columns": ["text"]}, "Record 0: .*no column"),
        ({"subject": [5]}, "Record 0: A subject must be"),
        ({"instructions": ["a"]}, "instructions"),
        ({"on_error": "skip"}, "on_error"),
        ({"calibrate": True}, "at least 20"),
        ({"scope": 1}, "scope"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(engine, arguments, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        list(engine.ask(**{"subject": {"text": "Hi"}, "questions": SHORT} | arguments))
    assert engine.stats().computed_tokens == 0


def test_a_row_that_is_too_long_follows_on_error(new_engine):
    engine, texts = new_engine(context_size=128), ["Hi", "A" * 110, "Ho"]
    rows = list(engine.ask(texts, SHORT, on_error="record"))

    assert [type(row.error) for row in rows] == [type(None), kvgrove.ContextOverflow, type(None)]
    assert engine.ask(texts[1], SHORT, on_error="record").values == rows[1].values == {}
    with pytest.raises(kvgrove.ContextOverflow, match=r"^Record 1: .*'good'.*128"):
        list(engine.ask(texts, SHORT))
    with pytest.raises(kvgrove.ContextOverflow, match="question 'long'"):
        engine.ask([], {"long": "A" * 200})


def test_a_loop_of_questions_warns_once(engine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for text in "abc":
            engine.ask(text, {"q": Question("Which?", ["XYZ", "ZYX"])})

    assert [(w.category, w.filename) for w in caught] == [(kvgrove.LowMassWarning, __file__)]


def test_a_real_model_takes_up_the_options(smollm):
    topic = Question("What is this about?", ["football", "cooking"])
    texts = ["The striker scored twice in the cup final.", "Fry the onions, then add the rice."]
    rows = list(smollm.ask(texts, {"topic": topic, "food": "Is this about food?"}))

    assert rows[0].scores["topic"].probs["football"] > rows[1].scores["topic"].probs["football"]
    assert min(scores.mass for row in rows for scores in row.scores.values()) > 0.2


@pytest.mark.parametrize("option", [math.nan, math.inf])
def test_an_option_must_be_finite(option):
    with pytest.raises(kvgrove.InvalidRequest, match=f"option {option} is not a finite number"):
        Question("Stars?", [option, 2, 3])
