"""The output file of `kvgrove fill` and `ask`, which is never replaced unasked.

An output of text grows row by row, so the file itself says how far a run came. For other formats
`OUT.resume` says it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from kvgrove.errors import InvalidRequest
from kvgrove.system import try_lock
from kvgrove.tables.records import InputTable, Record
from kvgrove.tables.results import TextFormat
from kvgrove.tables.resume_file import Provenance, ResumeFile
from kvgrove.tables.whole_output import WholeOutput, hash_of

_START_OVER = "Name another output, or start again with --overwrite."
_OTHER_ARITHMETIC = "Another --precision, or another kind of CPU, counts as another model. "

# Takes an input record, the cells that it gains, and whether it failed.
Take = Callable[[Record, Mapping[str, Any], bool], None]


@dataclass(frozen=True)
class OutputFile:
    """The file that `-o` names, and what the user allows if it exists."""

    path: Path
    resume: bool
    overwrite: bool

    def check(self, *inputs: str) -> None:
        """Refuse what can be refused before the model loads. Writes nothing."""
        if self.resume and self.overwrite:
            raise InvalidRequest("--resume and --overwrite contradict each other; give one.")
        if not self.path.parent.is_dir():
            raise InvalidRequest(f"There is no folder {self.path.parent}. Create it first.")
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise InvalidRequest(f"{self.path} is not a regular file. Name another output.")
        if any(os.path.exists(name) and self.path.samefile(name) for name in inputs):
            raise InvalidRequest(f"{self.path} is an input of this run. Name another output.")
        if not self.resume and not self.overwrite:
            raise InvalidRequest(
                f"{self.path} exists. Continue it with --resume, or replace it with --overwrite."
            )

    def begun(self) -> Provenance | None:
        """Return the provenance of the rows that this run continues, if it continues any."""
        if not self._continues():
            return None
        try:
            with open(self._resume_path, "rb") as file:
                return self._read_provenance(ResumeFile(file))
        except FileNotFoundError:
            raise self._no_provenance() from None

    def compare(self, origin: Provenance, begun: Provenance) -> None:
        """Refuse to add rows made from `origin` to rows that were `begun` from something else."""
        # A model's hash under an older stamp says nothing, so the caller has to judge the model.
        if parts := [p for p in origin.changes_from(begun) if p != "model" or not begun.is_older]:
            raise self.changed(parts)

    def changed(self, parts: Sequence[str]) -> InvalidRequest:
        named = " and ".join(part if part[:2] == "--" else f"the {part}" for part in parts)
        return InvalidRequest(
            f"Cannot resume {self.path}: {named} changed since it was begun. "
            f"{_OTHER_ARITHMETIC if 'model' in parts else ''}{_START_OVER}"
        )

    def open(
        self, format: TextFormat | WholeOutput, table: InputTable, origin: Provenance, earlier: Take
    ) -> AbstractContextManager[Take]:
        """Give `earlier` each row that the file has. The block gets a function that adds a row."""
        if isinstance(format, WholeOutput):
            return self._open_whole(format, table, origin, earlier)
        return self._open_text(format, table, origin, earlier)

    @contextmanager
    def _open_text(
        self, format: TextFormat, table: InputTable, origin: Provenance, earlier: Take
    ) -> Iterator[Take]:
        with (
            self._locked(self.path, "a+b" if self.resume or self.overwrite else "xb") as file,
            open(self._resume_path, "a+b") as beside,
        ):
            journal, done, end = ResumeFile(beside), 0, 0
            if begun := self.begun():
                self.compare(origin, begun)
                format, has_header = self._find_format(file, format)
                if has_header:
                    done, end = self._read_text_rows(file, format, table, journal, earlier)
            file.truncate(end)  # First, so that no old row gets the new provenance.
            _note_origin(journal, origin, begun)
            yield _noting_failures(appending(file, format, with_header=not end), journal, done)
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _open_whole(
        self, output: WholeOutput, table: InputTable, origin: Provenance, earlier: Take
    ) -> Iterator[Take]:
        with self._locked(self._resume_path, "a+b") as beside:
            journal, done = ResumeFile(beside), 0
            self.check()  # Another run may have made the file while the model loaded.
            if begun := self._read_provenance(journal) if self._continues() else None:
                self.compare(origin, begun)
                done = self._read_journal_rows(journal, output, table, earlier)
            _note_origin(journal, origin, begun)
            if not begun:
                output.publish(journal)

            def append(record: Record, cells: Mapping[str, Any], failed: bool) -> None:
                journal.append(list(cells.values()))

            try:
                yield _noting_failures(append, journal, done)
            finally:
                output.publish(journal)

    @property
    def _resume_path(self) -> Path:
        return self.path.with_name(self.path.name + ".resume")

    def _continues(self) -> bool:
        return self.resume and self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def _locked(self, path: Path, mode: str) -> Iterator[IO[bytes]]:
        try:
            file = open(path, mode)  # noqa: SIM115
        except PermissionError:
            remedy = "Close any program that has it open, or name another output."
            raise InvalidRequest(f"Cannot write {path}: permission denied. {remedy}") from None
        with file:
            if not try_lock(file):
                raise InvalidRequest(f"Another run is writing {self.path}. Let it end.")
            yield file

    def _read_provenance(self, journal: ResumeFile) -> Provenance:
        if origin := journal.provenance():
            return origin
        raise self._no_provenance()

    def _find_format(self, file: IO[bytes], format: TextFormat) -> tuple[TextFormat, bool]:
        """Return the variant of `format` that the file has, and whether its header is whole."""
        variants: Sequence[TextFormat] = format.variants()
        file.seek(0)
        start = file.read(max(len(variant.header) for variant in variants))
        for variant in variants:
            if start.startswith(variant.header):
                return variant, True
        if any(variant.header.startswith(start) for variant in variants):
            return format, False
        raise self._edited("its header")

    def _read_text_rows(
        self,
        file: IO[bytes],
        format: TextFormat,
        table: InputTable,
        journal: ResumeFile,
        earlier: Take,
    ) -> tuple[int, int]:
        """Check each whole row against the input. Returns their number, and where they end."""
        inputs, failed, done, written = iter(table), journal.failed_rows(), 0, b""
        end = file.seek(len(format.header))
        for line in file:
            written += line
            if not format.is_whole(written):
                continue
            if (record := next(inputs, None)) is None:
                raise self._too_long(done)
            if (cells := format.added_cells(written, record.cells)) is None:
                raise self._edited(f"its row {done + 1}")
            earlier(record, cells, done in failed)
            done, end, written = done + 1, end + len(written), b""
        return done, end

    def _read_journal_rows(
        self, journal: ResumeFile, output: WholeOutput, table: InputTable, earlier: Take
    ) -> int:
        """Check that the output is one that a run wrote. Returns the number of rows done."""
        if hash_of(self.path) not in journal.entries():
            raise self._edited("it")
        inputs, failed, done = iter(table), journal.failed_rows(), 0
        for cells in journal.rows():
            if len(cells) != len(output.added):
                raise self._no_provenance()
            if (record := next(inputs, None)) is None:
                raise self._too_long(done)
            earlier(record, dict(zip(output.added, cells, strict=True)), done in failed)
            done += 1
        return done

    def _no_provenance(self) -> InvalidRequest:
        return InvalidRequest(
            f"Cannot resume {self.path}: {self._resume_path.name}, which says what it was made "
            f"from, is missing, damaged or from a later release. {_START_OVER}"
        )

    def _edited(self, part: str) -> InvalidRequest:
        return InvalidRequest(
            f"Cannot resume {self.path}: {part} is not as it was written. {_START_OVER}"
        )

    def _too_long(self, rows: int) -> InvalidRequest:
        return InvalidRequest(
            f"Cannot resume {self.path}: it has more than the {rows:,} rows of this run. "
            "--limit may be raised or dropped, but not lowered."
        )


def appending(file: IO[bytes], format: TextFormat, *, with_header: bool = True) -> Take:
    """Return a function that writes a row to `file` at once."""

    def append(record: Record, cells: Mapping[str, Any], failed: bool) -> None:
        file.write(format.record(record.cells, cells))
        file.flush()

    if with_header:
        file.write(format.header)
    return append


def _note_origin(journal: ResumeFile, origin: Provenance, begun: Provenance | None) -> None:
    if begun:
        journal.drop_torn_end()
    else:
        journal.clear()
    if origin != begun:
        journal.append_provenance(origin)


def _noting_failures(append: Take, journal: ResumeFile, done: int) -> Take:
    """Note which rows fail, since empty cells can also be an answer."""
    positions = count(done)

    def note_and_append(record: Record, cells: Mapping[str, Any], failed: bool) -> None:
        position = next(positions)
        if failed:
            journal.append(position)
        append(record, cells, failed)

    return note_and_append
