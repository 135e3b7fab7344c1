"""Read one sheet of an .xlsx workbook, and write rows as one, through openpyxl."""

import datetime
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import EMPTY_CELL

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import loose
from kvgrove.tables.grid import Line, Placed, Reading, read_grid
from kvgrove.tables.header import SAMPLE_LINES, find_header

# Excel's limits.
_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS, _MOST_DIGITS = 1_048_576, 16_384, 32_767, 15
# XML cannot hold these characters, so a workbook spells them as in _x001B_.
_TO_ESCAPE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_ESCAPED = re.compile(r"_x(00[01][0-9a-fA-F]|005[fF])_")
_COVER_LINES = 4
_OTHER_FORMAT = "Write .csv, .jsonl or .parquet."


def read_workbook(file: IO[bytes], reading: Reading) -> tuple[list[str], Placed]:
    """Return the columns, and each record with its place. Cells keep their types."""
    sheet, given = _choose_sheet(file, reading), reading.header_line
    sample = [cells for _, cells in islice(_lines(sheet, reading.name), given or SAMPLE_LINES)]
    # As a text file would have them, with nothing in a cell that could pass for a separator.
    texts = ["\t".join(re.sub(r'[\s"]+', " ", as_text(c)) for c in cells) for cells in sample]
    if not given and not "".join(texts).strip():
        raise InvalidRequest(f"{reading.name} is empty. It needs a header and rows.")
    start = given - 1 if given else find_header(texts, reading.fields, reading.name, ("\t",))
    width = max(map(len, sample), default=0)

    def lines(_: Counter[str]) -> Iterator[Line]:
        for number, cells in islice(_lines(sheet, reading.name), start, None):
            yield number, cells + [None] * (width - len(cells))

    columns, records = read_grid(lines, sample[:start], reading, "Give every column a name.", None)
    return columns, _with_formulas_checked(records, file, sheet, reading.name)


def check_fits(name: str, columns: Sequence[str], count: int, records: Placed) -> None:
    """Refuse an input that a workbook cannot hold."""
    if count >= _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        raise InvalidRequest(
            f"{name} cannot hold {count:,} rows of {len(columns):,} columns: a sheet has at most "
            f"{_MOST_ROWS:,} and {_MOST_COLUMNS:,}. {_OTHER_FORMAT}"
        )
    for place, cells in records:
        for column, cell in cells.items():
            _escaped(as_text(cell), f"{place}: {column!r}")


def write_workbook(file: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("rows")
    sheet.freeze_panes = "A2"
    sheet.append([_cell(sheet, column) for column in columns])
    for row in rows:
        sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


def _choose_sheet(file: IO[bytes], reading: Reading) -> Any:
    """The first visible sheet that is no cover. A warning names the others that have text."""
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


def _lines(sheet: Any, name: str) -> Iterator[Line]:
    rows = enumerate(sheet.iter_rows(min_row=1, min_col=1), 1)
    while True:
        with _as_damage(name):
            lines = [(n, [_value(cell) for cell in row] or [None]) for n, row in islice(rows, 256)]
        if not lines:
            return
        yield from lines


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), value)
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # A postal code, as the user sees it.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value if "h" in cell.number_format.lower() else value.date()
    return value


def _with_formulas_checked(records: Placed, file: IO[bytes], sheet: Any, name: str) -> Placed:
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


def _cell(sheet: Any, value: Any) -> Any:
    """Keep a value's type where Excel can. All else is text, and never a formula."""
    if isinstance(value, bool) or _is_plain_time(value):
        return value
    if not (text := as_text(value)):
        return None
    cell = WriteOnlyCell(sheet, _escaped(text, "A value"))
    cell.data_type = "n" if _is_plain_number(value) else "s"
    if cell.data_type == "s" and text[0] in "=+-@":
        cell.quotePrefix = True  # It stays text when the user edits it.
    return cell


def _is_plain_number(value: Any) -> bool:
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _MOST_DIGITS
    return isinstance(value, float) and math.isfinite(value)


def _is_plain_time(value: Any) -> bool:
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return is_time and not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900


def _escaped(text: str, subject: str) -> str:
    text = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text.encode("utf-16-le")) > 2 * _MOST_CHARACTERS:
        raise InvalidRequest(
            f"{subject} is longer than the {_MOST_CHARACTERS:,} characters that a cell of a "
            f"workbook holds. {_OTHER_FORMAT}"
        )
    return text
