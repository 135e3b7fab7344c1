"""The figures of a run, as a table and beside their targets."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benchmarks.common.workloads import NAMES

_OVER_BASELINE = {"cold": 1.1, "long": 1.1, "decode": 1.1, "rate": 1, "fan": 1, "wide": 1}
_UNDER_PLAIN = {"cold": 1.1, "long": 1.1, "decode": 4, "fill": 3.5, "rate": 3.5, "fan": 5}


class Target(NamedTuple):
    what: str
    found: float | None
    limit: float
    at_most: bool

    @property
    def is_met(self) -> bool:
        if self.found is None:
            return False
        return self.found <= self.limit if self.at_most else self.found >= self.limit

    def __str__(self) -> str:
        found = "not measured" if self.found is None else f"{self.found:.2f}"
        return f"{self.what}: {found} (at {'most' if self.at_most else 'least'} {self.limit})"


def targets(figures: Mapping[str, Any]) -> Iterator[Target]:
    def ratio(one: str, other: str, limit: float, at_most: bool) -> Target:
        found = figures[one] / figures[other] if {one, other} <= figures.keys() else None
        return Target(f"{one} / {other}", found, limit, at_most)

    for name, limit in _OVER_BASELINE.items():
        yield ratio(f"ours {name}", f"baseline {name}", limit, True)
    for name, limit in _UNDER_PLAIN.items():
        yield ratio(f"plain {name}", f"ours {name}", limit, False)
    yield ratio("unshared wide", "ours wide", 5, False)
    yield ratio("ours decode", "int4 decode", 1.8, False)
    yield Target(
        "GB on the card beyond weights and memory", figures.get("card overhead"), 1.5, True
    )
    yield Target("host's growth in a load / weights", figures.get("host share"), 0.5, True)
    yield Target("seconds from the weights to a token", figures.get("first token"), 5, True)


def table(figures: Mapping[str, Any]) -> Iterator[str]:
    names = (*NAMES, "wide")
    yield f"| ms | {' | '.join(names)} |"
    yield "| --- " * (1 + len(names)) + "|"
    for who in ("ours", "baseline", "plain", "fallback", "int4", "unshared"):
        times = (figures.get(f"{who} {name}") for name in names)
        yield f"| {who} | {' | '.join('' if t is None else f'{t:.0f}' for t in times)} |"
    shares = []
    for name in names:
        ours, theirs = (figures.get(f"tokens {who} {name}", ()) for who in ("ours", "baseline"))
        same = [a == b for a, b in zip(ours, theirs, strict=False)]
        shares.append(f"{sum(same)} of {len(same)}" if same else "")
    yield f"| first tokens equal to the baseline's | {' | '.join(shares)} |"
