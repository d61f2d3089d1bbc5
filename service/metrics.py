"""Prometheus metrics. Label values come from fixed sets or the operator, never from clients."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..core.errors import ErrorKind

OK, CANCELLED = "ok", "cancelled"
OUTCOMES = (OK, CANCELLED, *(kind.name.lower() for kind in ErrorKind))

_SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_ROWS = tuple(2**power for power in range(14))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._models: dict[str, ModelMetrics] = {}
        self.requests = self._counter("requests", "Predict requests received")
        self.responses = self._counter("responses", "Predict requests ended", "outcome")
        self.rows = self._counter("rows", "Rows answered, or failed one by one", "outcome")
        self.request_s = self._histogram("request_seconds", "From receipt to reply", _SECONDS)
        self.adapt_s = self._histogram("adapt_seconds", "Adapters, for a batch", _SECONDS)
        self.forward_s = self._histogram("forward_seconds", "One forward pass", _SECONDS)
        self.batch_rows = self._histogram("batch_rows", "Rows in a batch", _ROWS)

    def model(self, alias: str) -> "ModelMetrics":
        """The empty alias is for requests that were refused before a model was found."""
        if alias not in self._models:
            self._models[alias] = ModelMetrics(self, alias)
        return self._models[alias]

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"motorpool_{name}", text, registry=self.registry).set_function(read)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"motorpool_{name}", text, ["model", *labels], registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"motorpool_{name}", text, ["model"], registry=self.registry, buckets=buckets
        )


class ModelMetrics:
    """One alias's series, looked up once rather than for each request."""

    def __init__(self, metrics: Metrics, alias: str) -> None:
        self.requests = metrics.requests.labels(alias)
        self.responses = {outcome: metrics.responses.labels(alias, outcome) for outcome in OUTCOMES}
        self.rows = {outcome: metrics.rows.labels(alias, outcome) for outcome in OUTCOMES}
        self.request_s = metrics.request_s.labels(alias)
        self.adapt_s = metrics.adapt_s.labels(alias)
        self.forward_s = metrics.forward_s.labels(alias)
        self.batch_rows = metrics.batch_rows.labels(alias)
