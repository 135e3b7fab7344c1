import json
from pathlib import Path

import pytest

from kvgrove.state_file.file import read_notes
from tests.support.chats import DATED, TEMPLATES, write_chat_model
from tests.support.commands import assert_refused

LETTERS = ["--regex", "[A-Z]{12}"]  # Each is one token, so a reply is tokenized as it was written.


@pytest.fixture
def chat(run):
    def replies_to(lines, *flags):
        result = run("chat", "--json", "--no-cache-dir", *LETTERS, *flags, stdin=lines.encode())
        assert result.status == 0, result
        return [json.loads(line) for line in result.out.splitlines()]

    return replies_to


def test_each_turn_sees_the_earlier_ones_and_reuses_them(chat, engine):
    first, second = chat("Hi\n\nOne\\\ntwo\n/exit\nUnread\n", "--system", "Be good")
    messages = [
        {"role": "system", "content": "Be good"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": first["text"]},
        {"role": "user", "content": "One\ntwo"},
    ]
    expected = engine.generate(engine.chat(messages), regex=LETTERS[1])

    assert second["logprobs"] == list(expected.logprobs)
    assert second["cached_tokens"] >= first["prompt_tokens"] + len(first["tokens"]) - 1


def test_undo_takes_back_a_turn_and_keeps_the_rest_cached(chat):
    first, _, after = chat("Hi\nWrong\n/undo\nRight\n")

    assert after["logprobs"] == chat("Hi\nRight\n")[1]["logprobs"]
    assert after["cached_tokens"] > first["prompt_tokens"]


def test_regenerate_draws_another_reply_from_the_cache(chat):
    *draws, after = chat("Hi\n/regenerate\n/regenerate\nMore\n", "--seed", 1)

    assert len({draw["text"] for draw in draws}) == 3
    assert [draw["prompt_tokens"] - draw["cached_tokens"] for draw in draws[1:]] == [1, 1]
    assert after["prompt_tokens"] == chat("Hi\nMore\n")[1]["prompt_tokens"]


def test_a_session_goes_on_in_another_run_without_computing_it_again(chat):
    (first,) = chat("Hi\nWrong\n/undo\n", "--session", "talk", "--system", "Be good")[:1]
    (second,) = chat("More\n", "--session", "talk")

    assert second["logprobs"] == chat("Hi\nMore\n", "--system", "Be good")[1]["logprobs"]
    assert second["cached_tokens"] >= first["prompt_tokens"] + len(first["tokens"])


def test_a_session_goes_on_from_its_messages_under_another_model(chat, run, new_engine, tiny_model):
    other = tiny_model(seed=1)
    (first,) = chat("Hi\n", "--session", "talk")

    flags = ["-m", other, "--session", "talk", "--json", "--no-cache-dir", *LETTERS]
    result = run("chat", *flags, stdin=b"More\n")

    engine, texts = new_engine(other), ["Hi", first["text"], "More"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    expected = engine.generate(engine.chat(messages), regex=LETTERS[1])
    assert json.loads(result.out)["logprobs"] == expected.logprobs
    assert "Going on from its messages" in result.err


@pytest.mark.parametrize("config", [{}, {"chat_template": None}], ids=["template", "transcript"])
def test_a_chat_past_its_context_drops_turns_and_says_so(run, tiny_model, config):
    flags = ["-m", tiny_model(**config), "--context-size", 400, "--session", "talk", *LETTERS]

    result = run("chat", "--json", "--no-cache-dir", *flags, stdin=b"Hello there\n" * 30)

    replies = [json.loads(line) for line in result.out.splitlines()]
    assert [reply["finish_reason"] for reply in replies] == ["stop"] * 30
    assert 1 < result.err.count("dropped the oldest") < 15
    assert len(json.loads(read_notes("talk")["messages"])) == 60


def test_a_session_keeps_its_date(chat, tiny_model):
    model = ["-m", tiny_model(chat_template=DATED), "--session", "talk"]

    (first,) = chat("Hi\n", *model, "--today", "2020-02-02")
    (second,) = chat("More\n", *model)

    assert second["cached_tokens"] >= first["prompt_tokens"] + len(first["tokens"])


def test_a_prefix_file_gets_a_fixed_date_unless_one_is_given(run, tiny_model):
    Path("book").write_text("Once upon a time. ")
    flags = ["-m", tiny_model(chat_template=DATED), "--prefix-file", "book", "--max-tokens", 1]

    _, fixed, other = (
        json.loads(run("generate", "Who?", "--json", "--cache-dir", "cache", *flags, *day).out)
        for day in ([], ["--today", "2026-01-01"], ["--today", "1999-01-01"])
    )

    assert fixed["cached_tokens"] == fixed["prompt_tokens"] - 1
    assert other["cached_tokens"] < 5


@pytest.mark.parametrize("command", [["chat"], ["generate", "Hi"]])
@pytest.mark.parametrize(
    ("flags", "written"),
    [
        (["--reasoning-effort", "none"], "False none"),
        (["--reasoning-effort", "low", "--template-kwargs", '{"scope": "x"}'], "True lowx"),
    ],
)
def test_the_template_gets_the_effort_and_its_keywords(run, tiny_model, command, flags, written):
    refusing = "{{ raise_exception(enable_thinking ~ ' ' ~ reasoning_effort ~ scope ~ '.') }}"

    result = run(*command, "-m", tiny_model(chat_template=refusing), *flags, stdin=b"Hi\n")

    assert_refused(result, f"{written}.")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--reasoning-effort", "lots"], "--reasoning-effort"),
        (["--template-kwargs", '{"messages": []}'], "'messages'"),
        (["--reasoning-effort", "low", "--raw"], "--raw turns it off"),
    ],
)
def test_template_flags_that_cannot_be_followed_are_refused(run, flags, cause):
    assert_refused(run("generate", "Hi", *flags), cause)


