"""Dropping the oldest turns of a chat that has outgrown its context.

A cut changes every token after the system message, so the next prompt misses the cache. The cut
therefore moves in steps of half the room. Where it may fall is counted from the chat's start, so
it depends on the messages alone, and stays where it is while the chat grows.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, takewhile

from kvgrove.chat.messages import Message

_STEPS_IN_ROOM = 2
_ESTIMATE_MARGIN = 3  # The search begins with at most this many times the room, by the estimate.


def system_count(messages: Sequence[Message]) -> int:
    """How many system messages the chat begins with. These are never dropped."""
    return sum(1 for _ in takewhile(lambda message: message["role"] == "system", messages))


def kept_messages(
    messages: Sequence[Message],
    sizes: Sequence[int],
    room: int,
    fits: Callable[[list[int]], bool],
) -> list[int]:
    """The indices of the messages to keep. They are the fewest possible if no choice `fits`.

    `sizes` estimates each message's tokens, and `room` is how many there may be after the system
    message. If the last turn alone is too long, its oldest calls go too, with their results.
    """
    first, count = system_count(messages), len(messages)
    offsets = [0, *accumulate(sizes)]
    turns, rounds = _starts(messages, first)
    step = max(room // _STEPS_IN_ROOM, 1)
    cuts = _cuts(turns, offsets, step)
    cuts += _cuts([turns[-1], *(at for at in rounds if at > turns[-1])], offsets, step)[1:]

    def kept(cut: int) -> list[int]:
        return [*range(first), *turns[-1:] * (cut > turns[-1]), *range(cut, count)]

    @cache
    def is_enough(cut: int) -> bool:
        return fits(kept(cut))

    # The estimate may be far too high, so go back in doubling steps until a cut keeps too much.
    # A very long chat is thus never rendered whole.
    reach, last = _ESTIMATE_MARGIN * max(room, 1), len(cuts) - 1
    while True:
        low = bisect_left(cuts, offsets[-1] - reach, 0, last, key=offsets.__getitem__)
        if not low or not is_enough(cuts[low]):
            break
        reach *= 2
    if low < last and not is_enough(cuts[low]):
        low = bisect_left(cuts, True, low + 1, last, key=is_enough)
    return kept(cuts[low])


def _starts(messages: Sequence[Message], first: int) -> tuple[list[int], list[int]]:
    """The indices at which user turns begin, and those at which the assistant's replies begin.

    A cut at any of them keeps each tool call together with its result.
    """
    turns, rounds, awaits_result = [], [], False
    for index in range(len(messages) - 1, first, -1):
        role = messages[index]["role"]
        if role in ("assistant", "tool"):
            awaits_result = role == "tool"
        if role == "user" and not awaits_result:
            turns.append(index)
        elif role == "assistant" and messages[index - 1]["role"] != "assistant":
            rounds.append(index)
    return [first, *reversed(turns)], rounds[::-1]


def _cuts(starts: list[int], offsets: list[int], step: int) -> list[int]:
    """The first of `starts` in each step of the tokens, and then all of those in the last step."""
    steps = [(offsets[start] - offsets[starts[0]]) // step for start in starts]
    return [
        start
        for number, start in enumerate(starts)
        if not number or steps[number] != steps[number - 1] or steps[number] == steps[-1]
    ]
