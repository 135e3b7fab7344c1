"""Workbooks and Parquet files, in and out, through the command."""

import datetime as dt
import json
import os
import zipfile
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kvgrove.tables.records import open_records
from tests.support.commands import assert_refused, run_here

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

FORM = "{review} {stars:1..3} {mood:good|bad}"
ADDED = ["stars", "stars_prob", "stars_expected", "mood", "mood_prob"]
TYPED = [
    ["code", "count", "price", "paid", "day", "time", "review"],
    ["007", 3, 0.1 + 0.25, True, dt.date(2024, 3, 1), dt.datetime(2024, 3, 1, 9, 30), "Good"],
    ["1e5", None, 2.5, False, dt.date(2024, 3, 2), dt.datetime(2024, 3, 2), None],
]


@pytest.fixture
def fill(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ["-m", tiny_folder, "--threads", 1, "--no-cache-dir"]
    return lambda *arguments, stdin=b"": run_here(["fill", FORM, *model, *arguments], stdin)


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read(name):
    with open_records(name, ["review"]) as records:
        return [records.columns, *(list(record.cells.values()) for record in records)]


@pytest.mark.parametrize("source", ["rows.xlsx", "rows.parquet"])
@pytest.mark.parametrize("target", ["out.xlsx", "out.parquet"])
def test_types_and_leading_zeros_survive(fill, source, target):
    workbook(TYPED).save("rows.xlsx")
    pq.write_table(
        pa.table({name: cells for name, *cells in zip(*TYPED, strict=True)}), "rows.parquet"
    )
    expected = [json.loads(line) for line in fill(source, "--json").out.splitlines()]

    assert fill(source, "-o", target).status == 0
    written = read(target)
    assert repr([row[:7] for row in written]) == repr(TYPED)
    assert [row[7:] for row in written] == [ADDED, *([row[n] for n in ADDED] for row in expected)]


def test_parquet_keeps_every_type_and_the_index(fill):
    frame = pd.DataFrame(
        {
            "review": ["Good", None, "Bad"],
            "small": pd.array([1, None, 3], "Int8"),
            "kind": pd.Categorical(["a", "b", "a"]),
            "when": pd.to_datetime([1, 2, 3], unit="ns", utc=True),
            "exact": [Decimal("1.10")] * 3,
            "share": pd.array([0.1, float("nan"), 1], "float32"),
            "tags": [["a"], [], None],
            "blob": [b"\xff", b"", None],
        },
        index=[30, 10, 10],
    )
    frame.to_parquet("rows.parquet")

    assert fill("-", "-o", "out.parquet", stdin=Path("rows.parquet").read_bytes()).status == 0
    result = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(result.drop(columns=ADDED), pd.read_parquet("rows.parquet"))
    stars = pq.read_table("out.parquet")["stars"]
    assert (stars.type, stars.is_null().to_pylist()) == (pa.int64(), [False, True, False])
    first, second, _ = map(json.loads, fill("rows.parquet", "--json").out.splitlines())
    assert (first["share"], first["exact"], second["share"]) == (0.1, "1.10", None)
    assert fill("rows.parquet", "-o", "out.xlsx").status == 0


@pytest.mark.parametrize("name", ["id", None])
def test_an_index_that_pandas_stores_as_a_range_is_kept_and_not_shown(fill, name):
    frame = pd.DataFrame({"review": ["a", "b", "c"]}, pd.RangeIndex(10, 40, 10, name=name))
    frame.to_parquet("rows.parquet")
    rows = map(json.loads, fill("rows.parquet", "--json").out.splitlines())
    assert [row[name or "__index_level_0__"] for row in rows] == [10, 20, 30]
    with open_records("rows.parquet", []) as records:
        assert records.data_columns == ["review"]

    assert fill("rows.parquet", "-o", "out.parquet", "--limit", 2).status == 0
    pd.testing.assert_index_equal(pd.read_parquet("out.parquet").index, frame.index[:2])


def test_float32_in_a_list_reads_as_the_frame_shows_it(tmp_path):
    prices = pa.array([[19.99]], pa.list_(pa.float32()))
    pq.write_table(pa.table({"review": prices}), tmp_path / "rows.parquet")
    assert read(str(tmp_path / "rows.parquet")) == [["review"], [[19.99]]]


def test_what_a_workbook_hides_stays_hidden(fill):
    book = workbook([["review", "pay", "bonus", "team"], ["a", 1, 2, "x"], ["b", 3, 4, "y"]])
    book.active.column_dimensions.group("B", "C", hidden=True)
    book.active.row_dimensions[3].hidden = True
    book.save("rows.xlsx")
    with open_records("rows.xlsx", []) as records:
        assert records.data_columns == ["review", "team"]

    assert fill("rows.xlsx", "-o", "out.xlsx").status == 0
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [sheet.column_dimensions[name].hidden for name in "ABCD"] == [False, True, True, False]
    assert [sheet.row_dimensions[number].hidden for number in (2, 3)] == [False, True]
    assert sheet["C3"].value == 4
    result = fill("rows.xlsx", "--json", "--gold", "stars=bonus")
    assert list(json.loads(result.out.splitlines()[0]))[:3] == ["review", "bonus", "team"]
    assert "Hidden columns are left out: 'pay'." in result.err


def test_a_merged_cell_belongs_to_each_of_its_rows(fill):
    book = workbook([["March"], ["review", "team"], ["a", "x"], ["b"], [], ["c"]])
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B5")
    book.save("rows.xlsx")
    assert read("rows.xlsx") == [["review", "team"], ["a", "x"], ["b", "x"], ["c", None]]


@pytest.mark.parametrize(
    ("number_format", "number", "shown"),
    [
        (r"00000\-0000", 12345678, "01234-5678"),
        ("[$-409]000-00-0000;@", 1234567, "001-23-4567"),
        ('"ID-"000', 12345, "ID-12345"),
        ("0.00", 5, 5),
        ('0" kg"', 5, 5),
        ("#,##0", 1234, 1234),
    ],
)
def test_a_code_keeps_the_zeros_that_its_format_shows(fill, number_format, number, shown):
    book = workbook([["review"], [number]])
    book.active["A2"].number_format = number_format
    book.save("rows.xlsx")
    assert read("rows.xlsx")[1] == [shown]


def test_text_stays_text_in_a_workbook(fill):
    texts = ["=1+1", "+A1", "#N/A", "007", " a\nb ", "\x1b[2J\0", "_x000D_", "<r>x</r>", "1" * 19]
    records = [{"=review": "x", "review": text, "n": 2**60} for text in texts]
    assert fill("-", "-o", "out.xlsx", stdin=json.dumps(records).encode()).status == 0

    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for column in "ABC" for cell in sheet[column]} == {"s"}
    assert [row[1:3] for row in read("out.xlsx")[1:]] == [[text, str(2**60)] for text in texts]


