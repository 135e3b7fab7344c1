"""The report says whether to trust a run's labels."""

import math
import random
import tracemalloc
import warnings

import pytest

import kvgrove
from kvgrove.calls.scores import normalise
from kvgrove.labels.report import Report
from kvgrove.labels.row import Schema
from kvgrove.labels.templates.parse import Choice, FreeText

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

TEAMS = ("billing", "tech support", "shipping")
GOLD = {"q": "truth"}


def row(value, truth=None, options=TEAMS, text="so", prob=0.9, error=None):
    rest = math.log((1 - prob) / (len(options) - 1))
    scores = normalise({o: math.log(prob) if o == value else rest for o in options}, 1, 0)
    schema, record = Schema((Choice("q", "q", options),), ("text",)), {"text": text, "truth": truth}
    return kvgrove.Row({"q": value}, {"q": scores}, "", None, 1, 0, error, record, (), schema)


def words(report):
    return " ".join(str(report).split())


def test_accuracy_and_confusions_are_those_of_scikit_learn():
    from sklearn.metrics import accuracy_score, confusion_matrix

    draw = random.Random(0).choices
    answers, truths = draw(TEAMS, k=200), draw([*TEAMS, "legal"], [5, 2, 2, 1], k=200)
    report = kvgrove.report(map(row, answers, truths), gold=GOLD)

    assert report.accuracy == {"q": accuracy_score(truths, answers)}
    assert f"Always answering 'billing' gives {truths.count('billing') / 200:.1%}" in words(report)
    assert f"counts as wrong: 'legal' ({truths.count('legal')})" in words(report)
    count = confusion_matrix(truths, answers, labels=TEAMS)[0, 2]
    assert f" {count} billing shipping " in words(report)


@pytest.mark.parametrize(
    ("options", "value", "right", "wrong"),
    [
        (TEAMS, "tech support", [" Tech  Support", "TECH\xa0SUPPORT"], ["tech", "billing"]),
        ((True, False), True, [True, 1, 1.0, "1", "Yes", " TRUE"], [False, 0, "no", 2]),
        ((True, False), False, [False, 0, "0", "No", "false"], [True, "yes"]),
        (("yes", "no"), "yes", [True, 1, "YES"], [False]),
        (range(1, 6), 1, [1, 1.0, "1", " 1.0"], [True, "yes", 1.5, "10"]),
        (("a", "A"), "A", ["A"], ["a"]),
    ],
)
def test_gold_values_match_as_people_write_them(options, value, right, wrong):
    def accuracy(truths):
        return kvgrove.report([row(value, each, options) for each in truths], GOLD).accuracy["q"]

    assert (accuracy(right), accuracy(wrong)) == (1, 0)


def test_rows_that_failed_or_have_no_gold_are_counted_apart():
    rows = [row("billing", truth) for truth in ("billing", "shipping", None, math.nan, " ")]
    report = kvgrove.report([*rows, row("billing", "billing", error=kvgrove.Error())], GOLD)

    assert report.accuracy == {"q": 0.5}
    assert "6 rows, of which 1 failed" in words(report)
    assert "empty 'truth': 3 rows" in words(report)


@pytest.mark.parametrize(("others", "said"), [(0, "All 40 rows"), (2, "38 of 40"), (12, None)])
def test_one_value_for_nearly_all_rows_is_said_with_what_to_try(others, said):
    text = words(kvgrove.report([row("billing")] * (40 - others) + [row("shipping")] * others))
    assert (said in text and "try calibrate=True" in text) if said else "same value" not in text


def test_the_least_sure_rows_are_shown_and_their_text_stays_text():
    hostile = "<script>$a$\x1b[2J\n" + "long " * 100
    probs = [0.9, 0.6, 0.5, 0.8, 0.7]
    report = kvgrove.report([row("billing", text=hostile, prob=prob) for prob in probs])
    lines = [line.split()[:3] for line in str(report).splitlines() if line.startswith("  row ")]

    assert lines == [["row", "2", "0.50"], ["row", "1", "0.60"], ["row", "4", "0.70"]]
    assert all(line.isprintable() and len(line) <= 100 for line in repr(report).splitlines())
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


def test_it_warns_if_the_model_saw_the_gold_column(engine):
    records, questions = [{"text": "so", "truth": "yes"}], {"q": "Good?"}
    with pytest.warns(UserWarning, match="shown the gold column 'truth'"):
        kvgrove.report(list(engine.ask(records, questions)), GOLD)
    with pytest.warns(UserWarning, match="shown the gold column 'truth'"):
        kvgrove.report(list(engine.fill("{truth} {q:yes|no}", records)), GOLD)
    hidden = list(engine.ask(records, questions, columns=["text"]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kvgrove.report(hidden, GOLD).accuracy == {"q": hidden[0].values["q"]}


def test_cut_text_and_a_low_mass_are_said(engine):
    text = words(kvgrove.report(engine.fill("Go {why:text(1)} {a:XYZ|ZYX}", [{}, {}])))

    assert "In 2 rows the text was cut" in text
    assert "In 2 rows the options had under 5%" in text


@pytest.mark.parametrize(
    ("gold", "message"),
    [({"x": "truth"}, "'x'.*There are: 'q'"), ({"q": "y"}, "no column 'y'"), ("q", "gold must")],
)
def test_bad_gold_is_refused(gold, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        kvgrove.report([row("billing")], gold)


def test_rows_read_back_from_a_file_count_as_they_did():
    rows = [row(n % 3 == 0, "yes", (True, False), prob=0.6 + n / 100) for n in range(9)]
    report = Report(rows[0]._schema.slots, GOLD)
    for each in rows:
        probs = {"q": max(each.scores["q"].probs.values())}
        report.add_written({"q": str(each.values["q"]).lower()}, probs, each.record)

    assert str(report) == str(kvgrove.report(rows, GOLD))


def test_free_text_does_not_make_it_grow_without_end(monkeypatch):
    monkeypatch.setattr("kvgrove.labels.report._MOST_COUNTED", 50)
    report = Report([FreeText("q", "q", 9)], GOLD)
    tracemalloc.start()
    for n in range(2000):
        report.add_written({"q": f"text {n}"}, {}, {"truth": f"Text {n - n % 2}"})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 50_000
    assert report.accuracy == {"q": 0.5}
