"""The benchmark still runs. Its times are not judged here."""

import pytest

from benchmarks import saved_state, tier_cost

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("parts", [["spill", "scale"], ["resume", "load"]])
def test_each_part_prints_its_comparison(tiny_folder, capsys, parts):
    options = ["-m", str(tiny_folder), "--threads", "1", "--quick", "--rounds", "1"]
    saved_state.main([*options, "--only", *parts])
    assert ("times sooner" if "resume" in parts else "times that") in capsys.readouterr().out


def test_the_cost_of_a_tier_is_measured_in_each_case(tiny_folder, capsys):
    tier_cost.main(["-m", str(tiny_folder), "--threads", "1", "--quick"])
    printed = capsys.readouterr().out
    assert all(case in printed for case in ("50 short rows", "a hit in memory", "shrinking 500"))
