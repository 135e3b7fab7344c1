"""Questions with several answers, a written value or many options, and other kinds of subject."""

import datetime
import enum
import json
import pickle

import pandas as pd
import polars as pl
import pydantic
import pytest

import kvgrove
from kvgrove import Question
from kvgrove.labels import answers
from kvgrove.labels.questions import question_from_json, question_to_json
from kvgrove.labels.wording import each_option, for_a_value
from tests.support.checks import work

pytestmark = [
    pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning"),
    pytest.mark.filterwarnings("ignore:.*an answer did not end"),
]

TEXT = "I was charged twice."
TOPICS = Question("Which topics?", {"billing": "about money", "login": None}, multiple=True)
MANY = Question("Which?", [f"{a} {b}" for a in ("the", "good", "bad", "long") for b in "ABCDEFGH"])


class Line(pydantic.BaseModel):
    what: str


class Invoice(pydantic.BaseModel):
    payer: str = pydantic.Field(description="who pays", alias="payerName")
    total: float | None = None
    due: datetime.date | None = None
    lines: list[Line] = []

    @pydantic.field_validator("payer")
    @classmethod
    def is_known(cls, payer):
        if payer == "Nobody":
            raise ValueError("no such payer")
        return payer


@pytest.fixture
def writes(monkeypatch):
    """`writes(text)` makes the model write that for a value, if the real grammar allows it."""
    prepare, texts = answers._WrittenValue._prepare, []

    def scripted(asker):
        prepare(asker)
        grammars, held = asker._instance.grammars, asker._options.constraint.copy()
        for token in asker._instance.tokenizer.encode(texts[-1]):
            assert held.allowed()[token]
            held.advance(token)
        assert held.satisfied
        exactly = grammars.compile(regex="".join(f"\\x{{{ord(c):x}}}" for c in texts[-1]))
        asker._options = answers.replace(asker._options, constraint=exactly)

    monkeypatch.setattr(answers._WrittenValue, "_prepare", scripted)
    return texts.append


def test_each_of_multiple_options_has_the_probability_of_its_own_yes_or_no(engine):
    row = engine.ask(TEXT, {"topics": TOPICS})
    alone = [engine.ask(TEXT, {"q": text}).scores["q"].probs[True] for text in each_option(TOPICS)]
    frame = kvgrove.to_frame([row], like=pl.DataFrame(), all_probs=True)

    assert row.scores["topics"].probs == dict(zip(TOPICS.options, alone, strict=True))
    assert row.values["topics"] == [o for o, p in row.scores["topics"].probs.items() if p > 0.5]
    assert frame.row(0)[1:] == (
        row.values["topics"],
        max(alone[0], 1 - alone[0]) * max(alone[1], 1 - alone[1]),
        *alone,
    )


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        (str, '" Acme "', "Acme"),
        (str, '""', None),
        (str, "null", None),
        (str, '"null"', None),
        (str, '"Dr. Okafor"', None),  # It stands in the prompt's examples, and not in the text.
        (int, "-12", -12),
        (int, "0", 0),
        (int, "null", None),
        (float, "3", 3.0),
        (float, "1250.5", 1250.5),
    ],
)
def test_a_written_value_has_its_type_or_is_none(engine, writes, kind, written, value):
    writes(f'{{"answer": {written}}}')
    row = engine.ask(TEXT, {"q": Question("What?", kind)})

    assert (row.values["q"], type(row.values["q"])) == (value, type(value))
    assert (row.scores, row.cut) == ({}, ())
    assert kvgrove.to_frame([row], like=pl.DataFrame())["q"].to_list() == [value]


def test_a_pydantic_class_gives_an_instance_and_a_column_for_each_field(engine, writes):
    writes('{"payerName": "Acme", "total": 3, "due": null, "lines": [{"what": "tea"}]}')
    (row,) = engine.ask([TEXT], {"bill": Question("Describe it.", Invoice)})
    cells = kvgrove.to_frame([pickle.loads(pickle.dumps(row))]).iloc[0].to_dict()

    assert row.values["bill"] == Invoice(payerName="Acme", total=3, lines=[Line(what="tea")])
    assert json.loads(cells.pop("bill"))["payer"] == "Acme"
    assert cells == {
        "text": TEXT,
        "bill_payer": "Acme",
        "bill_total": 3.0,
        "bill_due": None,
        "bill_lines": '[{"what": "tea"}]',
    }


