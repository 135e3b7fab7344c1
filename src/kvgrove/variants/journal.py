"""A sweep's resume file: JSON Lines, with a header and then each measurement as it is made."""

import json
import os
import re
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

from kvgrove.backends.base import Variant
from kvgrove.checkpoint.fingerprint import IDENTITY_VERSION, Fingerprint, digest
from kvgrove.checks import refuse
from kvgrove.errors import StateError
from kvgrove.files import open_regular

_FORMAT, _VERSION = "kvgrove sweep", 1


class Journal:
    """The scores that a sweep has measured so far. Without a path, it keeps nothing.

    Scores are filed under what a variant is, and not under its key, so candidates may be added,
    removed or renamed between runs.
    """

    def __init__(self, path: Any, model: Fingerprint, items: Sequence[Any]) -> None:
        self._stored: dict[tuple[str, int, int], list[float]] = {}
        self.path: Path | None = None
        if path is None:
            return
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise refuse("resume", path, "the path of a file, such as 'sweep.jsonl'")
        self.path = Path(os.path.expanduser(path))
        header = {"format": _FORMAT, "version": _VERSION, "identity": IDENTITY_VERSION}
        header |= {"model": model.model_digest, "items": digest(*map(_spell, items))}
        if not self._read(self.path, header):
            self.path.write_bytes(_line(header))

    def find(self, variant: Variant, part: range) -> list[float] | None:
        """The stored scores of a variant on a `part` of the shuffled items."""
        return self._stored.get((_spell(_describe(variant)), part.start, part.stop))

    def add(self, variant: Variant, part: range, scores: list[float]) -> None:
        if self.path is not None:
            with self.path.open("ab") as file:
                entry = {"variant": _describe(variant), "first": part.start, "scores": scores}
                file.write(_line(entry))

    def refusal(self, problem: str) -> StateError:
        return StateError(f"{self.path} {problem}. Give another file for resume, or delete it.")

    def _read(self, path: Path, header: dict[str, Any]) -> bool:
        """Take in the file's scores. Returns False if it has no header yet."""
        if not path.exists():
            return False
        with open_regular(path) as file:
            data = file.read()
        lines = [line for line in data.splitlines() if line.strip()]
        if not lines or _line(header).startswith(data):
            return False
        self._check_header(_parse(lines[0]), header)
        is_open = not data.endswith(b"\n")
        torn = lines.pop() if is_open and _parse(lines[-1]) is None else b""  # By a kill.
        for number, line in enumerate(lines[1:], 1):
            match _parse(line):
                case {"variant": variant, "first": int(first), "scores": list(scores)} if all(
                    isinstance(score, int | float) and abs(score) < 1e300 for score in scores
                ):
                    self._stored[_spell(variant), first, first + len(scores)] = scores
                case _:
                    raise self.refusal(f"is damaged in its measurement number {number}")
        if is_open:
            with path.open("ab") as out:
                out.truncate(len(data) - len(torn))
                out.write(b"" if torn else b"\n")
        return True

    def _check_header(self, found: Any, own: dict[str, Any]) -> None:
        if not isinstance(found, dict) or found.get("format") != _FORMAT:
            raise self.refusal("is not a sweep's resume file in UTF-8")
        if found.get("version") != _VERSION:
            raise self.refusal(f"has the unknown version {found.get('version')!r:.20}")
        # Another recipe gives the same model another digest. The sweep checks the base's scores.
        if found.get("identity") == own["identity"] and found.get("model") != own["model"]:
            raise self.refusal("is from a sweep of another model")
        if found.get("items") != own["items"]:
            raise self.refusal("is from a sweep with other items")


def _describe(variant: Variant) -> dict[str, Any]:
    scaling = {} if variant.rope_scaling is None else {"rope_scaling": variant.rope_scaling}
    return {**variant.fingerprint_parts(), **scaling}


def _spell(value: Any) -> str:
    """Any value as text that is the same in every process."""

    def plain(other: Any) -> Any:
        if isinstance(other, Set):
            return sorted(map(_spell, other))
        if hasattr(other, "tolist"):
            return other.tolist()
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(other))

    return json.dumps(value, default=plain, skipkeys=True)


def _line(entry: dict[str, Any]) -> bytes:
    return _spell(entry).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
