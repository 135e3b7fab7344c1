"""Find the line that heads a table, and its separator.

The shape of the lines decides: the header is the first line that is no title. A title is one cell,
a sentence with commas, or narrower than the table below it. The wanted names count only where shape
cannot tell, as in a table of one column, and never pass over a line that heads a table.
"""

import csv
import re
from collections.abc import Sequence
from itertools import dropwhile, islice

from kvgrove.errors import InvalidRequest
from kvgrove.labels.columns import loose
from kvgrove.tables.columns import require_columns

NO_SEPARATOR = "\x1f"  # For a table of one column, whose cells may hold any of the others.
SAMPLE_LINES, SAMPLE_LINE_LENGTH = 70, 20_000
RULE = re.compile(r"[:|+\s]*-[-:|+\s]*")  # Under the header of a Markdown table.

_SEPARATORS = (",", ";", "\t", "|")
_WITHIN_LINES = 50
_REMARK = re.compile(r"# [\w ]+: [^;|\t]+|sep=.\s*")  # As in "# Source: shop".
_BLANK = re.compile(r'[\s,;|"]*|```\w*\s*')


def find_header(
    lines: Sequence[str], fields: Sequence[str], name: str, separators: Sequence[str] = _SEPARATORS
) -> int:
    """Return the index of the header among a file's first lines. It has a column for each field."""
    shape, wanted = _Shape(lines, separators), {loose(field) for field in fields}
    naming = [
        index
        for index in shape.texts
        if wanted and any(wanted <= _names(lines, index, each) for each in separators)
    ]
    index = _choose(shape, naming, name) if wanted else _choose_by_shape(shape, name)
    if naming and index not in naming:
        cells = _cells(lines, index, find_separator(lines[index:], fields, separators))
        hint = f" If line {naming[0] + 1} is the header, give --header-line {naming[0] + 1}."
        columns = [cell.strip() for cell in cells if cell.strip()]
        require_columns(fields, columns, f"{name}, line {index + 1}", hint)
    return index


def _choose(shape: "_Shape", naming: list[int], name: str) -> int:
    """`naming` are the lines with every wanted name. One among the titles may head a column."""
    index = shape.first_header()
    if naming and (index is None or naming[0] < index):
        if index in naming and shape.has_title(index):
            is_clear = shape.follows_gap(index) or shape.heads_plain_rows(index)
            if shape.has_cells(naming[0]) or not is_clear:
                raise _ambiguous(name, naming[0], index)
            return index
        is_title = index is not None and shape.follows_gap(index) and not shape.is_prose(index)
        if shape.has_short_title(naming[0]) and not (is_title and shape.is_alone(naming[0])):
            return naming[0]
    return index if index is not None and shape.has_title(index) else shape.first


def _choose_by_shape(shape: "_Shape", name: str) -> int:
    index = shape.first_header()
    if index is None or not shape.has_title(index):
        if shape.is_alone(shape.first) and len(shape.texts) > 2:
            raise _ambiguous(name, shape.first, shape.texts[1])
        return shape.first
    if index == shape.first or shape.is_alone(shape.first):
        return index
    if shape.heads_plain_rows(index) and not shape.is_as_wide(shape.first, index):
        return index
    if shape.is_prose(index):
        return shape.first  # One column of sentences.
    raise _ambiguous(name, shape.first, index)


def find_separator(
    lines: Sequence[str], fields: Sequence[str], separators: Sequence[str] = _SEPARATORS
) -> str:
    """Choose the separator of `lines`, the first of which is the header."""
    wanted = {loose(field) for field in fields}

    def rank(separator: str) -> tuple[object, ...]:
        splits = len(_cells(lines, 0, separator)) > 1
        return len(wanted & _names(lines, 0, separator)), splits, _fit(lines, separator)

    separator = max(separators, key=rank)
    return separator if len(_cells(lines, 0, separator)) > 1 else NO_SEPARATOR


