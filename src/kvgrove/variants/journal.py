"""A sweep's resume file: JSON Lines, with a header and then each measurement as it is made."""

import copyreg
import json
import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from types import FunctionType
from typing import Any

from kvgrove.backends.base import Variant
from kvgrove.calls.context import Context
from kvgrove.checkpoint.fingerprint import IDENTITY_VERSION, Fingerprint, digest
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest, StateError
from kvgrove.files import open_regular

_FORMAT, _VERSION = "kvgrove sweep", 1
_Scalar = str | int | float | None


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
        header |= {"model": model.model_digest, "items": _digest_of(items)}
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


def _digest_of(items: Sequence[Any]) -> str:
    try:
        return digest(*map(_spell, items))
    except (TypeError, RecursionError) as error:
        cause = "it contains itself" if isinstance(error, RecursionError) else error
        raise InvalidRequest(
            f"resume needs a hash of the items, but one cannot be hashed: {cause}. Give plain "
            "data as items, such as texts or keys that measure looks up."
        ) from None


def _spell(value: Any) -> str:
    """All that a value holds, as text that is the same in every process."""
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    """A value as JSON. An object gives what `pickle` would store, since a repr may omit much."""
    if isinstance(value, _Scalar):
        return value
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, Mapping):
        return {k if isinstance(k, _Scalar) else _spell(k): _plain(v) for k, v in value.items()}
    if isinstance(value, Set):
        return sorted(map(_spell, value))
    if isinstance(value, Context):
        return value.tokens
    if isinstance(value, bytes | bytearray):
        return repr(value)
    if isinstance(value, type | FunctionType):
        if isinstance(value, FunctionType) and "<" in value.__qualname__:
            raise TypeError("a lambda or a local function has no name of its own")
        return value.__qualname__
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts
    return _plain([*parts[:3], *(list(members or ()) for members in parts[3:5])])


def _line(entry: dict[str, Any]) -> bytes:
    return _spell(entry).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
