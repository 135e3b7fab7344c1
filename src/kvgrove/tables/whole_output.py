"""Outputs that cannot grow by a row: workbooks and Parquet files.

Each row's new cells go to a journal, as a line of JSON. The output is written whole from the input
and the journal when a run begins and when it stops. The journal also has the hash of each output
that was written, so that one which the user has edited is not replaced.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from kvgrove.labels.columns import AddedColumn
from kvgrove.tables.records import Records


class Journal:
    """The lines after the first of an open file: a list for a row, a string for a hash."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append(self, entry: list[Any] | str) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def entries(self) -> Iterator[tuple[Any, int]]:
        """Yield each entry and where it ends, up to the first that is torn."""
        self._file.seek(0)
        self._file.readline()
        with suppress(ValueError, RecursionError):
            while (line := self._file.readline()).endswith(b"\n"):
                yield json.loads(line), self._file.tell()

    def rows(self) -> Iterator[list[Any]]:
        return (entry for entry, _ in self.entries() if isinstance(entry, list))

    def sync(self) -> None:
        os.fsync(self._file.fileno())


class WholeOutput:
    """The columns of an output, checked against what its format can hold."""

    def __init__(self, path: Path, records: Records, added: Sequence[AddedColumn]) -> None:
        self._path, self._records, self.added = path, records, [column.name for column in added]
        self._is_workbook = path.suffix.lower() == ".xlsx"
        if self._is_workbook:
            from kvgrove.tables.workbooks import check_fits

            placed = ((record.place, record.cells) for record in records)
            check_fits(path.name, [*records.columns, *self.added], records.count, placed)
            return
        from kvgrove.tables.parquet import infer_schema

        cells = () if records.parquet else (record.cells for record in records)
        self._schema = infer_schema(records.columns, cells)
        examples = ({column.name: value} for column in added for value in column.examples())
        self._added_schema = infer_schema(self.added, examples)

    def publish(self, journal: Journal) -> None:
        """Replace the output with one that has all the rows of the journal."""
        target = self._path.resolve()
        draft = target.with_name(f"{target.name}.part")
        try:
            with open(draft, "wb") as file:
                self._write(file, journal.rows())
            journal.append(hash_of(draft))
            journal.sync()
            with open(draft, "ab") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # It may not exist yet.
                os.chmod(draft, target.stat().st_mode)
            try:
                os.replace(draft, target)
            except PermissionError:
                raise OSError(
                    f"Cannot replace {self._path}, perhaps since a program has it open. Close it "
                    "and run again; --resume keeps the rows that are done."
                ) from None
        finally:
            draft.unlink(missing_ok=True)

    def _write(self, file: IO[bytes], new_cells: Iterator[list[Any]]) -> None:
        columns = self._records.columns
        inputs = ([record.cells.get(column) for column in columns] for record in self._records)
        if self._is_workbook:
            from kvgrove.tables.workbooks import write_workbook

            rows = (old + new for new, old in zip(new_cells, inputs, strict=False))
            write_workbook(file, [*columns, *self.added], rows)
            return
        from kvgrove.tables import parquet

        if self._records.parquet:
            schema, batches = parquet.original(self._records.parquet)
        else:
            schema, batches = self._schema, parquet.as_batches(self._schema, inputs)
        parquet.write_parquet(file, schema, batches, self._added_schema, new_cells)


def hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