def test_json_columns_of_mixed_types_become_text_in_parquet(fill):
    records = [{"review": "a", "n": 1, "x": 1, "big": 2**70}, {"review": "b", "n": 0.5, "x": [1]}]
    assert fill("-", "-o", "out.parquet", stdin=json.dumps(records).encode()).status == 0
    assert [row[1:4] for row in read("out.parquet")[1:]] == [
        [1, "1", str(2**70)],
        [0.5, "[1]", None],
    ]


def test_a_workbook_is_read_as_its_user_sees_it(fill):
    book = workbook([["March"], [], ["zip", "review"], [501, "Good, really"], [], [7, "=A6"]])
    book.active["A4"].number_format = "00000"
    book.create_sheet("Empty", 0)
    book.create_sheet("Cover", 0).append(["Exported from the shop"])
    book.create_sheet("April").append(["review"])
    book.save("rows.xlsx")
    result = fill("rows.xlsx")

    assert [line[:12] for line in result.out.splitlines()[:2]] == ["zip,review,s", '00501,"Good,']
    assert "Skipped 3 lines" in result.err
    assert "only 'Sheet' is read, not 'April', 'Cover'" in result.err
    assert "no saved value and count as empty, the first in B6" in result.err


@pytest.mark.parametrize("name", ["out.xlsx", "out.parquet"])
def test_a_journal_cut_anywhere_resumes_to_the_same_rows(fill, name):
    Path("rows.csv").write_text("id,review\n" + "".join(f"{n},story {n}\n" for n in range(5)))
    fill("rows.csv", "-o", f"whole-{name}")
    fill("rows.csv", "-o", name, "--limit", 2)
    assert len(read(name)) == 3
    begun, output = Path(f"{name}.resume").read_bytes(), Path(name).read_bytes()
    assert "3 rows in" in fill("rows.csv", "-o", name, "--resume").err
    journal = Path(f"{name}.resume").read_bytes()

    for cut in (len(begun) + 9, journal.index(b"\n", len(begun)) + 1, len(journal) - 5):
        Path(name).write_bytes(output)
        Path(f"{name}.resume").write_bytes(journal[:cut])
        assert fill("rows.csv", "-o", name, "--resume").status == 0
        assert read(name) == read(f"whole-{name}")