def test_a_session_that_is_undone_to_its_start_begins_anew(chat):
    (first,) = chat("Hi\n/undo\n", "--session", "talk")
    assert chat("Hi\n", "--session", "talk") == [first]


@pytest.mark.parametrize("fault", ["notes", "empty", "cut", "state", "system"])
def test_a_file_that_is_not_this_session_is_refused_and_kept(chat, run, engine, fault):
    path = Path("talk")
    chat("Hi\n", "--session", path)
    if fault == "state":
        engine.context("Hi").save(path)
    damaged = {"notes": b"My own notes\n", "empty": b"", "cut": path.read_bytes()[:-1]}
    path.write_bytes(content := damaged.get(fault, path.read_bytes()))
    flags = ["--system", "New"] * (fault == "system")

    assert_refused(run("chat", "--session", path, *flags, stdin=b"More\n"), "talk")
    assert path.read_bytes() == content


def test_a_model_without_a_chat_template_continues_a_transcript(chat, engine, tiny_model):
    first, second = chat("Hi\nMore\n", "-m", tiny_model(chat_template=None))
    transcript = f"User: Hi\nAssistant: {first['text']}\nUser: More\nAssistant:"
    assert second["prompt_tokens"] == len(engine.tokenize(transcript))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"/undo", "no reply yet"),
        (b"\xef\xbb\xbf/regenerate\r", "no reply yet"),
        (b"/unod", "/help"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_script_stops_at_its_first_error(run, line, message):
    result = run("chat", stdin=line + b"\nHi\n")
    assert_refused(result, message)
    assert result.out == ""


def test_past_the_context_the_advice_is_for_a_chat(run):
    result = run("chat", "--no-cache-dir", "--context-size", 32, stdin=b"A" * 40)

    assert_refused(result, "shorter message")
    assert "slide" not in result.err


@pytest.mark.parametrize("command", [["chat"], ["generate", "Hi"]])
def test_thinking_is_shown_apart_from_the_answer(run, model_says, tmp_path, command):
    model = write_chat_model(tmp_path, TEMPLATES["xml"])
    model_says("Hm.\n</think>\n\nYes.")

    result = run(*command, "-m", model, "--no-cache-dir", stdin=b"Hi\n" * (command == ["chat"]))

    assert result.out == "Yes.\n"
    assert result.err.startswith("Hm.\n")


def test_thinking_goes_back_into_the_history(run, model_says, tmp_path):
    model = write_chat_model(tmp_path, TEMPLATES["xml"])
    model_says("Hm.\n</think>\n\nYes.")

    result = run("chat", "-m", model, "--no-cache-dir", "--json", stdin=b"Hi\nMore\n")

    first, second = map(json.loads, result.out.splitlines())
    assert first["message"] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert second["cached_tokens"] >= first["prompt_tokens"] + len(first["tokens"])
