"""The columns that labelling adds to a table: each slot's value and its probabilities."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.row import Row
from kvgrove.labels.templates.parse import Choice, Slot


@dataclass(frozen=True)
class AddedColumn:
    name: str
    slot: Slot
    shows: Literal["value", "prob", "expected", "option"]
    option: Any = None  # Whose probability it shows.

    def cell(self, row: Row) -> Any:
        if row.error is not None or row.is_empty:
            return None
        if self.shows == "value":
            value = row.values[self.slot.name]
            return value.value if isinstance(value, Enum) else value
        scores = row.scores[self.slot.name]
        if self.shows == "expected":
            return scores.expected
        return scores.probs[scores.best if self.shows == "prob" else self.option]

    def examples(self) -> Sequence[Any]:
        """Values of each type that its cells can have."""
        if self.shows != "value":
            return [0.5]
        return self.slot.options if isinstance(self.slot, Choice) else [""]


def added_columns(
    slots: Iterable[Slot], taken: Iterable[str], all_probs: bool = False
) -> list[AddedColumn]:
    """List the columns that the slots add. None may be named like another, or like one `taken`."""
    added: list[AddedColumn] = []
    names = {loose(name): name for name in taken}
    for slot in slots:
        own = [AddedColumn(slot.name, slot, "value")]
        if isinstance(slot, Choice):
            own.append(AddedColumn(f"{slot.name}_prob", slot, "prob"))
            if slot.is_numeric:
                own.append(AddedColumn(f"{slot.name}_expected", slot, "expected"))
            for option in slot.options if all_probs else ():
                name = f"{slot.name}_prob_{as_text(option)}"
                own.append(AddedColumn(name, slot, "option", option))
        for column in own:
            if loose(column.name) in names:
                kind = "slot" if slot.place.startswith("{") else "question"
                raise InvalidRequest(
                    f"The {kind} {slot.place.removeprefix('question ')} adds the column "
                    f"{column.name!r}, but there is a column {names[loose(column.name)]!r} "
                    f"already. Rename the {kind}."
                )
        names |= {loose(column.name): column.name for column in own}  # Options -1 and 1 may stay.
        added += own
    return added


def loose(name: str) -> str:
    """Reduce a name so that `Review Text`, `review_text` and `reviewText` are equal."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())
