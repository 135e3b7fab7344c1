"""`Row`, the result of `fill` and `ask` for one record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove.calls.context import Context
from kvgrove.calls.scores import Scores
from kvgrove.errors import Error, InvalidRequest
from kvgrove.labels.templates.parse import Slot


class Schema(NamedTuple):
    """What all rows of one call have in common, including the rows that failed."""

    slots: tuple[Slot, ...] = ()
    shown: tuple[Any, ...] | None = ()  # The columns that the model saw. None is all of them.
    index_names: tuple[Any, ...] | None = None  # Set if the input had a pandas index.
    fitted: tuple[str, ...] = ()  # The questions whose probabilities a classifier gave.


class _NoContext(Error, AttributeError):
    pass


@dataclass(frozen=True)
class Row:
    """The result of `fill` or `ask` for one record.

    A row with an `error` holds the values that were found before the error. A row can be pickled,
    and then leaves its `context` behind.
    """

    values: dict[str, Any]  # Of each slot or question.
    scores: dict[str, Scores]  # Of each choice, range and question.
    text: str
    context: Context = field(repr=False, compare=False)
    prompt_tokens: int  # Before the last slot, or before the questions.
    cached_tokens: int  # Those of them that the row found in the cache.
    error: Error | None = None
    record: Any = field(default=None, repr=False, compare=False)
    cut: tuple[str, ...] = ()  # The slots that ended at their token limit, and "subject" if cut.
    _schema: Schema = field(default=Schema(), repr=False, compare=False)
    # The record's label in a pandas index, or else its position in the input.
    index: Any = field(default=None, compare=False)
    is_empty: bool = False  # The record had no text, so each value is None.

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "context"}
        return state | {"record": self.record.text} if isinstance(self.record, Context) else state

    def __copy__(self) -> Row:
        return _with_fields(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Row:
        return _with_fields(deepcopy(vars(self), memo))

    if not TYPE_CHECKING:  # It would hide every misspelt attribute from a type checker.

        def __getattr__(self, name):
            if name == "context":
                raise _NoContext("A row that was pickled has no context. Make one from its text.")
            raise AttributeError(f"'Row' object has no attribute {name!r}")


def checked_rows(given: Any) -> Iterator[Row]:
    """Yield the row or rows that a caller gave, and refuse rows that differ in their slots."""
    rows = [given] if isinstance(given, Row) or not isinstance(given, Iterable) else given
    slots = None
    for row in rows:
        if not isinstance(row, Row):
            raise InvalidRequest(f"Expected the rows of ask or fill, not a {type(row).__name__}.")
        if slots is None:
            slots = row._schema.slots
        if row._schema.slots is not slots and _shape(row._schema.slots) != _shape(slots):
            raise InvalidRequest("These rows have different slots or questions. Give them apart.")
        yield row


def _shape(slots: Iterable[Slot]) -> list[tuple[str, Any]]:
    return [(slot.name, getattr(slot, "options", None)) for slot in slots]


def _with_fields(fields: dict[str, Any]) -> Row:
    row = object.__new__(Row)
    vars(row).update(fields)
    return row