def test_the_model_is_shown_the_fields():
    assert for_a_value(Question("Describe it.", Invoice)).splitlines() == [
        "Describe it. Answer in JSON, with these fields:",
        "- payerName (text): who pays",
        "- total (number, optional)",
        "- due (date, optional)",
        "- lines (list of object)",
        "  - what (text)",
    ]


def test_a_schema_that_contains_itself_gives_parsed_json(engine, writes):
    schema = {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    }
    writes('{"next": {"next": null}}')
    row = engine.ask(TEXT, {"q": Question("What?", schema=schema)})

    assert row.values == {"q": {"next": {"next": None}}}


def test_an_answer_that_the_class_refuses_is_a_bad_row(engine, writes):
    writes('{"payerName": "Nobody", "total": null, "due": null}')
    with pytest.raises(kvgrove.InvalidRequest, match=r"(?s)Record 0: .*'bill'.*no such payer"):
        list(engine.ask([TEXT], {"bill": Question("Describe it.", Invoice)}))


def test_an_answer_that_does_not_end_is_none_and_is_named(engine, writes):
    writes(f'{{"answer": {"1" * 40}}}')
    with pytest.warns(UserWarning, match="'q': an answer did not end"):
        row = engine.ask(TEXT, {"q": Question("How many?", int)})

    assert (row.values, row.cut) == ({"q": None}, ("q",))


def test_every_kind_gives_the_same_alone_and_beside_the_others(new_engine):
    questions = {"a": TOPICS, "b": MANY, "c": Question("What?", int), "d": "Good?"}
    engine, texts = new_engine(), [f"{n} the story" for n in range(20)]
    rows, calibrated = (list(engine.ask(texts, questions, calibrate=c)) for c in (False, True))

    for name, question in questions.items():
        alone = new_engine().ask(texts[3], {name: question})
        assert alone.values[name] == rows[3].values[name]
        assert name == "c" or alone.scores[name].logprobs == rows[3].scores[name].logprobs
    is_changed = {n: calibrated[3].scores[n].probs != rows[3].scores[n].probs for n in "abd"}
    assert is_changed == {"a": False, "b": True, "d": True}


def test_many_options_are_listed_once_for_all_rows(engine):
    engine.ask("First.", {"q": MANY})
    with work(engine) as done:
        row = engine.ask(TEXT, {"q": MANY})
    shuffled = engine.ask(TEXT, {"q": Question(MANY.text, MANY.options[::-1])})

    assert "Options:\n- bad A\n- bad B\n" in row.text
    assert done.computed < row.cached_tokens
    assert list(row.scores["q"].probs) == MANY.options
    assert row.scores["q"].logprobs == shuffled.scores["q"].logprobs


@pytest.mark.parametrize("question", ["Good?", MANY, TOPICS, Question("What?", str)])
@pytest.mark.parametrize("as_context", [False, True])
def test_truncate_keeps_the_start_of_a_long_subject(new_engine, question, as_context):
    engine, long = new_engine(context_size=768), "ABC DEF é" * 3000
    subjects = [engine.context(t, prefill=False) if as_context else t for t in (long, TEXT)]
    cut, whole = engine.ask(subjects, {"q": question}, overflow="truncate")

    assert "subject" in cut.cut
    assert "subject" not in whole.cut
    assert long[:100] in cut.text
    assert cut.prompt_tokens > 768 // 4
    assert whole.values == engine.ask(subjects[1], {"q": question}).values
    with pytest.raises(kvgrove.ContextOverflow, match='overflow="truncate"'):
        engine.ask(subjects[0], {"q": question})


def test_a_rows_context_takes_further_questions(engine):
    first = engine.ask(TEXT, {"a": "Good?"}, instructions="Read it.", scope="alice")
    more = engine.ask(first.context, {"b": "Bad?"})
    direct = engine.ask(TEXT, {"b": "Bad?"}, instructions="Read it.")

    assert more.scores["b"].logprobs == direct.scores["b"].logprobs
    assert (more.context, more.cached_tokens) == (first.context, len(first.context))


