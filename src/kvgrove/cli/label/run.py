"""One run of `kvgrove fill` or `ask`: check all that can be checked, load, write row by row."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from kvgrove import Engine, Row, frontend
from kvgrove.cli.label.engines import Filler, load_as_begun, open_filler
from kvgrove.cli.label.table_flags import TableFlags
from kvgrove.cli.label.tally import Tally
from kvgrove.cli.label.task_files import TaskFile, digest
from kvgrove.cli.options import EngineFlags
from kvgrove.cli.status import Progress, note, report, show
from kvgrove.cluster.shares import Replicas
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import AskTask, Task
from kvgrove.labels.cells import counted
from kvgrove.labels.columns import AddedColumn, added_columns
from kvgrove.labels.templates.parse import Choice
from kvgrove.tables.columns import find_column, require_columns
from kvgrove.tables.output_file import OutputFile, Take, appending
from kvgrove.tables.provenance import Provenance
from kvgrove.tables.records import Record, Records, open_records
from kvgrove.tables.results import (
    TextFormat,
    output_suffix,
    text_format,
)
from kvgrove.tables.text_files import file_name, read_text
from kvgrove.tables.whole_output import WholeOutput

_Write = Callable[[Record, Row], None]
_SEEN_AT_A_GLANCE = 10  # Fewer rows on a terminal need no report.


@dataclass(frozen=True)
class _Plan:
    """All that is known before the model loads."""

    task: Task
    whole_input: Records
    records: Records  # As far as --limit.
    added: list[AddedColumn]
    format: TextFormat | WholeOutput
    made_from: dict[str, str]


@dataclass(frozen=True)
class FillRun:
    task_file: TaskFile
    rows_path: str
    flags: EngineFlags
    table: TableFlags
    replicas: Replicas | None
    stdout: TextIO

    def run(self) -> None:
        table, suffix = self.table, output_suffix(self.table.output, self.table.as_json)
        if self._output:
            self._output.check(self.task_file.path, self.rows_path)
        with open_records(
            self.rows_path,
            self.task_file.task.columns or (),
            encoding=table.encoding,
            header_line=table.header_line,
            allow_gaps=table.keep_going,
        ) as records:
            if records.skipped:
                note(records.skipped)
            gold = self._gold(records.columns)
            plan = self._plan(records, gold, suffix)
            tally = Tally(plan.task.slots, gold, plan.records.count)
            self._compute(plan, tally)
        rows = tally.earlier + tally.filled
        if rows and (gold or rows >= _SEEN_AT_A_GLANCE or not self._is_for_a_terminal):
            show(f"\n{tally.report}\n")
        if table.output:
            note(f"Wrote {table.output}.")
        note(tally.summary())
        if tally.failed:
            raise InvalidRequest(
                f"{counted(tally.failed, 'row')} failed; the slots there are empty."
            )

    @property
    def _output(self) -> OutputFile | None:
        path = self.table.output
        return OutputFile(path, self.table.resume, self.table.overwrite) if path else None

    @property
    def _is_for_a_terminal(self) -> bool:
        return not self.table.output and not self.table.as_json and self.stdout.isatty()

    def _gold(self, columns: Sequence[str]) -> dict[str, str]:
        """The column of known answers for each slot, as the file spells it."""
        gold, slots, name = {}, [slot.name for slot in self.task_file.task.slots], self._rows_name
        for given in self.table.gold:
            slot, _, column = map(str.strip, given.partition("="))
            if slot not in slots or slot in gold or not column:
                raise InvalidRequest(
                    f"--gold {given!r} must be SLOT=COLUMN, at most once for each of "
                    f"{', '.join(map(repr, slots))}."
                )
            require_columns([column], columns, f"--gold {given}: {name}")
            gold[slot] = find_column(column, columns, name) or column
        return gold

    @property
    def _rows_name(self) -> str:
        return file_name(self.rows_path)

    def _plan(self, records: Records, gold: dict[str, str], suffix: str) -> _Plan:
        task, table = self.task_file.task, self.table
        added = added_columns(task.slots, records.columns, table.all_probs)
        made_from = {**self.task_file.made_from, "input": records.digest}
        given = task.columns if task.columns is not None else records.data_columns
        golden = [c for c in given if find_column(c, records.columns, "") in gold.values()]
        if isinstance(task, AskTask):
            shown = [column for column in given if column not in golden]
            if not shown and records.count:
                raise InvalidRequest(f"{self._rows_name} has no column to ask about but the gold.")
            if (task.columns is None and len(shown) > 1) or (task.columns and golden):
                note(f"The model sees {', '.join(map(repr, shown))}. Choose with --columns.")
            records = records.showing(shown, by_column=task.columns is None)
            task = AskTask(task.questions, task.instructions, shown or None)
            made_from["columns that the model sees"] = digest(shown)
        elif golden:
            doubt = "so its accuracy means little. Take it out of the template"
            warnings.warn(
                f"The model is shown the gold column {golden[0]!r}, {doubt}.", stacklevel=1
            )
        for name, is_set in (("--calibrate", table.calibrate), ("--all-probs", table.all_probs)):
            if is_set and not any(isinstance(slot, Choice) for slot in task.slots):
                raise InvalidRequest(
                    f"{name} needs a slot with options, and the template has none."
                )
            made_from |= {name: "on"} if is_set else {}
        if table.calibrate:
            frontend.check_calibration_size(records.count)
        if chat_template := self.flags.keywords.get("chat_template"):
            made_from["--chat-template"] = digest(read_text(str(chat_template)))
        some = records.head(table.limit)
        format = text_format(suffix, records.columns, added)
        output = format or WholeOutput(table.output or Path(), some, added)
        return _Plan(task, records, some, added, output, made_from)

    def _compute(self, plan: _Plan, tally: Tally) -> None:
        output = self._output
        begun = output.begun() if output else None
        model = str(begun.made_from.get("model")) if begun else None
        if output and begun:  # All but the model can be compared before it loads.
            output.compare(Provenance({"model": model, **plan.made_from}), begun)
        if (loaded := load_as_begun(self.flags, model)) is None:
            assert output
            raise output.changed(["model"])
        flags, engine = loaded
        with engine:
            frontend.run_task(engine, plan.task, [])  # The model may refuse it: no output before.
            made_from = {"model": model or engine.fingerprint, **plan.made_from}
            calibration = (begun and begun.calibration) or self._calibrate(engine, plan)
            with (
                open_filler(engine, flags, plan.task, calibration, self.replicas) as filler,
                self._writer(plan, Provenance(made_from, calibration), tally) as write,
            ):
                self._fill(filler, plan.records, write, tally)

    def _calibrate(self, engine: Engine, plan: _Plan) -> dict[str, list[float]] | None:
        """Sample the whole input, so that --limit changes no row."""
        if not self.table.calibrate:
            return None
        values = (record.values for record in plan.whole_input)
        with Progress(lambda: (f"calibrating, {engine.stats().computed_tokens:,} tokens", 0, 1)):
            return frontend.calibrate(engine, plan.task, values, plan.whole_input.count)

    @contextmanager
    def _writer(self, plan: _Plan, origin: Provenance, tally: Tally) -> Iterator[_Write]:
        def with_cells(take: Take) -> _Write:
            return lambda record, row: take(record, {c.name: c.cell(row) for c in plan.added})

        if self._output:
            with self._output.open(plan.format, plan.records, origin, tally.count_earlier) as take:
                yield with_cells(take)
        elif self._is_for_a_terminal:
            from kvgrove.cli.label.row_view import RowView

            yield RowView(plan.task.columns or (), plan.task.slots, plan.records, self.stdout).show
        else:
            assert not isinstance(plan.format, WholeOutput)
            yield with_cells(appending(self.stdout.buffer, plan.format))

    def _fill(self, filler: Filler, records: Records, write: _Write, tally: Tally) -> None:
        values = (record.values for record in islice(records, tally.earlier, None))
        tally.start()
        rows = filler.fill(values, records.count - tally.earlier)
        shares_the_screen = not self._output and self.stdout.isatty()
        try:
            with Progress(lambda: tally.progress(filler.before_first_row)) as progress:
                for record, row in zip(islice(records, tally.earlier, None), rows, strict=True):
                    if row.error and not self.table.keep_going:
                        flags = "--resume --keep-going" if self._output else "--keep-going"
                        raise InvalidRequest(f"{record.place}: {row.error} ({flags} skips it.)")
                    if row.error:
                        report("warning", f"{record.place}: {row.error}")
                    with progress.hidden() if shares_the_screen else nullcontext():
                        write(record, row)
                    tally.count(record, row, filler.start_seconds())
        except KeyboardInterrupt:
            note("Interrupted. Go on with --resume." if self._output else "Interrupted.")
            note(tally.summary())
            raise
