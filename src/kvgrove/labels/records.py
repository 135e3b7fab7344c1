"""Records as callers give them: mappings, in any iterable or in a data frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from kvgrove.errors import InvalidRequest
from kvgrove.text.tokenizer import check_text


class Records(NamedTuple):
    """The input of one call. With a `length`, `items` can be read again."""

    items: Iterable[Any]
    length: int | None
    columns: Sequence[Any] | None = None  # Those of a frame.


class _FrameRows:
    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from self._frame.iter_rows(named=True)


def read_records(given: Any) -> Records | None:
    """The records of a frame, a series or an iterable. None for anything else."""
    if isinstance(given, Mapping | str | bytes | bytearray):
        return None
    if not isinstance(given, list | tuple | Iterator):
        import narwhals as nw

        table = as_frame(given)
        if isinstance(table, nw.DataFrame):
            return Records(_FrameRows(table), len(table), table.columns)
        if isinstance(table, nw.Series):
            return Records(table, len(table))
    if not isinstance(given, Iterable):
        return None
    if isinstance(given, Sized) and not isinstance(given, Iterator):
        return Records(given, len(given))
    return Records(given, None)


def as_frame(given: Any) -> Any:
    """A narwhals frame or series, collected if it was lazy. Anything else comes back as it is."""
    import narwhals as nw

    try:
        table = nw.from_native(given, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise InvalidRequest(f"The frame has two columns of one name. {error}") from None
    return table.collect() if isinstance(table, nw.LazyFrame) else table


def is_missing(value: Any) -> bool:
    """Whether it is None, a NaN, a NaT or `pandas.NA`."""
    if value is None or type(value).__name__ == "NAType":
        return True
    differs = value != value  # An array answers for each of its items.
    return isinstance(differs, bool | np.bool_) and bool(differs)


def cell_text(value: Any, subject: str) -> str:
    """What the model sees of a value. An error begins with `subject`."""
    if isinstance(value, bytes | bytearray):
        raise InvalidRequest(f"{subject} holds bytes. Decode them first.")
    text = "" if is_missing(value) else str(value)
    check_text(text)
    return text


def no_column(name: Any, columns: Iterable[Any], wanted_by: str = "") -> InvalidRequest:
    listed = ", ".join(map(repr, columns)) or "none"
    return InvalidRequest(f"There is no column {name!r}{wanted_by}. The columns are: {listed}.")
