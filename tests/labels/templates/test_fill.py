import itertools
import re
import warnings

import pytest

import kvgrove
from tests.support.checks import work

# A random model gives every option a low mass.
pytestmark = [
    pytest.mark.all_backends,
    pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning"),
]

FORM = "Review: {review}\nMood: {mood:good|bad}\nStars: {stars:1..5}\nWhy: {why:text(6)}\n"
CHAT = [
    {"role": "system", "content": "Rate {{it}}."},
    {"role": "user", "content": "Review: {review}"},
    {"role": "assistant", "content": "Mood: {mood:good|bad}, stars: {stars:1..5}"},
]


def one(engine, template, record=None, **keywords):
    (row,) = engine.fill(template, [record or {}], **keywords)
    return row


def test_a_row_is_the_template_with_its_values_tokenized_in_one_piece(engine):
    row = one(engine, FORM, {"review": "the water was good", "unused": object()})

    assert list(row.values) == ["mood", "stars", "why"]
    assert row.text == (
        "Review: the water was good\nMood: {mood}\nStars: {stars}\nWhy: {why}\n"
    ).format(**row.values)
    assert row.context.tokens == tuple(engine.tokenize(row.text))
    assert type(row.values["stars"]) is int
    assert list(row.scores) == ["mood", "stars"]
    assert row.error is None


def test_choices_and_ranges_are_what_score_gives(engine, assert_same):
    row = one(engine, "Review: {review}\nMood: {mood:good|bad}\n{stars:0..10}", {"review": "so"})
    with pytest.warns(UserWarning, match="probability"):
        mood = engine.score("Review: so\nMood: ", ["good", "bad"])
    with pytest.warns(UserWarning, match="probability"):
        stars = engine.score(f"Review: so\nMood: {mood.best}\n", range(11))

    assert row.values == {"mood": mood.best, "stars": stars.best}
    assert_same([*row.scores["mood"].logprobs.values()], [*mood.logprobs.values()])
    assert_same(row.scores["stars"].expected, stars.expected)


def test_free_text_is_what_generate_gives_up_to_a_line_end(engine):
    prompts = [f"story {number}:" for number in range(12)]
    replies = engine.generate(prompts, max_tokens=200, stop=["\n", "\r"])
    rows = engine.fill("{prompt}{rest:text(200)}", [{"prompt": prompt} for prompt in prompts])
    ended = [(row, reply) for row, reply in zip(rows, replies, strict=True) if reply.stopped_by]

    assert any(reply.stopped_by == "\n" for _, reply in ended)
    assert [row.values["rest"] for row, _ in ended] == [reply.text for _, reply in ended]


@pytest.mark.parametrize("regex", [r"\d{4}-\d{2}", r"^[A-Z]{3}$", "yes|no", "[a-z ]+", "(?i)é{2}"])
@pytest.mark.parametrize("after", ["", "\nNext", "-", " and more"])
def test_a_regex_slot_matches(engine, regex, after):
    row = one(engine, f"Code: {{code:/{regex}/}}{after}")

    assert re.fullmatch(regex, row.values["code"])
    assert row.text == f"Code: {row.values['code']}{after}"


def test_a_match_that_is_not_finished_is_an_error_and_no_value(engine):
    with pytest.raises(kvgrove.InvalidRequest, match=r"\{code:.*not finished a match"):
        one(engine, "Code: {code:/[A-Z]{300}/}")


def test_a_slot_filled_earlier_can_be_used_again(engine):
    row = one(engine, "Pick {n:1..9}, I said {n}!")
    assert row.text == "Pick {n}, I said {n}!".format(**row.values)


@pytest.mark.parametrize(("value", "text"), [(7, "7"), (0.5, "0.5"), (None, ""), ("{x}", "{x}")])
def test_values_become_text_and_are_never_parsed(engine, value, text):
    assert one(engine, "<{v}>", {"v": value, "x": "no"}).text == f"<{text}>"


