"""Where `kvgrove fill` and `ask` compute their rows: in this process, or on replicas."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace

from kvgrove import Engine, Row, frontend
from kvgrove.cli.options import EngineFlags
from kvgrove.cli.status import Progress, note
from kvgrove.cluster.fill.replica import Order, tokens_of
from kvgrove.cluster.shares import Replicas, threads_of_each, with_whole_paths
from kvgrove.frontend import Task
from kvgrove.labels.form import Calibration


@dataclass(frozen=True)
class Filler:
    """The means to compute rows, on one engine or on several."""

    fill: Callable[[Iterable[Mapping[str, str]], int], Iterator[Row]]  # Records; how many.
    tokens: Callable[[], tuple[int, int]]  # Those reused and those computed, so far.
    # The text of the progress bar, so that a long prefix does not look like a hang.
    before_first_row: Callable[[], str]
    start_seconds: Callable[[], float] = lambda: 0.0  # Known with the first row.


def load_matching_fingerprint(
    flags: EngineFlags, fingerprint: str
) -> tuple[EngineFlags, Engine] | None:
    """Load the model in the arithmetic that gives this `fingerprint`, or return None."""
    engine = flags.load()
    if engine.fingerprint == fingerprint:
        return flags, engine
    engine.close()
    if not engine.exact or flags.keywords.get("precision", "auto") != "auto":
        return None
    portable = replace(flags, keywords={**flags.keywords, "precision": "portable"})
    engine = portable.load()
    if engine.fingerprint != fingerprint:
        engine.close()
        return None
    note("Going on with --precision portable, as the rows so far.")
    return portable, engine


@contextmanager
def open_filler(
    engine: Engine,
    flags: EngineFlags,
    task: Task,
    calibration: Calibration | None,
    replicas: Replicas | None,
) -> Iterator[Filler]:
    """Start the replicas, if any. They close `engine`, and silence `sys.stdout` while they run."""
    if replicas is None:
        yield Filler(
            lambda records, _: frontend.run_task(engine, task, records, calibration),
            lambda: tokens_of(engine),
            lambda: f"{engine.stats().computed_tokens:,} tokens computed",
        )
        return
    from kvgrove.cluster.session import ray_session

    is_private = replicas.ray_address is None
    threads = threads_of_each(flags.keywords, replicas.number, one_machine=is_private)
    model, keywords = with_whole_paths(flags.model, flags.keywords)
    order = Order(model, keywords, threads, task, engine.fingerprint, calibration)
    own_tokens = tokens_of(engine)
    engine.close()
    with ExitStack() as stack:
        # Ray prints its news to stdout, where they would land among the rows.
        nowhere = stack.enter_context(open(os.devnull, "w", -1, sys.stdout.encoding, "replace"))
        stack.enter_context(redirect_stdout(nowhere))
        with Progress(lambda: ("starting Ray", 0, 1)):
            stack.enter_context(ray_session(replicas.ray_address, cpus=replicas.number * threads))
            from kvgrove.cluster.fill.pool import ReplicaPool

        pool = ReplicaPool(order, replicas.number, is_private, own_tokens)
        yield Filler(
            lambda records, count: stack.enter_context(closing(pool.fill(records, count))),
            lambda: pool.tokens,
            lambda: "waiting for the replicas",
            lambda: pool.start_seconds,
        )
