"""The columns that labelling adds to a table: each slot's value and its probabilities."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from kvgrove.calls.scores import Scores
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_json, as_text
from kvgrove.labels.row import Row
from kvgrove.labels.templates.parse import Choice, Extraction, MultipleChoice, Slot


@dataclass(frozen=True)
class AddedColumn:
    """A column of the output, and the part of a slot's result that it shows."""

    name: str
    slot: Slot
    shows: Literal["value", "prob", "expected", "option", "field"]
    option: Any = None  # The option whose probability it shows, or the name of the field.

    def cell(self, row: Row) -> Any:
        if row.error is not None or row.is_empty:
            return None
        value = row.values[self.slot.name]
        if isinstance(self.slot, Extraction):
            if self.shows == "field" and value is not None:
                value = as_json(value).get(self.option)
            kind = self._written_type(self.slot)
            return None if value is None else as_text(value) if kind is str else kind(value)
        if value is None and isinstance(self.slot, MultipleChoice):
            return None  # A known row that counts for other questions only.
        if self.shows == "value":
            return [*map(_bare, value)] if isinstance(self.slot, MultipleChoice) else _bare(value)
        scores = row.scores[self.slot.name]
        if self.shows == "expected":
            return scores.expected
        return value_prob(self.slot, scores) if self.shows == "prob" else scores.probs[self.option]

    def examples(self) -> Sequence[Any]:
        """List values of each type that the column's cells can have."""
        if isinstance(self.slot, Extraction):
            return [self._written_type(self.slot)()]
        if self.shows != "value":
            return [0.5]
        if isinstance(self.slot, MultipleChoice):
            return [list(self.slot.options)]
        return self.slot.options if isinstance(self.slot, Choice) else [""]

    def _written_type(self, slot: Extraction) -> type:
        """A whole object is held as JSON text."""
        kind = slot.fields[self.option] if self.shows == "field" else slot.type
        return str if kind is dict else kind


def value_prob(slot: Slot, scores: Scores) -> float:
    """Return the probability of a slot's value. For a list of options, that of the whole list."""
    if isinstance(slot, MultipleChoice):
        return math.prod(max(prob, 1 - prob) for prob in scores.probs.values())
    return scores.probs[scores.best]


def added_columns(
    slots: Iterable[Slot], taken: Collection[str], all_probs: bool = False, *, fitted: bool = False
) -> list[AddedColumn]:
    """List the columns that the slots add. None may be named like another, or like one `taken`.

    `fitted` slots are a classifier's, which cannot be renamed without fitting again.
    """
    added: list[AddedColumn] = []
    names = {loose(name): name for name in taken}
    for slot in slots:
        own = list(_columns_of(slot, all_probs))
        for column in own:
            if loose(column.name) in names:
                is_taken = names[loose(column.name)] in taken
                kind = "slot" if slot.place.startswith("{") else "question"
                raise InvalidRequest(
                    f"The {kind} {slot.place.removeprefix('question ')} adds the column "
                    f"{column.name!r}, but there is a column {names[loose(column.name)]!r} "
                    f"already. Rename the {'column' if is_taken and fitted else kind}."
                )
        names |= {loose(column.name): column.name for column in own}  # Options -1 and 1 may stay.
        added += own
    return added


def loose(name: str) -> str:
    """Reduce a name so that `Review Text`, `review_text` and `reviewText` are equal."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def _columns_of(slot: Slot, all_probs: bool) -> Iterator[AddedColumn]:
    yield AddedColumn(slot.name, slot, "value")
    if isinstance(slot, Extraction):
        for field in slot.fields:
            yield AddedColumn(f"{slot.name}_{field}", slot, "field", field)
    if isinstance(slot, Choice | MultipleChoice):
        yield AddedColumn(f"{slot.name}_prob", slot, "prob")
        if isinstance(slot, Choice) and slot.is_numeric:
            yield AddedColumn(f"{slot.name}_expected", slot, "expected")
        for option in slot.options if all_probs else ():
            yield AddedColumn(f"{slot.name}_prob_{as_text(option)}", slot, "option", option)


def _bare(option: Any) -> Any:
    return option.value if isinstance(option, Enum) else option
