"""Reads records as callers give them: in any iterable, or in a data frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from kvgrove.calls.context import Context
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_json, is_missing


class Records(NamedTuple):
    """The input of one call. If it has a `length`, its `items` can be read more than once."""

    items: Iterable[Any]
    length: int | None
    columns: Sequence[Any] | None = None  # Those of a frame.
    pandas_index: Any = None


def read_records(given: Any) -> Records | None:
    """Read a frame, a series or an iterable. Returns None for anything else."""
    if isinstance(given, Mapping | str | bytes | bytearray | Context):
        return None
    if not isinstance(given, list | tuple | Iterator):
        import narwhals as nw

        table = as_frame(given)
        if isinstance(table, nw.DataFrame | nw.Series):
            columns = table.columns if isinstance(table, nw.DataFrame) else None
            return Records(_TableItems(table), len(table), columns, nw.maybe_get_index(table))
    if not isinstance(given, Iterable):
        return None
    if isinstance(given, Sized) and not isinstance(given, Iterator):
        return Records(given, len(given))
    return Records(given, None)


def as_frame(given: Any) -> Any:
    """Wrap a frame or a series in narwhals, and collect a lazy one. Other values stay the same."""
    import narwhals as nw

    try:
        table = nw.from_native(given, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise InvalidRequest(f"The frame has two columns of one name. {error}") from None
    return table.collect() if isinstance(table, nw.LazyFrame) else table


def frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    """Yield a frame's rows as dicts, with each float32 as the number that the frame shows."""
    frame = as_frame(frame)
    narrow = {name: dtype for name, dtype in frame.schema.items() if "Float32" in repr(dtype)}
    for row in frame.iter_rows(named=True):
        yield row | {name: _as_shown(row[name], dtype) for name, dtype in narrow.items()}


def no_column(name: Any, columns: Iterable[Any], wanted_by: str = "") -> InvalidRequest:
    listed = ", ".join(map(repr, columns)) or "none"
    return InvalidRequest(f"There is no column {name!r}{wanted_by}. The columns are: {listed}.")


class _TableItems:
    """The rows of a frame or the cells of a series, which can be read more than once."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self._table, "columns"):
            return frame_rows(self._table)
        return (row["cell"] for row in frame_rows(self._table.rename("cell").to_frame()))


def _as_shown(value: Any, dtype: Any) -> Any:
    """Undo the widening of float32 to Python's float, which makes 19.989999771118164 of 19.99."""
    import narwhals as nw

    if is_missing(value):
        return value
    if dtype == nw.Float32:
        return as_json(np.float32(value))
    if isinstance(dtype, nw.List | nw.Array):
        return [_as_shown(item, dtype.inner) for item in value]
    if isinstance(dtype, nw.Struct):
        return {field.name: _as_shown(value[field.name], field.dtype) for field in dtype.fields}
    return value
