"""Keeps large key biases out of the stored keys, whose 16 bits they would use up.

Within a segment, RoPE hardly turns the slow pairs of a bias. So the int16 family stores each key
less a center, which is those pairs as they are in the middle of the segment, and attention adds a
query's product with the center back in floats. Any center gives the same scores but for rounding.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.models import ops
from kvgrove.models.lowering import Lowered

Floats = NDArray[np.float32]

# These two are part of the arithmetic.
_LARGE = 32  # Below this, a bias costs a mean KL of less than 1e-5.
_MOST_SEGMENTS = 4096  # Later ones take the last center.


@dataclass(frozen=True)
class KeyCenters:
    """The centers of one layer's keys."""

    bias: Floats  # [head][dimension], with zeros for the pairs that turn fast.
    rotary: ops.Rotary | None

    def table(self, positions: int) -> Floats:
        """[segment][head][dimension], for a sequence of this length."""
        if self.rotary is None:
            return self.bias[None]
        segments = min(-(-positions // _core.SEGMENT_SIZE), _MOST_SEGMENTS)
        turns = _turns(np.minimum(_half_segment(self.rotary), 1), segments)
        cos, sin = turns[:, :, None] * self.rotary.scale
        first, second, rest = np.split(self.bias, [cos.shape[-1], 2 * cos.shape[-1]], axis=1)
        rests = np.broadcast_to(rest, (segments, *rest.shape))
        turned = first * cos - second * sin, second * cos + first * sin, rests
        return np.concatenate(turned, axis=2).astype(np.float32)

    def of_tokens(self, count: int) -> Floats:
        """[head][token][dimension], for the first tokens of a sequence."""
        segments = np.arange(count) // _core.SEGMENT_SIZE
        return self.table(count).take(segments, axis=0, mode="clip").swapaxes(0, 1)


def find(lowered: Lowered, vectors: Mapping[ops.Vector, Floats]) -> dict[int, KeyCenters]:
    """For each entry of `lowered.state` whose keys have a large bias."""
    every = [instruction.op for instruction in lowered.instructions]
    rotaries = {op.output: op for op in every if isinstance(op, ops.Rotary)}
    found = {}
    for slot, op, bias in _key_biases(lowered, vectors):
        rotary = None if op.rotary is None else rotaries[op.rotary]
        if rotary is not None:
            bias[:, np.flatnonzero(np.tile(_half_segment(rotary) > 1, 2))] = 0
        if np.abs(bias).max() >= _LARGE:
            found[slot] = KeyCenters(bias, rotary)
    return found


def _key_biases(
    lowered: Lowered, vectors: Mapping[ops.Vector, Floats]
) -> Iterator[tuple[int, ops.Attend, Floats]]:
    """Copies of the biases of the keys that go straight into attention, with no norm between."""
    for before, instruction in pairwise(lowered.instructions):
        linear, op, slot = before.op, instruction.op, instruction.slot
        if not isinstance(op, ops.Attend) or op.keys is None or slot is None:
            continue
        if isinstance(linear, ops.Linear) and linear.biases and linear.output == op.keys.buffer:
            columns = np.concatenate([vectors[bias] for bias in linear.biases])
            yield slot, op, columns[op.keys.first :][: op.keys.size].reshape(-1, op.head_dim)


def _half_segment(rotary: ops.Rotary) -> NDArray[np.float64]:
    """The angle by which each pair turns between the edge of a segment and its middle."""
    return np.array([frequency * _core.SEGMENT_SIZE / 2 for frequency in rotary.frequencies])


def _turns(angles: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """The cosines and sines of 1, 3, 5... times the `angles`, which are at most 1.

    They come from + - * / alone, as numpy's own differ between CPUs.
    """
    cos = sin = np.ones_like(angles)
    for n in range(16, 0, -2):
        cos = 1 - angles * angles * cos / (n * (n - 1))
        sin = 1 - angles * angles * sin / (n * (n + 1))
    sin = sin * angles
    step_cos, step_sin = cos * cos - sin * sin, 2 * cos * sin
    turns = np.empty((2, count, len(angles)))
    for index in range(count):
        turns[:, index] = cos, sin
        cos, sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
    return turns
