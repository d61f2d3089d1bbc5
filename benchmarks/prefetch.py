"""How much waiting prefetch removes, for a model of 20 ms a call and a robot at 50 Hz."""

import time
from collections.abc import Iterator

import numpy as np

from motorpool.driver import connect

from .harness import TOKEN, Figure, production_server

HORIZON, LEAD, STEPS, PERIOD_S = 8, 2, 1000, 0.02


def act_times(address: str, lead: int) -> np.ndarray:
    times = []
    with (
        connect(address, token=TOKEN, horizon=HORIZON, prefetch=lead) as policy,
        policy.episode() as episode,
    ):
        for _ in range(STEPS):
            start = time.perf_counter()
            episode.act(np.zeros(4))
            times.append(time.perf_counter() - start)
            time.sleep(PERIOD_S)
    return np.array(times)


def run() -> Iterator[Figure]:
    with production_server("tests.support.toys:slow_chunks") as server:
        plain, ahead = (act_times(server.address, lead) for lead in (0, LEAD))
    # Waiting is all the time in `act`, the first chunk's too, beyond that of replaying a frame.
    replay_s = np.median(plain)
    before_s, after_s = ((times - replay_s).clip(min=0).sum() for times in (plain, ahead))
    detail = (
        f"{after_s * 1000:.0f} against {before_s * 1000:.0f} ms in {STEPS} steps, "
        f"beyond {replay_s * 1e6:.0f} µs a step for replaying"
    )
    yield Figure(
        "waiting removed by prefetch", 1 - after_s / before_s, "{:.1%}", detail, at_least=0.95
    )
