"""`OUT.resume`, the file of JSON Lines that lets a run go on where another stopped.

An object says what the output is made from; the last one counts. A number is the position of a row
that failed. For a workbook or Parquet output, a list holds a row's new cells, and a string is the
hash of an output that was written.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from kvgrove.checkpoint.fingerprint import IDENTITY_VERSION

_FORMAT = 3


@dataclass(frozen=True)
class Provenance:
    """Hashes of what an output is made from, and the calibration of its rows."""

    made_from: Mapping[str, Any]  # By the name of an input or a flag. A flag not given is absent.
    calibration: dict[str, list[float]] | None = None
    stored_cells_only: bool = False  # How the input was read. See `TableReading`.
    stamp: int = IDENTITY_VERSION  # The recipe of the model's hash and of the prompts.

    @property
    def is_older(self) -> bool:
        return self.stamp < IDENTITY_VERSION

    def changes_from(self, earlier: "Provenance") -> list[str]:
        parts = {**self.made_from, **earlier.made_from}
        return [part for part in parts if self.made_from.get(part) != earlier.made_from.get(part)]


class ResumeFile:
    """An open `OUT.resume`. It only grows, so a kill can tear nothing but its last line."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def provenance(self) -> Provenance | None:
        """Return None if the file is damaged, or was written by a later release."""
        objects = [entry for entry in self.entries() if isinstance(entry, dict)]
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            return _parse_provenance(objects[-1])
        return None

    def entries(self) -> Iterator[Any]:
        """Yield the entries up to the first one that is torn."""
        self._file.seek(0)
        with suppress(ValueError, RecursionError):
            while (line := self._file.readline()).endswith(b"\n"):
                yield json.loads(line)

    def rows(self) -> Iterator[list[Any]]:
        return (entry for entry in self.entries() if isinstance(entry, list))

    def failed_rows(self) -> set[int]:
        return {entry for entry in self.entries() if isinstance(entry, int)}

    def drop_torn_end(self) -> None:
        self._file.truncate(max((self._file.tell() for _ in self.entries()), default=0))

    def clear(self) -> None:
        self._file.truncate(0)

    def append(self, entry: Any) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def append_provenance(self, origin: Provenance) -> None:
        content = {"format": _FORMAT, "stamp": origin.stamp, **origin.made_from}
        if origin.calibration is not None:
            content["calibration"] = origin.calibration
        if origin.stored_cells_only:
            content["stored_cells_only"] = True
        self.append(content)
        self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def _parse_provenance(content: dict[str, Any]) -> Provenance | None:
    format, stamp = content.pop("format"), content.pop("stamp", 0)
    if format not in range(1, _FORMAT + 1) or stamp > IDENTITY_VERSION:
        return None
    calibration = content.pop("calibration", None)
    if calibration is not None:
        calibration = {name: list(map(float, each)) for name, each in calibration.items()}
    stored_cells_only = bool(content.pop("stored_cells_only", format < 3))
    return Provenance(content, calibration, stored_cells_only, stamp)
