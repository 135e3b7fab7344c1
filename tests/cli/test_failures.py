"""How a command ends on bad input, Ctrl-C, a closed pipe or a full disk."""

import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvgrove
from tests.support.commands import assert_refused, run_here, start

LONG_REPLY = ["generate", "Hi", "--regex", "[A-Z]{9000}", "--max-tokens", 9000]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "prompt is empty"),
        (["generate", "Hi", "--bogus"], "--bogus"),
        (["generate", "caf\udce9"], "encoding"),
        (["generate", "Hi", "--max-tokens", "-1"], "max_tokens"),
        (["generate", "Hi", "--temperature", "nan"], "temperature"),
        (["generate", "Hi", "--regex", "("], "regex"),
        (["generate", "Hi", "--json-schema", "{"], "--json-schema"),
        (["generate", "Hi", "--memory", "lots"], "memory"),
        (["generate", "Hi", "--threads", "0"], "threads"),
        (["generate", "Hi", "--rope-scaling", "4"], "--rope-scaling"),
        (["generate", "Hi", "--cache-dir", "a", "--no-cache-dir"], "contradict"),
        (["generate", "Hi", "-m", "./missing"], "missing"),
        (["generate", "Hi", "--prefix-file", "missing.txt"], "missing.txt: No such file"),
        (["generate", "Hi", "--prefix-file", "."], "directory"),
        (["generate", "A" * 100, "--context-size", "64"], "64"),
        (["score", "Hi"], "--options"),
        (["score", "Hi", "--options", "yes,no"], '"yes|no"'),
        (["score", "Hi", "--options", "5..1"], "1..5"),
        (["score", "Hi", "--options", "a|a"], "twice"),
        (["chat", "--session", "missing/talk"], "no folder"),
        (["chat", "--session", "."], "."),
        (["fill", "missing.txt", "-"], "missing.txt"),
        (["fill", "{a:1..2}", "missing.csv"], "missing.csv"),
        (["fill", "{a:1..2}", "-", "--resume"], "-o"),
        (["fill", "{a:1..2}", "-", "-o", "missing/out.csv"], "no folder"),
        (["fill", "{a:1..2}", "-", "--limit", "0"], "--limit"),
        (["fill", "{a:1..2}", "-", "--encoding", "klingon"], "no encoding"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(run, arguments, message):
    result = run(*arguments)
    assert_refused(result, message)
    assert result.out == ""


def test_without_a_home_a_command_goes_on_without_its_disk_tier(run, monkeypatch):
    monkeypatch.setattr("kvgrove.system.cache_folder", lambda: None)
    result = run("score", "Hi", "--options", "1..2")
    assert result.status == 0
    assert "--cache-dir" in result.err


def test_the_version_names_the_kernels():
    result = run_here(["--version"])
    assert result.status == 0
    assert re.fullmatch(rf"kvgrove {kvgrove.__version__}, with \w+ kernels\n", result.out)


def test_replicas_say_that_they_need_linux(run, monkeypatch):
    monkeypatch.setattr("kvgrove.cli.replica_flags.sys", SimpleNamespace(platform="win32"))
    assert_refused(run("fill", "{a:1..2}", "-", "--replicas", 2), "needs Linux")


@pytest.fixture
def long_reply(tiny_model):
    return [*LONG_REPLY, "-m", tiny_model(positions=10_000), "--threads", 1, "--no-cache-dir"]


def test_ctrl_c_ends_a_streaming_reply_cleanly(long_reply):
    with start(long_reply) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()

    assert process.returncode == 130
    assert len(out) < 8000
    assert b"Interrupted" in err
    assert b"Traceback" not in err


def test_a_closed_pipe_ends_the_command_silently(long_reply):
    with start(long_reply) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_a_failure_with_a_message(long_reply):
    with open("/dev/full", "wb") as full, start(long_reply, stdout=full) as process:
        (line,) = process.stderr.read().decode().splitlines()
    assert process.returncode == 1
    assert "No space left" in line


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("rows", ["-", "rows.csv"])
@pytest.mark.parametrize("count", [1, 10_000])
def test_a_full_temporary_folder_is_named(run, monkeypatch, rows, count):
    content = b"id,review\n" + b"1,Good\n" * count
    Path("rows.csv").write_bytes(content)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: io.FileIO("/dev/full", "r+"))
    result = run("fill", "{review} {a:1..2}", rows, stdin=content)

    assert result.status == 1
    assert re.fullmatch(r"error: Cannot keep .* No space left .* set TMPDIR .*\n", result.err)


def test_output_survives_an_encoding_that_lacks_a_character(tiny_flags):
    settings = os.environ | {"PYTHONIOENCODING": "ascii"}
    with start(["generate", "Hi", "--regex", "é", *tiny_flags], env=settings) as process:
        assert process.communicate()[0] == b"\\xe9\n"


def test_generate_imports_nothing_slow_that_it_does_not_use(tiny_flags):
    command = [sys.executable, "-X", "importtime", "-m", "kvgrove", "generate", "Hi", *tiny_flags]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}

    assert "numpy" in imported
    assert not imported & {"rich", "llguidance", "huggingface_hub", "fastapi", "torch"}
