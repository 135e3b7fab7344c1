"""`/v1/messages`, on one server and behind replicas. `tests/agents` runs Anthropic's own client."""

import json
from functools import partial

import pytest

from tests.support.chats import OSLO, REPLIES, WEATHER
from tests.support.server import STORY, user

PATH = "/v1/messages"
TOOL = {"name": "weather", "description": "Looks outside.", "input_schema": WEATHER}
CALL = REPLIES["tagged"].partition("\n\n")[2]
BILLING = "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={};"


def text(words, **more):
    return {"type": "text", "text": words, **more}


def streamed(server, **body):
    """The message that a stream adds up to, and the names of its events."""
    answer = server.send(PATH, **body, stream=True)
    named = [each.split("\n") for each in answer.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    message = events[0]["message"]
    for event in events:
        if event["type"] == "content_block_start":
            assert event["index"] == len(message["content"])
            message["content"].append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block, [_, (key, value)] = message["content"][event["index"]], event["delta"].items()
            block |= {"input": json.loads(value)} if "json" in key else {key: block[key] + value}
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": event["usage"]}
    return message, [event["type"] for event in events if event["type"] != "ping"]


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"type", "error"}
    assert response.json()["error"].keys() - {"details"} == {"type", "message"}
    return response.json()["error"]


def test_a_message_is_the_librarys_reply(server, engine):
    turns = [{"role": "system", "content": "be good"}, *user(STORY)]
    expected = engine.generate(engine.chat(turns), max_tokens=8)
    request = {"model": "claude-any", "system": "be good", "messages": user([text(STORY)])}

    cold, warm = (server.post(PATH, **request, max_tokens=8, temperature=0) for _ in range(2))

    assert cold["content"] == warm["content"] == [text(expected.text)]
    assert (cold["stop_reason"], cold["usage"]["output_tokens"]) == ("max_tokens", 8)
    counts = [
        (m["usage"]["input_tokens"], m["usage"]["cache_read_input_tokens"]) for m in (cold, warm)
    ]
    assert counts == [(expected.prompt_tokens, 0), (1, expected.prompt_tokens - 1)]
    assert server.post(f"{PATH}/count_tokens", **request) == {
        "input_tokens": expected.prompt_tokens
    }


def test_a_tool_loop_whole_and_streamed(tool_server, model_says):
    request = {"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]}
    lima = CALL.replace("Oslo", "Lima")
    prompts = model_says(f"<think>\nHm.\n</think>\n\nI look.{CALL}\n{lima}")

    first = tool_server.post(PATH, **request, messages=user("a"))
    again, events = streamed(tool_server, **request, messages=user("a"))

    thought, said, one, two = first["content"]
    assert (thought["thinking"], said["text"], one["input"]) == ("Hm.", "I look.", OSLO)
    assert (again["content"], again["stop_reason"]) == (first["content"], "tool_use")
    assert again["usage"]["input_tokens"] == 1
    assert events.count("content_block_start") == events.count("content_block_stop") == 4
    assert events[-3:] == ["content_block_stop", "message_delta", "message_stop"]

    results = [
        {"type": "tool_result", "tool_use_id": one["id"], "content": [text("WET")]},
        {"type": "tool_result", "tool_use_id": two["id"], "content": "DOWN", "is_error": True},
        text("HURRY", cache_control={"type": "ephemeral"}),
    ]
    model_says("Rain.")
    turns = [*user("a"), {"role": "assistant", "content": first["content"]}, *user(results)]
    second = tool_server.post(PATH, **request, messages=turns)

    assert (second["content"], second["stop_reason"]) == ([text("Rain.")], "end_turn")
    assert second["usage"]["cache_read_input_tokens"] >= sum(first["usage"].values())
    assert prompts[-1].index("WET") < prompts[-1].index("Error: DOWN") < prompts[-1].index("HURRY")


def test_only_the_billing_line_is_dropped(tool_server, model_says):
    prompts = model_says("Yes.")
    turns = [*user("a"), {"role": "system", "content": [text("LATER")]}]

    for system in (
        [text(BILLING.format(1)), text("RULES")],
        BILLING.format(2) + "\nRULES",
        "RULES",
    ):
        tool_server.post(PATH, system=system, messages=turns)

    assert len(set(prompts)) == 1
    assert prompts[0].index("RULES") < prompts[0].index("LATER")


def test_tool_choice_and_a_withdrawn_tool(tool_server, model_says):
    send = partial(tool_server.post, PATH, tools=[TOOL], messages=user("a"))
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    model_says(f"{CALL}\n{CALL}")

    def kinds(**fields):
        return [block["type"] for block in send(**fields)["content"]]

    assert kinds() == ["tool_use"] * 2
    assert kinds(tool_choice={"type": "auto", "disable_parallel_tool_use": True}) == ["tool_use"]
    assert kinds(tool_choice={"type": "any"}) == ["tool_use"]
    assert kinds(tool_choice={"type": "tool", "name": "weather"}) == ["tool_use"]
    assert kinds(tool_choice={"type": "none"}) == ["text"]
    assert kinds(messages=[*user("a"), {"role": "system", "content": [removal]}]) == ["text"]


def test_stops_a_format_and_a_begun_reply(tool_server, model_says):
    send = partial(tool_server.post, PATH, messages=user("a"))
    prompts = model_says("[18] END more")

    stopped = send(stop_sequences=["END"])
    fitted = send(output_config={"format": {"type": "json_schema", "schema": {"enum": [[17]]}}})
    send(messages=[*user("a"), {"role": "assistant", "content": "BEGUN"}])

    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "END")
    assert (stopped["content"], fitted["content"]) == ([text("[18] ")], [text("[17]")])
    assert prompts[-1].endswith("BEGUN")


