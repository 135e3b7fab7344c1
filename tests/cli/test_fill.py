import csv
import io
import json
import re
from pathlib import Path

import pytest

from tests.support.commands import assert_refused

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

FORM = "Review: {review}\nMood: {mood:good|bad}\nStars: {stars:1..5}\nWhy: {why:/[a-z]{3}/}\n"
ROWS = 'id,review\n1,"Café, good"\n2,bad\n'


@pytest.fixture
def fill(run):
    Path("form.txt").write_text(FORM)
    Path("rows.csv").write_text(ROWS, "utf-8")
    return lambda *flags, **keywords: run("fill", "form.txt", "rows.csv", *flags, **keywords)


def test_output_keeps_the_columns_and_adds_slots_probabilities_and_means(fill, engine):
    records = list(csv.DictReader(io.StringIO(ROWS)))
    expected = [
        {
            **record,
            "mood": row.values["mood"],
            "mood_prob": max(row.scores["mood"].probs.values()),
            "stars": row.values["stars"],
            "stars_prob": max(row.scores["stars"].probs.values()),
            "stars_expected": row.scores["stars"].expected,
            "why": row.values["why"],
        }
        for record, row in zip(records, engine.fill(FORM, records), strict=True)
    ]
    as_text = [[(key, str(value)) for key, value in row.items()] for row in expected]
    table, lines = fill(), fill("--json")

    assert (table.status, lines.status) == (0, 0)
    assert [list(row.items()) for row in csv.DictReader(io.StringIO(table.out))] == as_text
    assert list(map(json.loads, lines.out.splitlines())) == expected
    assert re.search(r"2 rows in .* rows/s; \d+ of \d+ prompt tokens reused", table.err)


