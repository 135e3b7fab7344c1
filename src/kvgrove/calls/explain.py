"""What the cache holds, and what it would do with a prompt, told for people."""

from __future__ import annotations

import codecs
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from kvgrove.cache.tree import shared_length
from kvgrove.cache.views import Branch
from kvgrove.calls.context import check_scope, resolve_prompt
from kvgrove.runtime.instance import Instance
from kvgrove.text.marked import plain
from kvgrove.text.tokenizer import Tokenizer

_PLACES = {"disk": "on disk", "shared": "in the shared store"}
_COMPARED_TOKENS = 32
_LONGEST_WORD = 16  # In characters.
_UNFINISHED_BYTES = 3  # The most of a character that can come before its last byte.
_SHOWN_TOKENS = 8
_SHOWN_RUNS = 3
_TEXT_WIDTH = 60
_TREE_LINES = 40

_STORIES = {
    "new": "the prompt goes on with text that is not cached",
    "diverged": "the prompt parts from what is cached",
    "retokenized": "the same text is cached with other tokens",
    "evicted": "what was cached has been evicted or cleared",
}
_REFUSALS = {
    "context": "A call would be refused: the prompt is longer than the model's context.",
    "memory": "A call would be refused: the prompt's state does not fit in memory.",
}
_NO_SNAPSHOT = "this model's recurrent layers can resume only from a snapshot"
_FREED_WINDOW = "the state of this model's sliding windows was freed there"
ADVICE = {
    "diverged": "Only a common start is reused: put what varies last.",
    "retokenized": "End the shared part before a space, or extend reply.context.",
    "evicted": "To keep it, pin it or raise memory=.",
}


@dataclass(frozen=True)
class Explanation:
    """How much of a prompt a call would reuse now, and why no more. `str()` tells the story."""

    prompt_tokens: int
    cached_tokens: int  # As in a reply: never the last token, which gives the logits.
    reason: str  # "hit", "new", "diverged", "retokenized" or "evicted"
    _story: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._story


class Match(NamedTuple):
    """What the cache has of a prompt."""

    tokens: tuple[int, ...]
    length: int  # Of the cached start.
    cached: int  # As in `Explanation`.
    stored: int  # How many of those only a tier has.
    replayed: int  # Tokens that match, but lie past the last snapshot or whole window.
    reason: str
    runs: list[tuple[int, ...]]  # What is cached in place of the rest.
    refused_for: str | None  # "context" or "memory"
    rewritten: str | None  # How a chat template changed the history, if that ends the match.


def explain(instance: Instance, prompt: Any) -> Explanation:
    return explain_match(instance, find_match(instance, prompt), ADVICE)


def find_match(instance: Instance, prompt: Any) -> Match:
    resolved = resolve_prompt(instance, prompt, bounded=True)
    tokens, scope, tokenizer = resolved.tokens, resolved.scope, instance.tokenizer
    probe = instance.probe(tokens, scope)
    in_memory = probe.resumable
    in_tiers = instance.stored(tokens, scope, in_memory)
    matched = max(probe.cached, in_tiers.matched)
    rest = tokens[matched : matched + _COMPARED_TOKENS]
    # Runs in memory say nothing about the end of a longer match on disk.
    runs = probe.continuations if matched == probe.cached else []
    candidates = dict.fromkeys([*runs, *_other_spellings(instance, tokens, matched, scope)])
    respelled = [run for run in candidates if _is_same_text(tokenizer, rest, run)]
    # Nearly every word begins with a space, so that alone is a cause only if nothing else is.
    if len(candidates) > 1 or tokenizer.show(rest) == " ":
        respelled = [r for r in respelled if " " not in (tokenizer.show(r), tokenizer.show(rest))]
    if not rest:
        reason = "hit"
    elif probe.evicted and matched == probe.cached:
        reason = "evicted"
    elif respelled:
        reason, runs = "retokenized", respelled
    elif runs and matched > len(tokenizer.opening):
        reason = "diverged"
    else:
        reason = "new"

    too_long = len(tokens) > instance.context_size
    refused_for = "context" if too_long else None if probe.fits else "memory"
    cached = max(in_memory, in_tiers.resumable)
    stored, replayed = cached - in_memory, min(matched, len(tokens) - 1) - cached
    chat = resolved.chat if reason in ("diverged", "retokenized") else None
    rewritten = chat.why_rewritten(tokens, matched, runs) if chat else None
    return Match(tokens, matched, cached, stored, replayed, reason, runs, refused_for, rewritten)


def explain_match(instance: Instance, match: Match, advice: Mapping[str, str]) -> Explanation:
    """Tell the story of a match. `advice` is by reason."""
    total, cached, reason = len(match.tokens), match.cached, match.reason
    place = " or ".join(_PLACES[tier] for tier in instance.tier_counts())
    stored = f" ({match.stored:,} {place})" if match.stored else ""
    lines = [
        f"{reason}: {cached:,} of {total:,} tokens would be reused{stored}, "
        f"{total - cached:,} computed."
    ]
    if reason == "hit":
        lines.append("The whole prompt is cached. Its last token is run again for the logits.")
    else:
        lines += _tell(instance.tokenizer, match)
    if match.replayed:
        cause = _FREED_WINDOW if instance.layout.window else _NO_SNAPSHOT
        lines.append(
            f"The last {match.replayed:,} tokens of the match are computed again: {cause}."
        )
    if match.refused_for:
        lines.append(_REFUSALS[match.refused_for])
    elif reason in advice:
        lines.append(match.rewritten or advice[reason])
    return Explanation(total, cached, reason, "\n".join(lines))


