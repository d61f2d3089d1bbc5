"""One-robot clients on Go1, each with its own connection, as fast as they are answered."""

from collections.abc import Iterator

from . import field, models
from .contest import Results, contest
from .harness import Figure
from .sides import Load


def run() -> Iterator[Results | Figure]:
    ours = _, tcp = field.motorpool()
    peers = [field.RLMESH_FOR_MANY, field.TRITON_FOR_MANY]
    for clients in (32, 256):
        load = Load(model=models.go1(), clients=clients)
        results = contest(f"{clients} one-robot clients", [*ours, *peers], load)
        yield results
        yield from results.compare(ours, peers, at_least=3, judged=tcp)
