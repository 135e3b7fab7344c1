"""Read the records of JSON Lines or of a JSON array."""

import re
from itertools import islice
from pathlib import PurePath
from typing import IO, Any

from kvgrove.errors import InvalidRequest
from kvgrove.tables.columns import find_column
from kvgrove.tables.grid import BOM
from kvgrove.tables.reading import PlacedRows, TableReading
from kvgrove.tables.text_files import parse_json

_LINE_SUFFIXES = (".jsonl", ".ndjson")
_JSON_LINE = re.compile(r'\s*(\[\s*)?(\{\s*"[^"]|[{[]\s*$)')


def is_json(file: IO[str], reading: TableReading) -> bool:
    """Tell JSON from a table: by the suffix if it names a format, else by the first character."""
    suffix, lines = PurePath(reading.name).suffix.lower(), _first_lines(file, 5)
    if suffix in (".json", *_LINE_SUFFIXES):
        return True
    if suffix not in (".csv", ".tsv") and lines[0][0] in "{[":
        return True
    if not reading.header_line and any(map(_JSON_LINE.match, lines)):
        raise InvalidRequest(
            f"{reading.name} seems to hold JSON. Name it .json or .jsonl, with nothing above the "
            "first record. If it is a table, name its header with --header-line N."
        )
    return False


def read_json_records(file: IO[str], reading: TableReading) -> PlacedRows:
    """Yield each record with its place."""
    first, *others = _first_lines(file, 2)
    is_named_so = reading.name.lower().endswith(_LINE_SUFFIXES)
    if first.startswith("{") and first.endswith("}") and (others or is_named_so):
        return _lines(file, reading)
    return _document(file.read(), reading)


def _first_lines(file: IO[str], count: int) -> list[str]:
    lines = list(islice(filter(None, map(str.strip, file)), count))
    file.seek(0)
    return lines


def _lines(file: IO[str], reading: TableReading) -> PlacedRows:
    for number, line in enumerate(file, 1):
        if line := line.removeprefix(BOM).rstrip():  # Each of several joined files may have a mark.
            yield _checked(reading.place(number), parse_json(line, reading.name, number))
        else:
            reading.skipped["empty"] += 1


def _document(text: str, reading: TableReading) -> PlacedRows:
    name, document = reading.name, parse_json(text, reading.name)
    if isinstance(document, dict):
        wanted = [key for field in reading.fields if (key := find_column(field, document, name))]
        for key in wanted or document:
            if isinstance(document[key], list | dict):
                raise InvalidRequest(
                    f"{name} holds one object, whose {key!r} could be a cell or the rows. "
                    'Write the records as an array, as in [{"review": "..."}].'
                )
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield _checked(f"{name}, record {number}", item)


def _checked(place: str, item: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(item, dict):
        raise InvalidRequest(f'{place}: a record must be an object, as in {{"review": "..."}}.')
    return place, item
