"""An instance's state to transformers, and from it."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from kvgrove.backends.base import key_centers
from kvgrove.cache.lease import Lease
from kvgrove.extras import install_hint
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.saving import read_state


@dataclass(frozen=True)
class _Scope:
    identity: object = field(default_factory=object)


def to_transformers(instance: Instance, tokens: Sequence[int], scope: Hashable) -> Any:
    """A copy of the state of every token, as a `DynamicCache`."""
    _require_transformers()
    from kvgrove.backends.transformers.exchange import export_cache

    state = read_state(instance, tokens, scope).kv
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
        with contextlib.closing(Lease(tree, kept)) as lease:
            lease.follow(tokens)
            tree.pin(kept, lease.end)

    def drop() -> None:
        tree.unpin(kept)
        tree.drop_scope(kept)

    weakref.finalize(given, instance.loop.post, drop)  # First, in case of a Ctrl-C in the call.
    instance.call(install)
    return given


def _require_transformers() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ImportError(f"Exchanging state needs torch and transformers. {install_hint('torch')}")