@pytest.mark.parametrize(
    ("kind", "joint"),
    [
        ("document", "\n\n"),
        ("closed chat", "<|im_start|>user\n"),
        ("open reply", "<|im_end|>\n<|im_start|>user\n"),
    ],
)
def test_questions_go_on_from_a_context_and_reuse_it(engine, kind, joint):
    text, messages = "ABCDEFGHIJ" * 20 + ".", [{"role": "user", "content": "ABCDEFGHIJ" * 20}]
    context = {
        "document": engine.context(text, prefill=False),
        "closed chat": engine.chat(messages, add_generation_prompt=False),
        "open reply": engine.chat(messages) + "I see.",
    }[kind]
    row = engine.ask(engine.context(context), {"q": "Good?"}, instructions="Read it.")
    asked = f"{joint}Read it.\n\nQuestion: Good?<|im_end|>\n<|im_start|>assistant\nThe answer is"

    assert row.cached_tokens == len(context)
    assert engine.explain(context + asked).reason == "hit"
    assert pickle.loads(pickle.dumps(row)).record == context.text
    assert kvgrove.to_frame([row])["text"].tolist() == [context.text]


@pytest.mark.parametrize(
    "question",
    [
        Question("Good?"),
        Question("Good?", {True: "it is", False: None}),
        Question("Stars?", {1: "awful", 2: None}, ordered=True),
        TOPICS,
        *(Question("What?", kind) for kind in (str, int, float)),
    ],
)
def test_a_question_goes_through_json_unchanged(question):
    assert question_from_json(json.loads(json.dumps(question_to_json(question)))) == question


def test_a_class_and_an_enum_go_through_json_as_a_schema_and_as_values():
    mood, bill = enum.Enum("Mood", {"pos": "good", "neg": "bad"}), Question("What?", Invoice)

    assert question_to_json(Question("?", mood))["options"] == ["good", "bad"]
    assert for_a_value(question_from_json(question_to_json(bill))) == for_a_value(bill)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"multiple": True}, "multiple needs options"),
        ({"type": "text", "multiple": True}, "multiple needs options"),
        ({"type": "date"}, '"type" must be'),
        ({"type": "text", "options": ["a", "b"]}, "only one of"),
        ({"schema": "object"}, "schema takes"),
        ({"options": ["a", "b"], "descriptions": ["x"]}, "for each option"),
        ({"text": " ", "type": "int"}, "text must be"),
    ],
)
def test_a_bad_question_of_a_file_is_refused(given, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        question_from_json({"text": "What?"} | given)


def test_the_warning_for_a_plain_string_suggests_the_other_kinds(engine):
    with pytest.warns(kvgrove.LowMassWarning, match="asked as yes or no.*str, int, float"):
        engine.ask(TEXT, {"payer": "Which company pays?"})


EMPTY_THOUGHT = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ '<think>' if enable_thinking is not false else '<think></think>' }}{% endif %}"
)


def test_an_answer_follows_the_empty_thought_that_opens_a_reply(new_engine, tiny_model):
    engine = new_engine(tiny_model(chat_template=EMPTY_THOUGHT))
    row, opening = engine.ask("Hi", {"q": "Good?"}), "[end][assistant]<think></think>"

    assert (
        engine.explain(row.context + f"\n\nQuestion: Good?{opening}The answer is").reason == "hit"
    )
    for start in ("", "It is "):
        chat = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": start + "{a:A|B}"},
        ]
        assert next(engine.fill(chat, [{}])).text[:-1] == f"[user]Hi{opening}{start}"


@pytest.mark.slow
def test_a_real_model_finds_values_and_fields():
    class Order(pydantic.BaseModel):
        company: str
        chairs: int | None = None

    frame = pd.DataFrame({"note": ["Invoice 4471: Acme Ltd pays $1,250.50 for 3 chairs."]})
    questions = {
        "payer": Question("Which company pays?", str),
        "total": Question("How much is paid?", float),
        "order": Question("Describe the order.", Order),
    }
    with kvgrove.load("HuggingFaceTB/SmolLM2-360M-Instruct", memory="200MB") as engine:
        (row,) = engine.ask(frame, questions)

    order = Order(company="Acme Ltd", chairs=3)
    assert row.values == {"payer": "Acme Ltd", "total": 1250.5, "order": order}