def show_part(tokenizer: Tokenizer, tokens: Sequence[int], start: int, stop: int) -> str:
    """The characters that end in `tokens[start:stop]`, each whole. Stray bytes are escaped."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    start = max(start, 0)
    before = tokens[max(start - _UNFINISHED_BYTES, 0) : start]
    decoder.decode(b"".join(map(tokenizer.token_bytes, before)))
    return decoder.decode(b"".join(map(tokenizer.token_bytes, tokens[start:stop])))


def _other_spellings(
    instance: Instance, tokens: tuple[int, ...], matched: int, scope: Hashable
) -> Iterator[tuple[int, ...]]:
    """Cached runs that begin as the rest's text would, had it ended early.

    A probe names only a few of the runs that follow a match, and there may be thousands.
    """
    text = instance.tokenizer.show(tokens[matched : matched + _SHOWN_TOKENS])[:_LONGEST_WORD]
    starts = (
        instance.tokenizer.encode_continuation(plain(text[: n + 1])) for n in range(len(text))
    )
    for first in sorted({start[0] for start in starts if start} - {*tokens[matched : matched + 1]}):
        probe = instance.probe((*tokens[:matched], first), scope)
        if probe.cached > matched:
            yield from ((first, *run) for run in probe.continuations or [()])


def _is_same_text(tokenizer: Tokenizer, first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two runs agree in text to the end of one, or until their tokens line up again."""
    pieces = [[*map(tokenizer.token_bytes, run)] for run in (first, second)]
    texts = [b"".join(run) for run in pieces]
    agreed = shared_length(*texts)
    ends = [set(accumulate(map(len, run))) for run in pieces]
    meetings = (ends[0] & ends[1]) | {min(map(len, texts))}
    return any(0 < position <= agreed for position in meetings)


def _tell(tokenizer: Tokenizer, match: Match) -> Iterator[str]:
    """Show the text on each side of the place where the match ends."""
    tokens, matched, reason = match.tokens, match.length, match.reason

    def show(run: Sequence[int]) -> str:
        first = run[:_SHOWN_TOKENS]
        if reason == "retokenized":
            shown = " ".join(_quote_token(tokenizer.token_bytes(token)) for token in first)
        else:
            whole = (*tokens[:matched], *first)
            shown = repr(show_part(tokenizer, whole, matched, len(whole)))
        return shown + "…" * (len(run) > _SHOWN_TOKENS)

    yield f"At token {matched:,}, {_STORIES[reason]}:"
    if matched:
        before = show_part(tokenizer, tokens, matched - _SHOWN_TOKENS, matched)
        yield f"  after   {'…' * (matched > _SHOWN_TOKENS)}{before!r}"
    yield f"  prompt  {show(tokens[matched:])}"
    if reason in ("diverged", "retokenized"):
        yield from [*dict.fromkeys(f"  cached  {show(run)}" for run in match.runs)][:_SHOWN_RUNS]


def _quote_token(raw: bytes) -> str:
    try:
        return repr(raw.decode())
    except UnicodeDecodeError:
        return repr(raw)


def draw_tree(instance: Instance, scope: str | None = None) -> str:
    """One line for each run of tokens between forks. A line continues the one it hangs from."""
    check_scope(scope)
    roots = instance.branches(scope, limit=_TREE_LINES)
    if not roots:
        return "Nothing is cached." if scope is None else f"Nothing is cached in scope {scope!r}."
    lines = [f"{'tokens':>7} {'total':>7}"]
    for root in roots:
        lines += _draw(instance.tokenizer, root, (), ("", ""))
    if _count(roots) == _TREE_LINES:
        lines.append(f"Only the {_TREE_LINES} most used runs are shown.")
    return "\n".join(lines)


def _count(branches: Sequence[Branch]) -> int:
    return sum(1 + _count(branch.children) for branch in branches)


def _draw(
    tokenizer: Tokenizer,
    branch: Branch,
    before: tuple[int, ...],
    margins: tuple[str, str],
) -> Iterator[str]:
    """The lines of a branch that follows `before`. `margins` begin its line, and the rest."""
    joint, indent = margins
    path = before + branch.tokens
    size, end = len(branch.tokens), len(path)
    mark = "  [pinned]" * branch.pinned
    text = _abridge(tokenizer, path, len(before), max(_TEXT_WIDTH - len(joint), _TEXT_WIDTH // 2))
    yield f"{size:>7,} {end:>7,}  {joint}{text}{mark}"
    for count, child in enumerate(branch.children, 1):
        is_last = count == len(branch.children) and not branch.omitted
        first, rest = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield from _draw(tokenizer, child, path, (indent + first, indent + rest))
    if branch.omitted:
        yield f"{'':15}  {indent}└─ {branch.omitted:,} more"


def _abridge(tokenizer: Tokenizer, tokens: Sequence[int], start: int, width: int) -> str:
    """The start and the end of `tokens[start:]`, quoted so that spaces and line ends show."""
    head = show_part(tokenizer, tokens, start, start + width)
    end = show_part(tokenizer, tokens, max(len(tokens) - width, start), len(tokens))
    if len(tokens) - start <= width and len(repr(head)) <= width:
        return repr(head)
    head, end = head[:width], end[-width:]
    while len(repr(head)) > width * 3 // 5:
        head = head[:-1]
    while len(repr(end)) > width // 3:
        end = end[1:]
    return f"{head!r} … {end!r}"
