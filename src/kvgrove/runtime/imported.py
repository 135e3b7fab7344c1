"""Holds state that another program computed, in a scope of its own, while a context needs it."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvgrove.cache.lease import Lease
from kvgrove.runtime.lane import Lane
from kvgrove.runtime.thread import Runtime


@dataclass(frozen=True)
class _Scope:
    identity: object = field(default_factory=object)


def hold_imported(
    runtime: Runtime, lane: Lane, tokens: Sequence[int], state: NDArray[np.uint16]
) -> Hashable:
    """Pin `state` for the start of `tokens`, until the returned scope is garbage.

    The tree keeps an equal scope and not that one. So the state lives exactly as long as the
    contexts and requests that grew from it.
    """
    kept = _Scope()
    given = _Scope(kept.identity)

    def install() -> None:
        lane.write_kv(tokens, kept, 0, state)
        with contextlib.closing(Lease(lane.tree, kept)) as lease:
            lease.follow(tokens)
            lane.pins[kept] = lease.end
            lane.tree.budget.pin(lease.end)

    def drop() -> None:
        lane.unpin(kept)
        lane.tree.drop_scope(kept)

    weakref.finalize(given, runtime.post, drop)  # First, in case of a Ctrl-C in the call.
    runtime.call(lane, install)
    return given
