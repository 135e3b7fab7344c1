"""Warns once in a run for each slot whose options got little of the model's probability."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from kvgrove.labels.templates.parse import Slot

_ROWS_BEFORE_A_WARNING = 64  # Enough to say how common a low mass is, and soon in a long run.

RowWarnings = Mapping[str, str]  # By the slot's name.


class LowMassCount:
    """Counts the rows with a low mass. `say` gets a slot's name and its warning."""

    def __init__(
        self, slots: Iterable[Slot], length: int | None, say: Callable[[str, str], None]
    ) -> None:
        self._unwarned = {slot.name: slot.place for slot in slots}
        self._length, self._say = length, say
        self._rows = 0
        self._low: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def count(self, warnings: RowWarnings, index: object = None) -> None:
        """Count the next row, and warn if enough rows are seen. `index` is the row's label."""
        index = self._rows if index is None else index
        for name, warning in warnings.items():
            self._low[name] += 1
            self._first.setdefault(name, f"first at index {index!r}: {warning}")
        self._rows += 1
        if self._rows == self._length or self._rows >= _ROWS_BEFORE_A_WARNING:
            self.warn(is_all=self._rows == self._length)

    def warn(self, is_all: bool) -> None:
        for name in [name for name in self._unwarned if name in self._low]:
            place, among = self._unwarned.pop(name), "" if is_all else "the first "
            counted = f"{self._low[name]} of {among}{self._rows} rows"
            self._say(name, f"{place}: {counted}, {self._first[name]}")
