import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgrove.errors import InvalidRequest
from kvgrove.labels.templates.parse import Choice, FreeText, Pattern, Value, parse_template


def only_field(text):
    (field,) = parse_template(f"a {text} b").fields()
    return field


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("{x:good|bad}", ("good", "bad")),
        ("{x: New York| New Delhi}", (" New York", " New Delhi")),
        (r"{x:a\|b|c\\|\{d\}|e\f}", ("a|b", "c\\", "{d}", r"e\f")),
        (r"{x:\/usr|/tmp/}", ("/usr", "/tmp/")),
        ("{x:text|image}", ("text", "image")),
        ("{x:10:30|11:00}", ("10:30", "11:00")),
        ("{x:1..5}", range(1, 6)),
        ("{x:-2..2}", range(-2, 3)),
    ],
)
def test_choices_and_ranges(text, options):
    field = only_field(text)
    assert isinstance(field, Choice)
    assert field.options == options


@pytest.mark.parametrize(("text", "limit"), [("{x:text}", 256), ("{x:text(40)}", 40)])
def test_free_text_has_a_limit(text, limit):
    field = only_field(text)
    assert isinstance(field, FreeText)
    assert field.max_tokens == limit


@pytest.mark.parametrize("regex", [r"\d{4}-\d{2}", "a|b", "[/}]+", r"a\/}", r"\d+/\d+", "x{{"])
def test_braces_bars_and_slashes_in_a_regex_are_its_own(regex):
    field = only_field(f"{{x:/{regex}/}}")
    assert isinstance(field, Pattern)
    assert field.regex == regex


def test_doubled_braces_are_braces_also_beside_a_field():
    start, value, middle, slot, end = parse_template('{{"a": {{{a}}}, "b": {b:1..2}}}').parts
    assert (start, middle, end) == ('{"a": {', '}, "b": ', "}")
    assert (type(value), value.name, slot.name) == (Value, "a", "b")


def test_a_slot_used_again_is_no_column():
    template = parse_template("{Full name} {mood:good|bad} {mood} {Full name}")
    assert [column.name for column in template.columns()] == ["Full name"]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("{stars:5..1}", "Write 1..5"),
        ("{stars:1..99999999999}", "at most 10,001"),
        ("{stars:1...5}", "no kind of slot"),
        ("{stars:0.5..1}", "no kind of slot"),
        ("{why:txt}", "no kind of slot"),
        ("{why:text(0)}", "no kind of slot"),
        ("{why:}", "no kind of slot"),
        ('{"json": 1}', "{{ and }}"),
        ("{mood:good||bad}", "empty"),
        ("{mood:good|bad|good}", "'good' is given twice"),
        ("{code:/abc}", "not closed"),
        ("{code://}", "empty"),
        ("{}", "no name"),
        ("{review", "not closed"),
        ("}", "closes no field"),
        ("{first:text}", "taken by {first:a|b} at line 1, column 7"),
        ("{name:text}", "named like the column {name} at line 1, column 1"),
    ],
)
def test_a_bad_template_names_the_field_its_position_and_the_cause(field, cause):
    with pytest.raises(InvalidRequest) as raised:
        parse_template(f"{{name}}{{first:a|b}}\nSay {field}\nmore")
    assert f"{field} at line 2, column 5" in str(raised.value)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        ({"role": "user", "content": "x"}, "list of chat messages"),
        (["x"], "message 1 needs"),
        ([{"role": "user", "content": None}], "message 1 needs"),
        ([{"role": "user", "content": "{a:1..2}"}], "{a:1..2} at message 1, line 1, column 1"),
        (
            [{"role": "assistant", "content": "{a:1..2}"}, {"role": "assistant", "content": ""}],
            "slots belong in the last message",
        ),
    ],
)
def test_what_is_no_template_is_refused(template, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        parse_template(template)


@given(st.text(min_size=1))
def test_any_text_is_literal_once_its_braces_are_doubled(text):
    assert parse_template(text.replace("{", "{{").replace("}", "}}")).parts == (text,)


@given(st.text("{}:|/\\[].1a\n", min_size=1, max_size=30))
def test_any_text_parses_or_is_refused_with_a_position(text):
    try:
        outcome = parse_template(text).parts
    except InvalidRequest as error:
        outcome = re.search(r"at line \d+, column \d+", str(error))
    assert outcome
