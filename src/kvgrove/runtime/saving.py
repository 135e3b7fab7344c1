"""An instance's state to a file, and back."""

import contextlib
import os
import reprlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.resume_points import NEAR
from kvgrove.cache.tree import Tree
from kvgrove.checkpoint.fingerprint import IDENTITY_VERSION
from kvgrove.checks import refuse
from kvgrove.errors import CacheFull, ContextOverflow, StateError
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.runner import Runner
from kvgrove.runtime.work import Prefill
from kvgrove.state_file.file import State, StateFile, open_state, write_state

T = TypeVar("T")

_LONGEST_SHOWN = 60  # A longer part of a fingerprint is a hash, which tells people nothing.
_RECOMPUTE = "restore with recompute=True to compute its tokens again"


class _Reading(Prefill, Generic[T]):
    """Prefills, and calls `read` while it still holds the pages.

    It takes no pin, so other requests wait for its memory as for that of any request.
    """

    def __init__(self, tree: Tree, tokens: Sequence[int], scope: Hashable, read: Callable[[], T]):
        super().__init__(tree, tokens, scope)
        self._read = read
        self.results: list[T] = []

    def conclude(self) -> None:
        if self.error is None and not self.cancelled:
            self.results.append(self._read())


def compute_and_read(
    instance: Instance, tokens: Sequence[int], scope: Hashable, read: Callable[[], T]
) -> T:
    """Compute what is missing of `tokens`, and then call `read` on the loop's thread."""
    reading = _Reading(instance.tree, tokens, scope, read)
    instance.run([reading])
    return reading.results.pop()  # The loop may keep the request for a while.


def _state_of(runner: Runner, tokens: Sequence[int], scope: Hashable) -> State:
    """A copy of all that a request needs to go on from the cached `tokens`."""
    state = State(runner.read_pages(tokens, scope))
    if runner.layout.window:
        starts = range(
            max(len(tokens) - runner.tree.reach, 0) // PAGE_SIZE * PAGE_SIZE, len(tokens), PAGE_SIZE
        )
        # Only the window itself is sure to be there, and not the few tokens before it.
        start = next(at for at in starts if runner.readable(tokens, scope, at) == len(tokens))
        state = state._replace(
            windows=runner.read_windows(tokens, scope, start), window_start=start
        )
    if runner.layout.snapshot_bytes and (
        positions := runner.snapshot_positions(tokens[:-1], scope)
    ):
        # The earliest that is near the end, since text that is added may change the last word.
        position = next((p for p in positions if p >= len(tokens) - NEAR), positions[-1])
        snapshot = runner.read_snapshot(tokens[:position], scope)
        state = state._replace(snapshot=snapshot, position=position)
    return state


def save(
    instance: Instance,
    tokens: Sequence[int],
    scope: Hashable,
    path: str | os.PathLike[str],
    notes: Mapping[str, str] | None = None,
) -> None:
    """Compute what is missing, and write it. `read_notes` gives `notes` back."""
    instance.check_open()
    instance.model.check_weights()
    _check_path(path)
    named = scope if isinstance(scope, str) else None
    state = None
    if tokens and scope == named:  # Imported state is outside the promise, so it stays behind.
        read = partial(_state_of, instance.runner, tokens, scope)
        state = compute_and_read(instance, tokens, scope, read)
    write_state(
        path,
        fingerprint=instance.fingerprint,
        scope=named,
        tokens=tokens,
        state=state,
        layout=instance.layout,
        notes=notes,
    )


def restore(
    instance: Instance, path: str | os.PathLike[str], recompute: bool = False
) -> tuple[tuple[int, ...], str | None]:
    """Cache a file's state, once all of it is checked. Returns its tokens and its scope.

    With `recompute`, the file may be from any model with the same tokenizer.
    """
    instance.check_open()
    instance.model.check_weights()
    _check_path(path)
    with open_state(path) as file:
        _check_fit(instance, file, recompute)
        tokens, state = _read(instance, file)
    if state is None and file.state_specs and not recompute:
        warnings.warn(_why_computed_again(instance, file), RuntimeWarning, stacklevel=3)
    if tokens and not _install(instance, tokens, file.scope, state):
        instance.run([Prefill(instance.tree, tokens, file.scope)])
    return tokens, file.scope


def _why_computed_again(instance: Instance, file: StateFile) -> str:
    saved, here = file.fingerprint, instance.fingerprint
    effect = f"so its {file.token_count:,} tokens are computed again. Save it again"
    if saved.model != here.model:
        cause = "describes its model in an older way, or is from another model"
        return f"{file.name} {cause}, {effect}."
    return (
        f"{file.name} was computed with other arithmetic ({saved.arithmetic}; here "
        f"{here.arithmetic}), {effect}."
    )


def _check_path(path: object) -> None:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise refuse("path", path, "the path of a file")


def _check_fit(instance: Instance, file: StateFile, recompute: bool) -> None:
    parts = instance.fingerprint.differences(file.fingerprint)
    if recompute:
        parts = [part for part in parts if part == "tokenizer"]
    if file.identity_version < IDENTITY_VERSION and not {"tokenizer", "weights"} <= set(parts):
        parts = []  # Its description cannot be compared, but its ids mean the same here.
    if parts or file.token_count > instance.context_size:
        file.verify()  # Damage can look like either.
    if parts:
        differences = ", ".join(_difference(instance, file, part) for part in parts)
        remedy = "make the context again from its text" if "tokenizer" in parts else _RECOMPUTE
        raise StateError(
            f"{file.name} was saved from another model, which differs in: {differences}. "
            f"Load the model that saved it, or {remedy}."
        )
    if file.token_count > instance.context_size:
        raise ContextOverflow(
            f"{file.name} has {file.token_count} tokens, but context_size is "
            f"{instance.context_size}. Load with a larger context_size."
        )


def _difference(instance: Instance, file: StateFile, part: str) -> str:
    saved, here = (owner.fingerprint.model.get(part, "none") for owner in (file, instance))
    if max(len(saved), len(here)) > _LONGEST_SHOWN and part != "rope":
        return part
    return f"{part} ({saved} in the file, {here} here)"


def _read(instance: Instance, file: StateFile) -> tuple[tuple[int, ...], State | None]:
    """The tokens, with their state if this engine would compute the same bits."""
    state = None
    if file.state_specs and file.fingerprint == instance.fingerprint:
        tokens, state = file.read_state(instance.layout)
    else:
        tokens = file.read_tokens()
    if wrong := [token for token in tokens if not 0 <= token < instance.vocab_size]:
        raise StateError(
            f"{file.name} holds ids that this model lacks: {reprlib.repr(wrong)}. "
            "Save the context again."
        )
    return tokens, state


def _install(
    instance: Instance, tokens: tuple[int, ...], scope: str | None, state: State | None
) -> bool:
    """Cache `state`. False if some of it is still to be computed."""

    def install(state: State) -> bool:
        runner = instance.runner
        runner.write_pages(tokens, scope, 0, [state.kv])
        runner.write_windows(tokens, scope, state.window_start, state.windows, len(tokens))
        if state.snapshot is None:
            return runner.resumable(tokens, scope, len(tokens)) == len(tokens)
        return runner.write_snapshot(tokens[: state.position], scope, state.snapshot)

    # Running jobs may hold the memory. A prefill waits for them, or says that it can never fit.
    with contextlib.suppress(CacheFull):
        return state is not None and instance.call(lambda: install(state))
    return False
