"""What one replica of `kvgrove fill` does with a shard of the rows. It needs no Ray."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvgrove import Engine, Error, InvalidRequest, ModelError, Row
from kvgrove.cluster.shares import load_replica
from kvgrove.frontend import Task, run_part
from kvgrove.labels.form import Calibration
from kvgrove.labels.low_mass import RowWarnings

# One death may be bad luck. After this many, the work itself is taken for the cause.
DEATHS = 2

Values = Mapping[str, str]


@dataclass(frozen=True)
class Order:
    """What every replica needs."""

    model: str
    keywords: Mapping[str, Any]
    threads: int
    task: Task
    fingerprint: str
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Shard:
    """The rows that a replica gets at one time."""

    first: int  # The place of its first row in the run.
    records: Sequence[Values]
    deaths: int = 0  # Of the replicas that have had these rows.


@dataclass(frozen=True)
class Filled:
    """What a replica sends back for a shard."""

    rows: list[Row]
    warnings: list[Warning]
    failure: Error | OSError | None  # It ends the run, and is no row's fault.
    seconds: float  # For the rows alone.
    low_mass: Sequence[RowWarnings] = ()  # One for each row.
    tokens: tuple[int, int] = (0, 0)  # Those reused and those computed.


def tokens_of(engine: Engine) -> tuple[int, int]:
    """Return the tokens that an engine has reused, and those that it has computed."""
    stats = engine.stats()
    return stats.cached_tokens, stats.computed_tokens


class FillReplica:
    """An engine that fills shards. It loads the model when the first shard arrives."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._engine: Engine | None = None

    def fill(self, shard: Shard) -> Filled:
        done, failure, seconds, tokens = [], None, 0.0, (0, 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                if self._engine is None:
                    self._engine = self._load(shard)
                    caught.clear()  # The driver has loaded the model too, and shown these.
                began, before = time.perf_counter(), tokens_of(self._engine)
                done = self._rows(self._engine, shard) if shard.records else []
                seconds, after = time.perf_counter() - began, tokens_of(self._engine)
                tokens = after[0] - before[0], after[1] - before[1]
            except (Error, OSError) as error:
                failure = error
        messages = [each.message for each in caught]
        shown = [each for each in messages if isinstance(each, UserWarning | RuntimeWarning)]
        rows, low_mass = [row for row, _ in done], [low for _, low in done]
        return Filled(rows, list(shown), failure, seconds, low_mass, tokens)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()

    def _load(self, shard: Shard) -> Engine:
        order = self._order
        if shard.deaths >= DEATHS:
            raise OSError(
                f"A replica died {DEATHS} times while it loaded {order.model}, perhaps for "
                "lack of RAM. Try fewer --replicas."
            )
        try:
            engine = load_replica(order.model, order.keywords, order.threads)
        except ModelError as error:
            raise ModelError(
                f"On a replica: {error} Every machine needs the model under the same name."
            ) from None
        if engine.fingerprint != order.fingerprint:
            engine.close()
            raise InvalidRequest(
                "A replica would write other numbers than this machine: its fingerprint differs. "
                'If the CPUs differ, give --precision portable (precision="portable"). Otherwise '
                "give every machine the same model files and the same version of kvgrove."
            )
        return engine

    def _rows(self, engine: Engine, shard: Shard) -> list[tuple[Row, RowWarnings]]:
        """Compute a shard's rows. They are sent to the driver without their text and record."""
        if shard.deaths:
            warnings.warn(
                "A replica died, and its rows are computed again.", RuntimeWarning, stacklevel=1
            )
        if shard.deaths >= 2 * DEATHS:  # Among other rows, and then alone.
            error = Error(
                f"This row ended its replica's process {DEATHS} times, perhaps for lack of RAM. "
                "Shorten it, or lower --memory or --replicas."
            )
            return [(Row({}, {}, "", engine.context((), prefill=False), 0, 0, error), {})]
        order = self._order
        done = run_part(engine, order.task, shard.records, order.calibration)
        return [(replace(row, text="", record=None), low) for row, low in done]
