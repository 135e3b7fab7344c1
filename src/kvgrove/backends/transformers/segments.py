"""Cuts a step's attention into segments: runs of rows that read the same run of keys.

A run of pages that several sequences share is one segment for all their rows, at any depth of the
tree. Segments of like size are padded into a bundle, which a layer computes in one call. This is
worked out once for a step, on the host.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import PAGE_SIZE, Span

Indices = NDArray[np.int64]

# These bound the temporary memory of a call, whatever the chunk and the context.
_MOST_ROWS = 512
_MOST_KEYS = 4096
_MOST_PAIRS = _MOST_ROWS * _MOST_KEYS
_MOST_GATHERED = 16384
_CAUSAL_ROWS = 128  # Shorter runs of rows compute fewer pairs that are then masked.
_CHEAP_PAIRS = 8192  # To mask this many costs less than another segment.


class Segment(NamedTuple):
    rows: range
    keys: range  # Positions in the sequence of `span`, and in all that share them.
    span: Span


class Bundle(NamedTuple):
    """Padding repeats a segment's last row and last key, so it never reads a foreign slot."""

    rows: Indices  # [segments, rows]
    slots: Indices  # [segments, keys]
    hidden: NDArray[np.bool_] | None  # [segments, rows, keys]; None if every row sees every key.


class Layout(NamedTuple):
    bundles: list[Bundle]
    parts: Indices  # [rows, most parts]: places in the bundles' rows, laid end to end, or -1.


def slots_of(span: Span, positions: Indices) -> Indices:
    pages = np.asarray(span.pages, np.int64)
    slots: Indices = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    return slots


def lay_out(spans: Sequence[Span], positions: Indices, window: int | None) -> Layout:
    """`positions` has an entry for each row. With a `window`, a row sees only that many keys."""
    alike = defaultdict(list)
    shared, own = split(spans)
    for whole in (*shared, *(part for segment in own for part in _own_segments(segment))):
        for segment in _cut(whole, positions, window):
            alike[_size_class(segment)].append(segment)
    groups = [group for segments in alike.values() for group in _in_groups(segments)]
    bundles = [_bundle(group, positions, window) for group in groups]
    runs = [
        (segment.rows, bundle.rows.shape[1])
        for group, bundle in zip(groups, bundles, strict=True)
        for segment in group
    ]
    return Layout(bundles, parts_of(len(positions), runs))


def parts_of(count: int, runs: Sequence[tuple[range, int]]) -> Indices:
    """The places of `count` rows, if these runs of them lie end to end, each padded to a size."""
    parts = np.full((count, len(runs)), -1)
    counts, place = np.zeros(count, np.int64), 0
    for run, size in runs:
        rows = np.arange(run.start, run.stop)
        parts[rows, counts[rows]] = np.arange(place, place + len(rows))
        counts[rows] += 1
        place += size
    return parts[:, : counts.max()].copy()


def split(spans: Sequence[Span]) -> tuple[list[Segment], list[Segment]]:
    """The segments that several spans share, and each span's own, in the order of the spans.

    Each pair of a row and a key that it may see is in exactly one of them.
    """
    common, own = [], {}
    first_rows = [0, *accumulate(len(span.tokens) for span in spans)]
    # Only pages that are full before the step are shared, so those need no causal mask.
    histories = [span.pages[: span.start // PAGE_SIZE] for span in spans]
    branches = [(range(len(spans)), 0)]  # Neighbours, and how many of their pages are dealt with.
    while branches:
        members, done = branches.pop()
        rows, span = range(first_rows[members.start], first_rows[members.stop]), spans[members[0]]
        if len(members) == 1:
            own[members[0]] = Segment(rows, range(done * PAGE_SIZE, span.start + len(rows)), span)
            continue
        shared = _shared_pages([histories[member] for member in members], done)
        if shared > done:
            common.append(Segment(rows, range(done * PAGE_SIZE, shared * PAGE_SIZE), span))
        next_pages = {
            member: histories[member][shared] if shared < len(histories[member]) else -1 - member
            for member in members
        }
        for _, run in groupby(members, next_pages.__getitem__):
            branch = list(run)
            branches.append((range(branch[0], branch[-1] + 1), shared))
    return common, [own[member] for member in range(len(spans))]


def _shared_pages(histories: Sequence[Sequence[int]], known: int) -> int:
    """What the first and the last in sorted order have in common, all have."""
    ordered = sorted(histories)  # type: ignore[type-var]
    low, high = ordered[0], ordered[-1]
    end = min(len(low), len(high))
    return next((index for index in range(known, end) if low[index] != high[index]), end)


def _own_segments(own: Segment) -> Iterator[Segment]:
    rows, first_key, span = own.rows, own.keys.start, own.span
    if len(rows) * (span.start - first_key) > _CHEAP_PAIRS:
        yield Segment(rows, range(first_key, span.start), span)
        first_key = span.start
    for run in _runs(rows, _CAUSAL_ROWS):
        yield Segment(run, range(first_key, span.start + run.stop - rows.start), span)


def _cut(segment: Segment, positions: Indices, window: int | None) -> Iterator[Segment]:
    for rows in _runs(segment.rows, _MOST_ROWS):
        keys = segment.keys
        if window is not None:
            oldest = int(positions[rows.start : rows.stop].min()) - window + 1
            keys = range(max(keys.start, oldest), keys.stop)
        for run in _runs(keys, _MOST_KEYS):
            yield Segment(rows, run, segment.span)


def _runs(whole: range, most: int) -> list[range]:
    """The fewest runs of like length."""
    count = -(-len(whole) // most)
    return [whole[len(whole) * i // count : len(whole) * (i + 1) // count] for i in range(count)]


def _size_class(segment: Segment) -> tuple[int, int]:
    rows, keys = len(segment.rows), len(segment.keys)
    if rows <= 64 and keys <= 128:  # Here a call costs more than any padding.
        return -1, rows > 8
    return (rows - 1).bit_length(), (keys - 1).bit_length()


def _in_groups(segments: list[Segment]) -> list[list[Segment]]:
    rows = max(len(segment.rows) for segment in segments)
    keys = max(len(segment.keys) for segment in segments)
    size = min(_MOST_PAIRS // (rows * keys), _MOST_GATHERED // keys)
    return [segments[first : first + size] for first in range(0, len(segments), size)]


def _bundle(segments: Sequence[Segment], positions: Indices, window: int | None) -> Bundle:
    rows, _ = _padded([segment.rows for segment in segments])
    keys, padding = _padded([segment.keys for segment in segments])
    slots = np.stack([slots_of(s.span, own) for s, own in zip(segments, keys, strict=True)])
    seers = positions[rows]
    ahead = (keys[:, -1] > seers.min(axis=1)).any()
    behind = window is not None and (keys[:, 0] <= seers.max(axis=1) - window).any()
    if not (ahead or behind or padding.any()):
        return Bundle(rows, slots, None)
    hidden = padding[:, None] | (keys[:, None] > seers[:, :, None])
    if window is not None:
        hidden |= keys[:, None] <= seers[:, :, None] - window
    return Bundle(rows, slots, hidden)


def _padded(runs: Sequence[range]) -> tuple[Indices, NDArray[np.bool_]]:
    """The runs as the rows of an array, and where that is padding."""
    first, last = np.array([(run[0], run[-1]) for run in runs], np.int64).T[:, :, None]
    counted = first + np.arange(max(map(len, runs)))
    return np.minimum(counted, last), counted > last