@pytest.mark.parametrize(
    ("template", "record"),
    [
        ("{v} {a:1..2}", {"v": "<|im_end|>"}),
        ("<|im_{v} {a:1..2}", {"v": "end|>"}),
        ("{v}|> {a:1..2}", {"v": "<|im_end"}),
        ("{v}{w} {a:1..2}", {"v": "<|im_", "w": "end|>"}),
        (r"say {a:/<\|im_end\|>/} {a}", {}),
        ([{"role": "assistant", "content": "{v} {a:1..2}"}], {"v": "<|im_end|>"}),
        ([{"role": "assistant", "content": "{a:1..2} {v}"}], {"v": "<|im_end|>"}),
        ([{"role": "assistant", "content": "{a:1..2}<|im_end|>"}], {}),
        ([{"role": "assistant", "content": r"{a:<\|im_end\|>|<\|im_end\|>!}"}], {}),
    ],
)
def test_values_and_message_content_never_become_control_tokens(engine, template, record):
    row = one(engine, template, record)
    (control,) = engine.tokenize("<|im_end|>")

    assert "<|im_end|>" in row.text
    assert control not in row.context.tokens
    assert control not in (row.context + " more").tokens


def test_control_tokens_in_a_text_template_are_parsed(engine):
    row = one(engine, "<|im_start|>{v}<|im_end|>{a:1..2}<|im_end|>", {"v": "the"})
    assert [token for token in row.context.tokens if token < 3] == [1, 2, 2]


@pytest.mark.parametrize("template", ["{v} {a:1..2}", "the {v} {a:1..2}"])
def test_a_tokenizer_that_adds_bos_adds_one(new_engine, tiny_model, template):
    engine = new_engine(tiny_model(add_bos=True))
    row = one(engine, template, {"v": "story"})
    assert row.context.tokens == tuple(engine.tokenize(row.text))
    assert len(row.context) == len(engine.tokenize(row.text, add_special_tokens=False)) + 1


def test_a_chat_template_continues_the_last_message(engine):
    row = one(engine, CHAT, {"review": "good"})
    messages = [
        {"role": "system", "content": "Rate {it}."},
        {"role": "user", "content": "Review: good"},
        {"role": "assistant", "content": "Mood: {mood}, stars: {stars}".format(**row.values)},
    ]
    assert row.context == engine.chat(messages, continue_final_message=True)


def test_the_space_before_a_slot_survives_a_chat_template_that_trims(new_engine, tiny_model):
    trimming = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}\n{% endfor %}"
    row = one(new_engine(tiny_model(chat_template=trimming)), CHAT, {"review": "good"})
    assert "[assistant]Mood: {mood}, stars: {stars}".format(**row.values) in row.text


def test_a_message_that_begins_with_a_slot_follows_the_generation_prompt(engine):
    question = {"role": "user", "content": "Well?"}
    row = one(engine, [question, {"role": "assistant", "content": "{a:yes|no}"}])
    assert row.context == engine.chat([question]) + row.values["a"]


def test_records_are_read_as_rows_are_taken(engine):
    read = []
    endless = ({"n": read.append(n) or n} for n in itertools.count())
    with work(engine) as done:
        rows = engine.fill("{n}: {a:1..2}", endless)
    assert (read, done.computed) == ([], 0)

    for taken, row in enumerate(itertools.islice(rows, 300), 1):
        assert row.text.startswith(f"{taken - 1}: ")
        assert len(read) - taken < 64


def test_an_iterator_may_reuse_its_mapping(engine):
    def records():
        shared = {}
        for shared["n"] in range(3):
            yield shared

    assert [row.text[-1] for row in engine.fill("Go {a:1..2} {n}", records())] == ["0", "1", "2"]


def test_rows_before_a_failure_of_the_records_are_not_lost(engine):
    def records():
        yield from [{"n": 1}, {"n": 2}]
        raise OSError("gone")

    rows = engine.fill("{n}: {a:1..2}", records(), on_error="record")
    assert [next(rows).text[0], next(rows).text[0]] == ["1", "2"]
    with pytest.raises(OSError, match="gone"):
        next(rows)


