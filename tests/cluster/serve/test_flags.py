"""What `kvgrove serve --replicas` refuses before Ray starts."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvgrove.cluster import session
from tests.support.commands import assert_refused, run_here


@pytest.fixture
def serve(tiny_folder, monkeypatch):
    def no_ray(*arguments):
        pytest.fail("It went on to Ray.")

    monkeypatch.setattr(session, "find_spec", lambda name: True)
    monkeypatch.setattr(session, "version", lambda name: session.RAY_VERSION)
    monkeypatch.setattr(session, "_start", no_ray)
    monkeypatch.setattr(session, "_join", no_ray)
    return lambda *flags: run_here(["serve", "-m", tiny_folder, "--port", 0, *flags])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", 0], "--replicas"),
        (["--replicas", 10**9], "free memory"),
        (["--ray-address", "auto"], "needs --replicas"),
        (["--replicas", 2, "-m", "./no/such/folder"], "no/such/folder"),
        (["--replicas", 2, "--memory", "much"], "memory"),
        (["--replicas", 2, "--threads", 0], "threads"),
        (["--replicas", 2, "--api-key", "a b"], "--api-key"),
        (["--replicas", 2, "--ray-address", "127.0.0.1"], "HOST:PORT"),
        (["--replicas", 2, "--ray-address", "ray://127.0.0.1:1"], "HOST:PORT"),
    ],
)
def test_a_mistake_is_named(serve, flags, words):
    assert_refused(serve(*flags), words)


def test_an_address_without_a_ray_is_named(serve):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert_refused(serve("--replicas", 2, "--ray-address", address), "No Ray answers", address)


@pytest.mark.parametrize("missing", ["ray", "fastapi"])
def test_a_missing_extra_is_named(serve, monkeypatch, missing):
    monkeypatch.setattr(session, "find_spec", lambda name: name != missing)
    assert_refused(serve("--replicas", 2), "'.[cluster]'")


def test_only_the_ray_of_the_extra_is_started(serve, monkeypatch):
    monkeypatch.setattr(session, "version", lambda name: "2.9.0")
    assert_refused(serve("--replicas", 2), session.RAY_VERSION)
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert f'"ray[serve]=={session.RAY_VERSION}"' in project


def test_nothing_imports_ray_before_its_session():
    code = "import sys, kvgrove.cli, kvgrove.cluster.serve.run; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
