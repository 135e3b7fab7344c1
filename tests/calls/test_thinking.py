"""How a reply that thinks is limited and stopped, and the room that a reply gets by default."""

import json

import pytest

import kvgrove
from tests.support.chats import REPLIES, tool
from tests.support.checks import assert_same_reply

GO = [{"role": "user", "content": "Go on."}]
# For each style: what opens the thinking, and what closes it.
TAGS = {
    "tagged": ("<think>\n", "\n</think>\n\n"),
    "xml": ("", "\n</think>\n\n"),
    "gemma": ("<|channel>thought\n", "\n<channel|>"),
    "channels": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "mistral": ("[THINK]", "[/THINK]"),
}
NO_END = {"logit_bias": dict.fromkeys(range(68, 94), 30), "repetition_penalty": 1.01}


@pytest.mark.parametrize("style", TAGS)
@pytest.mark.parametrize("stop", ["END", "\n", "<", "think"])
def test_a_stop_string_counts_only_in_the_answer(chat_engine, model_says, style, stop):
    engine, (opening, closing) = chat_engine(style), TAGS[style]
    model_says(f"{opening}They want {stop} last.{closing}Lisbon.{stop} More.")

    with engine.stream(engine.chat(GO), stop=stop) as job:
        pieces = "".join(job)

    reply = job.result()
    assert reply.message["reasoning_content"] == f"They want {stop} last."
    assert (reply.message["content"], reply.stopped_by, pieces) == ("Lisbon.", stop, reply.text)


def test_a_stop_string_counts_at_once_in_a_reply_that_does_not_think(chat_engine, model_says):
    engine = chat_engine("tagged")
    model_says("<thing> and more")

    assert engine.generate(engine.chat(GO), stop="hi").text == "<t"


@pytest.mark.parametrize("most", [0, 1, 9])
def test_the_thinking_is_closed_at_its_limit_and_the_answer_follows(chat_engine, most):
    engine = chat_engine("xml")
    free = engine.generate(engine.chat(GO), max_tokens=30, **NO_END)

    reply = engine.generate(engine.chat(GO), max_tokens=30, max_thinking_tokens=most, **NO_END)

    closing = engine.tokenize("\n</think>\n\n", add_special_tokens=False)
    assert reply.tokens[: most + len(closing)] == free.tokens[:most] + closing
    assert reply.message["content"]


@pytest.mark.parametrize("most", [3, 17])
def test_drafts_do_not_change_a_reply_whose_thinking_is_closed(chat_engine, most):
    request = {"max_tokens": 40, "max_thinking_tokens": most, "logit_bias": {70: 100}}
    cold, warm = chat_engine("xml"), chat_engine("xml")
    warm.generate(warm.chat(GO), max_tokens=40, logit_bias={70: 100})  # The cache drafts from it.

    expected = cold.generate(cold.chat(GO), use_cache=False, **request)

    assert_same_reply(warm.generate(warm.chat(GO), **request), expected)
    assert "</think>" in expected.text


@pytest.mark.parametrize("style", TAGS)
def test_a_schema_holds_after_thinking_that_was_closed(chat_engine, model_says, style):
    engine = chat_engine(style)
    model_says(TAGS[style][0] + "é<[" * 40)

    for most in (4, 5, 6, 7):
        chat = engine.chat(GO, enable_thinking=True)
        reply = engine.generate(chat, max_thinking_tokens=most, json_schema={"enum": [1, 2]})

        assert 0 < len(reply.message["reasoning_content"]) <= most
        assert reply.parsed in (1, 2)


def test_thinking_within_its_limit_is_left_alone(chat_engine, model_says):
    engine = chat_engine("tagged")
    model_says(REPLIES["tagged"])

    reply = engine.generate(engine.chat(GO, tools=[tool()]), max_thinking_tokens=10)

    assert reply.text == REPLIES["tagged"]


def test_a_limit_on_thinking_needs_a_chat(engine):
    with pytest.raises(kvgrove.InvalidRequest, match=r"engine\.chat"):
        engine.generate("A", max_thinking_tokens=5)


@pytest.mark.filterwarnings("error")
def test_a_chat_and_a_schema_get_room_to_finish(chat_engine, model_says):
    engine, text = chat_engine("tagged"), "X" * 300
    model_says(f"<think>{text}</think>Done.")

    assert engine.generate(engine.chat(GO)).message["content"] == "Done."
    assert engine.generate("A", json_schema={"const": text}).text == json.dumps(text)
    assert len(engine.generate("A", ignore_eos=True).tokens) == 256


def test_a_reply_that_is_cut_without_max_tokens_warns(new_engine, recwarn):
    engine = new_engine(context_size=300)
    engine.generate(engine.chat(GO), max_tokens=3, ignore_eos=True)
    assert not recwarn

    with pytest.warns(UserWarning, match="context_size, which is 300"):
        engine.generate(engine.chat(GO), ignore_eos=True)
    with pytest.warns(UserWarning, match="context_size"):
        engine.stream("A", json_schema={"const": "X" * 400}).result()
    with pytest.warns(UserWarning, match="Give max_tokens"):
        engine.generate("A", regex="X{280}")


def test_an_empty_reply_to_a_bare_prompt_points_to_chat(engine, recwarn):
    ends = {"logit_bias": {2: 100}}
    engine.generate([engine.chat(GO), "<|im_start|>user\nHi", [70, 71]], **ends)
    assert not recwarn

    with pytest.warns(UserWarning, match=r"engine\.chat") as caught:
        assert engine.generate("Name three trees.", **ends).text == ""
    assert caught[0].filename == __file__
