"""Prometheus metrics. They hold no text."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgrove import Engine, frontend
from kvgrove.server.tenant import Tenant

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics(Collector):
    """The totals over all tenants."""

    def __init__(self, engine: Engine, queued: Callable[[], int]) -> None:
        self._engine, self._queued = engine, queued
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.requests = Counter(
            "kvgrove_requests", "HTTP requests.", ["route", "status"], registry=self._registry
        )
        self.first_token = Histogram(
            "kvgrove_time_to_first_token_seconds",
            "From a request's arrival to the first token of each of its sequences.",
            buckets=_SECONDS,
            registry=self._registry,
        )

    def render(self) -> bytes:
        """The metrics as text. It waits for the engine's lock."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, counters = self._engine.stats(), frontend.counters(self._engine)
        hits = CounterMetricFamily(
            "kvgrove_cached_tokens", "Prompt tokens that were not computed.", labels=["tier"]
        )
        hits.add_metric(["memory"], counters.memory_hits)
        hits.add_metric(["disk"], counters.disk_hits)
        hits.add_metric(["shared"], counters.shared_hits)
        yield hits
        failures = CounterMetricFamily(
            "kvgrove_tier_failures",
            "Calls to a tier that failed or were late, and damaged blocks.",
            labels=["tier", "cause"],
        )
        for labels, count in counters.tier_failures.items():
            failures.add_metric(labels, count)
        yield failures
        for name, meaning, total in (
            ("computed_tokens", "Tokens run through the model.", stats.computed_tokens),
            ("evicted_tokens", "Tokens dropped from memory to make room.", stats.evicted_tokens),
        ):
            yield CounterMetricFamily(f"kvgrove_{name}", meaning, total)
        for name, meaning, level in (
            ("memory_used_bytes", "KV state in memory.", stats.memory_used),
            ("memory_limit_bytes", "Most KV state in memory.", stats.memory_limit),
            ("queue_sequences", "Places taken in the server's queue.", self._queued()),
            ("running_sequences", "Sequences in the engine's batch.", counters.running),
            ("waiting_sequences", "Sequences waiting to join the batch.", counters.waiting),
        ):
            yield GaugeMetricFamily(f"kvgrove_{name}", meaning, level)


def tenant_metrics(tenant: Tenant) -> bytes:
    """What one of several tenants may read. The totals would give away the others' prompts."""
    registry = CollectorRegistry()
    for name, meaning, total in (
        ("prompt_tokens", "This key's prompt tokens.", tenant.prompt_tokens),
        ("cached_tokens", "Those of them that were not computed.", tenant.cached_tokens),
    ):
        Counter(f"kvgrove_tenant_{name}", meaning, registry=registry).inc(total)
    return b"# The server's totals need its --token.\n" + generate_latest(registry)
