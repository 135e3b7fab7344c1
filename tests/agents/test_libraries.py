"""Agent libraries finish a tool loop against the server, with their default settings.

They pin their own versions of our test dependencies, so they live in another environment:
install `requirements.txt` there, and name its Python in `AGENTS_PYTHON`. For the AI SDK, install
`package.json` in a scratch folder, and name that folder in `AGENTS_JS`.
"""

import json
import os
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from tests.agents import qwen
from tests.support import chats
from tests.support.server import MODEL, serving

pytestmark = pytest.mark.slow

REPORT = {"city": "Oslo", "celsius": -7}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def reply_to(prompt):
    """What a sensible model would write: look the weather up, and then report it."""
    reporter = re.search(r'"name": "(final_result|(?:Partial)?Report|Checked)"', prompt)
    if "get_weather" in prompt and "Snow, -7" not in prompt:
        answer = call("get_weather", {"city": "Oslo"})
    else:
        answer = call(reporter[1], REPORT) if reporter else json.dumps(REPORT)
    return f"<think>\nHm.\n</think>\n\n{answer}"


def results_of(library, run_client, server):
    if library == "ai_sdk":
        (run_client.project / "node_modules").symlink_to(
            Path(os.environ["AGENTS_JS"], "node_modules")
        )
        command = ["node", shutil.copy(Path(__file__).with_name("ai_sdk.mjs"), run_client.project)]
    else:
        command = [os.environ["AGENTS_PYTHON"], Path(__file__).with_name("clients.py"), library]
    lines = run_client(*command, f"{server.url}/v1", MODEL).splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"way"')]


@pytest.mark.parametrize(
    ("library", "ways"),
    [("agents_sdk", 6), ("pydantic_ai", 6), ("langchain", 4), ("instructor", 2)],
)
def test_a_tool_loop_finishes(chat_engine, monkeypatch, run_client, turns, library, ways):
    chats.script(monkeypatch, reply_to)
    with serving(chat_engine("tagged")) as server:
        results = results_of(library, run_client, server)

    assert len(results) == ways
    for result in results:
        answer = result["answer"] if "typed" in result["way"] else json.loads(result["answer"])
        assert answer == REPORT, result
        assert result["asked"] == ([] if result["way"] == "streamed typed" else ["Oslo"]), result
    seconds = [(first, second) for first, second in pairwise(turns) if "|>tool\n" in second[0]]
    assert len(seconds) == sum(bool(result["asked"]) for result in results)
    for (_, first), (prompt, second) in seconds:
        before = first.result()
        # A library that does not send the thinking back loses the reply, but not the prompt.
        kept = len(before.tokens) - 1 if "Hm." in prompt else 0
        assert second.result().cached_tokens >= before.prompt_tokens + kept


@pytest.mark.parametrize(("library", "ways"), [("anthropic", 3), ("ai_sdk", 6)])
def test_a_loop_on_a_hybrid_reuses_its_first_turn(serve_hybrid, run_client, turns, library, ways):
    def reply_to(prompt):
        if "Snow, -7" in prompt:
            return qwen.says("Snow.")
        # The number keeps one way's loop from hitting another's.
        return f"{len(turns)}. " + qwen.calls("get_weather", city="Oslo")

    with serve_hybrid(reply_to) as server:
        results = results_of(library, run_client, server)

    assert [(result["asked"], result["answer"]) for result in results] == [
        (["Oslo"], "Snow.")
    ] * ways
    shares = [qwen.reused_shares(turns[at : at + 2])[0] for at in range(0, len(turns), 2)]
    print(dict(zip([result["way"] for result in results], shares, strict=True)))
    assert min(shares) >= 0.95
