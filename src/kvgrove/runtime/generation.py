"""The work of one reply: choose tokens, draft further ones, and know when to stop."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from kvgrove.batch import PAGE_SIZE, Logits
from kvgrove.cache.lease import Lease
from kvgrove.cache.tree import continuation
from kvgrove.runtime.lane import Lane
from kvgrove.runtime.work import Scoring
from kvgrove.sampling.constraint import Constraint
from kvgrove.sampling.drafts import Drafter
from kvgrove.sampling.sampler import Sampler, Sampling, top_logprobs
from kvgrove.text.stream import TextStream
from kvgrove.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Options:
    """The keywords of `generate`, checked."""

    sampling: Sampling
    max_tokens: int
    stop: tuple[str, ...]
    stop_tokens: frozenset[int]  # With the model's own, unless they are ignored.
    ignored_eos: frozenset[int]
    constraint: Constraint | None
    top_logprobs: int | None
    prompt_logprobs: bool
    use_cache: bool
    speculate: bool
    context_size: int
    keep: int | None  # The tokens that a sliding window keeps. None does not slide.

    def slide(self, window: list[int]) -> int:
        """Cut an over-full window down to size, and return how many tokens went."""
        before = len(window)
        while self.keep is not None and len(window) > self.context_size:
            del window[self.keep : self.keep + (len(window) - self.keep) // 2]
        return before - len(window)


class Generation(Scoring):
    """`updates` only grows, so other threads may read it, and the reply up to what it says."""

    def __init__(
        self,
        lane: Lane,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        scope: Hashable,
        options: Options,
        seed: int,
        sample: int,
    ) -> None:
        window = list(prompt)
        self.dropped_tokens = options.slide(window)
        scored = len(window) - 1 if options.prompt_logprobs else 0
        # Nobody else can name a new object, so nothing is found or left in its scope.
        scope = scope if options.use_cache else object()
        super().__init__(lane, window, scope, scored, options.top_logprobs or 0)
        self.options = options
        self.reply: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.stream = TextStream(tokenizer, prompt, options.stop)
        self.updates: list[tuple[str, int]] = []  # New text, and how many tokens are now safe.
        self.on_update: set[Callable[[], None]] = set()
        self.finish_reason: FinishReason | None = None
        self.stopped_by: str | int | None = None

        self._sampler = Sampler(options.sampling, lane.backend.draw, prompt, seed, sample)
        self._sampler.see_window(window)
        self._constraint = options.constraint.copy() if options.constraint else None
        self._forced: deque[int] = deque()
        self._drafter = Drafter()
        self._draft: list[int] = []
        self._text = ""
        self._advanced = False
        self._look_ahead()
        if self.finish_reason is None:
            self.stop_row = sys.maxsize

    @property
    def complete(self) -> bool:
        return self.finish_reason is not None and (self._drew or not self.pending)

    @property
    def _drew(self) -> bool:
        return bool(self.reply) or self.stopped_by is not None

    def propose(self, spare: int) -> list[int]:
        options, self._draft = self.options, []
        if self.finish_reason is not None or not options.use_cache:
            return []
        # The last token of a reply is never fed back, and a draft never crosses a slide.
        most = min(
            options.max_tokens - len(self.reply) - 1,
            options.context_size - len(self.tokens) - (options.keep is None),
        )
        if self._constraint is not None:
            self._draft = list(self._forced)[: max(most, 0)]
        elif options.speculate and (most := min(most, spare)) > 0:
            self._draft = self._from_tree(most) or self._drafter.guess(self.tokens, most)
        return self._draft

    def take(self, logits: Logits, rows: range) -> None:
        scored = self._missing_notes
        if scored:
            super().take(logits, rows)
        rows = rows[scored:]
        for index, row in enumerate(rows):
            if self.finish_reason is not None:
                break
            token = self._add_token(logits, row)
            # A later row was computed after the drafted token, so it counts only if that was right.
            right = index + 1 < len(rows) and token == self._draft[index]
            if index == 0 and len(rows) > 1:
                self._drafter.judge(right)
            if not right:
                break

    def after_step(self) -> None:
        super().after_step()
        if not self._advanced or self.finish_reason is not None:
            return
        self._advanced = False
        self._announce()
        if len(self.tokens) > self.options.context_size or not self.options.use_cache:
            self._start_afresh()

    def conclude(self) -> None:
        super().conclude()
        if self.finish_reason is None or self.cancelled:
            self.finish_reason = "cancelled" if self.cancelled else "length"
        self._text += self.stream.flush()
        if self.stream.stopped_by is not None:
            self.finish_reason, self.stopped_by = "stop", self.stream.stopped_by
        self._announce()

    def deliver(self) -> None:
        if not self.options.use_cache:
            self.tree.drop_scope(self.scope)
        super().deliver()

    def _from_tree(self, most: int) -> list[int]:
        """How an earlier sequence went on from these very tokens."""
        lease = self.lease
        if lease is None or lease.length < len(self.tokens):
            return []
        return continuation(lease.end, (lease.length - 1) % PAGE_SIZE + 1, most)

    def _add_token(self, logits: Logits, row: int) -> int:
        options = self.options
        self.next_row += 1
        forced = bool(self._forced)
        token = self._forced.popleft() if forced else self._choose(logits, row)
        if token in options.stop_tokens and not forced and self._may_end():
            self.finish_reason, self.stopped_by = "stop", token
            return token
        self._advanced = True
        self.tokens.append(token)
        self.reply.append(token)
        self.logprobs.append(logits.logprob(row, token))
        if options.top_logprobs is not None:
            self.top_logprobs.append(top_logprobs(logits, row, options.top_logprobs))
        self._sampler.accept(token)
        self._text += self.stream.push(token)
        if self._constraint is not None:
            self._constraint.advance(token)
        self._look_ahead()
        return token

    def _choose(self, logits: Logits, row: int) -> int:
        if self._constraint is None:
            return self._sampler.choose(logits, row, None)
        allowed = self._constraint.allowed()
        allowed[list(self.options.ignored_eos)] = False
        return self._sampler.choose(logits, row, allowed)

    def _may_end(self) -> bool:
        """Inside a constraint, a stop token is just a part of the text."""
        return self._constraint is None or self._constraint.satisfied

    def _look_ahead(self) -> None:
        """End the reply if no token may follow, or find the ones that must."""
        options, constraint = self.options, self._constraint
        full = options.keep is None and len(self.tokens) >= options.context_size
        if self.stream.stopped_by is not None or (constraint is not None and constraint.finished):
            self.finish_reason = "stop"
        elif full or len(self.reply) >= options.max_tokens:
            self.finish_reason = "length"
        elif constraint is not None and not self._forced:
            self._forced.extend(constraint.forced())

    def _start_afresh(self) -> None:
        assert self.lease is not None
        if self.lane.tier is not None:
            self.lane.tier.finished(self)
        self.lease.close()
        if not self.options.use_cache:
            self.tree.drop_scope(self.scope)
        self.lease = Lease(self.tree, self.scope)
        if dropped := self.options.slide(self.tokens):
            self.dropped_tokens += dropped
            self._sampler.see_window(self.tokens)
            self._drafter = Drafter()
        self.next_row = len(self.tokens) - 1

    def _announce(self) -> None:
        self.updates.append((self._text, self.stream.safe_tokens))
        self._text = ""
        for callback in list(self.on_update):
            callback()