class _Shape:
    """How wide each of a file's first lines is, under the separator that splits most of them."""

    def __init__(self, lines: Sequence[str], separators: Sequence[str]) -> None:
        self._lines = lines
        self._separator = max(separators, key=lambda each: _fit(lines, each))
        texts = [i for i, line in enumerate(lines[:_WITHIN_LINES]) if not _is_blank(line)]
        self.texts = list(dropwhile(lambda index: _REMARK.fullmatch(lines[index]), texts))
        self.first = min(self.texts, default=0)
        used = (_used(_cells(lines, index, self._separator)) for index in self.texts)
        self._margin = min((each[0] for each in used if each), default=0)  # Empty first columns.

    def first_header(self) -> int | None:
        """Find the first line that is no title. A table of one column may have none."""
        for index in filter(self.has_cells, self.texts):
            gap = next(filter(self.follows_gap, self.texts[self.texts.index(index) + 1 :]), None)
            below = self._rows_from(gap) if gap else self._rows_from(index)[1:]
            if not _most([self._width(row) > self._width_at(index) for row in below]):
                return index
        return None

    def has_cells(self, index: int) -> bool:
        """Tell a line of several cells from one cell, and from a sentence that stands alone."""
        if self._width_at(index) < 2 or not self.is_prose(index):
            return self._width_at(index) > 1
        following = [line for line in self._lines[index + 1 :] if not RULE.fullmatch(line)]
        if len(_cells(following, 0, self._separator)) == self._width_at(index) > 2:
            return True
        return bool(following) and _is_spaced(following[0], self._separator)

    def is_as_wide(self, index: int, other: int) -> bool:
        return self._width_at(index) == self._width_at(other)

    def has_rows(self, index: int) -> bool:
        return _most([len(row) > 1 for row in self._rows_from(index)[1:]])

    def heads_plain_rows(self, index: int) -> bool:
        return self.has_rows(index) and not self.is_prose(index)

    def has_title(self, index: int) -> bool:
        """Whether the lines above can be left out. They cannot if they look like a table."""
        widths = [self._width_at(i) for i in self.texts if i < index and self.has_cells(i)]
        are_pairs = set(widths) == {2} and self.follows_gap(index)  # As in "Account,1234".
        if len(widths) > 1 and not are_pairs:
            return False
        return self.has_rows(index) or self.has_short_title(index)

    def has_short_title(self, index: int) -> bool:
        """Whether so little is above that it is a title, and not the rows of one column."""
        above = self.texts.index(index)
        return above <= 1 or (above <= 4 and self.follows_gap(index))

    def is_prose(self, index: int) -> bool:
        return self._separator != "\t" and _is_spaced(self._lines[index], self._separator)

    def is_alone(self, index: int) -> bool:
        """Whether the line is one cell with an empty line below it, as a title often is."""
        return self.follows_gap(index + 2) and not self.has_cells(index)

    def follows_gap(self, index: int) -> bool:
        return 0 < index < len(self._lines) and _is_blank(self._lines[index - 1])

    def _rows_from(self, index: int) -> list[list[str]]:
        return _rows(self._lines[index:], self._separator)

    def _width_at(self, index: int) -> int:
        return self._width(_cells(self._lines, index, self._separator))

    def _width(self, cells: list[str]) -> int:
        return max(_used(cells), default=-1) + 1 - self._margin


def _fit(lines: Sequence[str], separator: str) -> tuple[int, ...]:
    """Rank a separator: by the rows that it splits, by how few read as sentences, by evenness."""
    widths = [len(row) for row in _rows(lines, separator)]
    sentences = sum(_is_spaced(line, separator) for line in lines)
    return -widths.count(1), -sentences, max(map(widths.count, widths), default=0)


def _rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return list(islice((row for row in reader if not _is_blank("".join(row))), 20))


def _cells(lines: Sequence[str], index: int, separator: str) -> list[str]:
    return next(csv.reader(lines[index:], delimiter=separator, skipinitialspace=True), [])


def _names(lines: Sequence[str], index: int, separator: str) -> set[str]:
    return {loose(cell) for cell in _cells(lines, index, separator)}


def _used(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell.strip()]


def _is_spaced(line: str, separator: str) -> bool:
    later = [piece for piece in line.split(separator)[1:] if piece.strip()]
    return bool(later) and all(piece.startswith(" ") for piece in later)


def _is_blank(line: str) -> bool:
    return bool(_BLANK.fullmatch(line) or RULE.fullmatch(line))


def _most(answers: list[bool]) -> bool:
    return 2 * sum(answers) > len(answers)


def _ambiguous(name: str, first: int, second: int) -> InvalidRequest:
    return InvalidRequest(
        f"{name}: both line {first + 1} and line {second + 1} could be the header. "
        "Say which with --header-line N."
    )
