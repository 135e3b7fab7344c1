"""One run of `kvgrove fill` or `ask`: check all that can be checked, load, write row by row."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from kvgrove import Classifier, Engine, Row, frontend
from kvgrove.cli.label.columns import gold_columns, is_gold, subject_columns
from kvgrove.cli.label.counts import RunCounts
from kvgrove.cli.label.engines import Filler, load_matching_fingerprint, open_filler
from kvgrove.cli.label.table_flags import InputFlags, TableFlags
from kvgrove.cli.label.task_files import TaskFile, digest
from kvgrove.cli.options import EngineFlags
from kvgrove.cli.status import Progress, note, report, show
from kvgrove.cluster.shares import Replicas
from kvgrove.errors import InvalidRequest
from kvgrove.frontend import Task
from kvgrove.labels.ask import AskTask
from kvgrove.labels.calibration import check_calibration_size
from kvgrove.labels.cells import counted
from kvgrove.labels.columns import AddedColumn, added_columns
from kvgrove.labels.fit.classifier import ask_task
from kvgrove.labels.templates.parse import Choice, MultipleChoice
from kvgrove.tables.columns import find_column
from kvgrove.tables.output_file import OutputFile, Take, appending
from kvgrove.tables.reading import Appearance
from kvgrove.tables.records import InputTable, Record, open_records
from kvgrove.tables.results import TextFormat, output_suffix, text_format
from kvgrove.tables.resume_file import Provenance
from kvgrove.tables.text_files import file_name, read_text
from kvgrove.tables.whole_output import WholeOutput

_Write = Callable[[Record, Row], None]
_SEEN_AT_A_GLANCE = 10  # Fewer rows on a terminal need no report.


@dataclass(frozen=True)
class _RunPlan:
    """All that is known before the model loads."""

    task: Task
    whole_input: InputTable
    records: InputTable  # As far as --limit.
    added: list[AddedColumn]
    format: TextFormat | WholeOutput
    made_from: dict[str, str]


@dataclass(frozen=True)
class LabelRun:
    """The arguments of `kvgrove fill` or `ask`, and the steps that carry them out."""

    task_file: TaskFile
    rows_path: str
    flags: EngineFlags
    is_model_named: bool  # Whether the user gave -m.
    reading: InputFlags
    table: TableFlags
    replicas: Replicas | None
    stdout: TextIO

    def run(self) -> None:
        table, suffix = self.table, output_suffix(self.table.output, self.table.as_json)
        if self._output:
            self._output.check(self.task_file.path, self.rows_path)
        begun = self._output.begun() if self._output else None
        with open_records(
            self.rows_path,
            self.task_file.task.columns or (),
            **asdict(self.reading),
            stored_cells_only=bool(begun and begun.stored_cells_only),
            allow_gaps=table.keep_going,
        ) as records:
            if records.skipped:
                note(records.skipped)
            gold = gold_columns(table.gold, self.task_file.task, records, self._rows_name)
            plan = self._plan(records, gold, suffix)
            counts = RunCounts(plan.task.slots, gold, plan.records.count)
            self._compute(plan, begun, counts)
        rows = counts.earlier + counts.filled
        if rows and (gold or rows >= _SEEN_AT_A_GLANCE or not self._is_for_a_terminal):
            show(f"\n{counts.report}\n")
        if table.output:
            note(f"Wrote {table.output}.")
        note(counts.summary())
        if counts.failed:
            raise InvalidRequest(
                f"{counted(counts.failed, 'row')} failed; the slots there are empty."
            )

    @property
    def _output(self) -> OutputFile | None:
        path = self.table.output
        return OutputFile(path, self.table.resume, self.table.overwrite) if path else None

    @property
    def _is_for_a_terminal(self) -> bool:
        return not self.table.output and not self.table.as_json and self.stdout.isatty()

    @property
    def _rows_name(self) -> str:
        return file_name(self.rows_path)

    def _plan(self, records: InputTable, gold: dict[str, str], suffix: str) -> _RunPlan:
        task, table = self.task_file.task, self.table
        fitted = isinstance(self.task_file.questions, Classifier)
        added = added_columns(task.slots, records.columns, table.all_probs, fitted=fitted)
        made_from = {**self.task_file.made_from, "input": records.digest, **self._flag_hashes()}
        if isinstance(task, AskTask):
            shown = subject_columns(task.columns, gold, records, self._rows_name)
            records = records.showing(shown, by_column=task.columns is None)
            questions, instructions = self.task_file.questions, task.instructions or None
            task = ask_task(questions, instructions, shown or None, task.overflow)
            made_from["columns that the model sees"] = digest(shown)
        elif golden := [column for column in task.columns if is_gold(column, gold, records)]:
            doubt = "so its accuracy means little. Take it out of the template"
            warnings.warn(
                f"The model is shown the gold column {golden[0]!r}, {doubt}.", stacklevel=1
            )
        if table.calibrate:
            check_calibration_size(records.count)
        if suffix != ".xlsx":
            records = _without_hidden(records, [*(task.columns or ()), *gold.values()])
        some = records.head(table.limit)
        like = records.appearance if table.output else Appearance()  # A pipe is for programs.
        format = text_format(suffix, records.columns, added, like)
        output = format or WholeOutput(table.output or Path(), some, added)
        return _RunPlan(task, records, some, added, output, made_from)

    def _flag_hashes(self) -> dict[str, str]:
        """Describe the flags that change the output, so that --resume can compare them."""
        hashes, table, keywords = {}, self.table, self.flags.keywords
        slots = self.task_file.task.slots
        if table.calibrate:
            if not any(isinstance(slot, Choice) for slot in slots):
                raise InvalidRequest("--calibrate needs a slot or question that picks one option.")
            hashes["--calibrate"] = "on"
        if table.all_probs:
            if not any(isinstance(slot, Choice | MultipleChoice) for slot in slots):
                raise InvalidRequest("--all-probs needs a slot or question with options.")
            hashes["--all-probs"] = "on"
        if chat_template := keywords.get("chat_template"):
            hashes["--chat-template"] = digest(read_text(str(chat_template)))
        if today := keywords.get("today"):
            hashes["--today"] = str(today)
        return hashes

    def _compute(self, plan: _RunPlan, begun: Provenance | None, counts: RunCounts) -> None:
        flags, engine = self._load(plan, begun)
        with engine:
            frontend.run_task(engine, plan.task, [])  # The model may refuse it: no output before.
            calibration = begun.calibration if begun and not begun.is_older else None
            origin = Provenance(
                {"model": engine.fingerprint, **plan.made_from},
                calibration or self._calibrate(engine, plan),
                stored_cells_only=bool(begun and begun.stored_cells_only),
            )
            with (
                open_filler(engine, flags, plan.task, origin.calibration, self.replicas) as filler,
                self._writer(plan, origin, counts) as write,
            ):
                if begun and begun.is_older and counts.earlier < plan.records.count:
                    note(
                        f"{self.table.output} was begun by an earlier release. From row "
                        f"{counts.earlier + 1:,} on, labels are computed as this release does it."
                    )
                self._fill(filler, plan.records, write, counts)

    def _load(self, plan: _RunPlan, begun: Provenance | None) -> tuple[EngineFlags, Engine]:
        """Load the model, and refuse one other than that of the rows which are done."""
        if not begun or not (output := self._output):
            return self.flags, self.flags.load()
        model = str(begun.made_from.get("model"))
        output.compare(Provenance({"model": model, **plan.made_from}), begun)
        if loaded := load_matching_fingerprint(self.flags, model):
            return loaded
        if not begun.is_older:
            raise output.changed(["model"])
        if not self.is_model_named:
            raise InvalidRequest(
                f"{output.path} was begun by an earlier release, so its model cannot be checked. "
                "To go on, name that model with -m."
            )
        return self.flags, self.flags.load()

    def _calibrate(self, engine: Engine, plan: _RunPlan) -> dict[str, list[float]] | None:
        """Sample the whole input, so that --limit changes no row."""
        if not self.table.calibrate:
            return None
        values = (record.values for record in plan.whole_input)
        with Progress(lambda: (f"calibrating, {engine.stats().computed_tokens:,} tokens", 0, 1)):
            return frontend.calibrate(engine, plan.task, values, plan.whole_input.count)

    @contextmanager
    def _writer(self, plan: _RunPlan, origin: Provenance, counts: RunCounts) -> Iterator[_Write]:
        def with_cells(take: Take) -> _Write:
            return lambda record, row: take(
                record, {c.name: c.cell(row) for c in plan.added}, row.error is not None
            )

        if self._output:
            with self._output.open(plan.format, plan.records, origin, counts.count_earlier) as take:
                yield with_cells(take)
        elif self._is_for_a_terminal:
            from kvgrove.cli.label.row_view import RowView

            yield RowView(plan.task.columns or (), plan.task.slots, plan.records, self.stdout).show
        else:
            assert not isinstance(plan.format, WholeOutput)
            yield with_cells(appending(self.stdout.buffer, plan.format))

    def _fill(self, filler: Filler, records: InputTable, write: _Write, counts: RunCounts) -> None:
        values = (record.values for record in islice(records, counts.earlier, None))
        counts.start()
        rows = filler.fill(values, records.count - counts.earlier)
        shares_the_screen = not self._output and self.stdout.isatty()
        try:
            with Progress(lambda: counts.progress(filler)) as progress:
                for record, row in zip(islice(records, counts.earlier, None), rows, strict=True):
                    if row.error and not self.table.keep_going:
                        flags = "--resume --keep-going" if self._output else "--keep-going"
                        raise InvalidRequest(f"{record.place}: {row.error} ({flags} skips it.)")
                    if row.error:
                        report("warning", f"{record.place}: {row.error}")
                    with progress.hidden() if shares_the_screen else nullcontext():
                        write(record, row)
                    counts.count(record, row, filler)
        except KeyboardInterrupt:
            note("Interrupted. Go on with --resume." if self._output else "Interrupted.")
            note(counts.summary())
            raise


def _without_hidden(table: InputTable, wanted: list[str]) -> InputTable:
    """Leave out a workbook's hidden columns that are not `wanted`, as no other format hides any."""
    named = {find_column(name, table.columns, "") for name in wanted}
    if hidden := [column for column in table.appearance.hidden_columns if column not in named]:
        listed = ", ".join(map(repr, hidden))
        note(f"Hidden columns are left out: {listed}. An .xlsx output keeps them.")
    return table.without(hidden)
