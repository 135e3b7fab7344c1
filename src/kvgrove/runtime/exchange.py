"""An instance's state to transformers, and from it."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from kvgrove.backends.base import key_centers
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.lease import Lease
from kvgrove.extras import install_hint
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.saving import compute_and_read


@dataclass(frozen=True)
class _Scope:
    identity: object = field(default_factory=object)


def to_transformers(instance: Instance, tokens: Sequence[int], scope: Hashable) -> Any:
    """A copy of the state of every token, as a `DynamicCache`."""
    _require_transformers()
    from kvgrove.backends.transformers.exchange import export_cache

    state = _whole_state(instance, tokens, scope)
    return export_cache(state, instance.layout, key_centers(instance.backend, len(tokens)))


def from_transformers(instance: Instance, tokens: Sequence[int], past: Any) -> Hashable:
    """Pin the state in `past` for the start of `tokens`, in a new scope, until that is garbage.

    The tree keeps an equal scope and not the returned one. So the state lives exactly as long as
    the contexts and requests that grew from it.
    """
    _require_transformers()
    from kvgrove.backends.transformers.exchange import import_cache

    instance.check_length(len(tokens), "ids")
    centers = key_centers(instance.backend, len(tokens))
    state, tree = import_cache(past, instance.layout, len(tokens), centers), instance.tree
    kept = _Scope()
    given = _Scope(kept.identity)

    def install() -> None:
        instance.runner.write_state(tokens, kept, 0, [state])
        with contextlib.closing(Lease(tree, kept, computes=False)) as lease:
            lease.follow(tokens)
            # Windows that were given cannot be computed again, so all of them are pinned.
            if tree.window and instance.runner.readable(tokens, kept, 0) < lease.length:
                raise instance.runner.too_large(lease.length)
            windows = [tree.windows[page] for page in lease.pages] if tree.window else []
            tree.pin(kept, lease.end, windows=windows)

    def drop() -> None:
        tree.unpin(kept)
        tree.drop_scope(kept)

    weakref.finalize(given, instance.loop.post, drop)  # First, in case of a Ctrl-C in the call.
    instance.call(install)
    return given


def _whole_state(instance: Instance, tokens: Sequence[int], scope: Hashable) -> memoryview:
    """The state of every token. Windows that were freed are computed again, one at a time."""
    runner, layout = instance.runner, instance.layout
    size = max((layout.window - 1) // PAGE_SIZE, 1) * PAGE_SIZE if layout.window else len(tokens)
    state = np.empty(len(tokens) * layout.bytes_per_token, np.uint8).data
    targets, shapes = layout.by_tensor(state), layout.tensors(len(tokens))
    for start in range(0, len(tokens), size):
        some = tokens[: start + size]
        run = compute_and_read(
            instance, some, scope, partial(runner.read_state, some, scope, start)
        )
        for name, part in layout.by_tensor(run).items():
            _, heads, _, width = shapes[name]
            target = np.frombuffer(targets[name], np.uint16).reshape(heads, -1, width)
            target[:, start : len(some)] = np.frombuffer(part, np.uint16).reshape(heads, -1, width)
    return state


def _require_transformers() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ImportError(f"Exchanging state needs torch and transformers. {install_hint('torch')}")
