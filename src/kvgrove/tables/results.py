"""How `kvgrove fill` and `ask` spell a row: the input's columns, then what the model added."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_text
from kvgrove.labels.columns import AddedColumn
from kvgrove.tables.binary_formats import SUFFIXES, require_packages

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-][0-9.,]*[0-9](?:[eE][+-]?[0-9]+|%)?")


class JsonLines:
    """One object a line. Input values keep their JSON types."""

    header = b""

    def __init__(self, added: Sequence[str]) -> None:
        self._added = added

    def starts(self, cells: Mapping[str, Any]) -> tuple[bytes, ...]:
        """The ways to spell the part of a record that the input alone decides."""
        return (self.record(cells, {}).removesuffix(b"}\n"),)

    def record(self, cells: Mapping[str, Any], added: Mapping[str, Any]) -> bytes:
        return _encode(json.dumps({**cells, **added}, ensure_ascii=False, default=as_text) + "\n")

    def is_whole(self, record: bytes) -> bool:
        return record.endswith(b"\n")

    def added_cells(self, record: bytes) -> dict[str, Any] | None:
        """Read back what the model added. None if the record is not one of ours."""
        try:
            cells = json.loads(record)
            return {name: cells[name] for name in self._added}
        except (ValueError, RecursionError, LookupError, TypeError):
            return None


class Table:
    """CSV or TSV that a spreadsheet can open safely."""

    def __init__(self, columns: Sequence[str], added: Sequence[str], separator: str) -> None:
        self._columns, self._added = columns, added
        self._separator = separator
        self.header = self._line([*columns, *added])

    def starts(self, cells: Mapping[str, Any]) -> tuple[bytes, ...]:
        with_nan = {key: v if v == v else "NaN" for key, v in cells.items()}  # As 0.1 wrote it.
        return tuple(self.record(c, {"first": "0"}).removesuffix(b"0\n") for c in (cells, with_nan))

    def record(self, cells: Mapping[str, Any], added: Mapping[str, Any]) -> bytes:
        return self._line([*map(cells.get, self._columns), *added.values()])

    def is_whole(self, record: bytes) -> bool:
        return record.endswith(b"\n") and record.count(b'"') % 2 == 0

    def added_cells(self, record: bytes) -> dict[str, Any] | None:
        csv.field_size_limit(2**31 - 1)
        try:
            cells = next(csv.reader([record.decode()], delimiter=self._separator))
            texts = [
                c[1:] if _spreadsheet_text(c[1:]) == c else c for c in cells[len(self._columns) :]
            ]
            return dict(zip(self._added, texts, strict=True))
        except (ValueError, csv.Error):
            return None

    def _line(self, cells: Sequence[Any]) -> bytes:
        line = io.StringIO()
        # The writer's own line end makes it quote a cell with either of \r and \n.
        csv.writer(line, delimiter=self._separator).writerow(map(_spreadsheet_text, cells))
        return _encode(line.getvalue().removesuffix("\r\n") + "\n")


TextFormat = JsonLines | Table


def output_suffix(output: Path | None, as_json: bool) -> str:
    """The format of the output, as the suffix of a file's name."""
    suffix = output.suffix.lower() if output else ".jsonl" if as_json else ".csv"
    if suffix in (".jsonl", ".ndjson"):
        return ".jsonl"
    if as_json or suffix not in (".csv", ".tsv", *SUFFIXES):
        endings = (
            ".jsonl, since --json is given" if as_json else ".xlsx, .parquet, .csv, .tsv or .jsonl"
        )
        raise InvalidRequest(f"The output's name decides its format: end {output} in {endings}.")
    if suffix in SUFFIXES:
        require_packages(suffix)
    return suffix


def text_format(
    suffix: str, columns: Sequence[str], added: Sequence[AddedColumn]
) -> TextFormat | None:
    names = [column.name for column in added]
    if suffix in (".csv", ".tsv"):
        return Table(columns, names, "," if suffix == ".csv" else "\t")
    return JsonLines(names) if suffix == ".jsonl" else None


def _spreadsheet_text(value: Any) -> str:
    text = as_text(value).replace("\0", "\ufffd")  # Readers of CSV end a cell, or fail, at a zero.
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # JSON input can hold half a surrogate pair.
