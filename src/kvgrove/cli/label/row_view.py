"""Filled rows for a person at a terminal: aligned columns, printed as the rows arrive."""

from collections.abc import Sequence
from itertools import islice
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvgrove import Row
from kvgrove.labels.cells import as_text
from kvgrove.labels.templates.parse import Choice, Slot
from kvgrove.tables.records import InputTable, Record

_GAP = 2
_NARROWEST = 8
_TEXT_WIDTH = 48


class RowView:
    """Shows the values that the model saw, cut to one line, and every slot in full."""

    def __init__(
        self, fields: Sequence[str], slots: Sequence[Slot], records: InputTable, terminal: TextIO
    ) -> None:
        self._console = Console(file=terminal, highlight=False)
        self._fields, self._slots = fields, slots
        self._shown = 0
        sample = [record.values for record in islice(records, 100)]
        inputs = {
            field: max((cell_len(values.get(field, "")) for values in sample), default=0)
            for field in fields
        }
        wanted = inputs | {slot.name: _width_of(slot) for slot in slots}
        self._widths = {name: max(width, cell_len(name)) for name, width in wanted.items()}
        self._number_width = len(str(records.count))
        self._shrink({slot.name for slot in slots if isinstance(slot, Choice)})

    def show(self, record: Record, row: Row) -> None:
        columns = [
            Column(Text(name), width=width, overflow="fold") for name, width in self._widths.items()
        ]
        table = Table(
            Column("#", width=self._number_width, justify="right", style="dim"),
            *columns,
            box=None,
            pad_edge=False,
            show_header=not self._shown,
            header_style="bold underline",
        )
        self._shown += 1
        inputs = [_printable(record.values.get(field, "")) for field in self._fields]
        table.add_row(
            str(self._shown),
            *(Text(text, no_wrap=True, overflow="ellipsis") for text in inputs),
            *(_slot_cell(slot, row) for slot in self._slots),
        )
        self._console.print(table)

    def _shrink(self, fixed: set[str]) -> None:
        """Narrow the widest columns of text until the row fits the terminal."""
        room = self._console.width - self._number_width - _GAP * len(self._widths)
        flexible = [name for name in self._widths if name not in fixed]
        for name in flexible:
            self._widths[name] = min(self._widths[name], self._console.width)
        while flexible and sum(self._widths.values()) > room:
            widest = max(flexible, key=self._widths.__getitem__)
            if self._widths[widest] <= _NARROWEST:
                return
            self._widths[widest] -= 1


def _width_of(slot: Slot) -> int:
    if not isinstance(slot, Choice):
        return _TEXT_WIDTH
    label = _label_width(slot)
    mean = label + len("  mean .0") if slot.is_numeric else 0
    return label + len(" 100%") + mean


def _label_width(slot: Choice) -> int:
    return max(cell_len(as_text(option)) for option in slot.options)


def _slot_cell(slot: Slot, row: Row) -> Text:
    if row.error is not None or row.is_empty:
        return Text("-", "dim" if row.is_empty else "red")
    cell = Text.assemble((_printable(as_text(row.values[slot.name])), "green"))
    if isinstance(slot, Choice):
        scores = row.scores[slot.name]
        cell.align("left", _label_width(slot))
        cell.append(f" {scores.probs[scores.best]:4.0%}", "dim")
        if slot.is_numeric:
            cell.append(f"  mean {scores.expected:.1f}", "dim")
    return cell


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
