"""Frames go into `ask` and `fill`, and come out of `to_frame`."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kvgrove
from kvgrove import Question

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

QUESTIONS = {"good": "Good?", "stars": Question("Stars?", range(1, 4))}
ADDED = ["good", "good_prob", "stars", "stars_prob", "stars_expected"]
COLUMNS = {
    "zip": ["007", "010", "020"],
    "text": ["so", None, "no"],
    "day": [datetime.date(2026, 1, n) for n in (1, 2, 3)],
    "count": [2**60 + 1, 2, 3],
}


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_a_frame_gives_the_rows_of_its_records_and_comes_back_with_them(engine, make):
    frame = make(COLUMNS)
    rows = list(engine.ask(frame, QUESTIONS, columns=["text", "count"]))
    records = pa.table(COLUMNS).to_pylist()
    labelled = kvgrove.to_frame(rows, like=frame)
    table = pa.table(labelled).to_pydict()

    expected = list(engine.ask(records, QUESTIONS, columns=["text", "count"]))
    assert [(r.text, r.values) for r in rows] == [(r.text, r.values) for r in expected]
    assert type(labelled) is (pl.DataFrame if make is pl.LazyFrame else type(frame))
    assert list(table) == [*COLUMNS, *ADDED]
    assert {name: table[name] for name in COLUMNS} == COLUMNS
    assert table["good"] == [row.values["good"] for row in rows]
    assert table["stars_expected"] == [row.scores["stars"].expected for row in rows]


def test_the_index_and_the_types_of_a_pandas_frame_stay(engine):
    frame = pd.DataFrame({"text": pd.Categorical(["a", "b", "a"]), 5: np.int8(1)}, index=[9, 2, 9])
    before = frame.copy()
    rows = list(engine.ask(frame["text"], QUESTIONS))
    labelled = kvgrove.to_frame(pickle.loads(pickle.dumps(rows)), like=frame)

    pd.testing.assert_frame_equal(labelled[["text", 5]], before)
    pd.testing.assert_frame_equal(frame, before)
    assert list(labelled["good_prob"]) == [max(r.scores["good"].probs.values()) for r in rows]


@pytest.mark.parametrize("like", [None, pl.DataFrame(), pa.table({})], ids=type)
def test_a_row_that_failed_has_empty_cells_and_changes_no_type(new_engine, like):
    rows = new_engine(context_size=128).ask(["A" * 200, "so"], QUESTIONS, on_error="record")
    table = pa.table(kvgrove.to_frame(rows, like=like))

    assert table.column_names == ["text", *ADDED]
    assert table.schema.types[1:] == [pa.bool_(), pa.float64(), pa.int64(), *[pa.float64()] * 2]
    assert [table[name][0].as_py() for name in ADDED] == [None] * 5


def test_the_rows_of_fill_become_a_frame(engine):
    rows = list(engine.fill("{a} {why:text(2)} {mood:good|bad}", [{"a": 1}, {"a": 2, "b": "x"}]))
    frame = kvgrove.to_frame(rows)

    assert list(frame) == ["a", "b", "why", "mood", "mood_prob"]
    assert list(frame["why"]) == [row.values["why"] for row in rows]
    assert list(frame["b"].isna()) == [True, False]


@pytest.mark.parametrize(
    "missing",
    [float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), decimal.Decimal("NaN")],
    ids=repr,
)
def test_a_missing_cell_is_an_empty_one(engine, missing):
    rows = engine.fill("<{v}>", [{"v": missing}, {"v": "nan"}, {"v": np.arange(2)}])
    assert [row.text for row in rows] == ["<>", "<nan>", "<[0 1]>"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"Text": ["a"]}), "no column 'text'.*'Text'"),
        (pl.DataFrame({"text": ["a"], "good": [1]}), "'good' is named like a column"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns"),
    ],
)
def test_a_frame_with_wrong_columns_is_refused_at_the_call(engine, frame, message):
    with pytest.raises(kvgrove.InvalidRequest, match=message):
        engine.ask(frame, QUESTIONS, columns=["text"], on_error="record")


def test_rows_that_do_not_belong_to_the_frame_are_refused(engine):
    rows = list(engine.ask(["a", "b"], QUESTIONS))
    for given, like, message in [
        (rows[:1], pd.DataFrame({"text": ["a", "b"]}), "1 rows, but like has 2"),
        (rows, pd.DataFrame({"good_prob": [1, 2]}), "'good_prob'"),
        (rows, [1, 2], "like must be"),
        ([*rows, engine.ask("c", {"other": "So?"})], None, "different slots"),
        ([{"good": True}], None, "not a dict"),
    ]:
        with pytest.raises(kvgrove.InvalidRequest, match=message):
            kvgrove.to_frame(given, like=like)
