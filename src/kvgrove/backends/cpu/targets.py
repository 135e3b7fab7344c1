"""Chooses the kernels for this CPU, and names their arithmetic."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.errors import InvalidRequest

# Raise this when any bit of any result changes. Saved state is then recomputed, never misread.
ARITHMETIC_VERSION = 1
BLOCKS_VERSION = 3  # Raise only this one if only quantised weights give other bits.
_INT16_TRIAL = "bf5aae6155588e04"  # How the digest of that family's trial begins.

_FASTEST_FIRST = (
    *("avx512_zen5_int16", "avx512_int16", "avx2_vnni_int16", "avx2_int16"),
    *("neon_i8mm_int16", "neon_dot_int16", "neon_int16"),
    *("avx512", "avx2", "neon", "portable"),
)


class Kernels(NamedTuple):
    """A target, and the name of its arithmetic, which goes into fingerprints."""

    target: _core.Target
    arithmetic: str


def candidates(supported: Sequence[str], allow_pairs: bool) -> list[str]:
    """The targets to try in turn: the fastest first, or the one that KVGROVE_ISA names."""
    forced = os.environ.get("KVGROVE_ISA")
    # A target of another family is named after its portable twin, with a suffix.
    if not forced:
        return [n for n in _FASTEST_FIRST if n in supported and (allow_pairs or "_" not in n)]
    if forced not in supported:
        raise InvalidRequest(
            f"KVGROVE_ISA is {forced!r}, but this CPU runs only: {', '.join(supported)}."
        )
    return [forced if allow_pairs else forced.partition("_")[0], "portable"]


def choose_kernels(allow_pairs: bool) -> Kernels:
    """The first of the `candidates` that passes a trial."""
    names = candidates(_core.supported_targets(), allow_pairs)
    while not _passes_trial(names[0]):
        warnings.warn(
            f"The {names[0]} kernels give wrong numbers on this CPU, so kvgrove uses the slower "
            f"{names[1]} ones.",
            RuntimeWarning,
            stacklevel=2,
        )
        del names[0]
    target = _core.Target(names[0])
    return Kernels(target, f"{target.family.name}-{ARITHMETIC_VERSION}, f16 KV")


def _passes_trial(name: str) -> bool:
    if name == "portable":
        return True
    if _core.Target(name).family is _core.Family.portable:
        return _trial(name).tobytes() == _trial("portable").tobytes()
    return digest(_trial(name).tobytes()).startswith(_INT16_TRIAL)


@cache
def _trial(name: str) -> NDArray[np.float32]:
    return np.array(_core.Target(name).probe(64, 64, 1), np.float32)
