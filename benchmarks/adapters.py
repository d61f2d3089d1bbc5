"""What the Isaac Lab G1 bundle's adapters cost beside its forward pass, at 1,024 rows."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from motorpool.driver import connect
from tests.support import released

from .harness import TOKEN, Figure, production_server


def run() -> Iterator[Figure]:
    rng, timings = np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        production_server(released.isaaclab_g1_bundle(Path(folder))) as server,
        connect(server.address, token=TOKEN) as policy,
        policy.lanes(1024) as lanes,
    ):
        seen = {
            key: rng.normal(size=(1024, *s.shape)) for key, s in policy.spec.observations.items()
        }
        for _ in range(200):
            lanes.act(seen)
            lanes.restart(rng.random(1024) < 0.01)
            timings.append(lanes.last_reply.timing)
    adapt_s = statistics.median(timing.adapt_s for timing in timings)
    forward_s = statistics.median(timing.forward_s for timing in timings)
    detail = f"{adapt_s * 1000:.1f} against {forward_s * 1000:.1f} ms"
    yield Figure(
        "G1 adapters, of the forward pass", adapt_s / forward_s, "{:.0%}", detail, at_most=1
    )
