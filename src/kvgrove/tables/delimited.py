"""Split the lines of CSV, TSV and Markdown tables into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import IO

from kvgrove.errors import InvalidRequest
from kvgrove.tables.grid import BOM, read_grid
from kvgrove.tables.header import SAMPLE_LINES, find_header
from kvgrove.tables.reading import Line, PlacedRows, TableReading

_SEPARATORS = ("\t", ";", "|", ",")  # The rarest in ordinary text comes first, and wins a tie.
_NO_SEPARATOR = "\x1f"  # For a table of one column, whose cells may hold any of the others.
_RULE = re.compile(r"[:|+\s]*-[-:|+\s]*")  # Under the header of a Markdown table.
_FENCE = re.compile(r"```(?:csv|tsv|markdown|md|text)?\s*")  # Around a table copied from a chat.
_EXCEL_HINT = re.compile(r"sep=.\s*")


@dataclass(frozen=True)
class _Dialect:
    header_line: int
    separator: str
    spaced: bool  # The header has spaces after its separators, so those are not data.
    padded: bool  # It has spaces before them too, to line the columns up.
    quotes: bool


def read_delimited(file: IO[str], reading: TableReading) -> tuple[list[str], PlacedRows]:
    """Return the columns, and each row with its place."""
    csv.field_size_limit(2**31 - 1)  # The default refuses a cell that holds a long document.
    sample = list(islice(file, (reading.header_line or 0) + SAMPLE_LINES))
    dialect = _find_dialect(sample, reading)
    reading.appearance.separator = dialect.separator
    above = _split_sample(sample[: dialect.header_line - 1], dialect.separator)
    remedy = (
        f"Put double quotes around a cell that holds {dialect.separator!r}, give every column a "
        "name, or name the header with --header-line N."
    )
    titles = [cells for _, cells in above]
    return read_grid(lambda kinds: _lines(file, reading, dialect, kinds), titles, reading, remedy)


def _find_dialect(sample: list[str], reading: TableReading) -> _Dialect:
    number = reading.header_line
    if number is None:
        number = find_header(_split_sample(sample, _best_separator(sample, _SEPARATORS)), reading)
    table = sample[number - 1 :]
    splitting = [each for each in _SEPARATORS if len(_first_cells(table, each)) > 1]
    separator = _best_separator(table, splitting or [_NO_SEPARATOR])
    if not splitting and reading.header_line is None and _have_cells(table[1:]):
        raise InvalidRequest(
            f"{reading.place(number)}: the header has one cell, but the rows seem to have more. "
            f"Give every column a name. For a table of one column, give --header-line {number}."
        )
    header = _first_cells(table, separator)
    later = [cell for cell in header[1:] if cell.strip()]
    is_markdown = separator == "|" and any(map(_RULE.fullmatch, table[1:2]))
    return _Dialect(
        number,
        separator,
        spaced=bool(later) and all(cell.startswith(" ") for cell in later),
        padded=any(cell.endswith(" ") for cell in header),
        quotes=not is_markdown if reading.quotes is None else reading.quotes,
    )


def _best_separator(sample: Sequence[str], separators: Sequence[str]) -> str:
    """Prefer a separator that splits all lines evenly, and then the one that splits the most."""

    def rank(separator: str) -> tuple[bool, float]:
        widths = [len(cells) for _, cells in _split_sample(sample, separator)]
        below_title = list(dropwhile(lambda width: width == 1, widths))
        is_even = bool(below_title) and len(set(widths)) == 1
        return is_even, sum(width > 1 for width in below_title) / (len(below_title) + 1)

    return max(separators, key=rank)


def _have_cells(lines: Sequence[str]) -> bool:
    """Whether a separator splits each of several lines, and not as a comma in a sentence does.

    Text seldom holds a tab, so for tabs any two lines are enough.
    """
    if sum(len(cells) > 1 for _, cells in _split_sample(lines, "\t")) > 1:
        return True
    for separator in _SEPARATORS:
        rows = _split_sample([line.replace(separator + " ", " ") for line in lines], separator)
        if len(rows) > 1 and all(len(cells) > 1 for _, cells in rows):
            return True
    return False


def _first_cells(lines: Sequence[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator), [])


def _split_sample(sample: Sequence[str], separator: str) -> list[Line]:
    """Split the lines that have text, without any check. A quoted cell may span lines."""
    decorations = _RULE, _FENCE, _EXCEL_HINT
    texts = ("" if any(each.fullmatch(line) for each in decorations) else line for line in sample)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    lines, number = [], 1
    for cells in reader:
        if "".join(cells).strip(" " + "".join(_SEPARATORS)):
            lines.append((number, cells))
        number = reader.line_num + 1
    return lines


def _lines(
    file: IO[str], reading: TableReading, dialect: _Dialect, skipped: Counter[str]
) -> Iterator[Line]:
    """Yield the header and the lines below it, but for empty ones and Markdown's decorations."""
    header, follows_header, trusts_quotes = None, False, bool(reading.quotes)
    for number, lines, cells in _split(file, reading, dialect):
        if dialect.padded:
            cells = [cell.rstrip(" ") for cell in cells]
        is_rule = follows_header and dialect.separator == "|" and _RULE.fullmatch(lines[0])
        header = header or cells
        follows_header = cells == header
        if not trusts_quotes and _may_join_cells(lines, cells, dialect, len(header)):
            raise InvalidRequest(
                f"{reading.place(number)}: a quote opens here and closes in line "
                f"{number + len(lines) - 1}, around what could be several cells or rows. "
                "Give --no-quotes if quotes are ordinary text, or else --quotes."
            )
        # A program that quoted one comma has quoted all. Many write TSV without any quoting.
        trusts_quotes |= dialect.separator != "\t" and dialect.separator in "".join(cells)
        is_written_out = '"' in lines[0] and not reading.stored_cells_only  # pandas' empty row.
        if is_rule or _FENCE.fullmatch(lines[0]):
            skipped["Markdown"] += 1
        elif cells is header or is_written_out or "".join(cells).strip(BOM).strip():
            yield number, cells
        else:
            skipped["empty"] += 1