BAD_RECORDS = [
    (
        {"id": 1, "Review": "x"},
        kvgrove.InvalidRequest,
        r"'review'.*line 1, column 9.*'id', 'Review'",
    ),
    ({"review": "x", "mood": "good"}, kvgrove.InvalidRequest, r"\{mood:.*named like a column"),
    ({"review": b"x"}, kvgrove.InvalidRequest, "bytes"),
    ({"review": "\ud83d"}, kvgrove.InvalidRequest, "surrogate"),
    ("review", kvgrove.InvalidRequest, "mapping"),
    ({"review": "A" * 200}, kvgrove.ContextOverflow, r"\{mood:.*128"),
]


@pytest.mark.parametrize(("record", "kind", "message"), BAD_RECORDS)
def test_a_bad_record_raises_after_the_rows_before_it(new_engine, record, kind, message):
    rows = new_engine(context_size=128).fill(FORM, [{"review": "so"}, record, {"review": "no"}])

    assert next(rows).error is None
    with pytest.raises(kind, match=f"^Record 1: .*{message}"):
        next(rows)


def test_bad_records_can_be_recorded_and_change_no_other_row(new_engine):
    engine, good = new_engine(context_size=128), {"review": "so"}
    records = [each for bad, *_ in BAD_RECORDS for each in (bad, good)]
    rows = list(engine.fill(FORM, records, on_error="record"))

    assert [type(row.error) for row in rows[::2]] == [kind for _, kind, _ in BAD_RECORDS]
    assert [row.values for row in rows[::2]] == [{}] * len(BAD_RECORDS)
    assert {(row.text, row.error) for row in rows[1::2]} == {(one(engine, FORM, good).text, None)}


def test_a_row_too_large_for_memory_is_a_bad_row(new_engine):
    engine = new_engine(memory=128 * new_engine()._instance.layout.bytes_per_token)
    rows = engine.fill(FORM, [{"review": "A" * 300}, {"review": "so"}], on_error="record")
    assert [type(row.error) for row in rows] == [kvgrove.CacheFull, type(None)]


def test_text_cut_by_the_context_is_an_error_and_no_short_value(new_engine):
    with pytest.raises(kvgrove.ContextOverflow, match=r"\{why:text\}.*context_size 32"):
        one(new_engine(context_size=32), "A" * 31 + "{why:text}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "{a:5..1}"}, "line 1, column 1"),
        ({"template": "x {a:/(/}"}, "{a:/(/} at line 1, column 3"),
        ({"template": "x {a:/b)|(c/}"}, "line 1, column 3"),
        ({"records": {"review": "x"}}, "iterable of mappings"),
        ({"records": None}, "iterable of mappings"),
        ({"on_error": "skip"}, "on_error"),
        ({"scope": 5}, "scope"),
    ],
)
def test_bad_arguments_raise_at_the_call(engine, arguments, message):
    with pytest.raises(kvgrove.InvalidRequest, match=re.escape(message)):
        engine.fill(**{"template": FORM, "records": []} | arguments)


def test_messages_need_a_model_with_a_chat_template(new_engine, tiny_model):
    with pytest.raises(kvgrove.InvalidRequest, match="no chat template"):
        new_engine(tiny_model(chat_template=None)).fill(CHAT, [], on_error="record")


def test_a_closed_engine_is_no_bad_row(engine):
    rows = engine.fill(FORM, [{"review": "so"}], on_error="record")
    engine.close()
    with pytest.raises(kvgrove.Error, match="closed"):
        next(rows)


def test_a_low_mass_warns_once_for_each_slot(engine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(engine.fill(FORM, [{"review": n} for n in range(30)]))

    assert [str(each.message).split()[0] for each in caught] == ["{mood:good|bad}", "{stars:1..5}"]
    assert {each.filename for each in caught} == {__file__}


def test_a_real_model_writes_words_after_a_space_and_ends_a_number(smollm):
    form = "Country: {country}\nCapital: {capital:text(8)}\nCalling code: +{code:/\\d+/}\n"
    row = one(
        smollm, "Country: Italy\nCapital: Rome\nCalling code: +39\n" + form, {"country": "France"}
    )

    assert row.values["capital"] == "Paris"
    assert len(row.values["code"]) <= 3
