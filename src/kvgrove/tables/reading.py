"""What every reader of a table is given, and what it gives back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Line = tuple[int, list[Any]]  # Its number and its cells.
PlacedRows = Iterator[tuple[str, dict[str, Any]]]  # Where each row is, and its cells by column.


@dataclass
class Appearance:
    """What a file has besides its cells. The output keeps as much of it as its format can."""

    separator: str = ","
    needs_bom: bool = False  # It was not plain UTF-8, so its user's program needs to be told.
    hidden_columns: list[str] = field(default_factory=list)
    hidden_rows: set[str] = field(default_factory=set)  # By their places.
    index_columns: list[str] = field(default_factory=list)  # The index of a pandas frame.


@dataclass(frozen=True)
class TableReading:
    """How the user wants a file to be read. The reader fills in `skipped` and `appearance`."""

    name: str
    fields: Sequence[str]  # The columns that the file must have.
    header_line: int | None = None
    quotes: bool | None = None  # Whether quotes enclose cells. None means yes, unless in doubt.
    # Only the cells that the file stores: no merged, hidden or implied ones, and no empty row.
    # Formats 1 and 2 of `OUT.resume` have the hash of those.
    stored_cells_only: bool = False
    skipped: Counter[str] = field(default_factory=Counter)  # Lines that gave no row, by kind.
    appearance: Appearance = field(default_factory=Appearance)

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"
