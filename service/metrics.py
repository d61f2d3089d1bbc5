"""Prometheus metrics. Label values come from fixed sets or the operator, never from clients.

Only the event loop counts, so the counts are plain numbers, and become metrics when scraped. The
library's own counters take locks, which cost a tenth of a small request.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..core.errors import ErrorKind, MotorpoolError, kind_of
from ..core.rows import Usage

OK, CANCELLED = "ok", "cancelled"
OUTCOMES = (OK, CANCELLED, *(kind.name.lower() for kind in ErrorKind))

_SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_ROWS = tuple(2**power for power in range(14))
_COUNTERS = {
    "responses": ("outcome", "Requests that have ended"),
    "rows": ("outcome", "Rows of answered requests"),
    "tokens": ("kind", "Tokens on the KV core; the cached are among the input"),
    "tokenizer_lookups": ("result", "Long prompts that met the tokenizer cache"),
}
_HISTOGRAMS = {
    "request_seconds": "From a request's receipt to its reply",
    "adapt_seconds": "The adapters' time for one batch",
    "forward_seconds": "One forward pass",
    "batch_rows": "Rows in one batch",
}


def outcome_of(error: MotorpoolError) -> str:
    return kind_of(error).name.lower()


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class ModelMetrics:
    def __init__(self) -> None:
        self.requests = 0
        self.responses = dict.fromkeys(OUTCOMES, 0)
        self.rows = dict.fromkeys(OUTCOMES, 0)
        self.tokens = dict.fromkeys(("input", "cached", "output"), 0)
        self.tokenizer_lookups: dict[str, int] = dict.fromkeys(("hit", "miss"), 0)
        self.request_seconds = Histogram(_SECONDS)
        self.adapt_seconds = Histogram(_SECONDS)
        self.forward_seconds = Histogram(_SECONDS)
        self.batch_rows = Histogram(_ROWS)
        self._lock = threading.Lock()

    def count_response(self, outcome: str, elapsed_s: float) -> None:
        self.responses[outcome] += 1
        self.request_seconds.observe(elapsed_s)

    def count_tokens(self, usage: Usage) -> None:
        for kind in self.tokens:
            self.tokens[kind] += getattr(usage, f"{kind}_tokens")

    def count_lookup(self, result: str) -> None:
        """Unlike the other counts, from any thread."""
        with self._lock:
            self.tokenizer_lookups[result] += 1


class Metrics(Collector):
    def __init__(self) -> None:
        self._models: dict[str, ModelMetrics] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def model(self, alias: str) -> ModelMetrics:
        """The empty alias is for requests that were refused before a model was found."""
        return self._models.get(alias) or self._models.setdefault(alias, ModelMetrics())

    def totals(self) -> tuple[int, int]:
        """How many requests have come, and how many have ended."""
        models = self._models.values()
        return sum(m.requests for m in models), sum(sum(m.responses.values()) for m in models)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"motorpool_{name}", text, registry=self.registry).set_function(read)

    def collect(self) -> Iterator[Metric]:
        models = sorted(self._models.items())
        requests = CounterMetricFamily("motorpool_requests", "Requests received", labels=["model"])
        for alias, model in models:
            requests.add_metric([alias], model.requests)
        yield requests
        for name, (label, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"motorpool_{name}", text, labels=["model", label])
            for alias, model in models:
                for value, count in getattr(model, name).items():
                    counter.add_metric([alias, value], count)
            yield counter
        for name, text in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"motorpool_{name}", text, labels=["model"])
            for alias, model in models:
                histogram: Histogram = getattr(model, name)
                family.add_metric([alias], histogram.buckets(), histogram.total)
            yield family
