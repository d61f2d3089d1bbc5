"""One client with 1,024 rows a request on Go1, against bare batched ONNX Runtime."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from motorpool.core.machine import usable_cpus
from motorpool.driver import connect
from tests.support import released

from .harness import TOKEN, Figure, bare_session, interleaved, production_server, share

POLICY = released.model("playground_go1")
ROWS = 1024


def rows_per_s(call: Callable[[], object]) -> float:
    for _ in range(20):
        call()
    start, calls = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - start) < 0.7:
        call()
        calls += 1
    time.sleep(0.1)  # ONNX Runtime's threads spin for a while after their last run.
    return calls * ROWS / elapsed_s


def run() -> Iterator[Figure]:
    threads = usable_cpus()
    observations = np.random.default_rng(0).normal(size=(ROWS, 48)).astype(np.float32)
    single, threaded, pool = (
        bare_session(POLICY),
        bare_session(POLICY, threads),
        ThreadPoolExecutor(threads),
    )
    shares = [{"obs": rows} for rows in np.array_split(observations, threads)]

    with production_server(POLICY) as server:
        time.sleep(1)
        yield Figure(
            "idle server holding Go1", server.memory_mb(), "{:.0f} MB", "resident", at_most=200
        )
        with (
            connect(server.address, token=TOKEN) as policy,
            connect(server.address, token=TOKEN, transport="grpc") as over_grpc,
        ):
            lanes, grpc_lanes = policy.lanes(ROWS), over_grpc.lanes(ROWS)
            (expected,) = single.run(None, {"obs": observations})
            np.testing.assert_array_equal(lanes.act(observations), expected)
            calls = {
                "served": lambda: lanes.act(observations),
                "grpc": lambda: grpc_lanes.act(observations),
                "intra-op": lambda: threaded.run(None, {"obs": observations}),
                "split": lambda: list(pool.map(lambda rows: single.run(None, rows), shares)),
            }
            rates = interleaved(
                {name: lambda c=call: rows_per_s(c) for name, call in calls.items()}, 7
            )
    best = max(("intra-op", "split"), key=lambda name: np.median(rates[name]))
    name = f"1,024 rows a request, of bare ONNX Runtime on {threads} threads ({best})"
    yield share(name, rates["served"], rates[best], "rows/s", 0.70)
    yield share("1,024 rows a request over gRPC alone", rates["grpc"], rates[best], "rows/s", None)
