"""What the benchmarks share: interleaved trials, the server under test, and bare ONNX Runtime."""

import contextlib
import statistics
import threading
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort

from tests.support.processes import Server

TOKEN = "benchmark"


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    shown: str
    """A format for the value and its target."""
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def holds(self) -> bool:
        return (self.at_least or -float("inf")) <= self.value <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        bound, target = ("at least", self.at_least) if self.at_least else ("at most", self.at_most)
        verdict = ""
        if target is not None:
            verdict = (
                f" (target: {bound} {self.shown.format(target)}{', MISSED' * (not self.holds)})"
            )
        return f"{self.name}: {self.shown.format(self.value)}{verdict}\n    {self.detail}"


def interleaved(trials: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Takes turns, so that a change in the machine's speed falls on all alike."""
    results: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(repeats):
        for name, trial in trials.items():
            results[name].append(trial())
    return results


def share(
    name: str, ours: list[float], reference: list[float], unit: str, at_least: float | None
) -> Figure:
    """The median of each turn's ratio, with both sides' medians and ranges."""
    ratio = statistics.median(a / b for a, b in zip(ours, reference, strict=True))
    return Figure(
        name, ratio, "{:.0%}", f"{spread(ours)} against {spread(reference)} {unit}", at_least
    )


def spread(values: list[float]) -> str:
    """The median, and the range."""
    shown = "{:,.0f}" if max(values) >= 100 else "{:.3g}"
    return f"{shown} ({shown} to {shown})".format(
        statistics.median(values), min(values), max(values)
    )


@contextlib.contextmanager
def production_server(policy: object) -> Generator[Server]:
    """With its defaults, a token, and its metrics scraped every second."""
    with Server(policy, token=TOKEN) as server:
        done = threading.Event()

        def scrape() -> None:
            while not done.wait(1):
                server.scrape()

        scraper = threading.Thread(target=scrape)
        scraper.start()
        try:
            yield server
        finally:
            done.set()
            scraper.join()


def bare_session(path: Path, threads: int = 1) -> ort.InferenceSession:
    """A feed-forward model with its batch axis relabelled, as one would by hand."""
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return ort.InferenceSession(model.SerializeToString(), options)
