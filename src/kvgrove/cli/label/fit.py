"""One run of `kvgrove fit`: check the known rows, load the model, fit and save."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kvgrove.cli.label.columns import gold_columns, subject_columns
from kvgrove.cli.label.table_flags import InputFlags
from kvgrove.cli.label.task_files import TaskFile
from kvgrove.cli.options import EngineFlags
from kvgrove.cli.status import Pace, duration, note, reused, show
from kvgrove.errors import InvalidRequest
from kvgrove.labels.ask import AskTask
from kvgrove.labels.fit.known import read_known
from kvgrove.tables.columns import find_column
from kvgrove.tables.output_file import OutputFile
from kvgrove.tables.records import InputTable, open_records
from kvgrove.tables.text_files import file_name


def fit_classifier(
    task_file: TaskFile,
    known_path: str,
    gold_flags: Sequence[str],
    reading: InputFlags,
    flags: EngineFlags,
    output: Path,
    *,
    overwrite: bool,
) -> None:
    task, name = task_file.task, file_name(known_path)
    assert isinstance(task, AskTask)
    if not isinstance(task_file.questions, dict):
        raise InvalidRequest(f"{task_file.path} is a classifier. Give fit the file of questions.")
    OutputFile(output, resume=False, overwrite=True).check(task_file.path, known_path)
    if output.exists() and not overwrite:
        raise InvalidRequest(f"{output} exists. Replace it with --overwrite.")
    with open_records(known_path, task.columns or (), **asdict(reading)) as table:
        if table.skipped:
            note(table.skipped)
        gold = gold_columns(gold_flags, task, table, name)
        wanted = None
        if task.columns:
            shown = subject_columns(task.columns, gold, table, name)
            wanted = [find_column(column, table.columns, name) or column for column in shown]
        records = _known_records(table, [*(wanted or table.data_columns), *gold.values()])
    columns = read_known(records, AskTask(task.questions, None, wanted), gold).columns
    if not wanted and len(columns) > 1:
        note(f"The model sees {', '.join(map(repr, columns))}. Choose with --columns.")
    with flags.load() as engine:
        pace = Pace()
        classifier = engine.fit(
            records,
            task.questions,
            gold=gold,
            columns=columns,
            instructions=task.instructions or None,
            progress=True,
        )
        stats = engine.stats()
    classifier.save(output)
    show(f"\n{classifier.report}\n")
    note(f"Wrote {output}. It holds the text of the known rows.")
    tokens = reused(stats.cached_tokens, stats.cached_tokens + stats.computed_tokens)
    note(f"Fitted in {duration(pace.seconds())}; {tokens}")


def _known_records(table: InputTable, columns: Sequence[str]) -> list[dict[str, str]]:
    # `fit` skips an empty row, and this one makes its messages number the others from 1.
    return [dict.fromkeys(columns, "")] + [r.values for r in table.showing(columns, by_column=True)]
