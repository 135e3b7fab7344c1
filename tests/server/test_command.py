"""`kvgrove serve` as a process."""

import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from kvgrove.cli import main
from tests.support.server import ENDLESS, server_process, user
from tests.support.tiny import random_ids


def test_sigterm_lets_a_reply_finish_and_flushes_the_disk_tier(tiny_folder, tmp_path, new_engine):
    prompt = random_ids(200)
    request = {"prompt": prompt, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    flags = ["-m", tiny_folder, "--threads", 1, "--cache-dir", tmp_path, "--alias", "other"]

    with (
        server_process(*flags) as (process, url),
        httpx.Client(trust_env=False, timeout=120) as http,
    ):
        with http.stream(
            "POST", f"{url}/v1/completions", json=request | {"model": "other"}
        ) as answer:
            lines = answer.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            *_, last, done = filter(None, lines)
        assert process.wait(60) == 0
        assert process.stderr.read() == ""

    assert url.startswith("http://127.0.0.1:")
    assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
    assert new_engine(cache_dir=tmp_path).generate(prompt, max_tokens=1).cached_tokens >= 192


def test_a_busy_port_is_reported_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "-m", "./missing", "--port", str(taken.getsockname()[1])]) == 2
    assert "--port" in capsys.readouterr().err


def test_an_open_address_is_refused_before_anything_listens(capsys, monkeypatch):
    monkeypatch.delattr("kvgrove.server.run.listen")
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert "--api-key" in capsys.readouterr().err


def test_a_second_ctrl_c_ends_the_requests_and_the_log_quotes_no_prompt(tiny_folder):
    with (
        server_process("-m", tiny_folder, "--threads", 1) as (process, url),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        http.post(
            "/v1/fill", json={"template": "SECRET {x:A|B}", "records": [{}]}
        ).raise_for_status()
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as answer:
            lines = answer.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            for _ in range(200):  # Until the first signal has been taken.
                next(lines)
            process.send_signal(signal.SIGINT)
            *_, last = filter(None, lines)

        assert "server_stopping" in last
        assert process.wait(60) == 0
        assert process.stderr.read() == "Requests ended before they were done: 1.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "word 12 " * 500_000}),
        ("/v1/completions", {"prompt": [300] * 1_000_000}),
        ("/v1/chat/completions", {"messages": user("word 12 " * 500_000 + "🌲")}),
        ("/v1/fill", {"template": "{a} {b:x|y}", "records": [{"a": "word 12 " * 500_000}]}),
        (
            "/v1/systemone",
            {
                "state": "word 12 " * 500_000,
                "questions": {"q": {"type": "noul", "instructions": "?"}},
            },
        ),
        ("/tokenize", {"prompt": "word 12 " * 500_000}),
    ],
    ids=["text", "ids", "chat", "fill", "systemone", "tokenize"],
)
def test_64_requests_of_4_mb_take_under_a_gigabyte_and_let_a_small_one_pass(
    tiny_folder, path, body
):
    content, most, passed = json.dumps(body, separators=(",", ":")), 0, 0
    with (
        server_process("-m", tiny_folder, "--threads", 1) as (process, url),
        httpx.Client(base_url=url, trust_env=False, timeout=300) as http,
        ThreadPoolExecutor(64) as clients,
    ):
        large = [clients.submit(http.post, path, content=content) for _ in range(64)]
        while not all(answer.done() for answer in large):
            most = max(most, psutil.Process(process.pid).memory_info().rss)
            if most >= 1e9:
                process.kill()  # Before it takes the machine's memory.
                pytest.fail(f"The server took {most:,} bytes.")
            http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
            passed += not all(answer.done() for answer in large)

    assert {answer.result().status_code for answer in large} <= {400, 429}
    assert passed > 1
    print(f"{most / 1e6:.0f} MB, {passed} small requests")


def test_the_printed_url_opens_the_page_and_the_template_flags_are_defaults(tiny_model):
    template = "{{ reasoning_effort }} {{ mood }} {{ messages[0].content }}:"
    flags = ["--reasoning-effort", "low", "--template-kwargs", '{"mood": "calm"}']
    command = [sys.executable, "-m", "kvgrove", "serve", "--port", "0", "--threads", "1", *flags]
    command += ["-m", str(tiny_model(chat_template=template))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            page, url = re.findall(r"http://\S+", process.stderr.readline())
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
                for fields in ({}, {"reasoning_effort": "high"}):
                    body = {"messages": user("a"), "max_tokens": 1} | fields
                    http.post("/v1/chat/completions", json=body).raise_for_status()
                assert http.get("/page/state").status_code == 401
                state = http.get("/page/state", params=httpx.URL(page).params).json()
        finally:
            process.terminate()

    assert sorted(root["text"] for root in leaves(state["branches"])) == [
        "high calm a:",
        "low calm a:",
    ]


def leaves(branches):
    return [leaf for branch in branches for leaf in leaves(branch["children"]) or [branch]]
