"""The report says whether to trust a run's labels."""

import math
import random
import tracemalloc
import warnings
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import polars as pl
import pytest

import kvgrove
from kvgrove.calls.scores import normalise
from kvgrove.labels.report import Report
from kvgrove.labels.row import Schema
from kvgrove.labels.templates.parse import Choice, FreeText, MultipleChoice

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
    from sklearn.metrics import accuracy_score, confusion_matrix, precision_recall_fscore_support

    draw = random.Random(0).choices
    answers, truths = draw(TEAMS, k=200), draw([*TEAMS, "legal"], [5, 2, 2, 1], k=200)
    report = kvgrove.report(map(row, answers, truths), gold=GOLD)

    assert report.accuracy == {"q": accuracy_score(truths, answers)}
    assert f"Always answering 'billing' gives {truths.count('billing') / 200:.1%}" in words(report)
    assert f"counts as wrong: 'legal' ({truths.count('legal')})" in words(report)
    count = confusion_matrix(truths, answers, labels=TEAMS)[0, 2]
    assert f" {count} billing shipping " in words(report)
    by_option = precision_recall_fscore_support(truths, answers, labels=TEAMS)
    for precision, recall, _, known, team in zip(*by_option, TEAMS, strict=True):
        assert f" {known} {precision:.0%} {recall:.0%} {team} " in words(report)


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
    assert (said in text and "let engine.fit learn" in text) if said else "same value" not in text
    assert "calibrate" not in text


def test_a_common_value_that_known_answers_confirm_is_not_doubted():
    rows = [row("billing", "billing")] * 92 + [row("billing", "shipping")] * 8
    assert "same value" not in words(kvgrove.report(rows, GOLD))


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
    monkeypatch.setattr("kvgrove.labels.report_counts._MOST_COUNTED", 50)
    report = Report([FreeText("q", "q", 9)], GOLD)
    tracemalloc.start()
    for n in range(2000):
        report.add_written({"q": f"text {n}"}, {}, {"truth": f"Text {n - n % 2}"})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 50_000
    assert report.accuracy == {"q": 0.5}


def test_it_says_how_many_rows_could_be_accepted_unseen_and_from_which_probability():
    def rows(prob, right, wrong, unknown=0):
        truths = ["billing"] * right + ["shipping"] * wrong + [None] * unknown
        return [row("billing", truth, prob=prob) for truth in truths]

    mixed = rows(0.99, 19, 1, 20) + rows(0.9, 0, 0, 10) + rows(0.8, 8, 2) + rows(0.6, 10, 10, 20)
    text = words(kvgrove.report(mixed, GOLD))
    fitted = [replace(each, _schema=each._schema._replace(fitted=("q",))) for each in mixed]

    assert "95% accuracy, 40 of 100 rows (40%) could be accepted unseen: probability 0.990" in text
    assert "90% accuracy, 60 of 100 rows (60%) could be accepted unseen: probability 0.800" in text
    assert "At 90% accuracy, no rows" in words(kvgrove.report(rows(0.99, 9, 0), GOLD))
    assert "accepted" not in words(kvgrove.report(mixed))
    assert "At 95% accuracy, 50 of 100 rows" in words(kvgrove.report(fitted))


@pytest.mark.parametrize("gold", [None, GOLD])
def test_a_notebook_gets_a_plot(gold):
    rows = [row("billing", TEAMS[n % 2], prob=0.5 + n / 100) for n in range(40)]
    page = ElementTree.fromstring(kvgrove.report(rows, gold)._repr_html_())

    assert len(page.find(".//{*}polyline").get("points").split()) == 40


def test_rows_are_named_by_the_frames_index_and_empty_ones_are_counted(engine):
    texts = ["so", None, "well then", "", "no"]
    frame = pd.DataFrame({"text": texts}, pd.Index([*"vwxyz"], name="id"))
    rows = list(engine.ask(frame, {"q": "Good?", "r": "Bad?"}))
    report, whole = kvgrove.report(rows), kvgrove.to_frame(rows).dropna()
    by_lowest = whole[["q_prob", "r_prob"]].min(axis=1).sort_values().index

    assert "5 rows; 2 had an empty subject and got no label" in words(report)
    assert all(f"row {label} " in words(report) for label in "vxz")
    assert report.least_sure(9).to_dict("index") == whole.to_dict("index")
    assert report.least_sure(2).index.identical(by_lowest[:2])
    assert list(report.least_sure(3, "r")["r_prob"]) == sorted(whole["r_prob"])


def test_least_sure_has_positions_for_a_list_and_keeps_a_bounded_number(monkeypatch):
    monkeypatch.setattr("kvgrove.labels.report._MOST_KEPT", 3)
    report = kvgrove.report([row("billing", prob=prob) for prob in (0.9, 0.6, 0.5, 0.8, 0.7)])

    assert list(report.least_sure(3).index) == [2, 1, 4]
    assert report.least_sure(1, like=pl.DataFrame({"a": [1]}))["q"].to_list() == ["billing"]
    with pytest.raises(kvgrove.InvalidRequest, match="keeps the 3 least sure"):
        report.least_sure(4)


def test_several_labels_are_judged_as_a_set_and_by_option():
    report = Report([MultipleChoice("q", "q", TEAMS)], GOLD)
    both = ["billing", "shipping"]
    spelt = [
        both[::-1],
        "Shipping, billing",
        "billing;shipping",
        str(both),
        '["billing","shipping"]',
    ]
    for truth in [*spelt, "billing", [], "legal, billing"]:
        report.add_written({"q": both}, {"q": 0.5}, {"truth": truth})
    report.add_written({"q": "[]"}, {"q": 0.5}, {"truth": "[]"})

    assert report.accuracy == {"q": 6 / 9}
    assert " 6 75% 100% billing 5 62% 100% shipping " in words(report)


def test_numbers_objects_and_missing_values_are_judged():
    report = Report([FreeText("q", "q", 9), FreeText("r", "r", 9)], GOLD)
    pairs = [(3, "3.0"), ({"a": 1, "b": "X"}, '{"b": "x", "a": 1.0}'), (None, "3"), (2.5, 2)]
    for value, truth in pairs:
        report.add_written({"q": value, "r": ""}, {}, {"truth": truth})

    assert report.accuracy == {"q": 0.5}
    assert "failed" not in words(report)
