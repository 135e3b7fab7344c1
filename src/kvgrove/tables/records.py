"""The input of the commands that label a table. All its records are checked before any work."""

import codecs
import hashlib
import json
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_json, as_text, counted
from kvgrove.tables.binary_formats import binary_format
from kvgrove.tables.columns import find_column, require_columns
from kvgrove.tables.delimited import read_delimited
from kvgrove.tables.json_records import is_json, read_json_records
from kvgrove.tables.reading import Appearance, PlacedRows, TableReading
from kvgrove.tables.scratch import scratch_copy, scratch_file
from kvgrove.tables.text_files import as_text_file, file_name, open_bytes


@dataclass(frozen=True)
class Record:
    """One row of the input."""

    place: str  # For messages, such as "rows.csv, line 7".
    cells: dict[str, Any]  # By the file's column names.
    values: dict[str, str]  # By the names of the fields that were asked for.


@dataclass(frozen=True)
class InputTable:
    """A file's records, copied to disk: they take no memory, and a later edit cannot reach them."""

    columns: list[str]
    count: int
    digest: str  # Of the content, so saving the same rows in another encoding keeps it.
    skipped: str  # A sentence on the lines that gave no record, if there were any.
    appearance: Appearance
    _copy: IO[bytes]
    parquet: IO[bytes] | None = None  # A copy of the file, if it is in that format.
    _values: Callable[[Record], dict[str, str]] | None = None
    _left_out: Sequence[str] = ()

    @property
    def data_columns(self) -> list[str]:
        """The columns that are neither hidden nor the index of a pandas frame."""
        others = {*self.appearance.hidden_columns, *self.appearance.index_columns}
        return [name for name in self.columns if name not in others]

    def head(self, count: int | None) -> "InputTable":
        return replace(self, count=min(self.count, count or self.count))

    def without(self, columns: Sequence[str]) -> "InputTable":
        """Leave these columns out of the records' cells."""
        kept = [name for name in self.columns if name not in columns]
        return replace(self, columns=kept, _left_out=columns)

    def showing(self, names: Sequence[str], *, by_column: bool) -> "InputTable":
        """Give the records other `values`: those of these columns, or of these fields only."""
        if by_column:
            return replace(self, _values=lambda r: {n: as_text(r.cells.get(n)) for n in names})
        return replace(self, _values=lambda r: {n: r.values[n] for n in names if n in r.values})

    def __iter__(self) -> Iterator[Record]:
        position = 0  # Each pass keeps its own, so passes may overlap.
        for _ in range(self.count):
            self._copy.seek(position)
            record = Record(*pickle.load(self._copy))
            position = self._copy.tell()
            for column in self._left_out:
                del record.cells[column]
            yield replace(record, values=self._values(record)) if self._values else record


@contextmanager
def open_records(
    path: str,
    fields: Sequence[str],
    *,
    encoding: str | None = None,
    header_line: int | None = None,
    quotes: bool | None = None,
    stored_cells_only: bool = False,
    allow_gaps: bool = False,
) -> Iterator[InputTable]:
    """Read all of `path`. Each field needs a column, in every record unless `allow_gaps`."""
    reading = TableReading(file_name(path), fields, header_line, quotes, stored_cells_only)
    with ExitStack() as kept:
        with ExitStack() as source:
            raw, parquet = source.enter_context(open_bytes(path)), None
            if (suffix := binary_format(raw, reading.name)) == ".parquet":
                from kvgrove.tables.parquet import read_parquet

                parquet = kept.enter_context(scratch_copy(raw))
                header, rows = read_parquet(parquet, reading)
            elif suffix:
                from kvgrove.tables.workbooks import read_workbook

                header, rows = read_workbook(raw, reading)
            else:
                has_bom = raw.read(3) == codecs.BOM_UTF8
                raw.seek(0)
                file = source.enter_context(as_text_file(raw, reading.name, encoding))
                reading.appearance.needs_bom = has_bom or file.encoding != "utf-8-sig"
                header, rows = _read_text(file, reading)
            records = _keep(header, rows, kept.enter_context(scratch_file()), reading, allow_gaps)
        yield replace(records, parquet=parquet)


def stored_text(value: object) -> str:
    """Spell a value that JSON lacks, for the hash in `OUT.resume`. This must never change."""
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def _read_text(file: IO[str], reading: TableReading) -> tuple[list[str], PlacedRows]:
    if not any(re.search(r"[^\s,;|]", line) for line in file):
        raise InvalidRequest(
            f"{reading.name} is empty. It needs a header and rows, or JSON records."
        )
    file.seek(0)
    if is_json(file, reading):
        return [], read_json_records(file, reading)
    return read_delimited(file, reading)


def _keep(
    header: list[str], rows: PlacedRows, copy: IO[bytes], reading: TableReading, allow_gaps: bool
) -> InputTable:
    """Copy the records, and check that they have the fields."""
    fields, digest, count, gap = reading.fields, hashlib.sha256(), 0, None
    columns, found = dict.fromkeys(header), set[str]()
    for place, cells in rows:
        try:
            values = _values(cells, fields, place)
            digest.update(json.dumps(cells, default=stored_text).encode())
            as_json(cells)  # The output will need it, and it takes the deepest recursion.
            pickle.dump((place, cells, values), copy)
        except RecursionError:
            raise InvalidRequest(f"{place}: the record is nested too deeply.") from None
        if len(values) < len(fields):
            gap = gap or (place, list(cells))
        found.update(values)
        columns.update(dict.fromkeys(cells))
        count += 1
    copy.flush()
    if gap:
        require_columns([f for f in fields if f not in found], list(columns), reading.name)
    if gap and not allow_gaps:
        require_columns(fields, gap[1], gap[0])
    skipped = _skipped(reading)
    return InputTable(list(columns), count, digest.hexdigest(), skipped, reading.appearance, copy)


def _skipped(reading: TableReading) -> str:
    total = reading.skipped.total()
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in reading.skipped.items() if count)
    return kinds and f"Skipped {counted(total, 'line')} of {reading.name}: {kinds}."


def _values(cells: dict[str, Any], fields: Sequence[str], place: str) -> dict[str, str]:
    columns = {
        field: field if field in cells else find_column(field, cells, place) for field in fields
    }
    return {
        field: as_text(cells[column]) for field, column in columns.items() if column is not None
    }
