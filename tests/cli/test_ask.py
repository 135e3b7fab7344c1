import csv
import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest

import kvgrove
from kvgrove import Question
from kvgrove.labels.cells import as_text
from kvgrove.tables.records import open_records
from tests.support.checks import wait_until
from tests.support.commands import assert_refused, start

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

QUESTIONS = {
    "refund": "Money back?",
    "team": {"text": "Who?", "options": {"tree": "a plant", "water": None}},
    "urgency": {"text": "How soon?", "options": "1..3"},
}
AS_OBJECTS = {
    "refund": "Money back?",
    "team": Question("Who?", {"tree": "a plant", "water": None}),
    "urgency": Question("How soon?", range(1, 4)),
}
RECORDS = [
    {"id": f"{n:03}", "ticket": f"story {n * 37}", "truth": ["Tree", "water"][n % 3 == 0]}
    for n in range(24)
]


def write_rows(records):
    lines = [records[0], *(record.values() for record in records)]
    Path("rows.csv").write_text("".join(",".join(line) + "\n" for line in lines))


def parsed(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.fixture
def ask(run):
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    write_rows(RECORDS)
    return lambda *flags: run("ask", "questions.json", "rows.csv", "--no-cache-dir", *flags)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ([], {}),
        (
            ["--columns", "Ticket", "--instructions", "Hi."],
            {"columns": ["ticket"], "instructions": "Hi."},
        ),
        (["--calibrate"], {"calibrate": True}),
    ],
)
def test_the_command_answers_as_the_engine_does(ask, engine, flags, keywords):
    rows = list(engine.ask(RECORDS, AS_OBJECTS, **keywords))[:5]
    expected = kvgrove.to_frame(rows).to_dict("records")
    assert parsed(ask("--json", "--limit", 5, *flags)) == expected
    assert list(expected[0])[3:6] == ["refund", "refund_prob", "team"]


def test_the_last_line_counts_the_questions_too(ask, new_engine):
    engine = new_engine()
    list(engine.ask(RECORDS[:1], AS_OBJECTS))
    reused, total = re.search(r"([\d,]+) of ([\d,]+) prompt", ask("--limit", 1).err).groups()
    computed = int(total.replace(",", "")) - int(reused.replace(",", ""))
    assert computed == engine.stats().computed_tokens


def test_the_disk_tier_is_announced_when_its_folder_is_made(ask, run, monkeypatch, tmp_path):
    monkeypatch.setattr("kvgrove.system.cache_folder", lambda: tmp_path / "cache")
    first, second = (run("ask", "questions.json", "rows.csv", "--limit", 1).err for _ in range(2))
    assert str(tmp_path / "cache") in first
    assert "--no-cache-dir" in first
    assert "--no-cache-dir" not in second


def test_fill_calibrates_as_the_engine_does(ask, run, engine):
    form = "{ticket} is {team:tree|water}"
    plain, calibrated = (
        [row.scores["team"].probs["tree"] for row in engine.fill(form, RECORDS, calibrate=each)]
        for each in (False, True)
    )
    rows = parsed(run("fill", form, "rows.csv", "--json", "--calibrate", "--all-probs"))
    assert [row["team_prob_tree"] for row in rows] == calibrated != plain


def test_all_probs_adds_a_column_for_each_option(ask):
    (row,) = csv.DictReader(io.StringIO(ask("--all-probs", "--limit", 1).out))
    assert list(row)[3:7] == ["refund", "refund_prob", "refund_prob_true", "refund_prob_false"]
    assert row["refund_prob"] == row[f"refund_prob_{row['refund']}"]
    assert sum(float(row[f"urgency_prob_{n}"]) for n in (1, 2, 3)) == pytest.approx(1)


@pytest.mark.parametrize("columns", [[], ["--columns", "id,ticket,truth"]])
def test_gold_is_hidden_from_the_model_and_gives_the_accuracy(ask, engine, columns):
    result = ask("--json", "--gold", "team=Truth", *columns)
    rows, unseen = parsed(result), engine.ask(RECORDS, AS_OBJECTS, columns=["id", "ticket"])
    right = sum(row["team"] == row["truth"].lower() for row in rows)

    assert [r["team_prob"] for r in rows] == [max(r.scores["team"].probs.values()) for r in unseen]
    assert f"Accuracy {right / 24:.1%}, {right} of 24" in result.err
    assert "The model sees 'id', 'ticket'." in result.err


