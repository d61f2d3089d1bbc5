"""The most Go1 robots that are served at 50 Hz with a p99 under 10 ms, their phases spread."""

import dataclasses
import math
from collections.abc import Iterator

from . import field, models
from .contest import P99, Entry, Metric, Results, contest
from .harness import Figure
from .running import SideError, Turn
from .sides import Load

PERIOD_S, MAX_P99_S = 0.02, 0.01
ROBOTS = Metric("robots", lambda turn: turn.clients)
_PRECISION = 1.1


def most_robots(entry: Entry) -> Turn:
    """Brackets the count, starting from the last turn's, and then halves the bracket."""
    count, stride = (
        (entry.turns[-1].clients, _PRECISION) if entry.turns else (entry.load.clients, 2)
    )
    held: Turn | None = None
    too_many = models.LANES + 1
    while held is None or too_many > math.ceil(held.clients * _PRECISION):
        if count == 0:
            raise SideError(f"even one robot's p99 is over {MAX_P99_S * 1000:.0f} ms")
        turn = entry.run(dataclasses.replace(entry.load, clients=count))
        if turn.p99_s < MAX_P99_S:
            held = turn
        else:
            too_many = count
        if held is None:
            count = math.floor(count / stride)
        else:
            count = math.ceil(min(held.clients * stride, math.sqrt(held.clients * too_many)))
        stride = min(2, stride**2)
    return held


def run() -> Iterator[Results | Figure]:
    ours = _, tcp = field.motorpool(field.PROCESSES)
    peers = [field.RLMESH_FOR_MANY, field.TRITON_FOR_MANY]
    results = contest(
        "robots at 50 Hz",
        [*ours, *peers],
        Load(model=models.go1(), clients=48, period_s=PERIOD_S, duration_s=1.2),
        ROBOTS,
        turns=3,
        audition=P99,
        take_turn=most_robots,
    )
    yield results
    yield from results.compare(ours, peers, at_least=2.5, judged=tcp)
