"""Files as people save them give the clean file's records."""

import json

import pytest

from kvgrove.errors import InvalidRequest
from kvgrove.tables.records import open_records

pytestmark = pytest.mark.filterwarnings("ignore:.*is read as Windows-1252")

REVIEWS = ["Café, “great”; really", 'She said "no"\nand left', "Fine"]
RECORDS = [{"id": str(number), "review": text} for number, text in enumerate(REVIEWS, 1)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator=",", header=("id", "review")):
    rows = [header, ("1", f'"{REVIEWS[0]}"'), ("2", '"She said ""no""\nand left"'), ("3", "Fine")]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read_file(content, name="rows.csv", fields=("review",), **keywords):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_records(str(path), fields, **keywords) as records:
            return list(records)

    return read_file


SAVED = {
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "bars.txt": table("|"),
    "spaces.csv": table(", "),
    "aligned.csv": table("  |  "),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "no-last-line-end.csv": table().rstrip(),
    "empty-rows.csv": "\n,\n" + table().replace("\n3", "\n\n , \n3") + ",\n\n",
    "title.csv": 'Reviews of "March\n\n' + table(),
    "padded-title.csv": "March;\n;\n" + table(";"),
    "separator-hint.csv": "sep=;\n" + table(";"),
    "last-separator.csv": "id,review," + table().removeprefix("id,review"),
    "repeated-header.csv": table().replace("\n3", "\nid,review\n3"),
    "fenced.csv": f"```csv\n{table()}```\n",
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "spaced.jsonl": JSON_LINES.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_layout_and_encoding_gives_the_same_records(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        assert [record.cells for record in read(SAVED[name].encode(encoding), name)] == RECORDS


@pytest.mark.parametrize("column", ["REVIEW TEXT", "Review-Text", "reviewText", " review_text "])
def test_a_column_may_be_spelled_another_way_and_keeps_its_spelling(read, column):
    records = read(table(header=("id", column)), fields=["review_text"])
    assert [record.values["review_text"] for record in records] == REVIEWS
    assert list(records[0].cells) == ["id", column.strip()]


@pytest.mark.parametrize(
    ("content", "reviews"),
    [
        ('review\nGood, really\n"Bad; very"\nreview\n', ["Good, really", "Bad; very", "review"]),
        ('id\treview\n1\t5" tall\n', ['5" tall']),
        ("kind,review\nreview,Good\nnote,Bad\n", ["Good", "Bad"]),
        ("id,review\n1\n2,\n", ["", ""]),
        ("id,review\n", []),
        (f"id,review\n1,{'long ' * 50_000}\n", ["long " * 50_000]),
        ('{"review": null}\n{"Review": 1.5}\n{"review": [true]}', ["", "1.5", "[true]"]),
        ('{"review": "a"}\n\n\ufeff{"review": "b"}\n', ["a", "b"]),
        ('{"review": "one", "tags": [{"a": 1}]}', ["one"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_but_clear_files(read, content, reviews):
    assert [record.values["review"] for record in read(content, "rows")] == reviews


def test_unnamed_and_repeated_columns_are_kept(read):
    (record,) = read(",note,review,note,\n0,a,Good,b,\n")
    assert record.cells == {"column_1": "0", "note": "a", "review": "Good", "note_4": "b"}


def test_the_suffix_says_whether_a_file_is_json(read):
    assert read("[id],review\n1,Good\n")[0].cells == {"[id]": "1", "review": "Good"}
    with pytest.raises(InvalidRequest, match="seems to hold JSON"):
        read(JSON_LINES, fields=())
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        read(table(), "rows.json")


def test_another_encoding_can_be_named(read):
    (record,) = read("review\nПрекрасно\n".encode("cp1251"), encoding="cp1251")
    assert record.values == {"review": "Прекрасно"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,text\n1,Good\n2,Bad\n3,Good, really\n", "line 1 has no column 'review'"),
        ('{"id": 1}\n{"text": "a"}\n', "rows has no column 'review'.* are: 'id', 'text'"),
        ("Reviews\n\nid;text\n1;Good\n", "no column 'review'.* are: 'id', 'text'"),
        (
            "id,review\n1,Good\n2,Good, really\n",
            "line 3: the row has 3 cells, but the header has 2",
        ),
        ('id,review\n1,"Good\n2,Bad\n', "line 2: a quoted cell does not end"),
        ("Review,REVIEW\na,b\n", "could mean any of the columns 'Review', 'REVIEW'"),
        ("review,review\na,b\n", "could mean any"),
        ('{"review": "a"}\n{"review": "b', "line 2, column 12: not valid JSON"),
        ('{"review": "a"}\n{"id": 2}\n', "line 2 has no column 'review'.* are: 'id'"),
        ('id,review\n1,"Great" film\n', "line 2: a quoted cell does not end.* --no-quotes"),
        ("March\nreview\nGood\n", "line 1 has no column 'review'.* --header-line 2"),
        ('{"review": "a"}\n# April\n{"review": "b"}\n', "line 2, column 1: not valid JSON"),
        ('# March\n{"review": "a"}\n', "seems to hold JSON"),
        ('```json\n[\n{"review": "a"}]\n```\n', "seems to hold JSON"),
        ('{"title": "March", "rows": [{"review": "a"}]}', "'rows' could be a cell or the rows"),
        ('{"review": {"0": "a", "1": "b"}}', "'review' could be a cell or the rows"),
        ('{"review": "a", "review": "b"}', "'review' has two values"),
        ('[{"review": "a"}, "b"]', "record 2: a record must be an object"),
        ('[{"review": ' + "[" * 100_000, "the JSON from line 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_or_broken_file_gets_a_message_with_the_cause(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content, "rows")
