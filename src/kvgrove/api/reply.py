"""`Reply`: what a generation gave."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from kvgrove.api.context import Context


@dataclass
class Reply:
    """The new part, without the stop.

    Logprobs are the model's own, before temperature, penalties and constraints. The lists that
    were not asked for are None.
    """

    text: str
    tokens: list[int]
    logprobs: list[float] = field(repr=False)
    finish_reason: Literal["stop", "length", "cancelled"]
    stopped_by: str | int | None
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that were not computed for this call.
    dropped_tokens: int  # By a sliding window.
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    prompt_logprobs: list[float] | None = field(repr=False)  # From the second token on.
    prompt_top_logprobs: list[dict[int, float]] | None = field(repr=False)
    make_context: InitVar[Callable[[], Context]]

    def __post_init__(self, make_context: Callable[[], Context]) -> None:
        self._make_context = make_context

    @cached_property
    def context(self) -> Context:
        """The prompt and the reply, ready to extend."""
        return self._make_context()
