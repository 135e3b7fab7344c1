"""Weights in a file, read block by block so that loading never holds two copies."""

import io
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.header import Entry, FormatError, read_header, read_into
from kvgrove.checkpoint.quantized import BLOCKS, Quantized
from kvgrove.errors import ModelError

Dtype = Literal["f32", "bf16", "f16", "u8", "i8", "i32", "i64", "f8_e4m3", "f8_e8m0"] | Quantized

# NumPy has neither bf16 nor FP8.
_STORED_AS = {"f32": "<f4", "bf16": "<u2", "f16": "<f2", "i8": "i1", "i32": "<i4", "i64": "<i8"}
_STORED_AS |= dict.fromkeys(("u8", "f8_e4m3", "f8_e8m0"), "u1")
WEIGHT_TYPES = ("f32", "bf16", "f16", "u8", *BLOCKS)


class WeightsFile:
    """An open safetensors file whose failures are all ModelErrors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise ModelError(f"The weights file {path} is missing. Download the model again.")
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise self._failure(error) from error
        try:
            self.entries = self._read_entries(self._file)
        except (FormatError, OSError) as error:
            self.close()
            raise self._failure(error) from error

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            read_into(self._file, buffer, offset)
        except (FormatError, OSError) as error:
            raise self._failure(error) from error

    def stamp(self) -> tuple[int, ...]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    def close(self) -> None:
        self._file.close()

    def _read_entries(self, file: io.RawIOBase) -> dict[str, Entry]:
        return read_header(file).entries

    def _failure(self, error: FormatError | OSError) -> ModelError:
        if isinstance(error, OSError):
            return ModelError(f"Cannot read the weights file {self.path}: {error.strerror}.")
        # In the hub's cache the file is a link, and a new download would find its target again.
        culprit = self.path.resolve() if self.path.is_symlink() else "it"
        return ModelError(
            f"The weights file {self.path} {error}. Delete {culprit} and download the model again."
        )


class Tensor:
    """One stored tensor. Different tensors may be read from different threads."""

    # For a matrix whose inputs are grouped out of order (act-order): an order that sorts them.
    input_order: NDArray[np.int32] | None = None

    def __init__(self, name: str, file: WeightsFile, types: Collection[str] = WEIGHT_TYPES) -> None:
        entry = file.entries[name]
        if entry.dtype.lower() not in types:
            expected = ", ".join(each for each in types if each not in BLOCKS)
            raise ModelError(
                f"Tensor {name!r} in {file.path} has the unsupported type {entry.dtype}. "
                f"Use a checkpoint that stores it as one of {expected}."
            )
        self.name, self.file, self.shape = name, file, entry.shape
        self.dtype = cast(Dtype, entry.dtype.lower())
        self._was_read = False
        self._start = entry.start
        self._bytes_digest: bytes | None = None

    @property
    def was_read(self) -> bool:
        return self._was_read

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """Yield new arrays of `rows` entries of the first axis, as stored.

        bf16 comes as uint16, and a quantised matrix as rows of its type's blocks.
        """
        self._was_read = True
        hasher = blake3() if self._bytes_digest is None else None
        total = self.shape[0] if self.shape else 1
        offset = self._start
        for first in range(0, max(total, 1), rows):
            block = self._room(min(rows, total - first))
            data = block.reshape(-1).view(np.uint8).data
            self.file.read_into(data, offset)
            offset += block.nbytes
            if hasher is not None:
                hasher.update(data)
                if first + rows >= total:  # Before the yield: a caller need not ask for more.
                    self._bytes_digest = hasher.digest()
            yield block

    def read(self) -> NDArray[Any]:
        """The whole tensor, as stored."""
        if self.dtype in BLOCKS:
            raise self._quantized_error()
        return next(self.blocks(max((1, *self.shape[:1])))).reshape(self.shape)

    def read_float32(self) -> NDArray[np.float32]:
        """The whole tensor, widened exactly."""
        return as_float32(self.read())

    def digest(self) -> str:
        """Hash the name, type, shape and bytes. Costs nothing after a complete read."""
        return digest(self.name, self.dtype, ",".join(map(str, self.shape)), self._content_digest())

    def _content_digest(self) -> bytes:
        if self._bytes_digest is None:
            for _ in self.blocks(max(1, 2**20 // max(1, math.prod(self.shape[1:])))):
                pass
        assert self._bytes_digest is not None
        return self._bytes_digest

    def _room(self, rows: int) -> NDArray[Any]:
        if self.dtype not in BLOCKS:
            return np.empty((rows, *self.shape[1:]), _STORED_AS[self.dtype])
        if len(self.shape) < 2:
            raise self._quantized_error()
        values, layout = BLOCKS[self.dtype]
        return np.empty((rows, *self.shape[1:-1], self.shape[-1] // values), layout)

    def _quantized_error(self) -> ModelError:
        return ModelError(
            f"Tensor {self.name!r} in {self.file.path} has the type {self.dtype.upper()}, which "
            "is unsupported for anything but a matrix. Try a file made by llama-quantize."
        )


class GainPlusOne(Tensor):
    """The gain of a norm that adds 1 to it, as float32, from a `stored` tensor of the sum."""

    def __init__(self, stored: Tensor) -> None:
        self.name, self.file, self.shape, self.dtype = stored.name, stored.file, stored.shape, "f32"
        self._stored = stored

    @property
    def was_read(self) -> bool:
        return self._stored.was_read

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        gains = np.atleast_1d(self._stored.read_float32() - np.float32(1))
        return (gains[at : at + rows] for at in range(0, len(gains), rows))

    def digest(self) -> str:
        return self._stored.digest()


def as_float32(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Widen f16, or bf16 given as uint16, exactly."""
    if stored.dtype != np.uint16:
        return stored.astype(np.float32, copy=False)
    bits = stored.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)
