"""`to_frame`: rows as a data frame, with the columns that the commands write."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from kvgrove.calls.context import Context
from kvgrove.checks import flag, refuse
from kvgrove.errors import Error, InvalidRequest
from kvgrove.labels.cells import as_text, is_missing
from kvgrove.labels.columns import AddedColumn, added_columns
from kvgrove.labels.records import as_frame, frame_rows
from kvgrove.labels.row import Row, Schema, checked_rows

_Columns = dict[Any, list[Any]]


@dataclass
class _RowColumns:
    """The rows of one call, column by column."""

    schema: Schema = field(default_factory=Schema)
    index: list[Any] = field(default_factory=list)
    inputs: _Columns = field(default_factory=dict)
    outputs: _Columns = field(default_factory=dict)
    are_texts: bool = True  # No record is a mapping. `inputs` then has the one column "text".


def to_frame(rows: Iterable[Row], like: Any = None, *, all_probs: bool = False) -> Any:
    """Make a frame of the records' columns, and of each slot's value and probability.

    The result is a pandas frame. With `like`, which is usually the input, it is that frame with the
    new columns: each row goes beside the record that it came from, in whatever order `like` is.
    `all_probs` adds a column for each option. A row that failed has empty cells.
    """
    import narwhals as nw

    frame = None if like is None else as_frame(like)
    if isinstance(frame, nw.Series):
        frame = frame.rename("text" if frame.name in (None, "") else frame.name).to_frame()
    if frame is not None and not isinstance(frame, nw.DataFrame):
        raise refuse("like", like, "a data frame of pandas, polars or pyarrow")
    if frame is None and not find_spec("pandas"):
        raise Error("to_frame needs pandas: pip install pandas. For another frame, give like=.")
    backend = nw.Implementation.PANDAS if frame is None else frame.implementation
    base = frame if frame is not None and len(frame) else None  # An empty one only names the kind.
    read = _read(rows, flag("all_probs", all_probs))
    if frame is not None and base is None and not read.index:
        return frame.clone().to_native()
    if base is None or not read.are_texts:
        _check_names(read.outputs, read.inputs)
    added = read.inputs | read.outputs if base is None else _columns_for(base, read)
    columns = {name: _typed(cells, backend) for name, cells in added.items()}
    if backend.is_pandas_like():
        if base is None:
            index = pandas_index(read.index, read.schema.index_names)
            native = backend.to_native_namespace().DataFrame(index=index)
        else:
            native = base.to_native().copy()
        for name, column in columns.items():
            native[name] = column  # By position, since an index may repeat its labels.
        return native
    series = [nw.new_series(str(name), cells, backend=backend) for name, cells in columns.items()]
    if base is not None:
        return base.with_columns(*series).to_native()
    return nw.from_dict({each.name: each for each in series}, backend=backend).to_native()


def pandas_index(labels: Sequence[Any], names: Sequence[Any] | None) -> Any:
    """Make the index of rows with these labels. Without `names`, the rows are just numbered."""
    import narwhals as nw

    pandas = nw.Implementation.PANDAS.to_native_namespace()
    if names is None:
        return pandas.RangeIndex(len(labels))
    if len(names) > 1:
        return pandas.MultiIndex.from_tuples(labels, names=names)
    return pandas.Index(labels, name=names[0], tupleize_cols=False)


def _read(rows: Iterable[Row], all_probs: bool) -> _RowColumns:
    read = _RowColumns()
    added: list[AddedColumn] = []
    for row in checked_rows(rows):
        if not read.index:
            read.schema, added = row._schema, added_columns(row._schema.slots, (), all_probs)
        record = row.record
        if isinstance(record, Mapping):
            read.are_texts = False
        else:
            record = {"text": record.text if isinstance(record, Context) else record}
        for name in record:
            if name not in read.inputs:
                read.inputs[name] = [None] * len(read.index)
        for name, cells in read.inputs.items():
            cells.append(record.get(name))
        for column in added:
            read.outputs.setdefault(column.name, []).append(column.cell(row))
        read.index.append(row.index)
    return read


def _check_names(added: Iterable[str], present: Iterable[Any]) -> None:
    for name in set(present).intersection(added):
        raise InvalidRequest(f"The rows add a column {name!r}, but there is one. Rename it.")


def _columns_for(frame: Any, read: _RowColumns) -> _Columns:
    """Return the columns that `frame` lacks, with their cells in the order of its rows."""
    _check_names(read.outputs, frame.columns)
    if len(read.index) != len(frame):
        raise InvalidRequest(
            f"There are {len(read.index):,} rows, but like has {len(frame):,}. Give the frame that "
            "the rows came from. An iterator of rows can be read only once: keep them in a list."
        )
    order = _match(frame, read)
    lacking = {} if read.are_texts else read.inputs
    lacking = {name: cells for name, cells in lacking.items() if name not in frame.columns}
    return {name: [cells[n] for n in order] for name, cells in (lacking | read.outputs).items()}


def _match(frame: Any, read: _RowColumns) -> list[int]:
    """For each row of `frame`, find the position of the record that has the same cells.

    Positions and index labels prove nothing: a frame can be sorted and numbered afresh, and a lazy
    frame may give another order each time it is collected.
    """
    ours = {name: list(map(_comparable, cells)) for name, cells in read.inputs.items()}
    names = [name for name in frame.columns if read.are_texts or name in ours]
    theirs: _Columns = {name: [] for name in names}
    for row in frame_rows(frame):
        for name, cells in theirs.items():
            cells.append(_comparable(row[name]))
    if read.are_texts:
        return _match_texts(ours["text"], theirs)
    # A column that the model did not see may have been edited since, as known answers often are.
    keys = [name for name in names if Counter(ours[name]) == Counter(theirs[name])]
    shown = ours if read.schema.shown is None else read.schema.shown
    for name in shown:
        if name in theirs and name not in keys:
            raise _mismatch(f"The column {name!r} of like has other cells than the records had")
    if set(shown) <= set(keys):
        # The other columns only break ties, and only if their cells are still in the same rows.
        others, keys = [name for name in keys if name not in shown], list(shown)
        for name in others:
            if _count_rows(ours, [*keys, name]) == _count_rows(theirs, [*keys, name]):
                keys.append(name)
    positions = _positions(zip(*(ours[name] for name in keys), strict=True))
    # Records that look the same to the model have the same answers, so either may stand first.
    if not keys or (len(positions) < len(frame) and not set(shown) <= set(keys)):
        raise _mismatch("The columns of like do not tell the records apart")
    try:
        return [positions[key].popleft() for key in zip(*map(theirs.get, keys), strict=True)]
    except IndexError:
        raise _mismatch("A row of like is none of the records") from None


def _count_rows(columns: _Columns, names: Iterable[Any]) -> Counter[tuple[Any, ...]]:
    return Counter(zip(*(columns[name] for name in names), strict=True))


def _match_texts(texts: list[str], columns: _Columns) -> list[int]:
    """Match subjects that were texts with the column that holds them."""
    counts = Counter(texts)
    holding = {tuple(cells) for cells in columns.values() if Counter(cells) == counts}
    if len(holding) != 1:
        cause = "Several columns of like hold" if holding else "No column of like holds"
        raise _mismatch(f"{cause} the texts that were asked about")
    positions = _positions(texts)
    return [positions[text].popleft() for text in holding.pop()]


def _positions(keys: Iterable[Any]) -> dict[Any, deque[int]]:
    positions: dict[Any, deque[int]] = defaultdict(deque)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions


def _comparable(cell: Any) -> str:
    """Spell a cell so that 1 equals 1.0, since pandas makes floats of whole numbers with gaps."""
    return as_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _mismatch(cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"{cause}, so answers could land beside the wrong rows. Give a frame that holds what the "
        "model saw, as in like=frame.assign(text=texts), or leave like out."
    )


def _typed(cells: list[Any], backend: Any) -> Any:
    """Convert cells to a form from which the backend infers their type, whatever gaps they have."""
    kinds = {type(cell) for cell in cells if not is_missing(cell)}
    if backend.is_pandas_like():
        has_gaps = kinds in ({int}, {bool}) and any(map(is_missing, cells))
        return backend.to_native_namespace().array(cells) if has_gaps else cells
    convert = float if kinds == {int, float} else as_text if len(kinds) > 1 else lambda cell: cell
    return [None if is_missing(cell) else convert(cell) for cell in cells]
