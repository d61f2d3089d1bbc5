"""Go1 on CUDA, against one `run` call a request and against bare batched ONNX Runtime there.

With MOTORPOOL_TEST_DEVICE=cpu the same runs on the CPU, which shows only that it works.
"""

import os
from collections.abc import Iterator

from . import models
from .contest import Results, contest
from .harness import Figure
from .running import Side
from .sides import Load

DEVICE = os.environ.get("MOTORPOOL_TEST_DEVICE", "cuda")
OPTIONS = ("", "+pinned", "+graphs", "+overlap", "+pinned+graphs+overlap")


def run() -> Iterator[Results | Figure]:
    ours = [
        Side(f"motorpool, {DEVICE}{o}", "ours", "ours", [{"device": DEVICE + o}]) for o in OPTIONS
    ]
    each = Side(
        "a run for each request", "bare_grpc", "bare_grpc", [{"device": DEVICE, "alone": True}]
    )
    yield (
        results := contest(
            "256 one-robot clients", [*ours, each], Load(model=models.go1(), clients=256)
        )
    )
    yield from results.compare(ours, [each], at_least=10)

    limit = Side("bare batched ONNX Runtime", None, "in_process", [{"device": DEVICE}])
    load = Load(model=models.go1(), lanes=models.LANES)
    yield (results := contest(f"{models.LANES:,} lanes", [*ours, limit], load))
    yield from results.compare(ours, [limit], at_least=0.8)
