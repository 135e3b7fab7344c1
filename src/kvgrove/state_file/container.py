"""A safetensors file with a checksum over every byte. docs/state-format.md specifies it.

The safetensors package is not used: it has no checksum, and it maps the file, so a file that
another process cuts short would kill the reader.
"""

import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from blake3 import blake3

from kvgrove.checkpoint.header import MAX_HEADER_BYTES, FormatError, read_header, read_into
from kvgrove.errors import InvalidRequest, StateError
from kvgrove.files import replace_atomically

_BLANK_CHECKSUM = "0" * 64
_PIECE_BYTES = 1 << 20  # Small enough to be hashed while it is still in the CPU's cache.


@dataclass(frozen=True)
class Spec:
    """The type of a tensor, as safetensors spells it, and its shape."""

    dtype: str
    shape: tuple[int, ...]


def write_container(
    path: str | os.PathLike[str],
    metadata: Mapping[str, str],
    tensors: Mapping[str, tuple[Spec, memoryview]],
) -> None:
    """Write the tensors in the order given, and replace `path` atomically."""
    entries: dict[str, object] = {"__metadata__": {"checksum": _BLANK_CHECKSUM, **metadata}}
    offset = 0
    for name, (spec, data) in tensors.items():
        span = [offset, offset + data.nbytes]
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": span}
        offset += data.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidRequest(
            f"The header of a state file may take {MAX_HEADER_BYTES:,} bytes, and this one takes "
            f"{len(text):,}. Use a shorter scope."
        )
    head = len(text).to_bytes(8, "little") + text
    buffers = [data.cast("B") for _, data in tensors.values() if data.nbytes]
    hasher = blake3(head)
    for data in buffers:
        hasher.update(data)
    head = head.replace(_BLANK_CHECKSUM.encode(), hasher.hexdigest().encode(), 1)
    replace_atomically(path, [head, *buffers])


class Container:
    """An open file whose header fits its size. Trust nothing in it until `read` has returned."""

    def __init__(self, file: io.RawIOBase, name: str) -> None:
        self._file = file
        self.name = name
        try:
            self._header = read_header(file)
        except FormatError as error:
            raise self.refusal(str(error)) from None
        self.size = os.fstat(file.fileno()).st_size
        self.metadata = self._header.metadata
        self.specs = {name: Spec(e.dtype, e.shape) for name, e in self._header.entries.items()}

    def refusal(self, problem: str) -> StateError:
        """`problem` reads on from the file's name."""
        return StateError(f"{self.name} {problem}. Save the context again, or use a good copy.")

    def read(self, targets: Mapping[str, memoryview]) -> None:
        """Fill `targets` with the tensors they name, and check the checksum of the whole file."""
        checksum = self.metadata.get("checksum", "")
        if not re.fullmatch("[0-9a-f]{64}", checksum):
            raise self.refusal("is damaged: it has no checksum")
        try:
            actual = self._read_and_hash(targets, checksum)
        except FormatError as error:
            raise self.refusal(str(error)) from None
        if actual != checksum:
            raise self.refusal("is damaged: its checksum does not match its content")

    def _read_and_hash(self, targets: Mapping[str, memoryview], checksum: str) -> str:
        head = bytearray(self._header.data_start)
        read_into(self._file, memoryview(head), 0)
        hasher = blake3(bytes(head).replace(checksum.encode(), _BLANK_CHECKSUM.encode(), 1))
        scratch = memoryview(bytearray(min(_PIECE_BYTES, self.size)))
        for name, entry in sorted(self._header.entries.items(), key=lambda item: item[1].start):
            size = entry.stop - entry.start
            for start in range(0, size, _PIECE_BYTES):
                stop = min(start + _PIECE_BYTES, size)
                wanted = name in targets
                piece = targets[name].cast("B")[start:stop] if wanted else scratch[: stop - start]
                read_into(self._file, piece, entry.start + start)
                hasher.update(piece)
        return hasher.hexdigest()
