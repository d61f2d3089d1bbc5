"""What the benchmarks share: interleaved trials, figures, and the server under test."""

import contextlib
import ctypes
import signal
import statistics
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

from tests.support.processes import MOTORPOOL, Server

from .sides import TOKEN

_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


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


def end_with_parent() -> None:
    """A `preexec_fn`: on Linux, the child stops when the benchmark does, however that ends."""
    if _PRCTL is not None:
        _PRCTL(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


@contextlib.contextmanager
def production_server(
    policy: object, *options: str, program: Sequence[object] = MOTORPOOL
) -> Generator[Server]:
    """With its defaults, a token, and its metrics scraped every second."""
    with Server(
        policy, *options, token=TOKEN, program=program, preexec_fn=end_with_parent
    ) as server:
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
