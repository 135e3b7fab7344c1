"""The header of a safetensors file: 8 bytes of length, then JSON, then the tensors' bytes.

Nothing in a header is trusted. What `read_header` returns lies inside the file, so a caller
may allocate for an entry without checking it again.
"""

import io
import json
import math
import os
from dataclasses import dataclass
from typing import Any, TypeGuard

from kvgrove import system

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_RANK = 16
MAX_ELEMENTS = 2**56

_BITS = {
    **dict.fromkeys(["F4"], 4),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}


class FormatError(ValueError):
    """A file is not valid safetensors. The message reads on from the file's name: "is cut ..."."""


@dataclass(frozen=True)
class Entry:
    """One tensor. `dtype` is spelled as in the file; `start` and `stop` are file offsets."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class Header:
    """A file's tensors, which cover it from `data_start` to its end with no gap or overlap."""

    entries: dict[str, Entry]
    metadata: dict[str, str]
    data_start: int


def read_header(file: io.RawIOBase) -> Header:
    """Read and check the header of an open file. Raises FormatError, or OSError from the disk."""
    opening, file_size = read_opening(file)
    length = _header_length(opening, file_size)
    text = bytearray(length)
    read_into(file, memoryview(text), LENGTH_BYTES)
    try:
        fields = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"is damaged: its header is not valid JSON ({error})") from error

    data_start = LENGTH_BYTES + length
    metadata = _metadata(fields.pop("__metadata__", None))
    entries = {name: _entry(name, value, data_start) for name, value in fields.items()}
    if (end := check_coverage(entries, data_start, file_size)) < file_size:
        raise FormatError(f"is damaged: it has {file_size:,} bytes where its header lists {end:,}")
    return Header(entries, metadata, data_start)


def read_opening(file: io.RawIOBase) -> tuple[bytes, int]:
    """The first bytes of a file of weights, which tell its format, and its size."""
    size = file.seek(0, os.SEEK_END)
    opening = bytearray(min(size, 64))
    read_into(file, memoryview(opening), 0)
    if opening.startswith(b"version https://git-lfs"):
        raise FormatError("is a Git LFS pointer, not the data (`git lfs pull` fetches that)")
    return bytes(opening), size


def read_into(file: io.RawIOBase, buffer: memoryview, offset: int) -> None:
    """Fill a flat byte `buffer` from `offset`. Threads may do so at once."""
    while buffer.nbytes:
        if not (count := system.read_at(file, buffer, offset)):
            raise FormatError("is cut short: it shrank while it was being read")
        buffer, offset = buffer[count:], offset + count


def _header_length(opening: bytes, file_size: int) -> int:
    if len(opening) <= LENGTH_BYTES:
        raise FormatError(f"is cut short: it has only {file_size} bytes")
    length = int.from_bytes(opening[:LENGTH_BYTES], "little")
    if opening[LENGTH_BYTES] != ord("{") or length > MAX_HEADER_BYTES:
        raise FormatError("is damaged, or not a safetensors file: it does not begin like one")
    if LENGTH_BYTES + length > file_size:
        raise FormatError(f"is cut short: it ends inside its header, after {file_size:,} bytes")
    return length


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key appears twice")
    return fields


def _metadata(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise FormatError("is damaged: its metadata is not a map of strings")
    return value


def _entry(name: str, fields: object, data_start: int) -> Entry:
    def damaged(problem: str) -> FormatError:
        return FormatError(f"is damaged: tensor {name[:200]!r} {problem}")

    if not isinstance(fields, dict):
        raise damaged("has no description")
    dtype, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in _BITS:
        raise damaged(f"has the unknown type {str(dtype)[:40]!r}")
    # An axis of 0 would let the others be any size at no cost in bytes.
    if not _are_counts(shape, MAX_RANK) or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise damaged("has no valid shape")
    if not _are_counts(offsets, 2) or len(offsets) != 2:
        raise damaged("has no valid offsets")
    start, stop = offsets
    if (stop - start) * 8 != math.prod(shape) * _BITS[dtype]:
        raise damaged(f"takes {stop - start:,} bytes, which does not fit {dtype} {shape}")
    return Entry(dtype, tuple(shape), data_start + start, data_start + stop)


def _are_counts(value: object, most: int) -> TypeGuard[list[int]]:
    return (
        isinstance(value, list)
        and len(value) <= most
        and all(type(item) is int and 0 <= item < 2**63 for item in value)
    )


def check_coverage(entries: dict[str, Entry], end: int, file_size: int, alignment: int = 1) -> int:
    """Check that the tensors follow `end` and each other inside the file. Returns their end."""
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != end + -end % alignment:
            problem = "overlaps another" if entry.start < end else "comes after a gap"
            raise FormatError(f"is damaged: tensor {name[:200]!r} {problem}")
        end = entry.stop
    if entries and end > file_size:
        raise FormatError(f"is cut short: it has {file_size:,} of its {end:,} bytes")
    return end