KINDS = {
    "topics": {"text": "Which?", "options": ["tree", "water"], "multiple": True},
    "who": {"text": "Who?", "type": "text"},
    "count": {"text": "How many?", "type": "int"},
    "facts": {
        "text": "Describe it.",
        "schema": {
            "type": "object",
            "properties": {"paid": {"type": "boolean"}, "kind": {"enum": ["a", "b"]}},
            "required": ["paid", "kind"],
        },
    },
}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_every_kind_of_question_has_its_columns_in_every_format(ask, suffix):
    Path("questions.json").write_text(json.dumps(KINDS))
    write_rows([RECORDS[0], {**RECORDS[1], "ticket": ""}, RECORDS[2]])
    flags = ["--columns", "ticket", "--all-probs"]
    expected = parsed(ask("--json", *flags))
    ask(*flags, "-o", f"out.{suffix}", "--limit", 2)
    resumed = ask(*flags, "-o", f"out.{suffix}", "--resume")

    assert resumed.status == 0
    with open_records(f"out.{suffix}", []) as table:
        written = [{name: as_text(cell) for name, cell in r.cells.items()} for r in table]
    assert written == [{name: as_text(cell) for name, cell in row.items()} for row in expected]
    assert list(expected[0])[3:] == [
        *("topics", "topics_prob", "topics_prob_tree", "topics_prob_water", "who", "count"),
        *("facts", "facts_paid", "facts_kind"),
    ]
    assert isinstance(expected[0]["topics"], list)
    assert set(list(expected[1].values())[3:]) == {None}
    if suffix == "parquet":
        assert list(pd.read_parquet("out.parquet")["topics"][0]) == expected[0]["topics"]


def test_a_row_with_an_empty_subject_has_no_label_and_is_counted_after_a_resume_too(ask):
    write_rows([RECORDS[0], {**RECORDS[1], "ticket": " "}, RECORDS[2]])
    flags = ["--columns", "ticket", "-o", "out.csv", "--resume"]
    for result in (ask(*flags, "--limit", 2), ask(*flags)):
        assert result.status == 0
        assert re.search(r"\d rows.* 1 .*empty", result.err)
    rows = csv.DictReader(io.StringIO(Path("out.csv").read_text()))
    assert [bool(row["team"]) for row in rows] == [True, False, True]


def test_one_value_for_all_rows_is_said_with_what_to_try(ask, run):
    write_rows([{**record, "ticket": "the same"} for record in RECORDS])
    command = ["fill", "{ticket} {team:tree|water}", "rows.csv"]
    said = " ".join(run(*command).err.split())
    assert re.search(r"All 24 rows got the same value, '\w+'\..* --gold, and let kvgrove fit", said)
    assert "is shown the gold column 'ticket'" in run(*command, "--gold", "team=ticket").err


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_raised_limit_resumes_to_the_same_output_and_report(ask, name):
    flags = ["--calibrate", "--gold", "team=truth", "--columns", "ticket", "-o"]
    whole = ask(*flags, f"whole-{name}")
    ask(*flags, name, "--limit", 7)

    assert_refused(ask(*flags, name, "--resume", "--limit", 6), "--limit may be raised")
    resumed = ask(*flags, name, "--resume")
    assert "after 7 done earlier" in resumed.err
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()
    judged = [re.findall(r"Accuracy.*|  row \d.*", each.err) for each in (whole, resumed)]
    assert judged[0] == judged[1] != []


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--calibrate"], "--calibrate"),
        (["--all-probs"], "--all-probs"),
        (["--today", "2026-01-31"], "--today"),
        (["--instructions", "Hi."], "--instructions"),
        (["--columns", "ticket"], "the columns that the model sees"),
        (["--gold", "team=truth"], "the columns that the model sees"),
    ],
)
def test_a_flag_that_changes_the_output_cannot_be_added_or_dropped(ask, flags, part):
    for first, second in (([], flags), (flags, [])):
        assert ask("-o", "out.csv", "--overwrite", "--limit", 1, *first).status == 0
        assert_refused(ask("-o", "out.csv", "--resume", *second), f"{part} changed")