def test_the_name_of_the_output_decides_its_format(fill):
    for name in ("out.csv", "out.jsonl", "out.TSV"):
        assert fill("-o", name)[:2] == (0, "")

    assert Path("out.csv").read_text("utf-8") == fill().out
    assert Path("out.jsonl").read_text("utf-8") == fill("--json").out
    assert Path("out.TSV").read_text("utf-8").startswith("id\treview\tmood\t")
    assert_refused(fill("-o", "out.xls"), ".csv, .tsv or .jsonl")
    assert_refused(fill("-o", "new.csv", "--json"), ".jsonl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_give_the_same_output(fill, encoding):
    Path("form.txt").write_text("Café " + FORM, "utf-8")
    clean = fill().out
    Path("form.txt").write_text("Café " + FORM, encoding, newline="\r\n")
    Path("rows.csv").write_text(
        "March;\nid;review\n1;Café, good\n;\n2;bad", encoding, newline="\r\n"
    )

    assert fill()[:2] == (0, clean)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_output_opens_in_the_excel_that_saved_the_input(fill, encoding):
    clean = list(csv.reader(io.StringIO(fill().out)))
    Path("rows.csv").write_text("id;review\n1;Café, good\n2;bad\n", encoding)
    assert fill("-o", "out.csv").status == 0

    text = Path("out.csv").read_text("utf-8")
    assert text.startswith("\ufeffid;review;")
    rows = list(csv.reader(io.StringIO(text[1:]), delimiter=";"))
    assert rows == [[cell.replace(".", ",") for cell in row] for row in clean]


def test_json_lines_hold_only_json(run):
    record = b'{"review": "a", "x": [NaN, Infinity], "y": -1e999}'
    row = json.loads(run("fill", FORM, "-", "--json", stdin=record).out, parse_constant=pytest.fail)
    assert (row["x"], row["y"]) == ([None, "Infinity"], "-Infinity")


def test_rows_may_come_from_stdin_and_the_template_from_the_command_line(fill, run):
    assert run("fill", FORM, "-", stdin=ROWS.encode())[:2] == (0, fill().out)


def test_skipped_lines_and_an_assumed_encoding_are_told_on_stderr(fill):
    clean = fill()
    Path("rows.csv").write_text("Shop,Paris\n\n" + ROWS + "\n", "cp1252")

    assert_refused(fill(), "line 1 has no column 'review'", "--header-line 3")
    result = fill("--header-line", 3)
    assert result.out == clean.out
    assert "Skipped" not in clean.err
    assert "Skipped 3 lines of rows.csv: 2 above the header at line 3, 1 empty." in result.err
    assert "read as Windows-1252" in result.err


def test_a_cell_of_10_mb_is_refused_without_being_tokenized(fill):
    Path("rows.csv").write_text('id,review\n1,"' + "story and more " * 700_000 + '"\n')
    assert_refused(fill(), "rows.csv, line 2", "10,500,000 characters")


def test_nan_is_an_empty_cell(run):
    outputs = [run("fill", FORM, "-", stdin=b'{"review": %s}' % x).out for x in (b"NaN", b'""')]
    assert outputs[0] == outputs[1] != ""


def test_a_json_template_is_a_chat(fill, run, engine):
    chat = [{"role": "user", "content": "{review}"}, {"role": "assistant", "content": "{n:1..5}"}]
    Path("chat.json").write_text(json.dumps(chat), "utf-16")
    (row,) = engine.fill(chat, [{"review": "bad"}])

    last = run("fill", "chat.json", "rows.csv", "--json").out.splitlines()[-1]
    assert json.loads(last)["n_expected"] == row.scores["n"].expected
    Path("chat.json").write_text(json.dumps({"messages": chat}))
    assert_refused(run("fill", "chat.json", "rows.csv"), "a list of messages")


def test_a_cell_that_a_spreadsheet_would_run_stays_text(run):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =1"], ["-5", "+3.5", "a=b"]
    records = json.dumps([{"=v": cell} for cell in formulas + harmless]).encode()
    arguments = ("fill", "Say {=v} {out:=A|=B} {n:-2..-1}", "-")
    header, *rows = csv.reader(io.StringIO(run(*arguments, stdin=records).out))

    assert header[0] == "'=v"
    assert [row[0] for row in rows] == ["'" + cell for cell in formulas] + harmless
    assert {row[1] for row in rows} <= {"'=A", "'=B"}
    assert all(float(row[3]) < 0 and float(row[5]) < 0 for row in rows)
    assert run(*arguments, "--json", stdin=records).out.startswith('{"=v": "=1+1", "out": "=')


def test_json_values_keep_their_types(run):
    record = {"id": 7, "review": None, "tags": ["a", {"b": 1.5}], "odd": "\ud83d"}
    result = run("fill", FORM, "-", "--json", stdin=json.dumps(record).encode())
    assert json.loads(result.out).items() >= record.items()


def test_an_existing_file_is_replaced_only_when_asked(fill):
    Path("out.csv").write_text("mine\n")

    assert_refused(fill("-o", "out.csv"), "exists", "--resume", "--overwrite")
    assert_refused(fill("-o", "out.csv", "--resume"), "out.csv.resume")
    assert_refused(fill("-o", "out.csv", "--overwrite", "-m", "./missing"), "missing")
    assert Path("out.csv").read_text() == "mine\n"
    assert fill("-o", "out.csv", "--overwrite").status == 0
    assert Path("out.csv").read_text("utf-8") == fill().out


@pytest.mark.posix
def test_the_input_is_never_the_output(fill):
    Path("link.csv").symlink_to("rows.csv")
    assert_refused(fill("-o", "link.csv", "--overwrite"), "is an input")
    assert Path("rows.csv").read_text("utf-8") == ROWS


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("{text} {a:1..2}", ["no column 'text'", "'id', 'review'"]),
        ("{review}\n  {a:2..1}", ["{a:2..1} at line 2, column 3"]),
        ("{review} {a:/(/}", ["{a:/(/} at line 1, column 10"]),
        ("{review} {ID:1..2}", ["{ID:1..2}", "column 'id' already"]),
        ("{review} {a:1..2} {a_prob:text}", ["column 'a_prob' already"]),
        ("{review}", ["no slot"]),
    ],
)
def test_a_bad_template_leaves_no_output(fill, form, words):
    Path("form.txt").write_text(form)
    assert_refused(fill("-o", "out.csv"), *words)
    assert not list(Path().glob("out*"))


def test_a_bad_row_stops_the_run_and_can_be_skipped(fill):
    Path("rows.csv").write_text(f"id,review\n1,good\n2,{'A' * 200}\n3,bad\n")
    flags = ("-o", "out.csv", "--context-size", 128)

    assert_refused(fill(*flags), "rows.csv, line 3", "128", "--resume --keep-going")
    assert len(Path("out.csv").read_text().splitlines()) == 2
    assert_refused(fill(*flags, "--resume", "--keep-going"), "line 3", "1 row failed")
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text())))
    assert [(row["id"], bool(row["mood"])) for row in rows] == [("1", 1), ("2", 0), ("3", 1)]
