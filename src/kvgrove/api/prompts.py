"""From whatever a caller gives as a prompt to checked token ids."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvgrove.errors import InvalidRequest

if TYPE_CHECKING:
    from kvgrove.api.context import Context
    from kvgrove.api.core import Core


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    scope: Hashable = None
    source: str | Context | None = None


def resolve_prompts(core: Core, prompt: Any) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they were given as a batch."""
    core.check_open()
    prompt = _unwrap(prompt)
    if not _is_batch(prompt):
        return [resolve_prompt(core, prompt)], False
    prompts = []
    for index, item in enumerate(prompt):
        try:
            prompts.append(resolve_prompt(core, item))
        except InvalidRequest as error:
            raise InvalidRequest(f"Prompt {index} of the batch: {error}") from None
    return prompts, True


def resolve_prompt(core: Core, prompt: Any) -> Prompt:
    """One prompt that is not empty. Its length is not checked."""
    from kvgrove.api.context import Context

    if isinstance(prompt, str):
        resolved = Prompt(tuple(core.tokenizer.encode(prompt)), None, prompt)
        if not resolved.tokens and prompt:
            raise InvalidRequest(
                f"The prompt {reprlib.repr(prompt)} has no tokens: the tokenizer drops all of it."
            )
    elif isinstance(prompt, Context):
        if not core.tokenizer.has_same_tokens(prompt._engine._core.tokenizer):
            raise InvalidRequest(
                "This context is from a model with another tokenizer. Give its text."
            )
        resolved = Prompt(prompt.tokens, prompt._scope, prompt)
    else:
        resolved = Prompt(check_ids(core, prompt))
    if not resolved.tokens:
        raise InvalidRequest("The prompt is empty. Give at least one token.")
    if resolved.source is not None:
        _check_range(core, resolved.tokens)  # A tokenizer may have ids that the model lacks.
    return resolved


def check_lengths(core: Core, prompts: Sequence[Prompt], is_batch: bool) -> None:
    for index, prompt in enumerate(prompts):
        subject = f"Prompt {index} of the batch" if is_batch else "The prompt"
        core.check_length(len(prompt.tokens), subject)


def check_ids(core: Core, ids: Any) -> tuple[int, ...]:
    ids = _unwrap(ids)
    if not _is_ordered(ids):
        raise InvalidRequest(f"Expected text or a sequence of token ids, not {_describe(ids)}.")
    tokens = tuple(ids)
    if not set(map(type, tokens)) <= {int}:
        tokens = tuple(map(_unwrap, tokens))
        for position, token in enumerate(tokens):
            if not _is_id(token):
                raise InvalidRequest(
                    f"A token id must be a whole number, but position {position} has "
                    f"{_describe(token)}."
                )
        tokens = tuple(map(int, tokens))
    _check_range(core, tokens)
    return tokens


def _check_range(core: Core, tokens: Sequence[int]) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= core.vocab_size):
        position = next(i for i, token in enumerate(tokens) if not 0 <= token < core.vocab_size)
        shown = tokens[position] if abs(tokens[position]) < 10**30 else "over 30 digits"
        raise InvalidRequest(
            f"The token id {shown} at position {position} is out of range: "
            f"this model's ids are 0 to {core.vocab_size - 1}."
        )


def _unwrap(value: Any) -> Any:
    """Arrays and tensors become lists and numbers, and an iterator a list."""
    if isinstance(value, np.ndarray) or (hasattr(value, "tolist") and hasattr(value, "shape")):
        return value.tolist()
    return list(value) if hasattr(value, "__next__") else value


def _is_batch(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not _is_ordered(prompt):
        return False
    return not prompt or not isinstance(_peek(prompt[0]), numbers.Number)


def _peek(item: Any) -> Any:
    return item.tolist() if getattr(item, "shape", None) == () else item


def _is_ordered(value: Any) -> bool:
    is_text = isinstance(value, str | bytes | bytearray)
    return isinstance(value, Iterable) and not is_text and not isinstance(value, Mapping | Set)


def _is_id(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping) and "role" in value:
        return "a chat message (pass messages to engine.chat first)"
    if isinstance(value, Mapping) and "input_ids" in value:
        return "a tokenizer's output (pass its input_ids)"
    return f"a value of type {type(value).__name__}"
