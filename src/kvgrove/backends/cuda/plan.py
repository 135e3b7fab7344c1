"""From a batch to the integers that a step's kernels read. No choice here can change a bit.

Pages and snapshots are named by their places in the arena.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import PAGE_SIZE

PLACE_BYTES = 128  # A place counts in these. The page of any model is a whole number of them.
SEGMENT = 256  # It defines bits: see `kernels.attention`.
# An item is a tile of lines with one segment, or with a run of segments from position 0.
ITEM_SIZE = 6  # First line, end line, table, first key, end key, and its part, or -1 if it is all.
SCAN_SIZE = 7  # First row, rows, source; then twice a target, and after how many rows it is kept.

Ints = NDArray[np.integer[Any]]


class Cut(NamedTuple):
    """All that the items of a layer's attention depend on, besides the batch."""

    group: int  # Query heads for each head of keys.
    kv_heads: int
    narrow: int  # The lines of each tile.
    wide: int
    most_parts: int  # Room for states that another kernel merges.
    processors: int
    segment: int
    windowed: bool = False


T = TypeVar("T")
# Flat arrays of int32: NumPy's on the host, torch's on the card.
Step = dict[str | tuple[Cut, str], T]


class Spans(NamedTuple):
    """The columns of `Batch.spans` that attention needs, and the span and the rank of each row."""

    sizes: Ints
    ends: Ints
    tables: Ints  # Where each one's page table begins.
    owners: Ints
    ranks: Ints


def plan_step(
    tokens: Ints,
    table: Ints,
    pages: Ints,
    slots: Ints | None,
    cuts: Iterable[Cut],
    share: bool,
    window_pages: Ints | None = None,
) -> tuple[Step[Ints], Ints]:
    """The step, and the rows whose results are wanted.

    `table` is `Batch.spans`. `slots` has each span's state_in, state_out and save_slot, if any.
    Windowed layers read the same items through `window_pages`, which has the shape of `pages`.
    """
    starts, sizes, wants, write_from, page_counts, _, _, out_at, _, save_at = table.T
    spans = Spans(sizes, starts + sizes, page_counts.cumsum() - page_counts, *_ranks(sizes))
    owners, ranks = spans.owners, spans.ranks
    positions = starts[owners] + ranks
    own, stored = spans.tables[owners] + positions // PAGE_SIZE, positions < write_from[owners]
    step: Step[Ints] = {"tokens": tokens, "positions": positions}
    step["pages"] = np.where(stored, -1, pages[own])
    if window_pages is not None:
        step["window_pages"] = np.where(stored, -1, window_pages[own])
    if slots is not None:
        source, target, saved = slots.T
        columns = sizes.cumsum() - sizes, sizes, source, target, out_at - starts
        step["ranks"], step["states"] = ranks, source[owners]
        step["scans"] = np.stack([*columns, saved, save_at - starts], 1).ravel()
    for cut in cuts:
        items = plan_attention(spans, pages, cut, share)
        step |= {(cut, name): part for name, part in items.items()}
        for name in ("narrow", "wide") if cut.windowed else ():
            step[cut, name].reshape(-1, ITEM_SIZE)[:, 2] += len(pages)  # On to the second table.
    second = [] if window_pages is None else [window_pages]
    # Last, so that its size moves nothing else. The kernel looks up to three pages past its end.
    step["tables"] = np.concatenate([pages, *second, np.zeros(3, np.int32)])
    return step, np.flatnonzero(ranks >= (sizes - wants)[owners])


