"""`Reply`: what a generation gave."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Literal

from kvgrove.errors import Error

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
        self._context = _LazyContext(make_context)

    @property
    def context(self) -> Context:
        """The prompt and the reply, ready to extend."""
        return self._context.get()


class _LazyContext:
    """It needs the engine, so a copy of a reply shares it and a pickle leaves it behind."""

    def __init__(self, make: Callable[[], Context] | None = None) -> None:
        self._make = None if make is None else cache(make)

    def get(self) -> Context:
        if self._make is None:
            raise Error("A reply that was pickled has no context. Add its tokens to the prompt's.")
        return self._make()

    def __deepcopy__(self, memo: object) -> _LazyContext:
        return self

    def __reduce__(self) -> tuple[type[_LazyContext], tuple[()]]:
        return _LazyContext, ()
