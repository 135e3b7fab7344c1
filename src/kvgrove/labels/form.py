"""A form is a template or a set of questions on an engine. It turns a record into a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from kvgrove.calls.context import Context
from kvgrove.calls.scores import Scores, normalise
from kvgrove.errors import CacheFull, ContextOverflow, Error, InvalidRequest
from kvgrove.labels.row import Row, Schema
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Work

W = TypeVar("W", bound=Work)

ROW_ERRORS = (InvalidRequest, ContextOverflow, CacheFull)  # They fail one row, and not the call.

# For each slot, its options' mean logprobs in their order. It is plain JSON.
Calibration = Mapping[str, Sequence[float]]


class Stage(Protocol):
    """Some work that a row waits for."""

    def works(self) -> Iterator[Work]: ...
    def take(self, work: Work) -> None:
        """Keep the results of one of `works`. They end in any order."""


# A row's computation. It yields the stages that it waits for, and one of ROW_ERRORS is thrown
# into it if a stage fails.
Steps = Generator[Sequence[Stage], None, None]


class Single(Generic[W]):
    """A stage of one work."""

    def __init__(self, work: W) -> None:
        self.work = work

    def works(self) -> Iterator[Work]:
        yield self.work

    def take(self, work: Work) -> None:
        """The work holds its own results."""


@dataclass
class Draft:
    """A row that is still being computed."""

    record: Any
    context: Context
    subject: str = ""  # The text that the questions are about.
    known: dict[str, str] = field(default_factory=dict)  # The text of each column and filled slot.
    values: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)
    cut: list[str] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # Of a low mass, by slot.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    most_cached: int | None = None  # Set if the form's head was computed for this row.
    wants_snapshot: bool = False  # After its next work, if the model is recurrent.
    error: Error | None = None
    is_empty: bool = False  # Set by `Form.open` if the record has no text. No step is then run.

    def row(self, schema: Schema, index: Any = None) -> Row:
        transcript = self.context._prompt.transcript  # Unlike the decoded tokens, it has no BOS.
        text = transcript.text if transcript.typed else self.context.text
        most = self.cached_tokens if self.most_cached is None else self.most_cached
        return Row(
            self.values,
            self.scores,
            text or "",
            self.context,
            self.prompt_tokens,
            min(self.cached_tokens, most),
            self.error,
            self.record,
            tuple(self.cut),
            schema,
            index,
            self.is_empty,
        )


class Form(ABC):
    """A template or questions, prepared for one engine. Making one checks its arguments."""

    instance: Instance
    schema: Schema
    head: Context  # The context of a row that fails before it is opened.
    start: Context  # Its first tokens are those that all rows begin with.
    growth: int  # Roughly the most tokens that a row takes in the cache after its opening.

    @abstractmethod
    def check_columns(self, columns: Collection[Any]) -> None:
        """Refuse a record or a frame with these columns, if it cannot make a row."""

    @abstractmethod
    def open(self, draft: Draft) -> None:
        """Read the draft's record, and make the context before the first slot or question."""

    @abstractmethod
    def steps(self, draft: Draft, calibration: Calibration, until: str | None) -> Steps:
        """Complete an opened draft. It may stop after the slot `until`."""

    @abstractmethod
    def calibration_passes(self) -> list[list[str]]:
        """List the slots with options, in groups that depend only on the groups before them."""


def calibrated(scores: Scores, means: Sequence[float] | None) -> Scores:
    """Subtract each option's mean logprob from the scores. The mass stays the model's own."""
    if means is None:
        return scores
    pairs = zip(scores.logprobs.items(), means, strict=True)
    logprobs = {option: logprob - mean for (option, logprob), mean in pairs}
    return normalise(logprobs, scores.prompt_tokens, scores.cached_tokens, scores.mass)
