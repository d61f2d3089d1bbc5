"""Go1, served from a GPU, against one `run` call a request and bare batched ONNX Runtime there.

MOTORPOOL_TEST_DEVICE is cuda or webgpu.
"""

import os
from collections.abc import Iterator

from motorpool.engine.onnx.choosing import choose_device

from . import models
from .contest import Results, contest
from .harness import Figure
from .running import Side
from .sides import Load

DEVICE = os.environ.get("MOTORPOOL_TEST_DEVICE", "cuda")
OPTIONS = {
    "cuda": ("", "+pinned", "+graphs", "+overlap", "+pinned+graphs+overlap"),
    "webgpu": ("", "+graphs", "+overlap", "+graphs+overlap"),
}[DEVICE]


def is_rehearsal() -> bool:
    """A software adapter only shows that the benchmarks run. It gets few rows, and no targets."""
    return choose_device(DEVICE).is_software


def run() -> Iterator[Results | Figure]:
    where, real = choose_device(DEVICE), not is_rehearsal()
    ours = [
        Side(f"motorpool, {DEVICE}{o}", "ours", "ours", [{"device": DEVICE + o}]) for o in OPTIONS
    ]
    each = Side("a run for each request", "unbatched", "unbatched", [{"device": DEVICE}])
    load = Load(model=models.go1(), clients=256 if real else 4)
    title = f"{load.clients} one-robot clients, on {where}"
    yield (results := contest(title, [*ours, each], load, turns=3))
    yield from results.compare(ours, [each], at_least=10 if real else None)

    limit = Side("bare batched ONNX Runtime", None, "in_process", [{"device": DEVICE}])
    load = Load(model=models.go1(), lanes=models.LANES if real else 16)
    yield (results := contest(f"{load.lanes:,} lanes, on {where}", [*ours, limit], load, turns=3))
    yield from results.compare(ours, [limit], at_least=0.8 if real else None)
