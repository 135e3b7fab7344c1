"""Outputs that cannot grow by a row: workbooks and Parquet files.

Each row's new cells go to `OUT.resume`. The output is written whole, from the input and that file,
when a run begins and when it stops. `OUT.resume` also gets the hash of each output that is written,
so that an output which the user has edited is not replaced.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from kvgrove.files import replacing
from kvgrove.labels.columns import AddedColumn
from kvgrove.tables.records import InputTable
from kvgrove.tables.resume_file import ResumeFile


class WholeOutput:
    """A workbook or Parquet output. Making one checks that its format can hold the input."""

    def __init__(self, path: Path, records: InputTable, added: Sequence[AddedColumn]) -> None:
        self._path, self._records, self.added = path, records, [column.name for column in added]
        self._is_workbook = path.suffix.lower() == ".xlsx"
        if self._is_workbook:
            from kvgrove.tables.workbook_output import check_fits

            placed = ((record.place, record.cells) for record in records)
            check_fits(path.name, [*records.columns, *self.added], records.count, placed)
            return
        from kvgrove.tables.parquet import added_schema, infer_schema

        cells = () if records.parquet else (record.cells for record in records)
        self._schema = infer_schema(records.columns, cells)
        self._added_schema = added_schema(added)

    def publish(self, journal: ResumeFile) -> None:
        """Replace the output with one that has all the rows of the journal."""
        try:
            with replacing(self._path, private=False) as file:
                self._write(file, journal)
                file.flush()
                journal.append(hash_of(file.name))
                journal.sync()
        except PermissionError:
            raise OSError(
                f"Cannot replace {self._path}, perhaps since a program has it open. Close it "
                "and run again; --resume keeps the rows that are done."
            ) from None

    def _write(self, file: IO[bytes], journal: ResumeFile) -> None:
        table = self._records
        inputs = ((r.place, [r.cells.get(column) for column in table.columns]) for r in table)
        if self._is_workbook:
            from kvgrove.tables.workbook_output import write_workbook

            both = zip(journal.rows(), inputs, strict=False)
            rows = ((place, old + new) for new, (place, old) in both)
            write_workbook(file, [*table.columns, *self.added], rows, table.appearance)
            return
        from kvgrove.tables import parquet

        if table.parquet:
            schema, batches = parquet.original(table.parquet, sum(1 for _ in journal.rows()))
        else:
            schema, batches = self._schema, parquet.as_batches(self._schema, (c for _, c in inputs))
        parquet.write_parquet(file, schema, batches, self._added_schema, journal.rows())


def hash_of(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
