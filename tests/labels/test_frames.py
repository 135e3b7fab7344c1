"""Frames go into `ask` and `fill`, and come out of `to_frame`."""

import datetime
import decimal
import enum
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
    assert [row.text for row in rows] == ["<>", "<nan>", "<[0, 1]>"]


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
    for some, like, message in [
        (rows[:1], pd.DataFrame({"text": ["a", "b"]}), "1 rows, but like has 2"),
        (rows, pd.DataFrame({"good_prob": [1, 2]}), "'good_prob'"),
        (rows, pd.DataFrame({"text": ["a", "c"]}), "No column of like holds the texts"),
        (rows, pd.DataFrame({"x": ["a", "b"], "y": ["b", "a"]}), "Several columns"),
        (rows, [1, 2], "like must be"),
        ([*rows, engine.ask("c", {"other": "So?"})], None, "different slots"),
        ([{"good": True}], None, "not a dict"),
    ]:
        with pytest.raises(kvgrove.InvalidRequest, match=message):
            kvgrove.to_frame(some, like=like)


FRAME_KINDS = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table]
TEXTS = ["so", "no", "the story", "good", None]


@pytest.fixture(scope="module")
def shared_engine(tiny_folder):
    with kvgrove.load(tiny_folder, threads=1) as engine:
        yield engine


@settings(max_examples=120)
@given(data=st.data(), texts=st.lists(st.sampled_from(TEXTS), min_size=2, max_size=6))
def test_each_label_stands_beside_its_own_record_or_is_refused(shared_engine, data, texts):
    """The rows come from one view of a table, and `like` is another."""
    question, numbers = {"good": "Good?"}, range(len(texts))
    right = {text: shared_engine.ask(text, question).scores.get("good") for text in TEXTS}
    count = data.draw(st.integers(1, len(texts)))
    asked, shown = (data.draw(st.permutations(numbers))[:count] for _ in range(2))
    make = data.draw(st.sampled_from(FRAME_KINDS))
    source = make({"id": asked, "text": [texts[n] for n in asked]})
    subjects = data.draw(st.sampled_from(["frame", "texts", "unique"]))
    if subjects == "texts":
        rows = shared_engine.ask([texts[n] for n in asked], question)
    else:
        lazy = subjects == "unique" and make is pl.LazyFrame
        rows = shared_engine.ask(source.unique() if lazy else source, question, columns=["text"])
    cells = {"true_id": shown, "id": shown, "text": [texts[n] for n in shown]}
    dropped = data.draw(st.sampled_from([None, "id", "text"]))
    like = make({name: column for name, column in cells.items() if name != dropped})

    try:
        table = pa.table(kvgrove.to_frame(rows, like=like)).to_pydict()
    except kvgrove.InvalidRequest:
        assert set(asked) != set(shown) or (subjects, dropped) == ("texts", "text")
        return
    assert table["true_id"] == shown
    for number, prob in zip(shown, table["good_prob"], strict=True):
        scores = right[texts[number]]
        assert prob == (scores and scores.probs[scores.best])


def test_like_may_have_edits_in_columns_that_the_model_did_not_see(engine):
    frame = pd.DataFrame({"text": ["so", "no"], "known": ["a", "b"]})
    rows = list(engine.ask(frame, QUESTIONS, columns=["text"]))
    labelled = kvgrove.to_frame(rows, like=frame.assign(known=["a", "c"])[::-1])

    assert list(labelled["stars_expected"]) == [r.scores["stars"].expected for r in rows[::-1]]
    with pytest.raises(kvgrove.InvalidRequest, match="column 'text' of like has other cells"):
        kvgrove.to_frame(rows, like=frame.assign(text=["so", "go"]))


@pytest.mark.parametrize(
    "index", [pd.Index(["x", "y"], name="id"), pd.MultiIndex.from_tuples([(1, "a"), (1, "b")])]
)
def test_rows_know_their_index_labels_and_to_frame_keeps_them(new_engine, index):
    engine = new_engine(context_size=128)
    frame = pd.DataFrame({"text": ["so", "A" * 200]}, index=index)
    rows = list(engine.ask(frame, QUESTIONS, on_error="record"))

    assert [row.index for row in rows] == list(index)
    assert [row.index for row in engine.ask(["so", "no"], QUESTIONS)] == [0, 1]
    pd.testing.assert_index_equal(kvgrove.to_frame(rows).index, index)
    with pytest.raises(kvgrove.ContextOverflow) as caught:
        list(engine.fill("{text} {a:1..2}", frame))
    assert str(caught.value).startswith(f"Record {index.tolist()[1]!r}: ")


