"""One step: schedule, run, and hand the results to the work that asked for them."""

import math
import threading

from kvgrove.batch import Logits, Span
from kvgrove.cache.budget import Budget
from kvgrove.errors import Error, ModelError
from kvgrove.runtime.work import Work
from kvgrove.scheduling.scheduler import Plan, Scheduler


class Stepper:
    """Only the runtime's thread calls it. Other threads may look at the cache under `lock`."""

    def __init__(self, budget: Budget, chunk_size: int, max_rows: int) -> None:
        self.scheduler: Scheduler[Work] = Scheduler(budget, chunk_size, max_rows, _is_fetched)
        self.lock = threading.Lock()

    @property
    def works(self) -> list[Work]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self) -> bool:
        """False if there was nothing to do."""
        with self.lock:
            plan = self.scheduler.plan()
            for work in plan.finished:
                self.end(work)
            for work in plan.too_large:
                self.end(work, work.lane.too_large(len(work.tokens)))
        if plan.parts:
            self._run(plan)
        return bool(plan.parts or plan.finished or plan.too_large)

    def end(self, work: Work, error: Error | None = None, cancelled: bool = False) -> None:
        """Its memory is let go before its caller hears of it."""
        if work.done.is_set():
            return
        work.error, work.cancelled = error, cancelled
        try:
            work.conclude()
            if work.lane.tier is not None and not work.lane.closed:
                work.lane.tier.finished(work)
        except Exception as cause:
            work.error = step_failure(cause)
        finally:
            self.scheduler.remove(work)
            work.deliver()

    def _run(self, plan: Plan[Work]) -> None:
        backend = plan.parts[0][0].lane.backend
        try:
            for source, target in plan.copies:
                backend.copy_page(source, target)
            logits = backend.run([span for _, span in plan.parts])
        except Exception as cause:
            with self.lock:
                for work, _ in plan.parts:
                    self.end(work, step_failure(cause))
            return
        totals, row = logits.log_total.tolist(), 0
        with self.lock:
            for work, span in plan.parts:
                rows = range(row, row + span.wanted)
                row = rows.stop
                try:
                    if not math.isfinite(sum(totals[rows.start : rows.stop])):
                        raise ModelError(
                            "The model's logits are not finite (NaN or infinity). Its weights are "
                            "damaged, or its numbers overflow on this prompt."
                        )
                    self._finish(work, span, logits, rows)
                except Exception as cause:
                    self.end(work, cause if isinstance(cause, Error) else step_failure(cause))

    def _finish(self, work: Work, span: Span, logits: Logits, rows: range) -> None:
        assert work.lease is not None
        known = len(work.tokens)
        if rows:
            work.take(logits, rows)
        # Past the known tokens, only a draft whose row was used is right.
        end = min(span.start + len(span.tokens), max(known, work.next_row))
        work.lease.commit(work.tokens, max(end, min(span.write_from, known)))
        work.count(span.start, end)
        if work.lane.tier is not None and end > span.write_from:
            work.lane.tier.computed(work, span.write_from, end)
        work.after_step()
        if work.complete:
            self.end(work)


def step_failure(cause: Exception) -> Error:
    named = f"A step failed with {type(cause).__name__}: {cause}."
    error = Error(f"{cause if type(cause) is Error else named} The engine still works.")
    error.__cause__ = cause
    return error


def _is_fetched(work: Work) -> bool:
    return work.lane.tier is None or work.lane.tier.ready(work)
