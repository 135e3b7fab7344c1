"""`Context`, an immutable prompt to build on, and the making of prompts from what callers give."""

from __future__ import annotations

import numbers
import os
import re
import reprlib
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import compress, takewhile
from typing import Any, NamedTuple, TypeVar, overload

from kvgrove.cache.tree import shared_length
from kvgrove.calls.notices import warn_once
from kvgrove.calls.progress import each_with_bar
from kvgrove.chat.conversation import Conversation
from kvgrove.checks import blaming, flag, is_ordered, token_ids, unwrap
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.instance import Instance, Pin
from kvgrove.runtime.work import Prefill, Work
from kvgrove.text.joins import Transcript
from kvgrove.text.tokenizer import check_text

W = TypeVar("W", bound=Work)

_SHOWN_CHARACTERS = 60
_KEPT_TOKENS = 100_000  # Past these, a batch's prompts are tokenized again when their turn comes.
_REPR = re.compile(r"<Context of \d+ tokens")
_USE_PLUS = (
    "A Context was put into a string, which gives its repr and not its tokens. Join it with +, "
    'as in context + "more text", or use its .text.'
)


class Prompt(NamedTuple):
    """Tokens with what is known of their text, and the scope of the cache that they are in."""

    transcript: Transcript
    scope: Hashable = None
    chat: Conversation | None = None  # If `Engine.chat` made it, and nothing was added since.

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.transcript.tokens


