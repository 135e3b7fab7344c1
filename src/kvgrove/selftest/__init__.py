"""Checks that the kernels are right on the user's own machine: at load, and for `kvgrove doctor`.

`verdict` starts `child`, which runs `card` on the layers that `sample` picks. `ways` has the
comparisons that need only an engine, and `machine` the facts for a bug report.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

TRUSTS_STORED = ContextVar("trusts_stored", default=True)


@contextlib.contextmanager
def checking_again() -> Iterator[None]:
    """A block in which `load` checks a card's kernels even if a verdict is stored."""
    token = TRUSTS_STORED.set(False)
    try:
        yield
    finally:
        TRUSTS_STORED.reset(token)
