"""How the rows of `kvgrove fill` are cut up and dealt to replicas. No process holds them all."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kvgrove.cluster.fill.replica import DEATHS, Filled, Shard, Values
from kvgrove.labels.window import FIRST_ROWS, MOST_ROWS

# A new replica's first shard is empty, so a replica that cannot start holds up no row.
LOAD = Shard(0, ())
_SHARD_CHARACTERS = 1 << 20
_WAITING_A_REPLICA = 32  # Results that may wait for an earlier shard.


class Dealer:
    """Hands out shards, again if their replica dies, and puts the results in order."""

    def __init__(self, records: Iterable[Values], count: int, replicas: int) -> None:
        self._fresh = _cut_shards(records, count, replicas)
        self._again: list[Shard] = []
        self._waiting: dict[int, Filled] = {}  # By their first row.
        self._most_waiting = _WAITING_A_REPLICA * replicas
        self.rows_done = 0

    def next_shard(self) -> Shard | None:
        if self._again:
            return self._again.pop(0)
        return next(self._fresh, None) if len(self._waiting) < self._most_waiting else None

    def in_order(self, shard: Shard, filled: Filled) -> list[Filled]:
        """Take a shard's result, and return those whose turn has come."""
        if not shard.records:
            return [filled] if filled.failure else []
        self._waiting[shard.first], ready = filled, []
        while self.rows_done in self._waiting:
            ready.append(self._waiting.pop(self.rows_done))
            self.rows_done += len(ready[-1].rows)
        return ready

    def after_death(self, shard: Shard) -> Shard:
        """Take back a dead replica's shard, and return the first one for its successor."""
        shard = replace(shard, deaths=shard.deaths + 1)
        if not shard.records:
            return shard
        if shard.deaths == DEATHS:  # Try its rows one by one, to find the cause.
            rows = enumerate(shard.records, shard.first)
            self._again += [Shard(first, [record], DEATHS) for first, record in rows]
        else:
            self._again.append(shard)
        return LOAD


def _cut_shards(records: Iterable[Values], count: int, replicas: int) -> Iterator[Shard]:
    batch: list[Values] = []
    first = characters = 0
    for record in records:
        batch.append(record)
        characters += sum(map(len, record.values()))
        if len(batch) == _shard_rows(first, count, replicas) or characters >= _SHARD_CHARACTERS:
            yield Shard(first, batch)
            first, batch, characters = first + len(batch), [], 0


def _shard_rows(done: int, count: int, replicas: int) -> int:
    """Small at the start, so that rows come soon, and at the end, so that replicas end together."""
    left = count - done
    least = min(FIRST_ROWS, -(-count // replicas))
    size = min(least + done // replicas, left // (2 * replicas), MOST_ROWS)
    return min(max(size, least), left)