class Context:
    """A prompt to build on. Adding to it or slicing it gives a new one and computes nothing.

    So a fork is free, and to roll back is to use the earlier value. Make one with
    `engine.context` or `engine.chat`.
    """

    __slots__ = ("__weakref__", "_engine", "_instance", "_prompt")

    def __init__(self, instance: Instance, prompt: Prompt) -> None:
        self._instance = instance
        self._engine = instance.owner()  # An engine that nobody holds closes.
        self._prompt = prompt

    @property
    def tokens(self) -> tuple[int, ...]:
        """The token ids."""
        return self._prompt.tokens

    @property
    def text(self) -> str:
        """The tokens decoded, control tokens included."""
        return self._instance.tokenizer.decode(self.tokens)

    def __add__(self, more: str | Sequence[int] | Context) -> Context:
        """Add text, tokenized as if typed in one piece with the rest, or ids as they are."""
        instance, (transcript, scope, _) = self._instance, self._prompt
        if isinstance(more, str):
            _warn_of_repr(instance, more)
            return self._with(transcript.add_text(instance.tokenizer, more))
        if _is_empty(more):
            return self
        if not isinstance(more, Context):
            return self._with(transcript.add_ids(token_ids(more, instance.vocab_size)))
        if more._prompt.scope not in (None, scope):
            raise InvalidRequest(
                "These contexts are in different scopes. To move the second one out of its "
                "scope, add its .tokens."
            )
        return self._with(transcript.add_ids(resolve_prompt(instance, more).tokens))

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Context: ...
    def __getitem__(self, index: int | slice) -> int | Context:
        """A slice, counted in tokens, is a context. An index gives an id."""
        if not isinstance(index, slice):
            return self.tokens[index]
        tokens = self.tokens[index]
        return self if tokens == self.tokens else self._with(Transcript(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Context):
            return NotImplemented
        if (self.tokens, self._prompt.scope) != (other.tokens, other._prompt.scope):
            return False
        return self._instance.tokenizer.has_same_tokens(other._instance.tokenizer)

    def __hash__(self) -> int:
        return hash((self.tokens, self._prompt.scope))

    def __deepcopy__(self, memo: object) -> Context:
        return self  # It never changes, and its engine cannot be copied.

    def __repr__(self) -> str:
        text = self._instance.tokenizer.decode(self.tokens[-_SHOWN_CHARACTERS:])
        if len(text) > _SHOWN_CHARACTERS or len(self) > _SHOWN_CHARACTERS:
            text = "..." + text[-_SHOWN_CHARACTERS:]
        scope = f" in scope {self._prompt.scope!r}" if isinstance(self._prompt.scope, str) else ""
        return f"<Context of {len(self)} tokens{scope}: {text!r}>"

    def __format__(self, spec: str) -> str:
        warn_once(self._instance, _USE_PLUS)
        return format(repr(self), spec)

    def pin(self) -> Pin:
        """Compute what is missing and keep it from eviction, until `release()` or a block ends."""
        prompt = resolve_prompt(self._instance, self, bounded=True)
        return self._instance.pin(prompt.tokens, prompt.scope)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write tokens, scope and state for `engine.restore`. Replaces a file atomically."""
        from kvgrove.runtime.saving import save

        save(self._instance, self.tokens, self._prompt.scope, path)

    def to_transformers(self) -> Any:
        """The state as a transformers `DynamicCache`."""
        from kvgrove.runtime.exchange import to_transformers

        tokens = resolve_prompt(self._instance, self).tokens
        return to_transformers(self._instance, tokens, self._prompt.scope)

    def _with(self, transcript: Transcript) -> Context:
        return Context(self._instance, Prompt(transcript, self._prompt.scope))


def new_context(
    instance: Instance,
    given: Any,
    *,
    prefill: bool = True,
    scope: str | None = None,
    progress: bool = False,
) -> Context:
    """Make a context, which may be empty. Without a `scope`, a `Context` keeps its own."""
    instance.check_open()
    check_scope(scope)
    if isinstance(given, str | Context):
        prompt = _prompt_of(instance, given)
    else:
        prompt = Prompt(Transcript(())) if _is_empty(given) else resolve_prompt(instance, given)
    if scope is not None:
        prompt = prompt._replace(scope=scope)
    works = []
    if prefill:
        prompt.transcript.check_fits(instance.context_size)
        if tokens := token_ids(prompt.tokens, instance.vocab_size):
            works.append(Prefill(instance.tree, tokens, prompt.scope))
    for _ in run_each(instance, works, progress, len(works)):
        pass
    return Context(instance, prompt)


class Prompts:
    """The prompts of one call, one or a batch. Only a long batch's first ones are kept as tokens.

    Call `check` first, so that a bad prompt is refused before any work.
    """

    def __init__(self, instance: Instance, given: Any, attention_mask: Any = None) -> None:
        instance.check_open()
        if isinstance(given, Mapping) and "input_ids" in given:  # A tokenizer's output.
            if attention_mask is None:
                attention_mask = given.get("attention_mask")
            given = given["input_ids"]
        self._instance = instance
        self._items, self.is_batch = _as_rows(given)
        self._masks = None if attention_mask is None else _as_rows(attention_mask)[0]
        self._kept: list[Prompt] = []
        self._stem: tuple[int, ...] = ()
        if self._masks is None and _looks_padded(instance, self._items):
            warn_once(
                instance,
                "This batch looks padded, and its padding is read as text. Pass attention_mask, "
                "or the tokenizer's output as it is.",
            )
        if self._masks is not None and len(self._masks) != len(self):
            raise InvalidRequest(
                f"attention_mask has {len(self._masks)} rows, for {len(self)} prompts. "
                "Give it the shape of the ids."
            )

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Prompt]:
        yield from self._kept
        for index in range(len(self._kept), len(self)):
            yield self._resolve(index, bounded=False)

    def check(
        self, check: Callable[[Prompt], object], *, bounded: bool = True, named: bool = True
    ) -> None:
        """Resolve each prompt and call `check` on it. An error gets the prompt's index if `named`.

        With `bounded`, text far past the context is refused before it is tokenized.
        """
        tokens = 0
        for index in range(len(self)):
            with blaming(f"Prompt {index} of the batch" if self.is_batch and named else None):
                prompt = self._resolve(index, bounded)
                check(prompt)
            tokens += len(prompt.tokens)
            if tokens <= _KEPT_TOKENS or not index:
                self._kept.append(prompt)

    def lazy_context(self, index: int, prompt: Prompt) -> Callable[[], Context]:
        """Return a function that rebuilds the prompt, so that a reply need not keep its tokens."""
        instance, given = self._instance, self._items[index]
        if index < len(self._kept) or isinstance(given, Context):
            context = Context(instance, prompt)
            return lambda: context
        empty = Context(instance, Prompt(Transcript(())))  # It keeps the engine alive.
        if isinstance(given, str):
            return lambda: empty._with(Transcript.of_text(instance.tokenizer, given))
        shared = shared_length(self._stem, prompt.tokens)  # The caller may change a list of ids.
        if 2 * shared < len(prompt.tokens):
            self._stem, shared = prompt.tokens, len(prompt.tokens)
        stem, rest = self._stem, array("I", prompt.tokens[shared:])
        return lambda: empty._with(Transcript((*stem[:shared], *rest)))

    def _resolve(self, index: int, bounded: bool) -> Prompt:
        given = self._items[index]
        if self._masks is not None:
            given = _without_padding(given, self._masks[index])
        return resolve_prompt(self._instance, given, bounded=bounded)


def resolve_prompt(instance: Instance, given: Any, *, bounded: bool = False) -> Prompt:
    """One prompt that is not empty, from text, ids or a context.

    With `bounded`, text far past the context is refused. The exact length is not checked.
    """
    prompt = _prompt_of(instance, given)
    if bounded:
        prompt.transcript.check_fits(instance.context_size)
    if not prompt.tokens and isinstance(given, str) and given:
        raise InvalidRequest(
            f"The prompt {reprlib.repr(given)} has no tokens: the tokenizer drops all of it."
        )
    if not prompt.tokens:
        raise InvalidRequest("The prompt is empty. Give at least one token.")
    if max(prompt.tokens) >= instance.vocab_size:  # A tokenizer may have ids that the model lacks.
        token_ids(prompt.tokens, instance.vocab_size)
    return prompt


def run_each(
    instance: Instance,
    works: Iterable[W],
    progress: bool,
    count: int,
    *,
    total: int | None = None,
    unit: str = "prompt",
) -> Iterator[W]:
    """`instance.each`, with a bar if `progress`. The `total` works serve `count` of `unit`."""
    if not flag("progress", progress):
        return instance.each(works)
    return each_with_bar(instance, works, count, count if total is None else total, unit)


def check_scope(scope: object) -> None:
    if isinstance(scope, str):
        check_text(scope)
    elif scope is not None:
        raise InvalidRequest(f"scope must be a str or None, not {type(scope).__name__}.")


def _prompt_of(instance: Instance, given: Any) -> Prompt:
    if isinstance(given, str):
        _warn_of_repr(instance, given)
        return Prompt(Transcript.of_text(instance.tokenizer, given))
    if not isinstance(given, Context):
        return Prompt(Transcript(token_ids(given, instance.vocab_size)))
    if not instance.tokenizer.has_same_tokens(given._instance.tokenizer):
        raise InvalidRequest("This context is from a model with another tokenizer. Give its text.")
    return given._prompt


def _warn_of_repr(instance: Instance, text: str) -> None:
    """`%s` and `str` give a context's repr too, and cannot be told from printing it."""
    if _REPR.search(text):
        warn_once(instance, _USE_PLUS)


def _is_empty(ids: object) -> bool:
    return isinstance(ids, Sized) and getattr(ids, "ndim", 1) == 1 and len(ids) == 0


def _as_rows(given: Any) -> tuple[Sequence[Any], bool]:
    """The items of a batch, or the one prompt in a list, and whether it was a batch."""
    if hasattr(given, "tolist") and len(getattr(given, "shape", ())) == 2:
        return given, True  # As lists, an array would take several times its size.
    given = unwrap(given)
    if not isinstance(given, Sequence) or not is_ordered(given):
        return [given], False
    first = given[0] if given else ""
    is_id = isinstance(first, numbers.Number) or getattr(first, "shape", None) == ()
    return ([given], False) if is_id and not isinstance(first, str) else (given, True)


def _without_padding(ids: Any, mask: Any) -> list[Any]:
    ids, mask = unwrap(ids), unwrap(mask)
    if not is_ordered(ids) or isinstance(ids, Context):
        raise InvalidRequest("attention_mask goes with token ids. Text has no padding to mask.")
    if (
        not isinstance(mask, Sequence)
        or len(mask) != len(ids)
        or any(m not in (0, 1) for m in mask)
    ):
        raise InvalidRequest(f"attention_mask must have a 0 or a 1 for each of the {len(ids)} ids.")
    return list(compress(ids, mask))


def _looks_padded(instance: Instance, rows: Sequence[Any]) -> bool:
    """Whether rows of one length begin, or end, with unequal runs of a token used for padding."""
    if len(rows) < 2 or not all(isinstance(r, list) or getattr(r, "ndim", 0) == 1 for r in rows):
        return False
    if len(set(map(len, rows))) > 1:
        return False
    tokenizer = instance.tokenizer
    named = [tokenizer.names.get(name) for name in ("pad_token", "eos_token", "unk_token")]
    pads = [
        *instance.eos_ids,
        *(t for t, text in tokenizer.controls.texts.items() if text in named),
    ]

    def run(ids: Iterable[Any]) -> int:
        return sum(1 for _ in takewhile(lambda token: unwrap(token) in pads, ids))

    return len({(run(row), run(reversed(row))) for row in rows}) > 1
