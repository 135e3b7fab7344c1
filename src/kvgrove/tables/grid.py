"""Turn the lines of a table, already split into cells, into rows under named columns."""

import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import count
from typing import Any

from kvgrove.errors import InvalidRequest
from kvgrove.tables.columns import require_columns
from kvgrove.tables.reading import Line, PlacedRows, TableReading

BOM = "\ufeff"


def read_grid(
    lines: Callable[[Counter[str]], Iterator[Line]],
    titles: Sequence[Sequence[Any]],
    reading: TableReading,
    remedy: str,
    *,
    empty: str | None = "",
    hidden: Container[int] = (),
) -> tuple[list[str], PlacedRows]:
    """Return the columns, and each row with its place.

    `lines` starts at the header each time that it is called, and counts the lines that it skips.
    `titles` are the lines above the header. `remedy` is the advice for a row with too many cells.
    A row with too few is filled up with `empty`. `hidden` has the positions of hidden columns.
    """
    line, cells = next(lines(Counter()), (reading.header_line or 1, []))
    header = [_text(cell) for cell in cells]
    if not any(header):
        raise InvalidRequest(f"{reading.place(line)}: there is no header here.")
    require_columns(reading.fields, list(filter(None, header)), reading.place(line))
    filled: set[int] = set()
    if not all(header):
        for _, cells in lines(Counter()):
            filled.update(index for index, cell in enumerate(cells) if _text(cell))
    columns = _name_columns(header, filled)
    reading.appearance.hidden_columns = [name for at, name in columns.items() if at in hidden]
    reading.skipped[f"above the header at line {line}"] += line - 1

    def records() -> PlacedRows:
        below = lines(reading.skipped)
        next(below)
        for line, cells in _rows(below, header, titles, reading):
            if any(map(_text, cells[len(header) :])):
                raise InvalidRequest(
                    f"{reading.place(line)}: the row has {len(cells)} cells, but the header has "
                    f"{len(header)}. {remedy}"
                )
            cells += [empty] * (len(header) - len(cells))
            yield reading.place(line), {column: cells[index] for index, column in columns.items()}

    return list(columns.values()), records()


def _rows(
    lines: Iterator[Line], header: list[str], titles: Sequence[Sequence[Any]], reading: TableReading
) -> Iterator[Line]:
    """Leave out the header and the title of each file that was joined to the first."""
    names, known = _texts(header), [texts for texts in map(_texts, titles) if texts]
    has_columns = sum(map(bool, names)) > 1  # Else a cell may well equal the header.
    held: list[Line] = []  # The last few rows, since a title shows only by the header after it.
    for line, cells in lines:
        texts = _texts(cells)
        if texts == names and (has_columns or any(map(_begins_file, [*held, (line, cells)]))):
            kept = held if _begins_file((line, cells)) else _without_title(held, known, reading)
            reading.skipped["repeating the header"] += 1
            reading.skipped["titles above such a repeat"] += len(held) - len(kept)
            yield from (_unmarked(row, reading) for row in kept)
            held = []
        elif has_columns and sorted(texts) == sorted(names) and not reading.header_line:
            raise InvalidRequest(
                f"{reading.place(line)} looks like the header of a joined file, with the columns "
                "in another order. Reorder them; for a row, name the header with --header-line."
            )
        else:
            held.append((line, cells))
        if len(held) > max(len(known), 4):
            yield _unmarked(held.pop(0), reading)
    yield from (_unmarked(row, reading) for row in held)


def _without_title(rows: list[Line], titles: list[list[str]], reading: TableReading) -> list[Line]:
    """Cut the title off the rows above a repeated header. Refuse a line that could be either."""
    start = max((index for index, row in enumerate(rows) if _begins_file(row)), default=len(rows))
    if {sum(map(bool, _texts(cells))) for _, cells in rows[start:]} == {1}:
        rows = rows[:start]
    elif titles and [_texts(cells) for _, cells in rows[-len(titles) :]] == titles:
        rows = rows[: -len(titles)]
    elif rows and not reading.header_line:
        line, cells = rows[-1]
        if len(cells) == 1 or (titles and len(_texts(cells)) <= len(titles[-1])):
            raise InvalidRequest(
                f"{reading.place(line)} is above a repeat of the header, and could be a title or "
                "a row. Delete a title; to keep it as a row, name the header with --header-line."
            )
        if len(_texts(cells)) == 1:
            doubt = "is taken for a row, though it could be the title of a joined file"
            warnings.warn(f"{reading.place(line)} {doubt}.", stacklevel=1)
    return rows


def _begins_file(row: Line) -> bool:
    """Excel begins a file with a byte order mark, which `cat` leaves in the middle."""
    return str(row[1][0]).startswith(BOM)


def _unmarked(row: Line, reading: TableReading) -> Line:
    if not _begins_file(row):
        return row
    line, (first, *others) = row
    doubt = "begins a joined file, and is taken for a row since it is not the header"
    warnings.warn(f"{reading.place(line)} {doubt}.", stacklevel=1)
    return line, [first.removeprefix(BOM), *others]


def _name_columns(header: list[str], filled: set[int]) -> dict[int, str]:
    """Give each column a name of its own. Drop those that have neither a name nor a value."""
    columns: dict[int, str] = {}
    for index, name in enumerate(header):
        if name and name not in header[:index]:
            columns[index] = name
        elif name or index in filled:
            numbered = (f"{name or 'column'}_{number}" for number in count(index + 1))
            columns[index] = next(n for n in numbered if n not in (*header, *columns.values()))
    return columns


def _texts(cells: Sequence[Any]) -> list[str]:
    """Return the texts of the cells without the empty ones at the end, for comparing lines."""
    texts = [_text(cell) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).removeprefix(BOM).strip()
