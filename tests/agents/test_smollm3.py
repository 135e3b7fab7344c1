"""A trained model thinks, calls a tool and uses its result through `/v1/messages`."""

from datetime import date

import pytest

import kvgrove
from tests.support.server import serving, user

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city.", "input_schema": CITY}
REQUEST = {
    "tools": [TOOL],
    "thinking": {"type": "enabled", "budget_tokens": 48},
    "max_tokens": 120,
    "temperature": 0,
}


def test_it_thinks_calls_a_tool_and_uses_the_result():
    question = user("What is the weather in Oslo?")
    engine = kvgrove.load("HuggingFaceTB/SmolLM3-3B", today=date(2026, 1, 31))
    with engine, serving(engine) as server:
        server.http.timeout = 1200
        first = server.post("/v1/messages", messages=question, **REQUEST)
        print(first)
        thought, *_, call = first["content"]
        assert (thought["type"], first["stop_reason"]) == ("thinking", "tool_use")
        assert (call["name"], call["input"]) == ("get_weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Snow, -7 degrees."}
        history = [*question, {"role": "assistant", "content": first["content"]}, *user([result])]
        second = server.post("/v1/messages", messages=history, **REQUEST)
        print(second)

    assert "-7" in second["content"][-1]["text"]
    assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"]
