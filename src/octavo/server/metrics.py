"""The server's Prometheus metrics."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "octavo_requests", "Requests answered; 499 is a client that left", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "octavo_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=registry
        )
        self.open_requests = Gauge("octavo_open_requests", "Requests accepted and not answered", registry=registry)
        self.queued_items = Gauge("octavo_queued_items", "The items of those requests", registry=registry)
        self.items = Counter("octavo_items", "Items computed", ["model"], registry=registry)
        self.new_tokens = Counter("octavo_generated_tokens", "Tokens generated", ["model"], registry=registry)
        self.cache_bytes = Gauge(
            "octavo_kv_cache_bytes", "The KV cache that open requests hold", ["model"], registry=registry
        )
        self.batch_tokens = Histogram(
            "octavo_batch_tokens",
            "Tokens in a batch",
            ["model"],
            buckets=[4**n for n in range(2, 8)],
            registry=registry,
        )
