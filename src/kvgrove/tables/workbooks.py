"""Read one sheet of an .xlsx workbook as its user sees it, through openpyxl."""

import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils import range_boundaries
from openpyxl.xml.functions import iterparse

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import loose
from kvgrove.tables.grid import read_grid
from kvgrove.tables.header import SAMPLE_LINES, find_header
from kvgrove.tables.reading import Line, PlacedRows, TableReading
from kvgrove.tables.workbook_output import MOST_COLUMNS

_ESCAPED = re.compile(r"_x(00[01][0-9a-fA-F]|005[fF])_")  # A character that XML cannot hold.
_CODE_PART = re.compile(r'(0)|\\(.)|"([^"]*)"|([-+() /])')  # A digit's place, or fixed text.
_COVER_LINES = 4


@dataclass
class _SheetView:
    """What a sheet hides or merges. Columns count from 0, and rows from 1."""

    hidden_columns: set[int] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)
    merged: dict[int, dict[int, int]] = field(default_factory=dict)  # Top row, column: bottom row.


def read_workbook(file: IO[bytes], reading: TableReading) -> tuple[list[str], PlacedRows]:
    """Return the columns, and each row with its place. Cells keep their types."""
    _refuse_strict_format(file, reading.name)
    sheet = _choose_sheet(file, reading)
    view = _SheetView() if reading.stored_cells_only else _read_view(sheet, reading.name)
    sample = list(islice(_lines(sheet, view, reading), reading.header_line or SAMPLE_LINES))
    header_line = reading.header_line or find_header(sample, reading)
    width = max((len(cells) for _, cells in sample), default=0)
    reading.appearance.hidden_rows = set(map(reading.place, view.hidden_rows))

    def lines(skipped: Counter[str]) -> Iterator[Line]:
        for number, cells in islice(_lines(sheet, view, reading), header_line - 1, None):
            if number == header_line or _has_text(cells):
                yield number, cells + [None] * (width - len(cells))
            else:
                skipped["empty"] += 1

    titles, remedy = [cells for _, cells in sample[: header_line - 1]], "Give every column a name."
    columns, rows = read_grid(
        lines, titles, reading, remedy, empty=None, hidden=view.hidden_columns
    )
    return columns, _with_formulas_checked(rows, file, sheet, reading.name)


def _refuse_strict_format(file: IO[bytes], name: str) -> None:
    with _as_damage(name), zipfile.ZipFile(file) as archive, archive.open("_rels/.rels") as parts:
        is_strict = b"purl.oclc.org/ooxml" in parts.read(1 << 16)
    if is_strict:
        raise InvalidRequest(
            f'{name} has the type "Strict Open XML Spreadsheet", which cannot be read. '
            'Save it with the type "Excel Workbook", or as CSV.'
        )


def _choose_sheet(file: IO[bytes], reading: TableReading) -> Any:
    """Return the first visible sheet that is no cover page, and warn of others that have text."""
    name, wanted = reading.name, set(map(loose, reading.fields))

    def is_cover(sheet: Any) -> bool:
        rows = [[c for c in row if c is not None] for row in islice(sheet.values, SAMPLE_LINES)]
        if wanted:
            return not any(wanted <= {loose(str(cell)) for cell in row} for row in rows)
        return max(map(len, rows), default=0) < 2 and sum(map(len, rows)) <= _COVER_LINES

    with _as_damage(name):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible:
            sheet.reset_dimensions()  # Some programs state a size that is too small.
        used = [s for s in visible if any(v is not None for row in s.values for v in row)]
        first, *others = sorted(used, key=is_cover) or visible
    if used and others:
        unread = ", ".join(repr(sheet.title) for sheet in others)
        remedy = "To read another, move it to the front."
        warnings.warn(f"{name}: only {first.title!r} is read, not {unread}. {remedy}", stacklevel=1)
    return first


