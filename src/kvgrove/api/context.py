"""`Context`: an immutable token sequence, whose state is the cache's business."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, overload

from kvgrove.api.core import Pin, Query
from kvgrove.api.prompts import Prompt, check_ids, resolve_prompt
from kvgrove.errors import InvalidRequest
from kvgrove.text.chat import Message, render_chat
from kvgrove.text.joins import Transcript, plain
from kvgrove.text.tokenizer import check_text

if TYPE_CHECKING:
    from kvgrove.api.engine import Engine

_SHOWN_CHARACTERS = 60


class Context:
    """A prompt to build on. Adding to it or slicing it gives a new one and computes nothing.

    So a fork is free, and to roll back is to use the earlier value. Make one with
    `engine.context` or `engine.chat`.
    """

    __slots__ = ("__weakref__", "_engine", "_scope", "_transcript")

    def __init__(self, engine: Engine, transcript: Transcript, scope: Hashable) -> None:
        self._engine = engine
        self._transcript = transcript
        self._scope = scope

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._transcript.tokens

    @property
    def text(self) -> str:
        """The tokens decoded, control tokens included."""
        return self._engine._core.tokenizer.decode(self.tokens)

    def __add__(self, more: str | Sequence[int] | Context) -> Context:
        """Add text, tokenized as if typed in one piece with the rest, or ids as they are."""
        core = self._engine._core
        if isinstance(more, str):
            return self._with(self._transcript.add_text(core.tokenizer, more))
        if _is_empty(more):
            return self
        if not isinstance(more, Context):
            return self._with(self._transcript.add_ids(check_ids(core, more)))
        if more._scope not in (None, self._scope):
            raise InvalidRequest(
                "These contexts are in different scopes. To move the second one out of its "
                "scope, add its .tokens."
            )
        return self._with(self._transcript.add_ids(resolve_prompt(core, more).tokens))

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Context: ...
    def __getitem__(self, index: int | slice) -> int | Context:
        """A slice, counted in tokens, is a context. An index gives an id."""
        if not isinstance(index, slice):
            return self.tokens[index]
        tokens = self.tokens[index]
        return self if tokens == self.tokens else self._with(Transcript.of(tokens))

    def __len__(self) -> int:
        return len(self._transcript.ids)

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Context):
            return NotImplemented
        if (self.tokens, self._scope) != (other.tokens, other._scope):
            return False
        return self._engine._core.tokenizer.has_same_tokens(other._engine._core.tokenizer)

    def __hash__(self) -> int:
        return hash((self.tokens, self._scope))

    def __deepcopy__(self, memo: object) -> Context:
        return self  # It never changes, and its engine cannot be copied.

    def __repr__(self) -> str:
        text = self._engine._core.tokenizer.decode(self.tokens[-_SHOWN_CHARACTERS:])
        if len(text) > _SHOWN_CHARACTERS or len(self) > _SHOWN_CHARACTERS:
            text = "..." + text[-_SHOWN_CHARACTERS:]
        scope = f" in scope {self._scope!r}" if isinstance(self._scope, str) else ""
        return f"<Context of {len(self)} tokens{scope}: {text!r}>"

    def pin(self) -> Pin:
        """Compute what is missing and keep it from eviction, until `release()` or a block ends."""
        core = self._engine._core
        return core.pin(resolve_prompt(core, self).tokens, self._scope)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write tokens, scope and state for `engine.restore`. Replaces a file atomically."""
        from kvgrove.api.state import save

        save(self, path)

    def to_transformers(self) -> Any:
        """The state as a transformers `DynamicCache`."""
        from kvgrove.api.exchange import to_transformers

        return to_transformers(self)

    def _with(self, transcript: Transcript) -> Context:
        return Context(self._engine, transcript, self._scope)


def new_context(
    engine: Engine, prompt: Any, *, prefill: bool = True, scope: str | None = None
) -> Context:
    """A context may be empty, to be built up. Without a `scope`, a `Context` keeps its own."""
    core = engine._core
    core.check_open()
    check_scope(scope)
    if isinstance(prompt, str):
        context = Context(engine, Transcript.of_text(core.tokenizer, prompt), scope)
    elif _is_empty(prompt):
        inherited = prompt._scope if isinstance(prompt, Context) else None
        context = Context(engine, Transcript.of(()), inherited if scope is None else scope)
    else:
        resolved = resolve_prompt(core, prompt)
        context = Context(
            engine, transcript_of(resolved), resolved.scope if scope is None else scope
        )
    if prefill and context.tokens:
        core.evaluate([Query(check_ids(core, context.tokens), context._scope)])
    return context


def chat_context(
    engine: Engine,
    messages: Sequence[Message],
    /,
    *,
    scope: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    **template_keywords: Any,
) -> Context:
    """Unless `add_generation_prompt` is given, a reply is opened where none is continued."""
    core = engine._core
    core.check_open()
    check_scope(scope)
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    text = render_chat(
        core.tokenizer,
        messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        keywords=template_keywords,
    )
    return Context(engine, Transcript.of_text(core.tokenizer, text, framed=False), scope)


def reply_context(engine: Engine, prompt: Prompt, tokens: Sequence[int], remainder: str) -> Context:
    """The prompt, the generated tokens, and the text before a stop inside the next token."""
    rest = engine._core.tokenizer.encode_continuation(plain(remainder)) if remainder else []
    return Context(engine, transcript_of(prompt).add_ids([*tokens, *rest]), prompt.scope)


def context_from_tokens(engine: Engine, tokens: Sequence[int], scope: Hashable) -> Context:
    """A context of ids that are known to be valid."""
    return Context(engine, Transcript.of(tokens), scope)


def transcript_of(prompt: Prompt) -> Transcript:
    if isinstance(prompt.source, Context):
        return prompt.source._transcript
    return Transcript.of(prompt.tokens, prompt.source)


def check_scope(scope: object) -> None:
    if isinstance(scope, str):
        check_text(scope)
    elif scope is not None:
        raise InvalidRequest(f"scope must be a str or None, not {type(scope).__name__}.")


def _is_empty(ids: object) -> bool:
    return isinstance(ids, Sized) and getattr(ids, "ndim", 1) == 1 and len(ids) == 0
