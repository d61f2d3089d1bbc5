"""What keeping results costs: memory over a long run, and time in a HalfCheetah rollout."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from motorpool.driver.rollout import Settings, evaluate
from motorpool.driver.rollout.scorebook import Ledger
from motorpool.engine import load_policy
from tests.support.processes import start

from .harness import Figure
from .rollouts import LANES, POLICY, WORKERS


def peak_mb(episodes: int) -> float:
    """The sum of the peaks of the driver and its workers."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as out:
        command = (
            "rollout",
            "CartPole-v1",
            "--policy",
            "mock",
            "--episodes",
            episodes,
            "--out",
            out,
        )
        with start(*command) as driver:
            root = psutil.Process(driver.pid)
            while driver.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for process in (root, *root.children()):
                        peaks[process.pid] = max(
                            peaks.get(process.pid, 0), process.memory_info().rss
                        )
                time.sleep(0.02)
        if driver.returncode:
            raise AssertionError("the rollout failed")
    return sum(peaks.values()) / 1e6


def writing_share() -> Figure:
    """Timed directly, since a difference of two runs would drown in their noise."""
    spent = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return call

    methods = {
        name: timed(getattr(Ledger, name)) for name in ("__init__", "check", "add", "finish")
    }
    with tempfile.TemporaryDirectory() as out, mock.patch.multiple(Ledger, **methods):
        settings = Settings(episodes=2 * LANES, lanes=LANES, workers=WORKERS, out=Path(out))
        summary = evaluate("HalfCheetah-v5", functools.partial(load_policy, POLICY), settings)
    stepping_s = summary["time"]["elapsed_s"]
    detail = (
        f"{spent[0] * 1000:.0f} ms, the report included, against {stepping_s:.1f} s of stepping"
    )
    return Figure(
        "writing results, of a rollout", spent[0] / stepping_s, "{:.1%}", detail, at_most=0.03
    )


def run() -> Iterator[Figure]:
    short, long = peak_mb(10_000), peak_mb(100_000)
    name = "driver memory at 100,000 episodes, of that at 10,000"
    yield Figure(name, long / short, "{:.0%}", f"{long:.0f} against {short:.0f} MB", at_most=1.10)
    yield writing_share()