@pytest.mark.parametrize(
    ("defaults", "fields", "told"),
    [
        ({}, {"thinking": {"type": "adaptive"}}, "[] []"),
        (
            {},
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            "[none] [False]",
        ),
        ({}, {"output_config": {"effort": "low"}}, "[low] [True]"),
        ({"reasoning_effort": "none", "enable_thinking": False}, {}, "[none] [False]"),
        (
            {"reasoning_effort": "none", "enable_thinking": False},
            {"thinking": {"type": "enabled"}},
            "[] [True]",
        ),
    ],
)
def test_the_template_is_told_of_thinking(
    either_server, chat_engine, model_says, defaults, fields, told
):
    template = "[{{ reasoning_effort }}] [{{ enable_thinking }}] {{ messages[0].content }}:"
    server = either_server(lambda: chat_engine(template), template_keywords=defaults)
    prompts = model_says("Yes.")

    server.post(PATH, messages=user("a"), **fields)

    assert prompts == [f"{told} a:"]


def test_errors_have_anthropics_shape(either_server, new_engine):
    server = either_server(new_engine, keys=["k"])

    def send(key="k", **fields):
        body = {"messages": user("a"), "max_tokens": 1} | fields
        return server.http.post(f"{PATH}?beta=true", json=body, headers={"x-api-key": key})

    image = {"type": "image", "source": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    assert send().is_success
    assert error_of(send("wrong"), 401)["type"] == "authentication_error"
    assert error_of(send(model="other"), 404)["type"] == "not_found_error"
    assert error_of(send(messages=user("A" * 9000)), 400)["message"].startswith(
        "prompt is too long"
    )
    for block, words in ((image, "an image"), (result, "an image"), ({"type": "chart"}, "chart")):
        assert words in error_of(send(messages=user([block])), 400)["message"]
    lost = error_of(send(thread={"type": "continue", "previous_message_id": "a"}), 404)
    assert lost["details"] == {"error_code": "thread_not_found"}
    assert send(thread={"type": "create"}).is_success
    assert "bash" in error_of(send(tools=[{"type": "bash_20250124"}]), 400)["message"]
    assert (
        server.post(f"{PATH}/count_tokens", "k", messages=user("A" * 9000))["input_tokens"] > 9000
    )


def test_thinking_ends_at_its_budget(tool_server, model_says):
    model_says(f"<think>\n{'A' * 200}\n</think>\n\nYes.")
    thinking = {"type": "enabled", "budget_tokens": 10}

    answer = tool_server.post(PATH, messages=user("a"), thinking=thinking, max_tokens=30)

    assert 5 < len(answer["content"][0]["thinking"]) <= 10