@pytest.mark.parametrize("empty", [None, float("nan"), pd.NA, "", " \n"], ids=repr)
def test_an_empty_subject_gets_no_label_and_costs_nothing(engine, empty):
    rows = [
        engine.ask(empty, QUESTIONS),
        *engine.ask([empty, {"a": empty, "b": None}], QUESTIONS),
        *engine.ask([{"id": 1, "a": empty}], QUESTIONS, columns=["a"]),
        *engine.fill("Text: {a} {good:yes|no} {stars:1..3}", [{"id": 1, "a": empty}]),
    ]

    for row in rows:
        assert (row.values, row.scores) == ({"good": None, "stars": None}, {})
        assert (row.is_empty, row.error) == (True, None)
    assert engine.stats().computed_tokens == 0
    assert kvgrove.to_frame(rows[1:2])[ADDED].isna().all(axis=None)


def test_all_probs_adds_a_column_for_each_option(engine):
    row = engine.ask("so", QUESTIONS)
    frame = kvgrove.to_frame([row], all_probs=True)

    assert frame["good_prob_true"][0] == row.scores["good"].probs[True]
    assert [frame[f"stars_prob_{n}"][0] for n in (1, 2, 3)] == [*row.scores["stars"].probs.values()]


@pytest.mark.parametrize("read", [lambda t: t, pl.from_arrow, pa.Table.to_pandas])
def test_a_cell_reads_the_same_in_every_kind_of_frame(engine, read):
    cells = {
        "19.99": pa.array([19.99], pa.float32()),
        "[0.1, 2.0]": pa.array([[0.1, 2]], pa.list_(pa.float32())),
        '["é", null]': pa.array([["é", None]]),
        '{"a": true}': pa.array([{"a": True}]),
        "true": pa.array([True]),
        "2026-01-02 03:04:00": pa.array([datetime.datetime(2026, 1, 2, 3, 4)]),
        "1 day, 0:00:05": pa.array([datetime.timedelta(1, 5)]),
        "1.50": pa.array([decimal.Decimal("1.50")]),
    }
    table = read(pa.table({f"c{n}": column for n, column in enumerate(cells.values())}))
    (row,) = engine.fill("|".join(f"{{c{n}}}" for n in range(len(cells))), table)

    assert row.text.split("|") == list(cells)


def test_numpy_values_and_enum_members_read_as_plain_ones(engine):
    mood = enum.Enum("Mood", {"pos": "good"})
    values = [np.float32(19.99), np.bool_(True), np.datetime64("2026-01-02", "ns"), mood.pos]
    rows = engine.fill("{v}", [{"v": value} for value in values])

    assert [row.text for row in rows] == ["19.99", "true", "2026-01-02 00:00:00", "good"]


def test_like_may_have_swapped_cells_in_a_column_that_the_model_did_not_see(engine):
    frame = pd.DataFrame({"known": [*"xyy"], "text": ["so", "so", "no"], "id": [1, 2, 3]})
    frame["note"] = [*"abc"]
    rows = list(engine.ask(frame, QUESTIONS, columns=["text"]))
    like = frame.assign(known=[*"yyx"]).drop(columns="note")[::-1]
    labelled = kvgrove.to_frame(rows, like=like)

    assert list(labelled["stars_expected"]) == [r.scores["stars"].expected for r in rows[::-1]]
    assert (list(labelled["known"]), list(labelled["note"])) == ([*"xyy"], [*"cba"])
    with pytest.raises(kvgrove.InvalidRequest, match="none of the records"):
        kvgrove.to_frame(rows, like=like.drop(columns="text"))  # Either column may be the edit.


@pytest.mark.parametrize("make", FRAME_KINDS)
def test_no_rows_keep_the_columns_of_an_empty_like(make):
    assert pa.table(kvgrove.to_frame([], like=make({"text": []}))).column_names == ["text"]
