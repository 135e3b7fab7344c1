"""`DraftModel`: a small model that guesses the next tokens of replies, where that saves time."""

from collections.abc import Sequence
from time import perf_counter
from weakref import WeakKeyDictionary

from kvgrove.backends.base import LoadedModel, Variant
from kvgrove.backends.native import share_memory
from kvgrove.runtime.draft_costs import Accuracy, Prices, Timings, drafter_steps
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.guess import Guess, Track
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import SLACK_BYTES, Loop
from kvgrove.runtime.scheduler import Plan, spare_rows
from kvgrove.runtime.work import Work

_SHARE = 0.03  # Of the model's time: what the drafter may spend beyond what it has saved.
_ADVANCE, _ADVANCE_TOKENS = 0.045, 100  # The share for a reply's first tokens, which it may borrow.
_MOST_STEPS = 32  # The largest credit or debt, in steps of the model.
_REST = 8  # Tokens between the guesses for a reply in which they do not pay.
_LONG_TEXT_DRAFT = 7  # A draft from text of this length is as good as a guess, and free.
_REACHES = (512, 128, 32)  # Of a long text, the drafter reads once to twice so many last tokens.
_OPENING = 4  # And always the first tokens, on which attention comes to rest.


class DraftModel:
    """Runs the drafter's steps on the thread of the model's loop. See `Drafting`.

    The drafter has a loop of its own, without a thread or a tier, that shares the model's budget.
    It holds pages only inside `before_step`, so the model can always evict all of them.

    `_credit` is the seconds that the drafter may still spend. Right drafts and a share of the
    model's time add to it, and all that drafting costs is taken from it.
    """

    def __init__(self, weights: LoadedModel, model: LoadedModel, loop: Loop) -> None:
        share_memory(weights, model)
        self._loop = Loop(loop.budget, weights.chunk_size)
        self._loop.lock = loop.lock
        whole = Variant(tuple(range(weights.layer_count)), None)
        self.instance = Instance("draft", weights, whole, self._loop, speculate=False)
        self._loop.runners[self.instance.tree] = self.instance.runner
        self._timings = Timings()
        self._tracks: WeakKeyDictionary[Generation, Track] = WeakKeyDictionary()
        self._unjudged: list[Guess] = []
        self._credit = self._step_began = 0.0

    def before_step(self, running: Sequence[Work]) -> None:
        began = perf_counter()
        if not running:  # What earlier replies saved must not be spent on slowing down later ones.
            self._credit = min(self._credit, 0)
        elif spare_rows(len(running)):
            replies = [work for work in running if isinstance(work, Generation) and work.decodes]
            if len(replies) == len(running) and (prices := self._timings.prices(len(replies))):
                with self._loop.lock:
                    guesses = self._choose(replies, prices)
                self._run(guesses)
        self._step_began = perf_counter()
        self._credit -= self._step_began - began

    def after_step(self, plan: Plan[Work]) -> None:
        seconds = perf_counter() - self._step_began
        self._credit += _SHARE * seconds
        if plan.parts and plan.is_serial:
            tokens = sum(1 if span is None else len(span.tokens) for *_, span in plan.parts)
            self._timings.add_model_step(tokens, seconds)
        for guess in [guess for guess in self._unjudged if guess.is_due]:
            self._unjudged.remove(guess)
            self._credit += guess.judge()
            guess.reply.guessed = None
        self.instance.runner.trim(SLACK_BYTES, idle=not plan.parts)

    def clear(self) -> None:
        self.instance.runner.clear()

    def close(self) -> None:
        self._unjudged.clear()
        self.instance.runner.free()

    def _choose(self, replies: Sequence[Generation], prices: Prices) -> list[Guess]:
        """Queue a guess for each of the replies for which the credit allows one."""
        guesses, count = [], len(replies)
        limit = _MOST_STEPS * prices.token * count
        credit = self._credit = min(max(self._credit, -limit), limit)
        for reply in replies:
            track = self._tracks.setdefault(reply, Track(Accuracy()))
            # A hybrid computes the drafted tokens again in its next step.
            own = prices._replace(row=2 * prices.row) if reply.tree.slots.size else prices
            written, funds = len(reply.reply), credit
            if track.accuracy.overall * (own.token - own.row) > own.guess:
                ahead = min(reply.options.max_tokens, _ADVANCE_TOKENS) - written
                funds += _ADVANCE * max(ahead, 0) * prices.token * count
            elif written < track.guessed_at + _REST:
                continue
            if funds < own.guess or not (most := reply.room_for_guesses(spare_rows(count))):
                continue
            if len(reply.text_draft(_LONG_TEXT_DRAFT)) == _LONG_TEXT_DRAFT:
                continue
            for view in self._views([*reply.tokens, *reply.forced], most):
                known = self.instance.runner.resumable(view, reply.scope, len(view) - 1)
                cost = (count * (drafter_steps(len(view) - known) - 1) + 1) * own.guess
                if cost <= funds:
                    credit -= cost
                    guesses.append(Guess(self.instance, reply, track, view, most, own))
                    self._loop.scheduler.add(guesses[-1])
                    break
        return guesses

    def _views(self, tokens: list[int], most: int) -> list[list[int]]:
        """The parts of `tokens` that the drafter could read, the longest first.

        A cut stays in one place for many tokens, so the next guess finds nearly all of it cached.
        """
        cuts = dict.fromkeys(max(len(tokens) // reach - 1, 0) * reach for reach in _REACHES)
        views = (tokens[: min(cut, _OPENING)] + tokens[cut:] for cut in cuts)
        room, vocab_size = self.instance.context_size - most, self.instance.vocab_size
        return [view for view in views if len(view) <= room and max(view) < vocab_size]

    def _run(self, guesses: Sequence[Guess]) -> None:
        """Step until the guesses are made. One that fails or does not fit gives no draft."""
        loop, runner = self._loop, self.instance.runner
        try:
            while loop.works:
                began, before = perf_counter(), runner.computed_tokens
                if not loop.step():
                    break
                if tokens := runner.computed_tokens - before:
                    self._timings.add_drafter_step(tokens, perf_counter() - began)
        finally:
            with loop.lock:
                for work in loop.works:
                    loop.end(work, cancelled=True)
        for guess in guesses:
            if guess.error is None:
                guess.reply.guessed = guess.draft
                self._unjudged.append(guess)