def _may_join_cells(lines: list[str], cells: list[str], dialect: _Dialect, width: int) -> bool:
    """Whether quotes enclose what would also fit the table if they were ordinary text."""
    if dialect.separator == "\t":  # Text seldom holds a tab.
        return any("\t" in cell for cell in cells) and (len(lines) > 1 or len(cells) < width)
    if len(lines) == 1 or width == 1:
        return False
    # In a sentence, a space follows the comma.
    separator = re.compile(re.escape(dialect.separator) + ("" if dialect.spaced else "(?! )"))
    return all(len(separator.findall(line)) >= width - 1 for line in (lines[0], lines[-1]))


def _split(
    file: IO[str], reading: TableReading, dialect: _Dialect
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the first line number, the lines and the cells of each row, from the header on."""
    file.seek(0)
    numbered = islice(enumerate(file, 1), dialect.header_line - 1, None)

    def take(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        for _, line in numbered:
            taken.append(line)
            yield line

    for number, first in numbered:
        taken = [first.removeprefix(BOM)]  # So that a quote after the mark opens a cell.
        try:
            cells = _parse(taken[0], take(taken), dialect)
        except csv.Error:
            raise InvalidRequest(
                f"{reading.place(number)}: a quoted cell does not end at a separator. Close the "
                'quote, and write a quote inside a quoted cell as "". Give --no-quotes if all '
                "quotes are ordinary text."
            ) from None
        if first.startswith(BOM):
            cells[0] = BOM + cells[0]
        yield number, taken, cells


def _parse(first: str, lines: Iterator[str], dialect: _Dialect) -> list[str]:
    if dialect.quotes and '"' in first:  # Only then, since csv takes four bytes for a character.
        separator, spaced = dialect.separator, dialect.spaced
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True))
    cells = first.removesuffix("\n").split(dialect.separator)
    return [cell.lstrip(" ") for cell in cells] if dialect.spaced else cells
