"""`kvgrove serve` as a process."""

import signal
import socket

import httpx

from benchmarks.serving import server_process
from kvgrove.cli import main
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
