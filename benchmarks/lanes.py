"""One client with thousands of rows a request, on files whose batch is fixed at 1.

A peer gets the file as it was released, and loops over the rows. The limit gets it rebatched.
"""

import dataclasses
import functools
import time
from collections.abc import Iterator

import numpy as np

from motorpool.core.host.machine import usable_cpus
from motorpool.driver import connect

from . import field, models
from .answers import check_close
from .contest import Results, contest
from .harness import Figure, interleaved, production_server, share
from .running import Side
from .sides import TOKEN, Load

CPUS = usable_cpus()
LIMIT = Side(
    f"bare ONNX Runtime on {CPUS} threads",
    None,
    "in_process",
    [{"threads": CPUS}, {"intra_op": CPUS}],
)
BARE_TCP = Side("the same behind a bare socket", "bare_tcp", "bare_tcp", LIMIT.settings)
_THREADS = [{}, {"threads": CPUS}]
PEERS = [
    Side("RLMesh", "rlmesh", "rlmesh", _THREADS),
    Side("Triton", "triton", "triton", [*_THREADS, {"shards": CPUS}]),
    Side("openpi", "openpi", "openpi", [{"uvloop": True} | way for way in _THREADS]),
    Side("vla-eval", "vla_eval", "vla_eval", [{"inline": True} | way for way in _THREADS]),
]


def run() -> Iterator[Results | Figure]:
    with production_server(models.go1().released) as server:
        time.sleep(1)
        idle_mb = server.memory_mb()
    yield Figure("idle server holding Go1", idle_mb, "{:.0f} MB", "resident", at_most=200)

    ours = default, tcp = field.motorpool(blocking=True)
    load = Load(model=models.go1(), lanes=1024)
    yield (results := contest("1,024 lanes on Go1", [*ours, LIMIT], load))
    yield from results.compare(ours, [LIMIT], at_least=0.7, judged=default)

    yield from _without_a_batch_axis()

    for name, model, of_limit in (("Go1", models.go1(), 0.9), ("G1 LSTM", models.g1_lstm(), 0.65)):
        load = Load(model=model, lanes=models.LANES, duration_s=0.6)
        as_released = dataclasses.replace(load, model=models.as_released(model))
        peers = [dataclasses.replace(peer, load=as_released) for peer in PEERS]
        yield (
            results := contest(
                f"{models.LANES:,} lanes on {name}", [*ours, LIMIT, BARE_TCP, *peers], load
            )
        )
        yield from results.compare(ours, peers, at_least=4)
        yield from results.compare(ours, [LIMIT], at_least=of_limit, judged=tcp)
        yield from results.compare([BARE_TCP], [LIMIT])


def _without_a_batch_axis() -> Iterator[Figure]:
    seen = np.random.default_rng(0).standard_normal((1024, 48), np.float32)

    def rate(address: str, alias: str) -> float:
        with connect(address, model=alias, token=TOKEN) as policy, policy.lanes(len(seen)) as lanes:
            answers.append(lanes.act(seen))
            start = time.perf_counter()
            for _ in range(200):
                lanes.act(seen)
            return 200 * len(seen) / (time.perf_counter() - start)

    answers: list[np.ndarray] = []
    with production_server(
        f"bare={models.go1_on_a_vector()}", f"go1={models.go1().released}"
    ) as server:
        rates = interleaved(
            {a: functools.partial(rate, server.address, a) for a in ("bare", "go1")}, 5
        )
    check_close(*answers[:2], "Go1 with no batch axis")
    yield share("1,024 lanes on Go1 with no batch axis, of Go1", *rates.values(), "rows/s", 0.7)
