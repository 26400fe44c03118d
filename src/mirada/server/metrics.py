"""What Prometheus can scrape. Labels hold only routes, statuses and served names, never a client's words."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mirada.engine.jobs import Generating
from mirada.server.served import Models

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
HUNG_UP = 499  # as nginx counts a client that left


class Metrics(Collector):
    def __init__(self, models: Models) -> None:
        self._models, self.registry = models, CollectorRegistry()
        self._requests = Counter("mirada_requests", "Requests that have ended", ["route", "status"], registry=None)
        self._seconds = Histogram(
            "mirada_request_seconds", "From a request to its end", ["route"], registry=None, buckets=SECONDS
        )
        self._first = Histogram(
            "mirada_first_token_seconds", "From a request to its first token", ["model"], registry=None, buckets=SECONDS
        )
        for collector in (self._requests, self._seconds, self._first, ProcessCollector(registry=None), self):
            self.registry.register(collector)

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "mirada_tokens", "Of prompts, cached among those, generated", labels=["model", "kind"]
        )
        steps = CounterMetricFamily("mirada_steps", "Decoding steps and encoder batches", labels=["model"])
        prompts = GaugeMetricFamily("mirada_prompts", "Running, or waiting for their turn", labels=["model", "state"])
        cache = GaugeMetricFamily("mirada_cache_tokens", "In the key-value cache, with kept prefixes", labels=["model"])
        for name, served in self._models.served.items():
            scheduler = served.scheduler
            for kind, count in scheduler.tokens.items():
                tokens.add_metric([name, kind], count)
            steps.add_metric([name], scheduler.steps)
            jobs = [job for job in list(scheduler.jobs) if isinstance(job, Generating)]
            prompts.add_metric([name, "running"], sum(len(job.running) for job in jobs))
            prompts.add_metric([name, "waiting"], sum(len(job.waiting) for job in jobs))
            cache.add_metric([name], scheduler.runner.slots_in_use)
        yield from (tokens, steps, prompts, cache)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            began, status = time.monotonic(), HUNG_UP

            async def noting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, noting)
            except Exception:
                status = 500
                raise
            finally:
                if scope["type"] == "http":
                    self._note(scope, HUNG_UP if scope.get("abandoned") else status, began)

        return measured

    def _note(self, scope: Scope, status: int, began: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(time.monotonic() - began)
        if (client := scope.get("engine_client")) and client.context.first_token_at:
            self._first.labels(client.name).observe(client.context.first_token_at - began)