def test_a_chat_template_replaces_the_models_and_may_not_change_on_resuming(ask):
    Path("chat.jinja").write_text("{% for m in messages %}> {{ m.content }}{% endfor %}")
    flags = ["--limit", 1, "--chat-template", "chat.jinja", "-o", "out.csv"]
    assert ask(*flags).status == 0
    assert Path("out.csv").read_text() != ask("--limit", 1).out

    Path("chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert_refused(ask(*flags, "--resume"), "--chat-template changed")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_killed_run_resumes_to_the_same_bytes(ask, tiny_flags, name):
    Path("questions.json").write_text('{"refund": "Money back?"}')
    write_rows([{"ticket": f"story {n}"} for n in range(400)])
    growing = Path("out.csv" if name == "out.csv" else "out.parquet.resume")
    flags = ["--calibrate", "--no-cache-dir", "-o"]
    with start(["ask", "questions.json", "rows.csv", *flags, name, *tiny_flags]) as process:
        wait_until(lambda: process.poll() or (growing.exists() and growing.stat().st_size > 800))
        process.kill()

    assert re.search(r"\d rows in .* after \d+ done earlier", ask(*flags, name, "--resume").err)
    assert ask(*flags, f"whole-{name}").status == 0
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


@pytest.mark.parametrize(
    ("questions", "flags", "message"),
    [
        ({"a": "A?"}, ["--columns", "body"], "no column 'body'"),
        ({"a": "A?"}, ["--columns", ","], "names no column"),
        ({"a": "A?"}, ["--overflow", "cut"], "truncate"),
        ({"a": {"text": "A?", "type": "text"}}, ["--calibrate"], "picks one option"),
        ({"a": "A?"}, ["--gold", "b=truth"], "SLOT=COLUMN"),
        ({"a": "A?"}, ["--gold", "a=label"], "no column 'label'"),
        ({"a": "A?"}, ["--gold", "a=truth", "--columns", "truth"], "but the gold"),
        ({"Truth": "A?"}, [], "The question 'Truth' adds the column"),
        ({"a": {"text": "A?", "options": []}}, [], "two options or more"),
        ({"a": {"text": "A?", "options": "yes,no"}}, [], "two options or more"),
        ({"a": {"text": "A?", "options": ["x", "x"]}}, [], "'x'"),
        ({"a": {"text": "A?", "options": [["x"], None]}}, [], "each option must be"),
        ({"a": {"text": "A?", "options": "5..1"}}, [], "runs backwards"),
        ({"a": {"text": "A?", "choices": ["x", "y"]}}, [], "'choices' is none of"),
        ({"a": {"options": ["x", "y"]}}, [], 'needs a "text"'),
        ({"a": 5}, [], "The question 'a'"),
        (["A?"], [], "questions by name"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(ask, questions, flags, message):
    Path("questions.json").write_text(json.dumps(questions))
    assert_refused(ask("-o", "out.csv", "-m", "./missing", *flags), message)
    assert not list(Path().glob("out*"))


def test_too_few_rows_to_calibrate_are_refused_before_the_model_loads(ask):
    write_rows(RECORDS[:19])
    assert_refused(ask("--calibrate", "-m", "./missing"), "at least 20")


def test_a_row_that_is_too_long_stops_the_run_or_is_left_empty(ask):
    write_rows([{"ticket": text} for text in ("short", "A" * 5000, "short")])
    assert_refused(ask("--context-size", 400), "rows.csv, line 3", "--keep-going")
    result = ask("--context-size", 400, "--keep-going")
    assert [bool(row["team"]) for row in csv.DictReader(io.StringIO(result.out))] == [1, 0, 1]
    rows = parsed(ask("--context-size", 400, "--overflow", "truncate", "--json"))
    assert all(row["team"] for row in rows)
    assert len(rows[1]["ticket"]) == 5000
