"""The real Codex, Claude Code and OpenCode finish a tool loop against a scripted hybrid.

Install `package.json` in a scratch folder, and name that folder in `AGENTS_JS`. The settings here
are those of docs/agents.md.
"""

import json
import os
from pathlib import Path

import pytest

from tests.agents.qwen import calls, reused_shares, says
from tests.support.server import MODEL

pytestmark = pytest.mark.slow

NOTES = {"one.txt": "The tide is at NOON.", "two.txt": "The port is BREST."}
ANSWER = "Noon, in Brest."
KNOWN_TO_CODEX = "gpt-5.5"  # Codex offers `apply_patch` only to models that it knows.


def program(name):
    return Path(os.environ["AGENTS_JS"], "node_modules", ".bin", name)


def claude_code(run, url, task):
    settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": MODEL}
    settings["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "65536"
    return run(program("claude"), "-p", task, **settings)


def codex(run, url, task, model=MODEL, *flags):
    (run.home / ".codex").mkdir(exist_ok=True)
    (run.home / ".codex" / "config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "kvgrove"\nmodel_context_window = 65536\n'
        f'[model_providers.kvgrove]\nname = "kvgrove"\nbase_url = "{url}/v1"\n'
        "[analytics]\nenabled = false\n"
    )
    return run(program("codex"), "exec", "--skip-git-repo-check", *flags, task)


def opencode(run, url, task):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    settings = {
        "model": f"kvgrove/{MODEL}",
        "provider": {
            "kvgrove": provider | {"models": {MODEL: {"limit": {"context": 65536, "output": 8192}}}}
        },
    }
    (run.project / "opencode.json").write_text(json.dumps(settings))
    return run(program("opencode"), "run", task)


READS = {
    claude_code: lambda path: calls("Read", file_path=path),
    codex: lambda path: calls("exec_command", cmd=f"cat {path}"),
    opencode: lambda path: calls("read", filePath=path),
}


@pytest.mark.parametrize("agent", READS, ids=lambda agent: agent.__name__)
def test_a_loop_finishes_and_reuses_its_turns(agent, serve_hybrid, run_client, turns):
    for name, note in NOTES.items():
        (run_client.project / name).write_text(note)

    def reply_to(prompt):
        done = prompt.count("<|im_start|>assistant") - 1
        if "<tools>" not in prompt or done >= len(NOTES):
            return says(ANSWER)
        return READS[agent](run_client.project / list(NOTES)[done])

    def converse(server, task):
        turns.clear()
        assert ANSWER in agent(run_client, server.url, task * 20)
        loop = [turn for turn in turns if "<tools>" in turn[0]]  # Without requests for a title.
        assert all(note in loop[-1][0] for note in NOTES.values())
        assert len(loop) == 3
        shares = reused_shares(loop)
        assert min(shares) >= 0.95
        prompt, first = loop[0][0], loop[0][1].result()
        opening = len(server.engine.tokenize(prompt.partition("<|im_end|>")[0], False))
        print(f"{first.cached_tokens} of {first.prompt_tokens}, {opening} opening; then {shares}")
        return first.cached_tokens / opening

    with serve_hybrid(reply_to) as server:
        converse(server, "When is the tide? ")
        assert converse(server, "Which port is it? ") >= 0.95
    with serve_hybrid(reply_to) as restarted:
        assert converse(restarted, "Read my notes. ") >= 0.95


def test_codex_applies_a_patch_under_its_grammar(serve_hybrid, run_client, turns):
    patch = "*** Begin Patch\n*** Add File: tide.txt\n+Noon.\n*** End Patch"

    def reply_to(prompt):
        return says(ANSWER) if "tide.txt" in prompt else calls("apply_patch", input=patch)

    with serve_hybrid(reply_to, aliases=[KNOWN_TO_CODEX]) as server:
        flags = ["--sandbox", "workspace-write"]
        assert ANSWER in codex(run_client, server.url, "Note the tide.", KNOWN_TO_CODEX, *flags)

    assert "lark grammar" in turns[0][0]
    assert (run_client.project / "tide.txt").read_text() == "Noon.\n"
    assert min(reused_shares(turns)) >= 0.95
