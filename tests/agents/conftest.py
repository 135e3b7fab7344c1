"""What the tests of real clients share: a network with only loopback, and a scripted hybrid."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import kvgrove
from kvgrove.server import jobs
from tests.support import chats
from tests.support.families import write_family
from tests.support.network import only_loopback
from tests.support.server import serving

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A real one, so that prompts have real lengths.
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A tiny model of Qwen3.5's family, with that family's real chat template."""
    folder = tmp_path_factory.mktemp("hybrid")
    definition = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text("utf-8"))
    size, like = len(definition["model"]["vocab"]), definition["added_tokens"][0]
    definition["added_tokens"] += [
        like | {"id": size + number, "content": tag, "special": False}
        for number, tag in enumerate(TAGS)
    ]
    sizes = {"vocab_size": size + len(TAGS), "max_position_embeddings": 131_072}
    write_family(folder, "qwen3_5_text", **sizes, eos_token_id=2)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    templates = Path(os.environ["LLAMA_CPP_SOURCE"], "models", "templates")
    shutil.copy(templates / "Qwen3.5-4B.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture
def run_client(tmp_path):
    """Runs a client's program with an empty environment and a scratch home. Returns its output.

    Clients call out, so the test that asks for this runs in a network that has only loopback.
    """
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()

    def run(*command, **environment):
        environment = {"HOME": str(home), "PATH": "/usr/bin:/bin"} | QUIET | environment
        done = subprocess.run(
            list(map(str, command)),
            env=environment,
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    run.home, run.project = home, project
    with only_loopback():
        yield run


@pytest.fixture
def turns(monkeypatch):
    """Each prompt that a server starts, as its text and its job."""
    started, start = [], jobs.start_samples

    def watched(engine, prompt, **keywords):
        [job] = start(engine, prompt, **keywords)
        started.append((prompt.text, job))
        return [job]

    monkeypatch.setattr(jobs, "start_samples", watched)
    return started


@pytest.fixture
def serve_hybrid(hybrid_folder, run_client, monkeypatch, tmp_path):
    """`with serve_hybrid(reply_to):` serves the hybrid, which answers `reply_to(prompt)`."""

    @contextlib.contextmanager
    def serve(reply_to, **settings):
        with monkeypatch.context() as patch:
            chats.script(patch, reply_to)
            engine = kvgrove.load(hybrid_folder, threads=1, cache_dir=tmp_path / "cache")
            with engine, serving(engine, **settings) as server:
                yield server

    return serve
