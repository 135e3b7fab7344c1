"""Writers that are killed, run side by side, or exit without closing."""

import os

import pytest

from tests.support.stored import Shelf, run_python

ROUNDS = [50, pytest.param(500, marks=pytest.mark.slow)]
LIMITS = [pytest.param(10**9, id="roomy"), pytest.param(250_000, id="evicting")]


def run_crashes(function, *arguments):
    run_python(f"from tests.support import crashes\ncrashes.{function}{arguments!r}")


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_kill_during_a_save_leaves_the_old_file_or_the_new(tmp_path, rounds):
    run_crashes("kill_while_saving", str(tmp_path), rounds)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("limit", LIMITS)
def test_a_kill_during_a_spill_loses_no_finished_block(tmp_path, rounds, limit):
    run_crashes("kill_while_spilling", str(tmp_path), rounds, limit)


@pytest.mark.parametrize("rounds", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_a_killed_engine_leaves_state_with_equal_bits(tmp_path, tiny_folder, rounds):
    run_crashes("kill_engines", str(tmp_path), rounds, str(tiny_folder))


@pytest.mark.parametrize("rounds", [20, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("limit", LIMITS)
def test_processes_share_a_folder(tmp_path, rounds, limit):
    run_crashes("share_a_folder", str(tmp_path / "new"), rounds, limit)


def test_writes_end_before_the_interpreter_does_under_any_hash_seed(tmp_path):
    program = """
import atexit, pathlib, sys
from tests.support.stored import Shelf
shelf = Shelf(pathlib.Path(sys.argv[1]))
atexit.register(lambda: (shelf.put(range(50), "late"), shelf.store.close()))
shelf.put(range(3000), "alice")
"""
    run_python(program, tmp_path, env=os.environ | {"PYTHONHASHSEED": "12345"})

    with Shelf(tmp_path) as shelf:
        assert [shelf.get(range(3000), scope) for scope in ("alice", "late", None)] == [3000, 50, 0]