def plan_attention(
    spans: Spans, pages: Ints, cut: Cut, share: bool, must_fold: bool = False
) -> dict[str, Ints]:
    """Items for the "narrow" and the "wide" tile, and each row's parts: "bases" and "counts".

    With `share`, a page that neighbouring spans have in common is read once.
    Only a run from position 0 may be merged early, as the merge goes from left to right.
    """
    sizes, ends = spans.sizes, spans.ends
    segments = -(-ends // cut.segment)
    index = np.arange(segments.max())[:, None]
    used = index < segments  # [segment, span]
    # In a tree, spans that have a segment's last page in common have all of it in common.
    last = pages[spans.tables + (np.minimum((index + 1) * cut.segment, ends) - 1) // PAGE_SIZE]
    small = (sizes * cut.group < cut.wide) & share
    joins = np.zeros_like(used)  # Whether a span reads a segment together with the one before it.
    joins[:, 1:] = (last[:, 1:] == last[:, :-1]) & used[:, 1:] & used[:, :-1]
    joins[:, 1:] &= small[1:] & small[:-1]
    if must_fold:  # Spans that share little, like a system prompt, then fold their own documents.
        joins &= 2 * joins.sum(0) >= segments

    # Spans that begin together fold what all of them share into one run, if that leaves the card
    # enough to do.
    roots, root = np.flatnonzero(~joins[0]), (~joins[0]).cumsum() - 1
    depth = np.minimum.reduceat(np.where(joins[0], joins.sum(0), segments), roots)
    programs = -(-np.add.reduceat(sizes, roots) * cut.group // cut.wide) * cut.kv_heads
    fold = programs >= 0.75 * cut.processors
    fold |= depth * cut.processors <= 0.5 * (programs * depth).sum()
    longest = np.maximum.reduceat(segments, roots)
    # Where parts lack room, fold the least that makes them fit, since a run has few programs.
    enough = (longest + 1 - cut.most_parts // len(spans.owners)).clip(1, depth)
    for least in (enough, depth) if must_fold else (1,):
        folded = np.where(fold, depth, least)[root]
        whole = longest[root] == folded
        counts = np.where(whole, 0, segments - folded + 1)[spans.owners]
        if counts.sum() <= cut.most_parts:
            break
    else:  # Fold, and then stop sharing too, which needs no parts.
        return plan_attention(spans, pages, cut, share and not must_fold, must_fold=True)

    segment, first = np.nonzero(used & ~joins & ((index == 0) | (index >= folded)))
    borders = np.append(np.flatnonzero(~joins), joins.size)
    at = segment * len(sizes) + first
    final = first + borders[borders.searchsorted(at, "right")] - at - 1
    end_rows = sizes.cumsum()
    first_line, end_line = (end_rows - sizes)[first] * cut.group, end_rows[final] * cut.group
    height = np.where(end_line - first_line <= cut.narrow, cut.narrow, cut.wide)
    keys = segment * cut.segment, np.maximum(segment + 1, folded[first]) * cut.segment
    part = np.where(whole[first], -1, np.maximum(segment - folded[first] + 1, 0))
    run, rank = _ranks(-((first_line - end_line) // height))
    items = np.stack([first_line, end_line, spans.tables[first], *keys, part], 1)[run]
    items[:, 0] += rank * height[run]
    items[:, 1] = np.minimum(items[:, 1], items[:, 0] + height[run])
    order = (items[:, 4] - items[:, 3]).argsort(kind="stable")[::-1]  # The longest go first.
    items, narrow = items[order], height[run][order] == cut.narrow
    return {
        "bases": counts.cumsum() - counts,
        "counts": counts if counts.any() else counts[:0],
        "narrow": items[narrow].ravel(),
        "wide": items[~narrow].ravel(),
    }


def pack(step: Step[Ints], padded: bool) -> tuple[NDArray[np.int32], Step[slice]]:
    """One array, and where each field lies in it.

    If `padded`, rows, items and scans that do nothing round the sizes up, so few graphs are needed.
    """
    places: Step[slice] = {}
    fillers, at = [], 0
    for key, values in step.items():
        name, size = key if isinstance(key, str) else key[1], len(values)
        if padded and size and name != "tables":
            unit = {"narrow": ITEM_SIZE, "wide": ITEM_SIZE, "scans": SCAN_SIZE}.get(name)
            size = _round_rows(size) if unit is None else unit << (size // unit - 1).bit_length()
        places[key] = slice(at, at + size)
        fillers.append(-1 if name in ("pages", "window_pages", "states", "scans") else 0)
        at += size + -size % 4  # Triton compiles again for a pointer that is not aligned.
    packed = np.empty(at, np.int32)
    for values, place, filler in zip(step.values(), places.values(), fillers, strict=True):
        packed[place.start : place.start + len(values)] = values
        packed[place.start + len(values) : place.stop] = filler
    return packed, places


def _round_rows(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 64 else rows + -rows % 64


def _ranks(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 1]: the owners [0, 0, 1] and the ranks [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
