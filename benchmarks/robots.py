"""One-robot clients on Go1, each with its own connection, as fast as they are answered."""

from collections.abc import Iterator

from . import field, models
from .contest import SERVER_CPU, Results, contest
from .harness import Figure
from .running import Side
from .sides import Load

STOCK = Side("motorpool over TCP, stock grpcio clients", "ours", "stock", field.PROCESSES)


def run() -> Iterator[Results | Figure]:
    ours = _, tcp = field.motorpool(field.PROCESSES)
    peers = [field.RLMESH_FOR_MANY, field.TRITON_FOR_MANY]
    for clients in (32, 256):
        load = Load(model=models.go1(), clients=clients)
        results = contest(f"{clients} one-robot clients", [*ours, STOCK, *peers], load)
        yield results
        yield from results.compare(ours, peers, at_least=3, judged=tcp)
        yield from results.compare([STOCK], [field.TRITON_FOR_MANY], at_least=1.25)
        yield from results.compare(
            [STOCK], [field.TRITON_FOR_MANY], metric=SERVER_CPU, at_most=0.65
        )
