"""The state file: tokens, and what each layer keeps of them. docs/state-format.md specifies it."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kvgrove.batch import PAGE_SIZE, StateLayout
from kvgrove.checkpoint.fingerprint import IDENTITY_VERSION, Fingerprint
from kvgrove.errors import StateError
from kvgrove.files import open_regular
from kvgrove.state_file.container import Container, Spec, write_container

FORMAT = "kvgrove-state"
VERSION = 2  # It adds `window_start`. A file without that is of version 1.

_NOTE = "note."
_SNAPSHOT = "snapshot."  # Outside `layers.`, so that readers which know no snapshots pass it over.


class State(NamedTuple):
    """The state of a run of tokens, as bytes in the order of a `StateLayout`."""

    kv: memoryview  # That of the layers without a window.
    snapshot: memoryview | None = None  # That of the recurrent layers, after `position` tokens.
    position: int = 0
    windows: memoryview = memoryview(b"")  # That of the windowed layers, from `window_start` on.
    window_start: int = 0


def write_state(
    path: str | os.PathLike[str],
    *,
    fingerprint: Fingerprint,
    scope: str | None,
    tokens: Sequence[int],
    state: State | None,
    layout: StateLayout,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Replace `path` atomically. Without `state`, only tokens are kept."""
    metadata = {
        "format": FORMAT,
        "version": str(VERSION if state and state.window_start else 1),
        "identity": str(IDENTITY_VERSION),
        "model": json.dumps(dict(fingerprint.model)),
        "arithmetic": fingerprint.arithmetic,
        "scope": json.dumps(scope),
        **{_NOTE + name: json.dumps(note) for name, note in (notes or {}).items()},
    }
    tensors = {"tokens": (Spec("I32", (len(tokens),)), np.array(tokens, "<i4").data)}
    if state is not None:
        specs, window_specs = _kv_specs(layout, len(tokens), state.window_start)
        parts = _split(state.kv, specs) | _split(state.windows, window_specs)
        specs |= window_specs
        if state.window_start:
            metadata["window_start"] = str(state.window_start)
        if state.snapshot is not None:
            metadata["snapshot"] = str(state.position)
            # Ahead of the 16-bit tensors, so that every tensor is aligned.
            parts = _split(state.snapshot, _snapshot_specs(layout)) | parts
            specs |= _snapshot_specs(layout)
        tensors |= {name: (specs[name], part) for name, part in parts.items()}
    write_container(path, metadata, tensors)


