"""`kvgrove cache`."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest

from kvgrove.cli import main
from kvgrove.system import cache_folder
from kvgrove.tiers.disk.folder import BlockFolder
from tests.support.commands import assert_refused, run_here
from tests.support.stored import Shelf, block_files, bytes_in, files_in, flip, save_made_up

OLD, NEW = list(range(70)), [*range(32), *range(500, 540)]


@pytest.fixture
def run(capsys):
    def run_command(*arguments, status=0):
        assert main(["cache", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run_command


@pytest.fixture
def folder(monkeypatch):
    """The default folder, with one prefix that was last used long ago, and one just now."""
    with monkeypatch.context() as past:
        past.setattr(time, "time_ns", lambda: 10**18)
        with Shelf(cache_folder()) as shelf:
            shelf.put(OLD)
    with Shelf(cache_folder()) as shelf:
        shelf.put(NEW)
    return cache_folder()


def hits(folder):
    with Shelf(folder) as shelf:
        return shelf.get(OLD), shelf.get(NEW)


@pytest.mark.posix
def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for value, base in (("/a", "/a"), ("", tmp_path / ".cache"), ("relative", tmp_path / ".cache")):
        monkeypatch.setenv("XDG_CACHE_HOME", value)
        assert str(cache_folder()) == f"{base}/kvgrove"


@pytest.mark.posix
def test_without_a_home_the_folder_must_be_named(run, monkeypatch):
    monkeypatch.setattr("kvgrove.system.cache_folder", lambda: None)
    assert "Set HOME" in run("ls", status=2)


@pytest.mark.parametrize("command", ["ls", "inspect", "verify", "prune"])
def test_a_new_user_has_an_empty_cache_and_a_wrong_path_is_an_error(run, tmp_path, command):
    assert str(cache_folder()) in run(command)
    assert not cache_folder().exists()
    with pytest.raises(FileNotFoundError) as missing:  # Each system has its own words.
        (tmp_path / "typo").stat()
    message = run(command, "--cache-dir", tmp_path / "typo", status=2)
    assert f"typo: {missing.value.strerror}" in message


def test_ls_counts_shared_tokens_once(run, folder):
    result = run("ls", "--json")
    assert [(held["model"], held["tokens"]) for held in result["models"]] == [("made-up", 110)]
    assert (result["blocks"], run("ls", folder).split()[-4:-2]) == (5, ["5", "blocks,"])


def test_inspect_lists_prefixes_newest_first(run, folder):
    prefixes = run("inspect", "--json")["prefixes"]
    assert [(held["tokens"], held["bytes"]) for held in prefixes] == [(72, 28672), (70, 28672)]
    assert run("inspect", "--limit", 1).count("made-up") == 1


def test_inspect_and_verify_take_a_state_file(run, tmp_path):
    path = save_made_up(tmp_path / "s", scope="alice")
    assert "4 tensors of F16 [1, 2, 10, 16]" in run("inspect", path)
    result = run("inspect", path, "--json")
    assert (result["tokens"], result["scope"], result["version"]) == (10, "alice", 1)
    assert "sound" in run("verify", path)

    flip(path, -1)

    assert "checksum" in run("verify", path, status=1)
    assert "checksum" in run("inspect", path, status=2)
    assert "Not a directory" in run("prune", path, status=2)


def test_verify_finds_damage_and_changes_nothing_until_asked(run, folder):
    assert run("verify", "--json")["checked"] == 5
    first, second, *_ = block_files(folder)
    flip(first, -50)
    second.write_bytes(b"")

    assert run("verify", "--json", status=1)["damaged"] == [str(first), str(second)]
    assert len(block_files(folder)) == 5
    assert f"removed: {first}" in run("verify", "--repair")
    assert "3 blocks checked, 0 damaged" in run("verify")


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], (70, 72)),
        (["--disk", "60KB"], (32, 72)),
        (["--older-than", "30"], (32, 72)),
        (["--older-than", "inf"], (70, 72)),
        (["--all"], (0, 0)),
    ],
)
def test_prune_removes_what_it_is_told_to(run, folder, flags, left):
    result = run("prune", *flags, "--json")
    assert hits(folder) == left
    assert result["removed_blocks"] == 5 - len(block_files(folder)) == 5 - result["blocks"]
    assert bytes_in(folder) <= result["bytes"]


@pytest.mark.posix
def test_prune_needs_no_new_file_on_a_full_disk(run, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    journal = BlockFolder(folder).path / "index.sqlite-journal"
    journal.symlink_to(folder / "absent" / "journal")  # It cannot be created.
    assert run("prune", "--all", "--json")["removed_blocks"] == 5


def test_prune_clears_leftovers_and_all_leaves_no_trace_of_a_prompt(run, folder):
    leftover = BlockFolder(folder).path / f"{'a' * 64}.kvpart"
    leftover.write_bytes(b"half")
    run("prune")
    assert not leftover.exists()

    run("prune", "--all")

    [index] = files_in(folder)
    assert (500).to_bytes(4, "little") + (501).to_bytes(4, "little") not in index.read_bytes()


@pytest.mark.parametrize(
    "flags", [["--disk", "much"], ["--older-than", "-1"], ["--older-than=nan"]]
)
def test_a_bad_flag_removes_nothing(run, folder, flags):
    assert flags[0].split("=")[0] in run("prune", *flags, status=2)
    assert hits(folder) == (70, 72)


def test_inspect_prints_a_files_text_or_its_messages(
    engine, tiny_folder, gpt2_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    engine.context("The story of a tree.").save("state")
    run_here(
        ["chat", "-m", tiny_folder, "--session", "chat", "--max-tokens", "2"],
        stdin=b"Hello there\n",
    )

    text = run_here(["cache", "inspect", "state", "--text", "-m", tiny_folder])
    chat = run_here(["cache", "inspect", "chat", "--text"])

    assert text.out == "The story of a tree.\n"
    assert chat.out.startswith("user: Hello there\n\nassistant: ")
    assert_refused(run_here(["cache", "inspect", "state", "--text"]), "-m")
    other = run_here(["cache", "inspect", "state", "--text", "-m", gpt2_folder])
    assert_refused(other, "another tokenizer")
