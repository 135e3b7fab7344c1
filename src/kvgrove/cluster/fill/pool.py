"""`kvgrove fill --replicas`: shards of rows through engines in Ray actors, in order."""

import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvgrove import LowMassWarning, Row
from kvgrove.cluster.fill.replica import Filled, FillReplica, Order, Shard, Values
from kvgrove.cluster.fill.shards import LOAD, Dealer
from kvgrove.cluster.shares import needs_of_each, warn_if_crowded
from kvgrove.labels.low_mass import LowMassCount


class ReplicaPool:
    """Replicas in the Ray that this process is connected to."""

    def __init__(
        self, order: Order, replicas: int, is_private: bool, tokens: tuple[int, int]
    ) -> None:
        self.tokens = tokens  # Reused and computed. Those of the replicas are added to it.
        self._order = order
        self._replicas = replicas
        needs = needs_of_each(order.keywords, order.threads, one_machine=is_private)
        warn_if_crowded(needs, replicas, ray.nodes())
        self._actor = ray.remote(**needs)(FillReplica)
        self.start_seconds = 0.0  # From the call of `fill` until a replica began its rows.

    def fill(self, records: Iterable[Values], count: int) -> Generator[Row, None, None]:
        """Fill `count` records. Close this before Ray ends."""
        low = LowMassCount(self._order.task.slots, None, _warn_of_low_mass)
        shown, called = set(), time.perf_counter()
        try:
            for filled in self._run(Dealer(records, count, self._replicas), count):
                if not self.start_seconds:
                    self.start_seconds = time.perf_counter() - called - filled.seconds
                self.tokens = self.tokens[0] + filled.tokens[0], self.tokens[1] + filled.tokens[1]
                for message in filled.warnings:
                    if str(message) not in shown:  # Every replica may say the same.
                        shown.add(str(message))
                        warnings.warn(message, stacklevel=1)
                if filled.failure:
                    raise filled.failure
                for row, low_mass in zip(filled.rows, filled.low_mass, strict=True):
                    low.count(low_mass)
                    yield row
        except RayError as error:
            raise OSError(f"Ray could not go on: {str(error).strip()}") from error
        low.warn(is_all=True)

    def _run(self, dealer: Dealer, count: int) -> Iterator[Filled]:
        """A replica has one shard at a time, so its death tells which rows to suspect."""
        busy: dict[Future[Filled], tuple[Any, Shard]] = {}
        idle: list[Any] = []

        def send(replica: Any, shard: Shard) -> None:
            busy[replica.fill.remote(shard).future()] = replica, shard

        for _ in range(min(self._replicas, count)):
            send(self._actor.remote(self._order), LOAD)
        while dealer.rows_done < count:
            call = wait(busy, return_when=FIRST_COMPLETED).done.pop()
            (replica, shard), ready = busy.pop(call), []
            if _is_death(call.exception()):
                send(self._actor.remote(self._order), dealer.after_death(shard))
            else:
                idle.append(replica)
                ready = dealer.in_order(shard, call.result())
            while idle and (following := dealer.next_shard()):
                send(idle.pop(), following)
            if dealer.rows_done == count:  # Their tiers may have writes left.
                wait([each.close.remote().future() for each in idle])
            yield from ready


def _is_death(error: BaseException | None) -> bool:
    """Whether a call failed because its process or machine is gone, and not by an exception."""
    raised = isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False)
    return isinstance(error, RayError) and not raised


def _warn_of_low_mass(_: str, message: str) -> None:
    warnings.warn(message, LowMassWarning, stacklevel=1)