class StateFile:
    """An open state file. Its attributes are unchecked until `verify` or a `read_*` returns."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self.name = container.name
        self.size = container.size
        self.version = self._check_format()
        self.identity_version = self._parse_identity_version()
        self.fingerprint = self._parse_fingerprint()
        self.scope = self._parse_text("scope")
        self.notes = {
            key.removeprefix(_NOTE): self._parse_text(key) or ""
            for key in container.metadata
            if key.startswith(_NOTE)
        }
        match container.specs.get("tokens"):
            case Spec("I32", (count,)):
                self.token_count: int = count
            case _:
                raise self._damaged("it has no tokens")
        self.state_specs = {
            name: spec
            for name, spec in container.specs.items()
            if name.startswith(("layers.", _SNAPSHOT))
        }

    def verify(self) -> None:
        """Check the checksum, in constant memory."""
        self._container.read({})

    def read_tokens(self) -> tuple[int, ...]:
        return self._read({})

    def read_state(self, layout: StateLayout) -> tuple[tuple[int, ...], State]:
        """Read tokens and state, which must have this layout: the file never sets a size alone."""
        position, window_start = self._position("snapshot"), self._position("window_start")
        specs, window_specs = _kv_specs(layout, self.token_count, window_start)
        snapshot_specs = _snapshot_specs(layout) if position else {}
        if self.state_specs != specs | window_specs | snapshot_specs or window_start % PAGE_SIZE:
            raise self._damaged("its state does not have the shape of this model's")
        groups = specs, window_specs, snapshot_specs
        kv, windows, snapshot = (np.empty(sum(_sizes(each)), np.uint8).data for each in groups)
        tokens = self._read(
            _split(kv, specs) | _split(windows, window_specs) | _split(snapshot, snapshot_specs)
        )
        return tokens, State(kv, snapshot or None, position, windows, window_start)

    def _position(self, key: str) -> int:
        if key not in self._container.metadata:
            return 0
        position = self._parse_json(key)
        if type(position) is not int or not 0 < position <= self.token_count:
            raise self._damaged(f"its {key} lies outside its tokens")
        return position

    def _read(self, targets: Mapping[str, memoryview]) -> tuple[int, ...]:
        tokens = np.empty(self.token_count, "<i4")
        self._container.read({"tokens": tokens.data, **targets})
        return tuple(tokens.tolist())

    def _damaged(self, cause: str) -> StateError:
        return self._container.refusal(f"is damaged: {cause}")

    def _check_format(self) -> int:
        metadata = self._container.metadata
        if metadata.get("format") != FORMAT:
            raise StateError(
                f"{self.name} is not a kvgrove state file, or is damaged: its metadata does not "
                f"name the format {FORMAT!r}. Give a file that Context.save wrote."
            )
        if metadata.get("version") not in [str(number) for number in range(1, VERSION + 1)]:
            self.verify()  # A flipped digit is damage, and no upgrade would help.
            raise StateError(
                f"{self.name} has format version {metadata.get('version')}, and this release of "
                f"kvgrove reads up to version {VERSION}. Upgrade kvgrove."
            )
        return int(metadata["version"])

    def _parse_identity_version(self) -> int:
        version = self._parse_json("identity") if "identity" in self._container.metadata else 1
        if type(version) is not int:
            raise self._damaged("its 'identity' is not a whole number")
        return version

    def _parse_fingerprint(self) -> Fingerprint:
        model, arithmetic = self._parse_json("model"), self._container.metadata.get("arithmetic")
        is_table = isinstance(model, dict) and all(isinstance(v, str) for v in model.values())
        if not isinstance(model, dict) or not is_table or arithmetic is None:
            raise self._damaged("its fingerprint is not valid")
        return Fingerprint(model, arithmetic)

    def _parse_text(self, key: str) -> str | None:
        text = self._parse_json(key)
        if text is None or isinstance(text, str):
            return text
        raise self._damaged(f"its {key!r} is not a string")

    def _parse_json(self, key: str) -> object:
        try:
            return json.loads(self._container.metadata[key])
        except (KeyError, ValueError, RecursionError):
            raise self._damaged(f"its {key!r} is missing or is not JSON") from None


@contextmanager
def open_state(path: str | os.PathLike[str]) -> Iterator[StateFile]:
    """Open a state file. Raises `OSError` if it cannot be read, and `StateError` if it is none."""
    with open_regular(path) as file:
        yield StateFile(Container(file, os.fspath(path)))


def read_notes(path: str | os.PathLike[str]) -> dict[str, str]:
    """The strings that were saved beside the state."""
    with open_state(path) as file:
        file.verify()
        return file.notes


def _kv_specs(layout: StateLayout, tokens: int, window_start: int) -> list[dict[str, Spec]]:
    """The tensors of the layers without a window, and those of the windowed ones."""
    parts = (
        (layout.part(windowed=False), tokens),
        (layout.part(windowed=True), tokens - window_start),
    )
    return [
        {name: Spec(layout.dtype.upper(), shape) for name, shape in part.tensors(count).items()}
        for part, count in parts
    ]


def _snapshot_specs(layout: StateLayout) -> dict[str, Spec]:
    return {_SNAPSHOT + name: Spec("F32", of) for name, of in layout.snapshot_tensors().items()}


def _sizes(specs: Mapping[str, Spec]) -> Iterator[int]:
    return ((4 if spec.dtype == "F32" else 2) * math.prod(spec.shape) for spec in specs.values())


def _split(state: memoryview, specs: Mapping[str, Spec]) -> dict[str, memoryview]:
    ends = accumulate(_sizes(specs), initial=0)
    return {name: state[a:b] for name, (a, b) in zip(specs, pairwise(ends), strict=True)}
