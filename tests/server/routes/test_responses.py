"""`/v1/responses`, through the official client."""

import itertools
import json
import re
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chats import OSLO, REPLIES, TEMPLATES, WEATHER
from tests.support.server import MODEL, STORY, refusal, user

GREEDY = {"model": MODEL, "temperature": 0, "max_output_tokens": 8}
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER}


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]


def test_a_response_is_the_librarys_reply(server, engine):
    turns = [{"role": "system", "content": "be good"}, *user(STORY)]
    expected = engine.generate(engine.chat(turns), max_tokens=8)

    answer = server.post("/v1/responses", input=STORY, instructions="be good", **GREEDY)

    response = Response.model_validate(answer)
    assert response.output_text == expected.text
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        expected.prompt_tokens,
        8,
    )


def test_a_chained_response_is_the_whole_conversation_and_reuses_it(client):
    first = client.responses.create(input=STORY, **GREEDY)

    chained = client.responses.create(input="and then?", previous_response_id=first.id, **GREEDY)
    part = {"type": "input_text", "text": "and then?"}
    resent = client.responses.create(input=[*user(STORY), *first.output, *user([part])], **GREEDY)

    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    assert resent.usage.input_tokens_details.cached_tokens == chained.usage.input_tokens - 1
    assert (resent.output_text, chained.previous_response_id) == (chained.output_text, first.id)


def test_instructions_are_not_carried_over(client):
    first = client.responses.create(input="a", instructions=STORY * 3, **GREEDY)
    second = client.responses.create(input="b", previous_response_id=first.id, **GREEDY)
    assert second.usage.input_tokens < first.usage.input_tokens


def test_a_stream_has_openais_events_and_adds_up(client):
    whole = client.responses.create(input=STORY, **GREEDY)

    events = list(client.responses.create(input=STORY, stream=True, **GREEDY))

    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert all(adapter.validate_python(event.to_dict()) for event in events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [*dict.fromkeys(event.type.removeprefix("response.") for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]
    assert "".join(getattr(event, "delta", "") for event in events) == whole.output_text
    last = events[-1].response
    assert last.usage.input_tokens_details.cached_tokens == last.usage.input_tokens - 1
    assert client.responses.retrieve(last.id) == last


def test_a_schema_gives_an_object_that_the_client_parses(client):
    request = {"model": MODEL, "input": STORY, "text_format": Verdict, "temperature": 0}
    whole = client.responses.parse(**request)
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()

    assert whole.status == "completed"
    assert isinstance(whole.output_parsed, Verdict)
    assert streamed.output_parsed == whole.output_parsed


def test_a_response_that_is_deleted_or_not_stored_is_not_found(client):
    deleted = client.responses.create(input="a", **GREEDY)
    client.responses.delete(deleted.id)
    for response in (deleted, client.responses.create(input="a", store=False, **GREEDY)):
        with pytest.raises(openai.NotFoundError) as caught:
            client.responses.create(input="b", previous_response_id=response.id, **GREEDY)
        assert caught.value.param == "previous_response_id"


def test_the_store_drops_the_least_recently_used(new_server):
    server = new_server(stored_bytes=4500)  # Room for two.
    first, second = (server.post("/v1/responses", input="a", **GREEDY)["id"] for _ in range(2))
    server.http.get(f"/v1/responses/{first}")

    third = server.post("/v1/responses", input="a", **GREEDY)["id"]

    found = [server.http.get(f"/v1/responses/{one}").status_code for one in (first, second, third)]
    assert found == [200, 404, 200]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "local_shell"}]}, "tools"),
        ({"tools": [{"type": "functon", "name": "f"}]}, "tools"),
        ({"input": [{"type": "compaction"}]}, "input[0]"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"input": user([{"type": "input_file"}])}, "input[0].content[0].type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    assert refusal(server.send("/v1/responses", **{"input": "a"} | fields), 400)["param"] == param


