"""`Drafter`: guesses a reply's next tokens from its own earlier ones."""

from array import array

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 12
_WIDTH = array("i").itemsize


class Drafter:
    """Guesses how a reply goes on, from where its last tokens came before.

    It guesses further after a longer match, and asks for longer matches after wrong guesses.
    """

    def __init__(self) -> None:
        self._history = bytearray()
        self._doubt = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` may only grow from call to call."""
        self._history += array("i", tokens[len(self._history) // _WIDTH :]).tobytes()
        needed = _SHORTEST_MATCH + self._doubt
        length, follower = needed, 0
        while length <= _LONGEST_MATCH and (found := self._after_earlier(length)):
            length, follower = length + 1, found
        count = min(2 * (length - needed) - 1, most)
        # A match that overlaps the end is a loop, which goes on with its period.
        return [tokens[follower + i % (len(tokens) - follower)] for i in range(count)]

    def judge(self, first_was_right: bool) -> None:
        self._doubt = max(self._doubt - 1, 0) if first_was_right else min(self._doubt + 1, 4)

    def _after_earlier(self, length: int) -> int:
        """The position after the latest earlier copy of the last `length` tokens, or 0."""
        pattern, end = self._history[-length * _WIDTH :], len(self._history) - _WIDTH
        while (at := self._history.rfind(pattern, 0, end)) > 0 and at % _WIDTH:
            end = at + len(pattern) - 1
        return at // _WIDTH + length if at >= 0 else 0
