"""Fills one slot of one row of a template."""

from __future__ import annotations

import re
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kvgrove.calls.context import Prompt, resolve_prompt
from kvgrove.calls.option_tree import OptionTree
from kvgrove.calls.scores import Scoring, option_texts
from kvgrove.checks import blaming
from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.labels.form import Draft, Single, Stage, calibrated
from kvgrove.labels.templates.parse import TEXT_TOKENS, Choice, FreeText, Pattern, Slot
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.options import read_options
from kvgrove.text.marked import Marked

T = TypeVar("T")
Waits = Generator[Sequence[Stage], None, T]  # `Steps` that return something.

_RECOMPUTED = 2  # A full hit computes its last token again, and an option may replace one more.
_LINE_ENDS = ("\n", "\r")
# The start of the text after a slot, in whole tokens: to the end of its line, or its last word.
_FOLLOWER = re.compile(r"[^\n]*\n+|.*\S")
_ANCHORS = re.compile(r"\^?((?:\\.|[^\\])*?)\$?", re.DOTALL)


@dataclass(frozen=True)
class Blank:
    """A slot, with what the model must know of the text around it."""

    slot: Slot
    # A space just before generated text. It is held back and generated with the first word,
    # because tokenizers join the two: after a lone space a model writes digits or nonsense.
    lead: str
    after: str  # The template's text after the slot.
    is_message: bool  # Then the options are message content, which is plain.
    digits_follow: bool  # A digit or another field comes right after the slot.


def answer(
    instance: Instance, blank: Blank, draft: Draft, means: Sequence[float] | None
) -> Waits[str]:
    """Fill the draft's next blank, and return the text to add. The `means` calibrate a choice."""
    slot, prompt = blank.slot, resolve_prompt(instance, draft.context)
    if isinstance(slot, Choice):
        return (yield from _choose(instance, blank, slot, prompt, draft, means))
    if isinstance(slot, FreeText):
        regex = f"{blank.lead}(?s:.*)" if blank.lead else None
        work = yield from _generate(instance, prompt, slot.max_tokens, stop=_LINE_ENDS, regex=regex)
        value = work.stream.text.removeprefix(blank.lead)
        if work.finish_reason == "length":
            value = value.removesuffix("\ufffd")  # The limit fell inside a character.
    else:
        assert isinstance(slot, Pattern)
        work = yield from _generate(instance, prompt, TEXT_TOKENS, regex=_regex(blank, slot))
        value = _read_match(instance, blank, slot, work.stream.text.removeprefix(blank.lead))
    if work.finish_reason == "length":
        draft.cut.append(slot.name)
    _keep(draft, slot, value, len(prompt.tokens), work.cached_tokens)
    return Marked.whole(blank.lead + value)


def check(instance: Instance, blank: Blank, scope: Hashable) -> None:
    """Refuse a regex that cannot be followed, before any row is read."""
    if isinstance(slot := blank.slot, Pattern):
        with blaming(f"Bad template: {slot.place}"):
            for regex in (_bare(slot), _regex(blank, slot)):
                instance.grammars.compile(regex=regex, scope=scope)


def _choose(
    instance: Instance,
    blank: Blank,
    slot: Choice,
    prompt: Prompt,
    draft: Draft,
    means: Sequence[float] | None,
) -> Waits[str]:
    options: Sequence[Any] = slot.options
    if blank.is_message and isinstance(slot.options, tuple):
        options = [Marked.whole(option) for option in slot.options]
    tree = OptionTree(
        instance, prompt, option_texts(options), whole_numbers=not blank.digits_follow
    )
    tree.check_length(prompt)
    yield [scoring := Scoring(tree, prompt)]
    scores, warning = scoring.read()
    draft.scores[slot.name] = scores = calibrated(scores, means)
    if warning:
        draft.warnings[slot.name] = warning
    value = slot.options[options.index(scores.best)]
    _keep(draft, slot, value, scores.prompt_tokens, scores.cached_tokens)
    return Marked.whole(str(value)) if blank.is_message else str(value)


def _keep(draft: Draft, slot: Slot, value: Any, prompt_tokens: int, cached_tokens: int) -> None:
    draft.values[slot.name], draft.known[slot.name] = value, str(value)
    # Once the row has computed something, later hits are only on its own tokens.
    if draft.cached_tokens >= draft.prompt_tokens - _RECOMPUTED:
        draft.cached_tokens = cached_tokens
    draft.prompt_tokens = prompt_tokens


def _generate(
    instance: Instance, prompt: Prompt, max_tokens: int, regex: str | None, **keywords: Any
) -> Waits[Generation]:
    instance.check_length(len(prompt.tokens))
    options = read_options(instance, {"max_tokens": max_tokens, **keywords})
    if regex is not None:
        constraint = instance.grammars.compile(regex=regex, scope=prompt.scope)
        options = replace(options, constraint=constraint)
    work = Generation(instance, prompt.tokens, prompt.scope, options, seed=0, sample=0)
    yield [Single(work)]
    if work.finish_reason == "length" and len(work.reply) < max_tokens:
        raise ContextOverflow(
            f"The prompt of {len(prompt.tokens)} tokens leaves too little of context_size "
            f"{instance.context_size} for the slot. Shorten the row."
        )
    return work


def _read_match(instance: Instance, blank: Blank, slot: Pattern, text: str) -> str:
    """Find the match that `text` begins with. The token limit may have cut what follows it."""
    follower = _follower(blank)
    endings = [follower[:length] for length in range(len(follower) - 1, 0, -1)]
    for ending in (follower, "", "\ufffd", *endings):
        value = text.removesuffix(ending)
        if text.endswith(ending) and instance.grammars.matches(_bare(slot), value):
            return value
    raise InvalidRequest(
        f"The model wrote {TEXT_TOKENS} tokens and had not finished a match. "
        "Bound the regex's repeats, as in [a-z]{1,20}."
    )


def _regex(blank: Blank, slot: Pattern) -> str:
    """Let the model end a match by going on with the template.

    With only EOS to end on, a model that wants a line end after 42 would write 42000...
    """
    follower = "".join(f"\\x{{{ord(letter):x}}}" for letter in _follower(blank))
    return f"{blank.lead}(?:{_bare(slot)})(?:{follower})?"


def _follower(blank: Blank) -> str:
    found = _FOLLOWER.match(blank.after)
    return found.group() if found else blank.after or "\n"


def _bare(slot: Pattern) -> str:
    """Strip `^` and `$` from the regex. They add nothing, and cannot stand inside a longer one."""
    found = _ANCHORS.fullmatch(slot.regex)
    return found[1] if found else slot.regex
