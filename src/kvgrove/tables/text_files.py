"""Open a user's file as text, however it was saved. Line ends become `\\n`."""

import codecs
import io
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from kvgrove.errors import InvalidRequest
from kvgrove.tables.scratch import scratch_copy

STDIN = "-"

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # With more, short files are misread.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A zero, or a byte that did not decode.
_REMEDY = "Save it as UTF-8, or name the encoding of a table with --encoding."


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Open `path`, or stdin for `-`, as a file that can seek."""
    with ExitStack() as stack:
        raw: IO[bytes] = (
            sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
        )
        yield stack.enter_context(scratch_copy(raw)) if path == STDIN or not raw.seekable() else raw


def as_text_file(raw: IO[bytes], name: str, encoding: str | None = None) -> io.TextIOWrapper:
    """Read `raw` as text, after checking that all of it decodes."""
    encoding = encoding or _encoding_of(raw, name)
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        file = io.TextIOWrapper(raw, "utf-8-sig" if is_utf8 else encoding, "surrogateescape")
    except (LookupError, ValueError):
        raise InvalidRequest(f"{encoding!r} is no encoding. Name one such as cp1251.") from None
    _check_text(file, name)
    return file


def read_text(path: str, encoding: str | None = None) -> str:
    with open_bytes(path) as raw, as_text_file(raw, file_name(path), encoding) as file:
        return file.read()


def read_json(path: str) -> Any:
    return parse_json(read_text(path), file_name(path))


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse JSON that starts at `first_line` of the file `name`."""
    if not text.strip():
        raise InvalidRequest(f"{name} is empty. It should hold JSON.")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        cause = error.msg.removesuffix(" at")
        if text.startswith(("#", "//", "/*", "```"), error.pos):
            cause = "JSON has no comments and no Markdown fences"
        raise InvalidRequest(f"{name}, {place}: not valid JSON ({cause}). Correct it.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name}, the JSON from line {first_line}: {error}.") from None


def file_name(path: str) -> str:
    return "stdin" if path == STDIN else path


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} has two values. Remove one")
    return result


def _encoding_of(raw: IO[bytes], name: str) -> str:
    from charset_normalizer import from_bytes

    found = from_bytes(raw.read(), cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    raw.seek(0)
    if found is None:
        raise InvalidRequest(
            f"{name} is not clearly text in UTF-8, UTF-16 or Windows-1252. {_REMEDY}"
        )
    if found.encoding == "cp1252":
        doubt = f"{name} is read as Windows-1252. Do its letters look wrong? {_REMEDY}"
        warnings.warn(doubt, stacklevel=1)
    return found.encoding


def _check_text(file: io.TextIOWrapper, name: str) -> None:
    good_lines, encoding = 0, file.encoding.removesuffix("-sig")
    with suppress(UnicodeError):
        while (line := file.readline()) and not _NOT_TEXT.search(line):
            good_lines += 1
        if not line:
            file.seek(0)
            return
    raise InvalidRequest(
        f"{name}, line {good_lines + 1}: a byte here is zero, or is not text in {encoding}. "
        f"{_REMEDY}"
    )
