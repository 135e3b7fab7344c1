import pytest

from tests.support.commands import run_here


@pytest.fixture
def tiny_flags(tiny_folder):
    return ["-m", tiny_folder, "--threads", "1"]


@pytest.fixture
def run(tiny_flags, tmp_path, monkeypatch):
    """`run(command, *arguments, stdin=b"")` on the tiny model, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments, stdin=b""):
        return run_here([command, *tiny_flags, *arguments], stdin)

    return run_command
