"""`kvgrove fit`, and `kvgrove ask` with the classifier that it writes."""

import json
import pickle
from pathlib import Path

import pytest

import kvgrove
from kvgrove import Classifier, Question
from kvgrove.cli.label.task_files import read_questions
from kvgrove.cluster.fill.replica import FillReplica, Order, Shard
from tests.support.commands import assert_refused

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

QUESTIONS = {"team": {"text": "Who?", "options": ["tree", "water"]}, "late": "Late?"}
KNOWN = [
    {"ticket": f"{word} story {n}", "truth": word}
    for n, word in enumerate(["tree", "water", "water"] * 7)
]


def write_known(records):
    lines = [records[0], *(record.values() for record in records)]
    Path("known.csv").write_text("".join(",".join(line) + "\n" for line in lines))


@pytest.fixture
def fit(run):
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    write_known(KNOWN)
    common = ["questions.json", "known.csv", "--no-cache-dir", "-o", "team.safetensors"]
    return lambda *flags, gold="team=Truth": run("fit", *common, "--gold", gold, *flags)


@pytest.fixture
def ask(run):
    return lambda *flags: run("ask", "team.safetensors", "known.csv", "--no-cache-dir", *flags)


def test_the_commands_fit_and_ask_as_the_engine_does(fit, ask, engine, tiny_folder):
    questions = {"team": Question("Who?", ["tree", "water"]), "late": "Late?"}
    classifier = engine.fit(KNOWN, questions, gold={"team": "truth"})
    expected = kvgrove.to_frame(engine.ask(KNOWN[:3], classifier)).to_dict("records")

    fitted = fit()
    assert fitted.status == 0
    assert "Accuracy" in fitted.err
    assert [json.loads(line) for line in ask("--json", "--limit", 3).out.splitlines()] == expected

    task = read_questions("team.safetensors", "", None, None).task
    order = Order(str(tiny_folder), {}, 1, task, engine.fingerprint)
    replica = FillReplica(pickle.loads(pickle.dumps(order)))
    rows = replica.fill(Shard(0, [{"ticket": record["ticket"]} for record in KNOWN[:3]])).rows
    replica.close()
    assert [max(r.scores["team"].probs.values()) for r in rows] == [
        e["team_prob"] for e in expected
    ]


def test_a_run_resumes_only_with_the_classifier_that_began_it(fit, ask):
    fit("--columns", "Ticket")
    ask("-o", "whole.csv", "--limit", 4)
    ask("-o", "out.csv", "--limit", 2)
    assert "2 done earlier" in ask("-o", "out.csv", "--limit", 4, "--resume").err
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()

    assert_refused(fit(), "exists", "--overwrite")
    assert fit("--overwrite", "--instructions", "Hi.").status == 0
    assert_refused(ask("-o", "out.csv", "--resume"), "the classifier changed")


def test_an_output_of_ask_can_be_corrected_and_fitted(fit, ask):
    write_known([{"ticket": r["ticket"], "team": r["truth"], "team_prob": "0.5"} for r in KNOWN])
    assert fit(gold="team=team").status == 0
    assert Classifier.load("team.safetensors").columns == ["ticket"]
    assert_refused(ask(), "a column 'team' already. Rename the column.")


@pytest.mark.parametrize(
    ("records", "gold", "message"),
    [
        (KNOWN[:15], "team=truth", "at least 16"),
        ([*KNOWN[:2], {"ticket": "a", "truth": "fire"}], "team=truth", "row 3: 'truth' is 'fire'"),
        (KNOWN, "team=label", "no column 'label'"),
        (KNOWN, "truth", "--gold 'truth' must be"),
    ],
)
def test_bad_known_rows_are_refused_before_the_model_loads(fit, records, gold, message):
    write_known(records)
    assert_refused(fit("-m", "./missing", gold=gold), message)
    assert not Path("team.safetensors").exists()


@pytest.mark.parametrize("content", [b"", b"\x20" + bytes(7) + b"{", b"ticket,truth\n"])
def test_a_damaged_classifier_is_refused_before_the_model_loads(fit, ask, content):
    Path("team.safetensors").write_bytes(content)
    result = ask("-m", "./missing")
    assert_refused(result, "team.safetensors")
    assert "missing" not in result.err