def test_a_workbook_that_was_edited_or_is_open_elsewhere_loses_nothing(fill, monkeypatch):
    Path("rows.csv").write_text("review\nGood\nBad\n")
    fill("rows.csv", "-o", "out.xlsx", "--limit", 1)
    with monkeypatch.context() as windows:
        windows.setattr(os, "replace", Mock(side_effect=PermissionError(13, "Denied")))
        assert "Close it" in fill("rows.csv", "-o", "out.xlsx", "--resume").err
    assert "0 rows after 2 done earlier" in fill("rows.csv", "-o", "out.xlsx", "--resume").err
    assert len(read("out.xlsx")) == 3
    assert not list(Path().glob("*.tmp"))

    workbook([["review"], ["Mine"]]).save("out.xlsx")
    assert_refused(fill("rows.csv", "-o", "out.xlsx", "--resume"), "not as it was written")
    assert read("out.xlsx") == [["review"], ["Mine"]]


def test_what_cannot_be_read_or_written_is_refused_before_the_model_loads(fill, monkeypatch):
    workbook(TYPED).save("rows.xlsx")
    pq.write_table(pa.table({"text": ["a"]}), "rows.parquet")
    for name in ("rows.xlsx", "rows.parquet"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:-30])
    Path("old.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99))
    Path("long.csv").write_text("review\nGood\n" + "é" * 32_768, "utf-8")
    workbook([]).save("empty.xlsx")
    with zipfile.ZipFile("strict.xlsx", "w") as strict:
        kind = "http://purl.oclc.org/ooxml/officeDocument/relationships/officeDocument"
        strict.writestr("_rels/.rels", f'<Relationships><Relationship Type="{kind}"/>')

    for arguments, message in [
        (["cut-rows.xlsx"], "cut-rows.xlsx is damaged"),
        (["cut-rows.parquet"], "cut-rows.parquet is damaged"),
        (["old.xls"], "old .xls workbook"),
        (["strict.xlsx"], "Strict Open XML"),
        (["empty.xlsx"], "is empty"),
        (["rows.parquet"], "no column 'review'"),
        (["long.csv", "-o", "out.xlsx"], "line 3: 'review' is longer than the 32,767"),
    ]:
        assert_refused(fill(*arguments, "-m", "./missing"), message)
    monkeypatch.setattr("kvgrove.tables.binary_formats.find_spec", lambda _: None)
    assert_refused(fill("rows.parquet"), "pip install pyarrow")
    assert_refused(fill("long.csv", "-o", "out.xlsx"), "pip install openpyxl")
