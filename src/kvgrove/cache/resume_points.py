"""Candidate points to resume a sequence from, in a model that cannot resume at every token.

A hybrid resumes only from a snapshot, and a model with sliding windows only where the window before
that position is whole. This module only holds the candidates. `Recurrence.choose` in snapshots.py
picks those that get a snapshot, and `SlidingWindow` keeps the window before each. A point changes
speed only: without one, a hit replays the tokens from an earlier one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvgrove.batch import PAGE_SIZE

NEAR = 31  # A sequence that others go on from has a point within so many tokens of its end.
SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1024, 8192
# How many tokens before a prompt's end its point lies. Added text may change how the last word is
# tokenized, and a chat's next turn may leave out the tokens that opened the reply.
_PREFIX_MARGIN, _CHAT_MARGIN = 8, 24


class ResumePoints(NamedTuple):
    """The positions from which other requests are expected to go on."""

    forks: Sequence[int] = ()  # Where each of the queued requests branches off.
    later: Sequence[int] = ()  # Where later requests will.
    in_reply: bool = False  # The chat's next turn will go on from about the newest token.


def near_end(prompt_length: int, opens_reply: bool) -> int:
    """The point for a prompt that later requests will go on from."""
    return prompt_length - (_CHAT_MARGIN if opens_reply else _PREFIX_MARGIN)


def interval(point_bytes: int, page_bytes: int) -> int:
    """The tokens between the points along a long text, which bounds what an edit in it replays.

    Within limits, the points take no more memory than the pages between them.
    """
    return min(max(point_bytes * PAGE_SIZE // page_bytes, SHORTEST_INTERVAL), _LONGEST_INTERVAL)
