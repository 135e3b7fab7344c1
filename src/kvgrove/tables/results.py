"""How an output of text spells a row: the input's columns, then those that the model added."""

import codecs
import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_json, as_text
from kvgrove.labels.columns import AddedColumn
from kvgrove.tables.binary_formats import SUFFIXES, require_packages
from kvgrove.tables.reading import Appearance
from kvgrove.tables.records import stored_text

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-][0-9.,]*[0-9](?:[eE][+-]?[0-9]+|%)?")


@dataclass(frozen=True)
class JsonLinesFormat:
    """One object a line. Input values keep their JSON types."""

    added: Sequence[AddedColumn]
    header = b""

    def variants(self) -> list["JsonLinesFormat"]:
        return [self]

    def record(self, cells: Mapping[str, Any], added: Mapping[str, Any]) -> bytes:
        # JSON has no number for infinity, so it becomes the text "Infinity".
        content = json.loads(json.dumps(as_json({**cells, **added})), parse_constant=str)
        return _encode(json.dumps(content, ensure_ascii=False) + "\n")

    def is_whole(self, record: bytes) -> bool:
        return record.endswith(b"\n")

    def added_cells(self, record: bytes, cells: Mapping[str, Any]) -> dict[str, Any] | None:
        """Read back what the model added. Returns None if the record is not that of `cells`."""
        stored = _encode(json.dumps(cells, ensure_ascii=False, default=stored_text))
        if not record.startswith((self.record(cells, {})[:-2], stored[:-1])):
            return None
        try:
            content = json.loads(record)
            return {column.name: content[column.name] for column in self.added}
        except (ValueError, RecursionError, KeyError):
            return None


@dataclass(frozen=True)
class DelimitedFormat:
    """CSV or TSV that a spreadsheet can open safely."""

    columns: Sequence[str]
    added: Sequence[AddedColumn]
    separator: str = ","
    has_bom: bool = False

    @property
    def header(self) -> bytes:
        names = [*self.columns, *(column.name for column in self.added)]
        return codecs.BOM_UTF8 * self.has_bom + self._line(names)

    def variants(self) -> list["DelimitedFormat"]:
        """List the ways in which this output may have been begun, this one first."""
        return [self] + [
            replace(self, separator=separator, has_bom=has_bom)
            for separator in ("\t" if self.separator == "\t" else ",;")
            for has_bom in (False, True)
        ]

    def record(self, cells: Mapping[str, Any], added: Mapping[str, Any]) -> bytes:
        new = [added[column.name] for column in self.added]
        if self.separator == ";":  # Where Excel splits at semicolons, it reads a decimal comma.
            new = [as_text(v).replace(".", ",") if isinstance(v, float) else v for v in new]
        return self._line([*map(cells.get, self.columns), *new])

    def is_whole(self, record: bytes) -> bool:
        return record.endswith(b"\n") and record.count(b'"') % 2 == 0

    def added_cells(self, record: bytes, cells: Mapping[str, Any]) -> dict[str, Any] | None:
        """Read back what the model added. Returns None if the record is not that of `cells`."""
        csv.field_size_limit(2**31 - 1)
        try:
            texts = next(csv.reader([record.decode()], delimiter=self.separator))
        except (ValueError, csv.Error):
            return None
        if len(texts) != len(self.columns) + len(self.added):
            return None
        if not all(map(_spells, texts, map(cells.get, self.columns))):
            return None
        new = zip(self.added, texts[len(self.columns) :], strict=True)
        return {column.name: self._read_back(column, text) for column, text in new}

    def _read_back(self, column: AddedColumn, text: str) -> str:
        if self.separator == ";" and all(isinstance(v, int | float) for v in column.examples()):
            return text.replace(",", ".")
        return text[1:] if _spreadsheet_text(text[1:]) == text else text

    def _line(self, cells: Sequence[Any]) -> bytes:
        line = io.StringIO()
        # The writer's own line end makes it quote a cell with either of \r and \n.
        csv.writer(line, delimiter=self.separator).writerow(map(_spreadsheet_text, cells))
        return _encode(line.getvalue().removesuffix("\r\n") + "\n")


TextFormat = JsonLinesFormat | DelimitedFormat


def output_suffix(output: Path | None, wants_json: bool) -> str:
    """Return the format of the output, as the suffix of a file's name."""
    suffix = output.suffix.lower() if output else ".jsonl" if wants_json else ".csv"
    if suffix in (".jsonl", ".ndjson"):
        return ".jsonl"
    if wants_json or suffix not in (".csv", ".tsv", *SUFFIXES):
        endings = (
            ".jsonl, since --json is given"
            if wants_json
            else ".xlsx, .parquet, .csv, .tsv or .jsonl"
        )
        raise InvalidRequest(f"The output's name decides its format: end {output} in {endings}.")
    if suffix in SUFFIXES:
        require_packages(suffix)
    return suffix


def text_format(
    suffix: str, columns: Sequence[str], added: Sequence[AddedColumn], like: Appearance
) -> TextFormat | None:
    """Return the format for `suffix`, with the BOM and the semicolons of `like` if it has them."""
    if suffix in (".csv", ".tsv"):
        separator = "\t" if suffix == ".tsv" else ";" if like.separator == ";" else ","
        return DelimitedFormat(columns, added, separator, like.needs_bom)
    return JsonLinesFormat(added) if suffix == ".jsonl" else None


def _spells(text: str, value: Any) -> bool:
    """Whether a cell of the output holds `value`, spelled as now or as in the input's hash."""
    if text.encode() == _encode(_spreadsheet_text(value)):
        return True
    stored = json.dumps(value, ensure_ascii=False, default=stored_text)
    return text == _spreadsheet_text(json.loads(stored) if stored[0] == '"' else stored)


def _spreadsheet_text(value: Any) -> str:
    text = as_text(value).replace("\0", "\ufffd")  # Readers of CSV end a cell, or fail, at a zero.
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # JSON input can hold half a surrogate pair.
