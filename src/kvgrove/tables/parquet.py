"""Read and write Parquet files through pyarrow, a batch of rows at a time."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.tables.columns import require_columns
from kvgrove.tables.grid import Placed, Reading

_BATCH_ROWS, _GROUP_BYTES = 256, 8 << 20
_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([datetime.date]): pa.date32(),
    frozenset([datetime.datetime]): pa.timestamp("us"),
    frozenset([datetime.time]): pa.time64("us"),
    frozenset([datetime.timedelta]): pa.duration("us"),
}


def read_parquet(file: IO[bytes], reading: Reading) -> tuple[list[str], Placed]:
    """Return the columns, and each record with its place."""
    try:
        columns = _open(file).schema_arrow.names
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(reading.name, error) from None
    for column in columns:
        if columns.count(column) > 1:
            raise InvalidRequest(f"{reading.name} has two columns named {column!r}. Rename one.")
    require_columns(reading.fields, columns, reading.name)

    def records() -> Placed:
        rows = (zip(*map(_values, batch.columns), strict=True) for batch in _batches(file))
        try:
            for number, row in enumerate(chain.from_iterable(rows), 1):
                yield f"{reading.name}, row {number}", dict(zip(columns, row, strict=True))
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise _damaged(reading.name, error) from None

    return columns, records()


def infer_schema(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Any:
    """A column whose values are all of one plain type keeps it. Any other is text."""
    kinds: dict[str, set[type]] = {column: set() for column in columns}
    large = dict.fromkeys(columns, 0)
    for row in rows:
        for column, value in row.items():
            if value is not None:
                kinds[column].add(type(value))
            if type(value) is int:
                large[column] = max(large[column], abs(value))

    def type_of(column: str) -> Any:
        fits = large[column] < 2 ** (53 if float in kinds[column] else 63)
        return _TYPES.get(frozenset(kinds[column]), pa.string()) if fits else pa.string()

    return pa.schema([(_valid(column), type_of(column)) for column in columns])


def as_batches(schema: Any, rows: Iterator[Sequence[Any]]) -> Iterator[Any]:
    while some := list(islice(rows, _BATCH_ROWS)):
        yield _batch(schema, some)


def original(file: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    """A file's schema and batches, through which every type and the index of pandas survive."""
    return _open(file).schema_arrow, _batches(file)


def write_parquet(
    file: IO[bytes], schema: Any, batches: Iterable[Any], added: Any, rows: Iterator[Sequence[Any]]
) -> None:
    """Write `batches` with further columns, of the schema `added`, as far as those have `rows`."""
    whole = pa.schema([*schema, *added], schema.metadata)
    group, size = [], 0
    with pq.ParquetWriter(file, whole) as writer:
        for batch in batches:
            if not (some := list(islice(rows, len(batch)))):
                break
            columns = [*batch.slice(0, len(some)).columns, *_batch(added, some).columns]
            group.append(pa.RecordBatch.from_arrays(columns, schema=whole))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _open(file: IO[bytes]) -> Any:
    # With a buffer it reads page by page, and not a row group, which may be the whole file.
    return pq.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)


def _batches(file: IO[bytes]) -> Iterator[Any]:
    yield from _open(file).iter_batches(_BATCH_ROWS, use_threads=False)


def _values(column: Any) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # Python's times end at microseconds.
        if pa.types.is_timestamp(column.type):
            coarse = pa.timestamp("us", column.type.tz)
        else:
            coarse = pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us")
        try:
            column = column.cast(coarse)
        except pa.ArrowInvalid:
            column = column.cast(pa.string())
    elif column.type == pa.float32():  # Else 0.1 would read as 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    return [value if value == value else None for value in column.to_pylist()]


def _batch(schema: Any, rows: Sequence[Sequence[Any]]) -> Any:
    columns = []
    for field, cells in zip(schema, zip(*rows, strict=True), strict=True):
        if field.type == pa.string():
            cells = tuple(None if cell is None else _valid(as_text(cell)) for cell in cells)
        columns.append(pa.array(cells, field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _valid(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()  # JSON can hold half a surrogate pair.


def _damaged(name: str, error: Exception) -> InvalidRequest:
    cause = "".join(c if c.isprintable() else " " for c in str(error)).strip(" .")
    return InvalidRequest(f"{name} is damaged, or is no Parquet file that can be read: {cause}.")
