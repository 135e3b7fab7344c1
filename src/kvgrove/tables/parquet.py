"""Read and write Parquet files through pyarrow, a batch of rows at a time."""

import datetime
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import AddedColumn
from kvgrove.labels.records import frame_rows
from kvgrove.tables.columns import require_columns
from kvgrove.tables.reading import PlacedRows, TableReading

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


def read_parquet(file: IO[bytes], reading: TableReading) -> tuple[list[str], PlacedRows]:
    """Return the columns, and each row with its place."""
    try:
        parquet = _open(file)
        stored = parquet.schema_arrow.names
        index = [] if reading.stored_cells_only else _pandas_index(parquet.schema_arrow)
        implied = _implied_index(index, stored, parquet.metadata.num_rows)
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(reading.name, error) from None
    for column in stored:
        if stored.count(column) > 1:
            raise InvalidRequest(f"{reading.name} has two columns named {column!r}. Rename one.")
    columns = [*stored, *implied]
    require_columns(reading.fields, columns, reading.name)
    reading.appearance.index_columns = [
        name for name in columns if name in (*index, *implied) or name.startswith("__index_level_")
    ]

    def records() -> PlacedRows:
        values = partial(_values, reading=reading)
        rows = (zip(*map(values, batch.columns), strict=True) for batch in _batches(file))
        try:
            for position, row in enumerate(chain.from_iterable(rows)):
                cells = [*row, *(labels[position] for labels in implied.values())]
                yield f"{reading.name}, row {position + 1}", dict(zip(columns, cells, strict=True))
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


def added_schema(added: Sequence[AddedColumn]) -> Any:
    """Return the types of the new columns. A list of texts stays a list."""
    fields = []
    for column in added:
        examples = column.examples()
        (field,) = infer_schema([column.name], ({column.name: value} for value in examples))
        is_texts = isinstance(examples[0], list) and all(isinstance(x, str) for x in examples[0])
        fields.append(field.with_type(pa.list_(pa.string())) if is_texts else field)
    return pa.schema(fields)


def as_batches(schema: Any, rows: Iterator[Sequence[Any]]) -> Iterator[Any]:
    while some := list(islice(rows, _BATCH_ROWS)):
        yield _batch(schema, some)


def original(file: IO[bytes], count: int) -> tuple[Any, Iterator[Any]]:
    """Return a file's schema and batches, for writing its first `count` rows with their types."""
    schema = _open(file).schema_arrow
    if pandas := schema.pandas_metadata:
        for level in pandas.get("index_columns", ()):
            if isinstance(level, dict):  # pandas ignores a range that is longer than the table.
                level["stop"] = level["start"] + count * level["step"]
        schema = schema.with_metadata({**schema.metadata, b"pandas": json.dumps(pandas)})
    return schema, _batches(file)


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


def _pandas_index(schema: Any) -> list[Any]:
    """Return the levels of a pandas index: each is a column's name, or describes a range."""
    return list((schema.pandas_metadata or {}).get("index_columns", ()))


def _implied_index(index: list[Any], columns: list[str], count: int) -> dict[str, range]:
    """Return the ids that pandas has stored as a range, unless they only count the rows."""
    for level in index:
        if isinstance(level, dict):
            labels = range(level["start"], level["stop"], level["step"])
            name = as_text(level["name"]) or "__index_level_0__"
            has_meaning = level["name"] is not None or labels != range(count)
            if has_meaning and len(labels) == count and name not in columns:
                return {name: labels}
    return {}


def _open(file: IO[bytes]) -> Any:
    # With a buffer it reads page by page, and not a row group, which may be the whole file.
    return pq.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)


def _batches(file: IO[bytes]) -> Iterator[Any]:
    yield from _open(file).iter_batches(_BATCH_ROWS, use_threads=False)


def _values(column: Any, reading: TableReading) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # Python's times end at microseconds.
        if pa.types.is_timestamp(column.type):
            coarse = pa.timestamp("us", column.type.tz)
        else:
            coarse = pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us")
        try:
            column = column.cast(coarse)
        except pa.ArrowInvalid:
            column = column.cast(pa.string())
    is_nested = pa.types.is_nested(column.type) and not reading.stored_cells_only
    if column.type == pa.float32() or is_nested:  # Else 0.1 would read as 0.10000000149011612.
        values = [row["cell"] for row in frame_rows(pa.table({"cell": column}))]
    else:
        values = column.to_pylist()
    return [value if value == value else None for value in values]


def _batch(schema: Any, rows: Sequence[Sequence[Any]]) -> Any:
    columns = []
    for field, cells in zip(schema, zip(*rows, strict=True), strict=True):
        if field.type == pa.string():
            cells = tuple(None if cell is None else _valid(as_text(cell)) for cell in cells)
        elif field.type == pa.int64() and not all(map(_fits_int64, cells)):
            doubt = "has a number too long for Parquet, which is left empty. Write .jsonl"
            warnings.warn(f"The column {field.name!r} {doubt}.", stacklevel=1)
            cells = tuple(cell if _fits_int64(cell) else None for cell in cells)
        columns.append(pa.array(cells, field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _fits_int64(number: int | None) -> bool:
    return abs(number or 0) < 2**63  # The model writes after the column's type is chosen.


def _valid(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()  # JSON can hold half a surrogate pair.


def _damaged(name: str, error: Exception) -> InvalidRequest:
    if "zoneinfo" in str(error):
        return InvalidRequest(f"{name} has times with a zone, which need: pip install tzdata")
    cause = "".join(c if c.isprintable() else " " for c in str(error)).strip(" .")
    return InvalidRequest(f"{name} is damaged, or is no Parquet file that can be read: {cause}.")
