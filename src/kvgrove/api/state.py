"""`Context.save` and `Engine.restore`."""

from __future__ import annotations

import contextlib
import os
import reprlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvgrove.api.context import Context, context_from_tokens
from kvgrove.api.core import Core, Query
from kvgrove.config import refuse
from kvgrove.errors import CacheFull, ContextOverflow, StateError
from kvgrove.storage.state_file import KvArray, StateFile, open_state, write_state

if TYPE_CHECKING:
    from kvgrove.api.engine import Engine

_LONGEST_SHOWN = 60  # A longer part of a fingerprint is a hash, which tells people nothing.


def save(
    context: Context, path: str | os.PathLike[str], *, notes: Mapping[str, str] | None = None
) -> None:
    """Compute what is missing, and write it. `storage.state_file.read_notes` gives `notes` back."""
    core, tokens, scope = context._engine._core, context.tokens, context._scope
    core.check_open()
    core.check_weights()
    _check_path(path)
    named = scope if isinstance(scope, str) else None
    kv = None
    if tokens and scope == named:  # Imported state is outside the promise, so it stays behind.
        with core.pin(tokens, scope):
            kv = core.read_kv(tokens, scope, 0, len(tokens))
    write_state(
        path,
        fingerprint=core.fingerprint,
        scope=named,
        tokens=tokens,
        kv=kv,
        dtype=core.kv.dtype,
        notes=notes,
    )


def restore(engine: Engine, path: str | os.PathLike[str]) -> Context:
    """Nothing reaches the cache before the whole file has been checked."""
    core = engine._core
    core.check_open()
    core.check_weights()
    _check_path(path)
    with open_state(path) as file:
        _check_fit(core, file)
        tokens, kv = _read(core, file)
    if kv is None and file.layer_specs:
        warnings.warn(
            f"{file.name} was computed with other arithmetic ({file.fingerprint.arithmetic}; here "
            f"{core.fingerprint.arithmetic}), so its {len(tokens):,} tokens are computed again. "
            "Save it again, or load with precision='portable' on every machine.",
            RuntimeWarning,
            stacklevel=3,
        )
    if tokens and not _install(core, tokens, file.scope, kv):
        core.evaluate([Query(tokens, file.scope)])
    return context_from_tokens(engine, tokens, file.scope)


def _check_path(path: object) -> None:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise refuse("path", path, "the path of a file")


def _check_fit(core: Core, file: StateFile) -> None:
    parts = core.fingerprint.differences(file.fingerprint)
    if parts or file.token_count > core.context_size:
        file.verify()  # Damage can look like either.
    if parts:
        differences = ", ".join(_difference(core, file, part) for part in parts)
        raise StateError(
            f"{file.name} was saved from another model, which differs in: {differences}. "
            "Load the model that saved it, or make the context again from its text."
        )
    if file.token_count > core.context_size:
        raise ContextOverflow(
            f"{file.name} has {file.token_count} tokens, but context_size is {core.context_size}. "
            "Load with a larger context_size."
        )


def _difference(core: Core, file: StateFile, part: str) -> str:
    saved, here = (owner.fingerprint.model.get(part, "none") for owner in (file, core))
    if max(len(saved), len(here)) > _LONGEST_SHOWN and part != "rope":
        return part
    return f"{part} ({saved} in the file, {here} here)"


def _read(core: Core, file: StateFile) -> tuple[tuple[int, ...], KvArray | None]:
    """The tokens, with their state if this engine would compute the same bits."""
    kv, shape = None, core.kv
    if file.layer_specs and file.fingerprint == core.fingerprint:
        tokens, kv = file.read_state(shape.layers, shape.heads, shape.head_dim, shape.dtype)
    else:
        tokens = file.read_tokens()
    if wrong := [token for token in tokens if not 0 <= token < core.vocab_size]:
        raise StateError(
            f"{file.name} holds ids that this model lacks: {reprlib.repr(wrong)}. "
            "Save the context again."
        )
    return tokens, kv


def _install(core: Core, tokens: tuple[int, ...], scope: str | None, kv: KvArray | None) -> bool:
    # Running jobs may hold the memory. A prefill waits for them, or says that it can never fit.
    with contextlib.suppress(CacheFull):
        return kv is not None and core.write_kv(tokens, scope, 0, kv)
    return False
