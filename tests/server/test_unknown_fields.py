"""A field that a route does not know is ignored, unless it was meant to change the answer."""

import pytest

from kvgrove.server import unknown
from tests.support.server import refusal, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    CHAT: {"messages": user("a"), "max_tokens": 3},
    RESPONSES: {"input": "a", "max_output_tokens": 3},
    MESSAGES: {"messages": user("a"), "max_tokens": 3},
}


@pytest.fixture(autouse=True)
def _nothing_logged_yet():
    unknown._log_once.cache_clear()


def test_an_unknown_field_changes_nothing_and_is_logged_once_without_its_value(server, caplog):
    names = ["client_metadata", "cache_prompt", "keep_alive", "context_management", "line\nend"]
    more = dict.fromkeys([*names, "prompt_cache_key", "service_tier"], "SECRET")

    for path, body in BODIES.items():
        plain, padded = (server.post(path, **body, temperature=0, **f) for f in ({}, more))
        assert plain.get("choices") == padded.get("choices")
        assert "SECRET" not in str(padded)

    assert len(caplog.messages) == len(names)
    assert all(repr(name) in line for name, line in zip(names, caplog.messages, strict=True))
    assert "SECRET" not in caplog.text


def test_unknown_fields_inside_a_message_are_ignored(server):
    hints = {"prompt_cache_breakpoint": {"mode": "explicit"}, "novel": 1, "images": []}
    for path, key, kind in [(CHAT, "messages", "text"), (RESPONSES, "input", "input_text")]:
        given = [user([{"type": kind, "text": "a", **hints}])[0] | hints]
        plain, padded = (server.post(path, **BODIES[path] | f) for f in ({}, {key: given}))
        assert next(iter(plain["usage"].values())) == next(iter(padded["usage"].values()))


@pytest.mark.parametrize("path", BODIES)
def test_what_would_change_the_answer_is_refused(server, path):
    settings = ["grammar", "guided_json", "guided_new", "structured_outputs", "min_tokens"]
    misspelt = ["temprature", "Temperature", "topP", "top-p", "straem"]
    for name in [*settings, "stop_token_ids", *misspelt]:
        error = server.send(path, **BODIES[path], **{name: 0}).json()["error"]
        assert f"'{name}'" in error["message"]
        assert ("Did you mean" in error["message"]) == (name in misspelt)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (RESPONSES, {"max_tokens": 3}, "max_tokens"),
        (CHAT, {"max_output_tokens": 3}, "max_output_tokens"),
        (CHAT, {"messages": [{"role": "user", "contnet": "a"}]}, "messages[0].contnet"),
        (CHAT, {"messages": [{"role": "assistant", "refusal": "No."}]}, "messages[0].refusal"),
        (CHAT, {"messages": user([{"type": "chart", "text": "a"}])}, "messages[0].content[0].type"),
    ],
)
def test_another_routes_setting_and_unknown_content_are_refused(server, path, fields, param):
    assert refusal(server.send(path, **BODIES[path] | fields), 400)["param"] == param


def test_our_own_routes_refuse_any_unknown_field(server):
    nested = [user("a")[0] | {"novel": 1}]
    assert refusal(server.send("/tokenize", prompt="a", novel=1), 400)["param"] == "novel"
    error = refusal(server.send("/v1/cache/explain", messages=nested), 400)
    assert error["param"] == "messages[0].novel"


def test_very_many_unknown_fields_are_refused(server):
    fields = {f"field_{number}": 1 for number in range(5000)}
    assert "over 100" in refusal(server.send(CHAT, **BODIES[CHAT], **fields), 400)["message"]
