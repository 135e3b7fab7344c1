"""The command for a card works from end to end, as far as that shows without one."""

import pytest

from benchmarks.card.__main__ import Runner, main, summarize


def test_a_failure_is_named_and_a_hang_is_stopped(tmp_path):
    runner = Runner(tmp_path / "log", dry_run=True)

    failed = runner.run("one", 60, "-S", "-c", "raise ValueError('no luck')")
    hung = runner.run("two", runner.elapsed + 0.2, "-S", "-c", "import time; time.sleep(60)")
    late = runner.run("three", 0, "-S", "-c", "")

    assert failed.problem.endswith("ValueError: no luck")
    assert "time limit" in hung.problem
    assert "not run" in late.problem
    assert "Traceback" in (tmp_path / "log").read_text()


def test_correctness_and_speed_have_separate_verdicts(tmp_path, capsys):
    runner = Runner(tmp_path / "log", dry_run=True)
    slow = {"ours cold": 9.0, "baseline cold": 1.0, "error in plain fan": "No memory"}

    assert summarize(runner, slow, measured=True)
    assert "Correctness: passed\nSpeed: 0 of" in capsys.readouterr().out
    assert not summarize(runner, {**slow, "error in exact bits": "Other bits"}, measured=True)
    assert "Correctness: FAILED" in capsys.readouterr().out


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_dry_run_measures_every_target(tmp_path, capsys):
    main(["--dry-run", "-k", "test_gpt2", "--seconds", "3000", "--log", str(tmp_path / "log")])

    printed = capsys.readouterr().out
    assert "1 of 1 tests passed" in printed
    assert "not measured" not in printed
    assert "FAILED" not in printed, printed