def _read_view(sheet: Any, name: str) -> _SheetView:
    """Read the sheet's XML, since openpyxl gives these only after loading all cells to memory."""
    view, row = _SheetView(), 0
    with _as_damage(name), sheet._get_source() as source:
        for _, element in iterparse(source):
            tag, is_hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "row":
                row = int(element.get("r", row + 1))
                view.hidden_rows.update([row] if is_hidden else [])
            elif tag == "col" and is_hidden:
                last = min(int(element.get("max")), MOST_COLUMNS)
                view.hidden_columns.update(range(max(int(element.get("min")) - 1, 0), last))
            elif tag == "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref"))
                view.merged.setdefault(top, {})[left - 1] = bottom
            element.clear()
    return view


def _lines(sheet: Any, view: _SheetView, reading: TableReading) -> Iterator[Line]:
    """Yield every line. A merged cell's value stands in each of its rows that has other text."""
    merged: dict[int, tuple[int, Any]] = {}  # By column: the bottom row and the value.
    for number, cells in _stored_lines(sheet, reading):
        merged = {column: span for column, span in merged.items() if number <= span[0]}
        for column, (_, value) in merged.items() if _has_text(cells) else ():
            cells += [None] * (column + 1 - len(cells))
            cells[column] = value
        for column, bottom in view.merged.get(number, {}).items():
            if column < len(cells):
                merged[column] = bottom, cells[column]
        yield number, cells


def _stored_lines(sheet: Any, reading: TableReading) -> Iterator[Line]:
    rows = enumerate(sheet.iter_rows(min_row=1, min_col=1), 1)
    while True:
        with _as_damage(reading.name):
            lines = [
                (number, [_value(cell, reading) for cell in row] or [None])
                for number, row in islice(rows, 256)
            ]
        if not lines:
            return
        yield from lines


def _has_text(cells: list[Any]) -> bool:
    return any(as_text(cell).strip() for cell in cells)


def _value(cell: Any, reading: TableReading) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), value)
    if type(value) is int and value >= 0 and "0" in (pattern := cell.number_format or ""):
        is_read = not reading.stored_cells_only or not pattern.strip("0")
        return (is_read and _as_code(value, pattern)) or value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value if "h" in cell.number_format.lower() else value.date()
    return value


def _as_code(number: int, number_format: str) -> str | None:
    """Spell a postal code or an id whose format fixes its digits, as `00000-0000` does."""
    pattern = re.sub(r"\[\$-\w+\]", "", number_format.partition(";")[0])  # Without its locale.
    parts = _CODE_PART.findall(pattern)
    places = sum(bool(part[0]) for part in parts)
    if places < 2 or _CODE_PART.sub("", pattern):
        return None
    padded = str(number).zfill(places)
    first = len(padded) - places + 1  # The first place takes the digits that have none.
    digits = iter([padded[:first], *padded[first:]])
    return "".join(next(digits) if part[0] else "".join(part) for part in parts)


def _with_formulas_checked(
    records: PlacedRows, file: IO[bytes], sheet: Any, name: str
) -> PlacedRows:
    """A formula has no value until a spreadsheet has saved it. It must not pass for empty."""
    has_gaps = False
    for place, cells in records:
        has_gaps = has_gaps or None in cells.values()
        yield place, cells
    if not has_gaps:
        return
    with _as_damage(name):
        formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)[sheet.title]
        formulas.reset_dimensions()
        unknown = [
            formula.coordinate
            for rows in zip(sheet.rows, formulas.rows, strict=True)
            for cell, formula in zip(*rows, strict=True)
            if cell is not EMPTY_CELL and cell.value is None
            if formula.data_type == "f" and cell.data_type == "n"
        ]
    if unknown:
        warnings.warn(
            f"{name}: {len(unknown):,} formulas have no saved value and count as empty, the first "
            f"in {unknown[0]}. Open the file in a spreadsheet and save it.",
            stacklevel=1,
        )


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """openpyxl lets through whatever its parsers raise, and warns of styles that it drops."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise InvalidRequest(
            f"{name} is damaged, or is no .xlsx workbook ({error}). Save it as .xlsx or CSV."
        ) from None
