"""`Job.parts`: a reply's thinking, content and calls, as they arrive."""

import asyncio
from itertools import groupby

import pytest

from tests.support.chats import REPLIES, tool

ASK = [{"role": "user", "content": "Go."}]


def joined(parts):
    runs = ((kind, list(run)) for kind, run in groupby(parts, lambda part: part.kind))
    return [
        (kind, [part.call for part in run] if run[0].call else "".join(part.text for part in run))
        for kind, run in runs
    ]


@pytest.mark.parametrize("long_text", [1, 2000])
def test_the_parts_come_in_order_and_add_up_to_the_message(
    chat_engine, model_says, monkeypatch, long_text
):
    monkeypatch.setattr("kvgrove.calls.job._LONG_TEXT", long_text)
    engine = chat_engine("tagged")
    model_says(REPLIES["tagged"].replace("<tool_call>", "Let me see.\n<tool_call>"))
    job = engine.stream(engine.chat(ASK, tools=[tool()]))

    async def read():
        return [part async for part in job.parts()]

    parts, awaited = list(job.parts()), asyncio.run(read())

    calls = job.result().message["tool_calls"]
    expected = [("thinking", "Hm."), ("content", "Let me see."), ("tool_call", calls)]
    assert joined(parts) == joined(awaited) == expected
    assert len(parts) > len(expected)


def test_a_call_that_is_cut_short_comes_as_content_at_the_end(chat_engine, model_says):
    engine = chat_engine("tagged")
    model_says('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    job = engine.stream(engine.chat(ASK, tools=[tool()]), max_tokens=8)

    assert joined(job.parts()) == [("content", job.result().text)]


def test_after_a_prompt_that_is_no_chat_all_is_content(chat_engine):
    job = chat_engine("tagged").stream("<think>\nOnce", max_tokens=6, ignore_eos=True)

    assert next(job.parts()).kind == "content"
    assert joined(job.parts()) == [("content", job.result().text)]
