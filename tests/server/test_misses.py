"""The log line for a turn that misses most of its conversation."""

import pytest

from tests.support.chats import TEMPLATES, tool
from tests.support.server import STORY, user

SYSTEM = {"role": "system", "content": "SECRET rules"}
FIRST = [SYSTEM, *user("SECRET " + STORY * 8)]
SECOND = [*FIRST, {"role": "assistant", "content": "SECRET reply"}, *user("SECRET again")]


@pytest.fixture
def turns(new_server, chat_engine, caplog):
    """Sends `FIRST` and then a request with the given fields. Returns the lines that are logged."""

    def send(template=TEMPLATES["tagged"], between=lambda engine: None, **fields):
        server = new_server(chat_engine(template))
        server.post("/v1/chat/completions", messages=FIRST, max_tokens=1)
        between(server.engine)
        server.post("/v1/chat/completions", **{"messages": SECOND, "max_tokens": 1} | fields)
        assert "SECRET" not in caplog.text
        return caplog.messages

    return send


def test_a_turn_that_hits_logs_nothing(turns):
    assert turns() == []


def test_another_conversation_logs_nothing(turns):
    assert turns(messages=[SYSTEM, *user("B" * 400), *SECOND[2:]]) == []


def test_a_changed_message_is_named(turns):
    [line] = turns(messages=[SYSTEM | {"content": "SECRET time"}, *SECOND[1:]])
    assert "at message 0 (system). The client changed, added or removed message 0." in line


def test_changed_tools_are_named(turns):
    [line] = turns(tools=[tool()])
    assert "changed the tools" in line


def test_an_eviction_is_named(turns):
    [line] = turns(between=lambda engine: engine.clear())
    assert "evicted" in line
    assert "--memory" in line


def test_a_template_that_rewrites_the_history_is_named(turns):
    template = "{% for m in messages %}{{ '!' * (loop.revindex == 3) }}{{ m.content }};{% endfor %}"
    [line] = turns(template)
    assert "at message 1 (user)" in line
    assert "template" in line


def test_another_question_in_place_of_the_last_one_logs_nothing(new_server, caplog):
    server, examples = new_server(), [*user("a"), {"role": "assistant", "content": "b"}]
    for letter in "AB":
        server.post("/v1/chat/completions", messages=[*examples, *user(letter * 400)], max_tokens=1)
    assert caplog.messages == []
