"""Find the line that names a table's columns, or refuse to guess.

The header is the first line with text. Lines of one cell above a wider line are skipped as a title
only if the wider line is clearly the header: it has the wanted columns, or it has a name above a
column of numbers. A line of two cells must then also follow an empty line.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import loose
from kvgrove.tables.columns import require_columns
from kvgrove.tables.reading import Line, TableReading

SAMPLE_LINES = 70

_NUMBER = re.compile(r"[-+$€£]?\d[\d.,:/ T-]*%?")  # Dates and times count too.


class _TextLine(NamedTuple):
    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))


def find_header(sample: Sequence[Line], reading: TableReading) -> int:
    """Return the number of the header's line, given the first lines of a file."""
    spelled = (_TextLine(n, [as_text(cell).strip() for cell in cells]) for n, cells in sample)
    lines = [line for line in spelled if line.width]
    if not lines:
        raise InvalidRequest(f"{reading.name} is empty. It needs a header and rows.")
    below_title = next((index for index, line in enumerate(lines) if line.width > 1), 0)
    choose = _choose_by_names if reading.fields else _choose_by_shape
    return choose(lines, below_title, reading).number


def _choose_by_names(lines: list[_TextLine], below_title: int, reading: TableReading) -> _TextLine:
    first, wide, wanted = lines[0], lines[below_title], set(map(loose, reading.fields))
    candidates = [line for line in lines if wanted <= set(map(loose, line.cells))]
    if below_title and first in candidates and wide in candidates:
        raise _ambiguous(reading, first, wide)
    if candidates and candidates[0] in (first, wide):
        return candidates[0]
    header, hint = wide if _are_mostly_wide(lines[1:]) else first, ""
    if candidates:
        number = candidates[0].number
        hint = f" If line {number} is the header, give --header-line {number}."
    elif header is not first or header.width == 1:
        hint = " If another line is the header, give --header-line N."
    columns = list(filter(None, header.cells))
    require_columns(reading.fields, columns, reading.place(header.number), hint)
    return header


def _choose_by_shape(lines: list[_TextLine], below_title: int, reading: TableReading) -> _TextLine:
    first, wide = lines[0], lines[below_title]
    # One cell directly above two could also be a header that lacks a name.
    is_set_apart = wide.width > 2 or wide.number > lines[below_title - 1].number + 1
    if below_title and is_set_apart and _has_name_above_numbers(lines[below_title:]):
        return wide
    heads_an_index = not first.cells[0] and _NUMBER.fullmatch(wide.cells[0])  # As pandas writes.
    if below_title and _are_mostly_wide(lines[1:]) and not heads_an_index:
        raise _ambiguous(reading, first, wide)
    if first.has_number:
        raise InvalidRequest(
            f"{reading.place(first.number)} holds a number, so it could be a row or a title. "
            "Add a header that names the columns, or name the header with --header-line N."
        )
    if len(lines) > 2 and _could_be_title(lines):
        raise _ambiguous(reading, first, lines[1])
    return first


def _could_be_title(lines: list[_TextLine]) -> bool:
    """Whether the second line looks more like a header than the first."""
    first, second, third = lines[:3]
    stands_apart = second.number - first.number > third.number - second.number
    is_narrower = 1 < first.width < second.width
    is_odd = stands_apart or is_narrower or first.cells[0].startswith("# ")
    return (is_odd and not second.has_number) or _has_name_above_numbers(lines[1:])


def _has_name_above_numbers(lines: list[_TextLine]) -> bool:
    """Whether the first line has no number, though it has text above a column of numbers."""
    top, rows = lines[0], [line.cells for line in lines[1:6]]
    columns = zip(top.cells, *rows, strict=False)
    heads_numbers = any(name and all(map(_NUMBER.fullmatch, below)) for name, *below in columns)
    return len(rows) > 1 and heads_numbers and not top.has_number


def _are_mostly_wide(lines: list[_TextLine]) -> bool:
    return 2 * sum(line.width > 1 for line in lines) > len(lines)


def _ambiguous(reading: TableReading, first: _TextLine, second: _TextLine) -> InvalidRequest:
    return InvalidRequest(
        f"{reading.name}: both line {first.number} and line {second.number} could be the header. "
        "Say which with --header-line N."
    )
