"""Writes one reply: chooses its tokens, drafts further ones, and decides when it ends."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import DRAWN, PAGE_SIZE, Asks, Extra, Results
from kvgrove.cache.lease import Lease
from kvgrove.cache.tree import continuation
from kvgrove.errors import Error, InvalidRequest
from kvgrove.grammar.lookahead import Lookahead
from kvgrove.runtime.drafter import Drafter
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import step_failure
from kvgrove.runtime.options import Options
from kvgrove.runtime.work import PromptScorer, Work
from kvgrove.sampling import Sampler
from kvgrove.text.thinking import ThinkingTracker
from kvgrove.text.tokenizer import TextStream

FinishReason = Literal["stop", "length", "cancelled"]


class Generation(Work):
    """The work that writes one reply. Each row gives a token, which the next step computes.

    `updates` only grows, so other threads may read it, and the tokens that it counts.
    """

    def __init__(
        self,
        instance: Instance,
        prompt: Sequence[int],
        scope: Hashable,
        options: Options,
        seed: int,
        sample: int,
    ) -> None:
        window = list(prompt)
        self.dropped_tokens = options.slide(window)
        scorer = None
        if options.prompt_logprobs:
            scorer = PromptScorer(len(window), len(window) - 1, options.top_logprobs or 0)
        # Nobody else can name a new object, so nothing is found or left in its scope.
        scope = scope if options.use_cache else object()
        super().__init__(instance.tree, window, scope, 1, scorer)
        self.options = options
        self.reply: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self._thinking = ThinkingTracker(options.thinking) if options.thinking else None
        self.stream = TextStream(instance.tokenizer, prompt, options.stop, self._thinking)
        self.updates: list[int] = []  # For each update, how many tokens are final by then.
        self.update_texts: list[str] = []  # For each update, its new text.
        self.on_update: set[Callable[[], None]] = set()
        self.finish_reason: FinishReason | None = None
        self.stopped_by: str | int | None = None
        self.warnings: Mapping[str, str] = {}  # For a reply that is "cut", or "empty".
        self.guessed: list[int] | None = None  # A draft model's tokens, to follow the forced ones.

        self._loop, self._tokenizer = instance.loop, instance.tokenizer
        self._vocab_size = instance.vocab_size
        self._sampler = Sampler(options.sampling, prompt, seed, sample)
        self._sampler.see_window(window)
        self._constraint = options.constraint.copy() if options.constraint else None
        self._forced: deque[int] = deque()  # The constraint has already moved past these.
        self._mask: NDArray[np.uint8] | None = None  # For the draw after them.
        self._lookahead: Lookahead | None = None  # While those two are being computed.
        self._thinking_tokens = 0
        self._drafter = Drafter()
        self._draft: list[int] = []
        self._text = ""
        self._advanced = False
        self._top = options.top_logprobs or 0
        self._has_extras = bool(self._top or self._sampler.has_penalties or options.constraint)
        self.guesses = options.speculate or instance.loop.drafter is not None
        self.wants_snapshot = options.use_cache
        self.drafts_are_right = options.constraint is not None
        self.is_serial = self.drafts_are_right or self._sampler.has_history or not options.use_cache
        self.is_serial |= options.max_thinking_tokens is not None and self._thinking is not None
        self._prepare_next()
        self._set_stop_row()

    @property
    def complete(self) -> bool:
        return self.finish_reason is not None and (self._has_sampled or not self.pending)

    @property
    def warning(self) -> str | None:
        """What the caller should be told of the way in which the reply ended."""
        if self.finish_reason == "length":
            return self.warnings.get("cut")
        is_empty = isinstance(self.stopped_by, int) and not self.stream.text.strip()
        return self.warnings.get("empty") if is_empty else None

    @property
    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""
        return self._forced

    @property
    def decodes(self) -> bool:
        """Whether it is past its prompt, and its next step can still be given a draft."""
        lease = self.lease
        is_ready = lease is not None and not lease.in_flight and lease.length >= self.next_row
        return is_ready and bool(self.reply) and self.options.use_cache

    @property
    def _has_sampled(self) -> bool:
        return bool(self.reply) or self.stopped_by is not None

    def catch_up(self) -> None:
        """Also take the constraint's next tokens, or sit out steps until they are known."""
        super().catch_up()
        self._await_constraint()

    def _await_constraint(self) -> None:
        if (lookahead := self._lookahead) is None:
            return
        self.paused = True
        if not lookahead.is_ready(self._loop.wake):
            return
        self._lookahead = None
        try:
            forced, self._mask = lookahead.future.result()
        except Exception as error:  # Raised from here, it would end every request.
            self._loop.cancel([self], error if isinstance(error, Error) else step_failure(error))
            return
        self._forced += forced
        self.paused = False

    def propose(self, spare: int) -> list[int]:
        options, self._draft = self.options, []
        if self.finish_reason is not None or not options.use_cache:
            return []
        most = self.stop_row - len(self.tokens)
        self.drafts_are_right = self._constraint is not None and not self.guessed
        if self._forced or self.guessed is not None:
            self._draft = [*self._forced, *(self.guessed or ())[:spare]][: max(most, 0)]
        elif (most := min(most, spare)) > 0:
            self._draft = self.text_draft(most)
        return self._draft

    def text_draft(self, most: int) -> list[int]:
        """Up to `most` tokens that followed before, in the cache or in this sequence."""
        if not self.options.speculate or self._constraint is not None:
            return []
        return self._from_tree(most) or self._drafter.guess(self.tokens, most)

    def room_for_guesses(self, spare: int) -> int:
        """Catch up before the plan does, and say how many tokens a draft model may guess."""
        self.steady = False
        self.catch_up()
        is_ending = self._constraint is not None and self._mask is None
        if self.paused or is_ending or self.guessed is not None:
            return 0
        return max(min(self.stop_row - len(self.tokens) - len(self._forced), spare), 0)

    def can_draft(self, token: int) -> bool:
        """Whether the model has `token`, and the reply could go on after it."""
        return 0 <= token < self._vocab_size and token not in self.options.stop_tokens

    def extra_after(self, drafted: Sequence[int]) -> Extra:
        """What the row after the `drafted` tokens asks for.

        After a guessed token the mask is not known yet. A greedy row then has none, and a sampled
        row has the last one. `_was_drawn_rightly` checks them.
        """
        has_mask = len(drafted) <= len(self._forced) or self.options.sampling.temperature
        mask = self._mask if has_mask else None
        return Extra(self._sampler.penalties(drafted), mask, top=self._top)

    def draw_after(self, ahead: int) -> tuple[float, ...]:
        """The settings and the random number of the draw after `ahead` more tokens."""
        return self._sampler.draw(len(self.reply) + ahead)

    def ask(self, asks: Asks, positions: Sequence[int]) -> None:
        for position in positions:
            ahead = position + 1 - len(self.tokens)  # Tokens that are drafted or in flight.
            if self._has_extras:
                asks.extras[len(asks.targets)] = self.extra_after(self._draft[:ahead])
            asks.targets.append(self._forced[ahead] if ahead < len(self._forced) else DRAWN)
            asks.draws += self._sampler.draw(len(self.reply) + ahead)

    def take(self, results: Results, rows: range) -> int:
        if len(rows) == 1:
            self._add_token(results, rows.start)
            return 1
        used, mask = 0, self._mask
        for row in rows:
            token = self._add_token(results, row)
            used += 1
            if used == len(rows):
                break
            # A later row was computed after the drafted token, so it counts only if that was right.
            right = token == self._draft[used - 1]
            if used == 1 and self.guessed is None:
                self._drafter.judge(right)
            if not right or self.finish_reason is not None:
                break
            if not self._was_drawn_rightly(results.tokens[row + 1], mask):
                break
        return used

    def _was_drawn_rightly(self, token: int, mask: NDArray[np.uint8] | None) -> bool:
        """Whether a step of its own would give `token` next. The draft began under `mask`."""
        self._await_constraint()
        if self.paused:
            return False
        if self._forced:
            return token == self._forced[0]
        if self._mask is mask:
            return True
        if self._mask is None or mask is None:
            return False
        if self.options.sampling.temperature:
            return np.array_equal(self._mask, mask)
        # The likeliest of all tokens is also the likeliest of those that are allowed.
        return token >= 0 and bool(self._mask[token // 8] >> token % 8 & 1)

    def settle(self) -> None:
        last = len(self.tokens) - 1
        if self.reply and self.lease and not self.lease.recurrence and not self.is_serial:
            self.steady = self.lease.length == self.next_row == last

    def after_step(self) -> bool:
        if not self._advanced or self.finish_reason is not None:
            return False
        self._advanced = False
        self._announce()
        return len(self.tokens) > self.options.context_size or not self.options.use_cache

    def restart(self) -> None:
        """Let go of the state: the window slides, or the cache is not to be used."""
        assert self.lease is not None
        self.lease.close()
        if not self.options.use_cache:
            self.tree.drop_scope(self.scope)
        self.lease, self.steady = Lease(self.tree, self.scope), False
        if dropped := self.options.slide(self.tokens):
            self.dropped_tokens += dropped
            self._sampler.see_window(self.tokens)
            self._drafter = Drafter()
        self.next_row = len(self.tokens) - 1
        self._set_stop_row()

    def conclude(self) -> None:
        if self._lookahead is not None:
            self._lookahead.future.cancel()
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
        """Up to `most` tokens with which an earlier sequence in the cache continued this one."""
        lease = self.lease
        if lease is None or lease.length < len(self.tokens):
            return []
        return continuation(lease.end, (lease.length - 1) % PAGE_SIZE + 1, most)

    def _set_stop_row(self) -> None:
        """Set the row before which to stop: at the reply's end, or where the window slides."""
        options, last = self.options, len(self.tokens) - 1
        by_context = options.context_size - (options.keep is None)
        by_length = last + options.max_tokens - len(self.reply)
        self.stop_row = min(by_length, by_context) if self.finish_reason is None else last

    def _add_token(self, results: Results, row: int) -> int:
        options, token, forced = self.options, results.tokens[row], bool(self._forced)
        if forced:
            self._forced.popleft()
        elif token < 0:
            raise InvalidRequest(
                "Every token that may come next is banned, by logit_bias or by the model's "
                "generation_config.json. Ban fewer, or allow more."
            )
        elif token in options.stop_tokens and self._may_end():
            self.finish_reason, self.stopped_by = "stop", token
            return token
        self._advanced = True
        self.tokens.append(token)
        self.reply.append(token)
        self.logprobs.append(results.logprobs[row])
        if options.top_logprobs is not None:
            self.top_logprobs.append((self._top and results.answers[row].top) or {})
        self._thinking_tokens += self._is_thinking
        self._text += self.stream.push(token)
        if self.is_serial:
            self._sampler.accept(token)
            if self._constraint is not None and not forced:
                self._constraint.advance(token)
                self._mask = None
        self._prepare_next()
        return token

    @property
    def _is_thinking(self) -> bool:
        return self._thinking is not None and self._thinking.stage == "thinking"

    def _may_end(self) -> bool:
        """Whether a stop token ends the reply. Inside a constraint it is a part of the text."""
        return self._constraint is None or self._constraint.satisfied

    def _prepare_next(self) -> None:
        """End the reply if no token may follow, or find the ones that must."""
        options, constraint = self.options, None if self._forced else self._constraint
        full = options.keep is None and len(self.tokens) >= options.context_size
        if self.stream.stopped_by is not None or (constraint is not None and constraint.finished):
            self.finish_reason = "stop"
        elif full or len(self.reply) >= options.max_tokens:
            self.finish_reason = "length"
        elif not self._forced and self._mask is None:
            self._limit_thinking()
            if constraint is not None:
                most = options.max_tokens - len(self.reply) - len(self._forced)
                thread, banned = options.grammar_thread, options.ignored_eos
                self._lookahead = Lookahead(thread, constraint, most, banned)

    def _limit_thinking(self) -> None:
        """Force the closing tag, if the thinking has used up its tokens."""
        most, constraint = self.options.max_thinking_tokens, self._constraint
        if most is None or not self._is_thinking or self._thinking_tokens < most:
            return
        if constraint is not None and not self.stream.is_whole:
            return  # A grammar allows no tag inside a character.
        assert self._thinking is not None
        self._forced += self._tokenizer.encode_continuation(self._thinking.rest_of_closing)
        if constraint is not None:
            for token in self._forced:
                constraint.advance(token)

    def _announce(self) -> None:
        self.update_texts.append(self._text)
        self.updates.append(self.stream.safe_tokens)
        self._text = ""
        if self.on_update:
            for callback in list(self.on_update):
                callback()
