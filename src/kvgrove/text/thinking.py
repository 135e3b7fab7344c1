"""Follows a reply as it is written, to tell where its thinking ends and its answer begins."""

from typing import Literal, NamedTuple


class ThinkingTags(NamedTuple):
    """How a reply marks its thinking, with the white space that the model writes there."""

    opening: str
    closing: str
    answer: str  # What opens the answer, for a model that marks it.
    is_open: bool  # Whether the prompt has opened the thinking already.


class ThinkingTracker:
    """Says which text of one reply comes before the answer."""

    def __init__(self, tags: ThinkingTags) -> None:
        self._tags = tags
        self.stage: Literal["start", "thinking", "closed", "answer"]
        self.stage = "thinking" if tags.is_open else "start"
        self._begun = ""  # The part of the closing tag that the text ends with.

    @property
    def rest_of_closing(self) -> str:
        """The text that would end the thinking now."""
        closing, begun = self._tags.closing, self._begun
        # A closing of several tags is completed. Part of one tag may be ordinary text.
        return closing.lstrip().removeprefix(begun) if begun.endswith(">") else closing

    def skip(self, text: str) -> int:
        """How much of `text` is sure to precede the answer. Give the rest again, with more."""
        opening, closing, answer = (tag.strip() for tag in self._tags[:3])
        rest = text
        while self.stage != "answer":
            if self.stage == "thinking":
                _, found, after = rest.partition(closing)
                if not found:
                    starts = (closing[:length] for length in range(len(closing) - 1, -1, -1))
                    self._begun = next(start for start in starts if rest.endswith(start))
                    return len(text) - len(self._begun)
                self.stage, rest = "closed", after
            visible = rest.lstrip()
            rest = visible if self.stage == "closed" else rest
            if visible.startswith(opening):
                self.stage, rest = "thinking", visible[len(opening) :]
            elif answer and visible.startswith(answer):
                self.stage, rest = "answer", visible[len(answer) :]
            elif opening.startswith(visible) or answer.startswith(visible):
                break
            else:
                self.stage = "answer"
        return len(text) - len(rest)
