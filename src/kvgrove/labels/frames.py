"""`to_frame`: rows as a data frame, with the columns that the commands write."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from importlib.util import find_spec
from typing import Any

from kvgrove.checks import refuse
from kvgrove.errors import Error, InvalidRequest
from kvgrove.labels.columns import AddedColumn, added_columns
from kvgrove.labels.records import as_frame, is_missing
from kvgrove.labels.row import Row, checked_rows


def to_frame(rows: Iterable[Row], like: Any = None) -> Any:
    """The records' columns, and for each slot its value, its probability and any expected value.

    It is a pandas frame. With `like`, which is usually the input, it is that frame with the new
    columns, so its kind, its types and its index stay. A row that failed has empty cells.
    """
    import narwhals as nw

    frame = None if like is None else as_frame(like)
    if isinstance(frame, nw.Series):
        frame = frame.rename("text" if frame.name is None else frame.name).to_frame()
    if frame is not None and not isinstance(frame, nw.DataFrame):
        raise refuse("like", like, "a data frame of pandas, polars or pyarrow")
    if frame is None and not find_spec("pandas"):
        raise Error("to_frame needs pandas: pip install pandas. For another frame, give like=.")
    backend = nw.Implementation.PANDAS if frame is None else frame.implementation
    base = frame if frame is not None and len(frame) else None  # An empty one only names the kind.
    count, inputs, outputs = _read(rows, None if base is None else base.columns)
    if base is not None and count != len(base):
        raise InvalidRequest(
            f"There are {count:,} rows, but like has {len(base):,}. Give the frame that the rows "
            "came from. An iterator of rows can be read only once: keep them in a list."
        )
    columns = {name: _column(cells, backend) for name, cells in (inputs | outputs).items()}
    if backend.is_pandas_like():
        native = (
            backend.to_native_namespace().DataFrame() if base is None else base.to_native().copy()
        )
        for name, column in columns.items():
            native[name] = column  # By position, since an index may repeat its labels.
        return native
    series = [nw.new_series(str(name), cells, backend=backend) for name, cells in columns.items()]
    if base is not None:
        return base.with_columns(*series).to_native()
    return nw.from_dict({each.name: each for each in series}, backend=backend).to_native()


def _read(
    rows: Iterable[Row], present: Sequence[Any] | None
) -> tuple[int, dict[Any, list[Any]], dict[str, list[Any]]]:
    """The number of rows, their records' columns that are not `present`, and the added ones."""
    count, inputs, outputs = 0, dict[Any, list[Any]](), dict[str, list[Any]]()
    added: list[AddedColumn] = []
    for count, row in enumerate(checked_rows(rows), 1):
        if count == 1:
            added = added_columns(row._schema.slots, ())
        record = row.record
        if not isinstance(record, Mapping):
            record = {"text": record} if present is None else {}
        for name in record:
            if name not in inputs and name not in (present or ()):
                inputs[name] = [None] * (count - 1)
        for name, cells in inputs.items():
            cells.append(record.get(name))
        for column in added:
            cell = column.cell(row)
            outputs.setdefault(column.name, []).append(
                cell.value if isinstance(cell, Enum) else cell
            )
    for name in outputs:
        if name in inputs or name in (present or ()):
            raise InvalidRequest(f"The rows add a column {name!r}, but there is one. Rename it.")
    return count, inputs, outputs


def _column(cells: list[Any], backend: Any) -> Any:
    """Cells in a form from which the backend infers their type, whatever gaps they have."""
    kinds = {type(cell) for cell in cells if not is_missing(cell)}
    if backend.is_pandas_like():
        has_gaps = kinds in ({int}, {bool}) and any(map(is_missing, cells))
        return backend.to_native_namespace().array(cells) if has_gaps else cells
    convert = float if kinds == {int, float} else str if len(kinds) > 1 else lambda cell: cell
    return [None if is_missing(cell) else convert(cell) for cell in cells]