def items_of(response):
    """The output without the ids, which are drawn at random."""
    hidden = {"id": True, "parsed_arguments": True, "content": {"__all__": {"parsed"}}}
    return [item.model_dump(exclude=hidden, exclude_none=True) for item in response.output]


def test_a_tool_loop_with_thinking_whole_and_streamed(new_server, chat_engine, model_says):
    responses = new_server(chat_engine("tagged")).openai().responses
    function = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}
    request = {"model": MODEL, "tools": [function]}
    model_says(REPLIES["tagged"].replace("<tool_call>", "I look.<tool_call>"))

    first = responses.create(**request, input="a")
    with responses.stream(**request, input="a") as stream:
        events = list(stream)
        streamed = stream.get_final_response()

    thought, message, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "I look.")
    assert (call.name, json.loads(call.arguments)) == ("weather", OSLO)
    assert 3 < first.usage.output_tokens_details.reasoning_tokens < 10
    assert items_of(streamed) == items_of(first)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [
        kind for kind, _ in itertools.groupby(e.type.removeprefix("response.") for e in events)
    ]
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]

    model_says("Rain.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    resent = responses.create(**request, input=[*user("a"), thought, message, call, result])
    stored = responses.create(**request, input=[result], previous_response_id=first.id)
    assert resent.output_text == "Rain."
    assert resent.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens
    assert stored.usage.input_tokens_details.cached_tokens == resent.usage.input_tokens - 1


def test_a_forced_call_that_is_cut_off_is_incomplete_and_no_call(client):
    function = {"type": "function", "name": "weather", "parameters": WEATHER}
    request = {"model": MODEL, "input": "a", "tools": [function], "temperature": 0}
    request["tool_choice"] = {"type": "function", "name": "weather"}

    whole = client.responses.create(**request)
    cut = client.responses.create(**request, max_output_tokens=whole.usage.output_tokens - 1)

    assert (whole.status, [item.type for item in whole.output]) == ("completed", ["function_call"])
    assert (cut.status, [item.type for item in cut.output]) == ("incomplete", ["message"])


@pytest.mark.parametrize("resend", [False, True])
def test_a_long_conversation_is_charged_once_for_each_of_its_turns(new_server, chat_engine, resend):
    server = new_server(
        chat_engine("{{ messages[-1].content[:9] }}{{ messages }}"), stored_bytes=60_000
    )
    say = partial(server.post, "/v1/responses", max_output_tokens=1, instructions="A" * 2000)
    other, last, turns = say(input="a")["id"], {"id": None, "output": []}, []

    for number in range(20):
        turns += [*last["output"], *user(f"{number} the " * 30)]
        given = (
            {"input": turns}
            if resend
            else {"input": turns[-1:], "previous_response_id": last["id"]}
        )
        last = say(**given)

    assert server.http.get(f"/v1/responses/{other}").status_code == 200


def test_a_conversation_outlives_its_first_response_and_all_room_comes_back(new_server):
    server = new_server(stored_bytes=50_000)
    say = partial(server.post, "/v1/responses", **GREEDY)
    first = say(input=STORY)["id"]
    second = say(input="b", previous_response_id=first)["id"]
    before = say(input="c", previous_response_id=second, store=False)

    server.http.delete(f"/v1/responses/{first}")
    after = say(input="c", previous_response_id=second, store=False)
    server.http.delete(f"/v1/responses/{second}")

    assert after["usage"]["input_tokens"] == before["usage"]["input_tokens"]
    assert server.service.tenants[None].responses._room == 50_000


def test_an_item_reference_stands_for_its_item(tool_server, model_says):
    ask = partial(tool_server.post, "/v1/responses", tools=[FUNCTION])
    model_says(REPLIES["tagged"])
    output = ask(input="a")["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "wet"}
    whole = ask(input=[*user("a"), *output, result])["usage"]["input_tokens"]
    references = [{"type": "item_reference", "id": output[0]["id"]}, {"id": output[1]["id"]}]

    usage = ask(input=[*user("a"), *references, result])["usage"]

    assert usage["input_tokens"] == usage["input_tokens_details"]["cached_tokens"] + 1 == whole
    for wrong in ("rs_1", output[0]["id"][:-1] + "9"):
        error = refusal(tool_server.send("/v1/responses", input=[{"id": wrong}]), 404)
        assert wrong in error["message"]


def test_a_call_in_a_namespace_comes_back_with_it(tool_server, model_says):
    responses = tool_server.openai().responses
    space = {"type": "namespace", "name": "mcp__sky", "description": "ABOVE", "tools": [FUNCTION]}
    request = {"model": MODEL, "tools": [FUNCTION, space, {"type": "web_search"}]}
    prompts = model_says(REPLIES["tagged"].replace("weather", "mcp__sky__weather"))

    first = responses.create(**request, input="a")
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    second = responses.create(**request, input=[*user("a"), *first.output, result])

    assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp__sky", "weather", OSLO)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens
    assert "ABOVE" in prompts[0]
    assert "web_search" not in prompts[0]


def test_a_custom_tool_takes_raw_text(tool_server, model_says):
    responses = tool_server.openai().responses
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "ADD " /[a-z]{4}/ "\\n"'}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    opening = [{"type": "additional_tools", "role": "developer", "tools": [patch]}, *user("a")]
    call = {"name": "patch", "arguments": {"input": "ADD tree\n"}}
    prompts = model_says(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")

    *events, done = responses.create(model=MODEL, input=opening, stream=True)
    [item] = done.response.output
    output = [{"type": "input_text", "text": "Added."}]
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": output}
    second = responses.create(model=MODEL, input=[*opening, item, result])

    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", "ADD tree\n")
    assert [e.delta for e in events if e.type.endswith("call_input.delta")] == [item.input]
    assert second.usage.input_tokens_details.cached_tokens >= done.response.usage.total_tokens
    assert "/[a-z]{4}/" in prompts[0]
    assert "Added." in prompts[1]
    model_says(f"<tool_call>\n{json.dumps(call).replace('ADD', 'CUT')}\n</tool_call>")
    [held] = responses.create(model=MODEL, input=opening, parallel_tool_calls=False).output
    assert re.fullmatch(r"ADD [a-z]+\n", held.input)


def test_hundreds_of_tools_are_offered_up_to_the_limit(either_server, chat_engine, model_says):
    only_names = TEMPLATES["tagged"].replace(
        "tools | tojson", "tools | map(attribute='function.name') | join"
    )
    tool_server = either_server(lambda: chat_engine(only_names))
    tools = [{"type": "function", "name": f"f{number}"} for number in range(1025)]
    space = {"type": "namespace", "name": "s", "tools": tools[:300]}
    model_says('<tool_call>\n{"name": "s__f299", "arguments": {}}\n</tool_call>')

    [call] = tool_server.post("/v1/responses", input="a", tools=[space])["output"]

    assert (call["namespace"], call["name"]) == ("s", "f299")
    error = refusal(tool_server.send("/v1/responses", input="a", tools=tools), 400)
    assert "1,024" in error["message"]


def test_truncation_drops_the_oldest_turns_but_not_the_instructions(
    either_server, new_engine, model_says
):
    server = either_server(lambda: new_engine(context_size=400))
    pairs = ([*user(f"Q{n}" + "A" * 40), {"role": "assistant", "content": "B"}] for n in range(20))
    request = {"instructions": "RULES", "input": [*itertools.chain(*pairs), *user("LAST")]}
    prompts = model_says("Yes.")

    assert (
        refusal(server.send("/v1/responses", **request), 400)["code"] == "context_length_exceeded"
    )
    assert server.post("/v1/responses", **request, truncation="auto")["status"] == "completed"
    assert [word in prompts[-1] for word in ("RULES", "Q0", "Q19", "LAST")] == [
        True,
        False,
        True,
        True,
    ]
