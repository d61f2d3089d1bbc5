"""One robot on Go1, which asks again as soon as it is answered."""

from collections.abc import Iterator

from . import field, models
from .contest import P50, P99, Results, contest
from .harness import Figure
from .running import Side
from .sides import Load

TRITON = Side("Triton", "triton", "triton", [{}, {"blocking": True}])


def run() -> Iterator[Results | Figure]:
    ours = _, tcp = field.motorpool(blocking=True)
    sides = [*ours, field.RLMESH, TRITON]
    yield (results := contest("one robot", sides, Load(model=models.go1()), P50))
    for metric in (P50, P99):
        yield from results.compare(ours, [field.RLMESH], metric=metric, at_most=0.75, judged=tcp)
