"""Where `kvgrove fill` and `ask` compute their rows: in this process, or on replicas."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace

from kvgrove import Engine, InvalidRequest, ModelError, Row, frontend
from kvgrove.cli.options import EngineFlags
from kvgrove.cli.status import Progress, note
from kvgrove.cluster.shares import Replicas, threads_of_each, with_whole_paths
from kvgrove.frontend import Calibration, Task

# What version 0.1 did by default: an environment variable, its value, and what users are told.
_FORMER_ARITHMETIC = [
    ("KVGROVE_ISA", "avx512_bf16", "the avx512_bf16 kernels"),
    ("KVGROVE_CENTER_KEYS", "0", "keys that are not centered"),
]


@dataclass(frozen=True)
class Filler:
    fill: Callable[[Iterable[Mapping[str, str]], int], Iterator[Row]]  # Records; how many.
    # A long head comes before the first row, and should not look like a hang.
    before_first_row: Callable[[], str]
    start_seconds: Callable[[], float] = lambda: 0.0  # Known with the first row.


def load_as_begun(flags: EngineFlags, begun_with: str | None) -> tuple[EngineFlags, Engine] | None:
    """Load the model, on the backend and in the arithmetic that gave the fingerprint `begun_with`.

    What "auto" means depends on the CPU and the release, and a file must go on as it began.
    None means that nothing gives that fingerprint.
    """
    engine = flags.load()
    if begun_with is None or frontend.continues(engine, begun_with):
        return flags, engine
    with engine:
        is_native, moved = engine.exact, frontend.ran_on_transformers(engine)
    ways = [("precision", "portable")] * is_native + [("backend", "transformers")] * moved
    for keyword, value in ways:
        if flags.keywords.get(keyword, "auto") == "auto":
            other = replace(flags, keywords={**flags.keywords, keyword: value})
            if found := _load_if_same(other, begun_with, f"--{keyword} {value}"):
                return other, found
    for name, value, way in _FORMER_ARITHMETIC * is_native:
        if name not in os.environ:
            os.environ[name] = value  # It stays for replicas, which inherit it.
            with suppress(InvalidRequest):  # This CPU may lack the kernels.
                if found := _load_if_same(flags, begun_with, way):
                    return flags, found
            del os.environ[name]
    return None


def _load_if_same(flags: EngineFlags, begun_with: str, way: str) -> Engine | None:
    try:
        engine = flags.load()
    except ModelError as error:
        raise ModelError(f"The rows so far may be from {way}, which failed: {error}") from None
    if not frontend.continues(engine, begun_with):
        engine.close()
        return None
    note(f"Going on with {way}, as the rows so far.")
    return engine


@contextmanager
def open_filler(
    engine: Engine,
    flags: EngineFlags,
    task: Task,
    calibration: Calibration | None,
    replicas: Replicas | None,
) -> Iterator[Filler]:
    """Replicas close `engine`. While they run, `sys.stdout` leads nowhere."""
    if replicas is None:
        yield Filler(
            lambda records, _: frontend.run_task(engine, task, records, calibration),
            lambda: f"{engine.stats().computed_tokens:,} tokens computed",
        )
        return
    from kvgrove.cluster.fill.replica import Order
    from kvgrove.cluster.session import ray_session

    is_private = replicas.ray_address is None
    threads = threads_of_each(flags.keywords, replicas.number, one_machine=is_private)
    model, keywords = with_whole_paths(flags.model, flags.keywords)
    order = Order(model, keywords, threads, task, engine.fingerprint, calibration)
    engine.close()
    with ExitStack() as stack:
        # Ray prints its news to stdout, where they would land among the rows.
        nowhere = stack.enter_context(open(os.devnull, "w", -1, sys.stdout.encoding, "replace"))
        stack.enter_context(redirect_stdout(nowhere))
        with Progress(lambda: ("starting Ray", 0, 1)):
            stack.enter_context(ray_session(replicas.ray_address, cpus=replicas.number * threads))
            from kvgrove.cluster.fill.pool import ReplicaPool

        pool = ReplicaPool(order, replicas.number, is_private)
        yield Filler(
            lambda records, count: stack.enter_context(closing(pool.fill(records, count))),
            lambda: "waiting for the replicas",
            lambda: pool.start_seconds,
        )
