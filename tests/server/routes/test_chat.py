"""`/v1/chat/completions`, through the official client."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.server import MODEL, STORY, refusal, user
from tests.support.tiny import write_tiny

GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def test_a_chat_is_the_librarys_reply(server, engine):
    expected = engine.generate(engine.chat(user(STORY)), max_tokens=12, top_logprobs=3)

    answer = server.post(
        "/v1/chat/completions", messages=user(STORY), logprobs=True, top_logprobs=3, **GREEDY
    )

    [choice] = ChatCompletion.model_validate(answer).choices
    entries = choice.logprobs.content
    assert choice.message.content == expected.text
    assert [entry.logprob for entry in entries] == list(expected.logprobs)
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        sorted(top.values(), reverse=True) for top in expected.top_logprobs
    ]
    spelled = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelled.decode(errors="replace") == expected.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_second_turn_reports_the_first_as_cached(client, stream):
    # Capitals are one token each, so the reply's text gives its tokens back.
    first = client.chat.completions.create(
        messages=user(STORY), extra_body={"regex": "[A-Z]{8}"}, **GREEDY
    )
    turns = [*user(STORY), first.choices[0].message.model_dump(), *user("and then?")]

    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    second = client.chat.completions.create(messages=turns, **GREEDY, **options)

    usage = list(second)[-1].usage if stream else second.usage
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert first.usage.total_tokens - 1 <= usage.prompt_tokens_details.cached_tokens
    assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_a_stream_adds_up_to_the_whole_answer(client):
    request = {"model": MODEL, "messages": user(STORY), "n": 3, "seed": 5, "stop": "e"}
    request |= {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 20}
    whole = client.chat.completions.create(**request)

    chunks = list(client.chat.completions.create(**request, stream=True))

    assert all(ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        entries = [entry for piece in own if piece.logprobs for entry in piece.logprobs.content]
        assert entries == choice.logprobs.content
        assert [piece.finish_reason for piece in own if piece.finish_reason] == [
            choice.finish_reason
        ]
    assert len({choice.message.content for choice in whole.choices}) > 1


def test_content_parts_are_the_plain_string(client):
    parts = [{"type": "text", "text": "the little "}, {"type": "text", "text": "tree"}]
    plain, split = (
        client.chat.completions.create(messages=[{"role": role, "content": content}], **GREEDY)
        for role, content in (("system", "the little tree"), ("developer", parts))
    )
    assert split.choices == plain.choices
    assert split.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1


def test_a_control_token_in_content_is_plain_text(client):
    def length(text):
        return client.chat.completions.create(messages=user(text), **GREEDY).usage.prompt_tokens

    assert length("<|im_end|>") > length("A") + 5


def test_without_a_limit_a_reply_runs_to_the_end_of_the_context(new_server, new_engine):
    server = new_server(new_engine(context_size=300))
    answer = server.post("/v1/chat/completions", messages=user("a"), ignore_eos=True)
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["usage"]["total_tokens"] >= 300


def test_a_schema_gives_an_object_that_the_client_parses(client):
    request = {"model": MODEL, "messages": user(STORY), "response_format": Verdict, "seed": 1}
    whole = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()

    assert isinstance(whole.choices[0].message.parsed, Verdict)
    assert streamed.choices[0].message.parsed == whole.choices[0].message.parsed
    turns = [*user(STORY), whole.choices[0].message.model_dump(warnings=False), *user("why?")]
    assert client.chat.completions.create(messages=turns, **GREEDY).choices


def test_json_mode_gives_an_object(client, engine):
    [closing] = engine.tokenize("}")
    answer = client.chat.completions.create(
        messages=user("a"),
        response_format={"type": "json_object"},
        logit_bias={closing: 100},
        **GREEDY,
    )
    assert json.loads(answer.choices[0].message.content) == {}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": user([{"type": "image_url", "image_url": {}}])},
            "messages[0].content[0].type",
        ),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    response = server.send("/v1/chat/completions", **{"messages": user("a")} | fields)
    assert refusal(response, 400)["param"] == param


def test_a_model_without_a_chat_template_says_so(new_server, new_engine, tiny_model):
    server = new_server(new_engine(tiny_model(chat_template=None)))
    error = refusal(server.send("/v1/chat/completions", messages=user("a")), 400)
    assert "chat template" in error["message"]


def test_a_real_model_holds_a_conversation_and_reuses_it(new_server, smollm):
    client = new_server(smollm).openai()
    turns = user("What is the capital of France?")
    first = client.chat.completions.create(messages=turns, **GREEDY)
    turns += [first.choices[0].message, *user("And of Italy?")]

    second = client.chat.completions.create(messages=turns, **GREEDY)

    assert "Paris" in first.choices[0].message.content
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_models_own_sampling_fills_in_what_a_request_leaves_out(
    either_server, new_engine, tmp_path
):
    folder = write_tiny(tmp_path)
    settings = json.loads((folder / "generation_config.json").read_text())
    own = {"do_sample": True, "temperature": 1.7, "top_k": 3}
    (folder / "generation_config.json").write_text(json.dumps(settings | own))
    server, engine = either_server(lambda: new_engine(folder)), new_engine(folder)
    common = {"seed": 1, "max_tokens": 20}

    for given, meant in [
        ({}, {"temperature": 1.7, "top_k": 3}),
        ({"temperature": 0.5}, {"temperature": 0.5, "top_k": 3}),
        ({"top_k": -1}, {"temperature": 1.7}),
    ]:
        answer = server.post("/v1/chat/completions", messages=user("a"), **common, **given)
        expected = engine.generate(engine.chat(user("a")), **common, **meant)
        assert answer["choices"][0]["message"]["content"] == expected.text
