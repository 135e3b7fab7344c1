import json
import warnings
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")


def test_each_option_gets_a_bar_as_long_as_its_probability(run, engine, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    scores = engine.score("Rating:", range(11))
    result = run("score", "Rating:", "--options", "0..10")
    *lines, last = result.out.splitlines()

    assert [line.split()[:2] for line in lines] == [
        [str(option), f"{prob:.1%}"] for option, prob in scores.probs.items()
    ]
    for line, prob in zip(lines, scores.probs.values(), strict=True):
        assert abs(line.count("━") - 40 * prob) < 1
    assert [line.split()[0] for line in lines if line.endswith("best")] == [str(scores.best)]
    assert last == f"expected value: {scores.expected:.2f}"
    assert "prompt tokens reused" in result.err


def test_json_has_the_fields_of_the_scores(run, engine):
    Path("rubric.txt").write_text("Say yes.\n")
    scores = engine.score("Say yes.\nWell? ", ["yes", "no|never"], end="\n")
    flags = ["--options", r"yes|no\|never", "--prefix-file", "rubric.txt", "--end", r"\n", "--json"]

    assert json.loads(run("score", "Well? ", *flags).out) == vars(scores)


def test_spaces_in_an_option_can_be_seen(run):
    lines = run("score", "Well?", "--options", " yes|yes").out.splitlines()
    assert [line[:6] for line in lines] == ["' yes'", "yes   "]


def test_a_low_mass_is_a_plain_warning(run):
    warnings.simplefilter("default")
    result = run("score", "Well?", "--options", "ABCD|EFGH", "--no-cache-dir")
    assert result.status == 0
    assert result.err.startswith("warning: ")
    assert ".py" not in result.err
