"""Write rows as an .xlsx workbook, through openpyxl."""

import datetime
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.tables.reading import Appearance, PlacedRows

# Excel's limits.
MOST_COLUMNS = 16_384
_MOST_ROWS, _MOST_CHARACTERS, _MOST_DIGITS = 1_048_576, 32_767, 15
# XML cannot hold these characters, so a workbook spells them as in _x001B_.
_TO_ESCAPE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_OTHER_FORMAT = "Write .csv, .jsonl or .parquet."


def check_fits(name: str, columns: Sequence[str], count: int, records: PlacedRows) -> None:
    """Refuse an input that a workbook cannot hold."""
    if count >= _MOST_ROWS or len(columns) > MOST_COLUMNS:
        raise InvalidRequest(
            f"{name} cannot hold {count:,} rows of {len(columns):,} columns: a sheet has at most "
            f"{_MOST_ROWS:,} and {MOST_COLUMNS:,}. {_OTHER_FORMAT}"
        )
    for place, cells in records:
        for column, cell in cells.items():
            _escaped(as_text(cell), f"{place}: {column!r}")


def write_workbook(
    file: IO[bytes],
    columns: Sequence[str],
    rows: Iterable[tuple[str, Sequence[Any]]],
    appearance: Appearance,
) -> None:
    """Write `rows`, each given with its place in the input. What was hidden there stays hidden."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("rows")
    sheet.freeze_panes = "A2"
    for column in appearance.hidden_columns:
        sheet.column_dimensions[get_column_letter(columns.index(column) + 1)].hidden = True
    sheet.append([_cell(sheet, column) for column in columns])
    for number, (place, row) in enumerate(rows, 2):
        if place in appearance.hidden_rows:
            sheet.row_dimensions[number].hidden = True
        sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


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
