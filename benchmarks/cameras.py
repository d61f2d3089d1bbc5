"""Three 480x640 cameras a request, to a model so small that the round trip is all transport."""

from collections.abc import Iterator

from . import field, models
from .contest import P50, Results, contest
from .harness import Figure
from .sides import Load


def run() -> Iterator[Results | Figure]:
    ours = field.motorpool(blocking=True)
    sides = [*ours, field.OPENPI, field.RLMESH, field.BARE_GRPC]
    yield (results := contest("three cameras", sides, Load(model=models.cameras()), P50))
    yield from results.compare(ours, [field.OPENPI], at_most=1 / 3)
