"""motorpool's openpi and vla-eval fronts against those projects' servers, with the same clients."""

from collections.abc import Iterator
from typing import Any

from . import models
from .contest import OPTIONS, P50, RATE, Metric, Results, contest
from .harness import Figure
from .running import Side
from .sides import Load

CLIENTS = 32
NAMES = {"openpi": "openpi", "vla_eval": "vla-eval"}
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "openpi": [{}, {"uvloop": True}],
    "vla_eval": [
        {},
        {"inline": True},
        {"batch": 32, "wait_s": 0},
        {"batch": 32, "wait_s": 0.002},
        {"batch": 16, "wait_s": 0.002},
    ],
}


def against_own_server(
    wire: str, *, stock: bool, clients: int = CLIENTS, metric: Metric = RATE, **target: float
) -> Iterator[Results | Figure]:
    client, name = wire if stock else "light", NAMES[wire]
    # openpi's client blocks, and 32 of its threads in one process spend their time on the GIL.
    counts = (1, 4, 8) if client == "openpi" and clients > 1 else (1,)
    ways = [{"wire": wire, "processes": count} for count in counts]
    ours = Side("motorpool", "ours", client, ways)
    theirs = Side(f"{name}'s server", wire, client, [w | s for w in ways for s in SETTINGS[wire]])
    title = f"{clients} {'stock' if stock else 'light'} {name} client{'s' * (clients > 1)}"
    load = Load(model=models.go1(), clients=clients)
    yield (results := contest(title, [ours, theirs], load, metric, turns=5 if target else 3))
    yield from results.compare([ours], [theirs], **target)


def run() -> Iterator[Results | Figure]:
    yield from against_own_server("openpi", stock=False, at_least=1.5)
    yield from against_own_server("vla_eval", stock=False, at_least=4)
    if OPTIONS.peers:
        yield from against_own_server("openpi", stock=True, clients=1, metric=P50, at_most=1)
        yield from against_own_server("openpi", stock=True)
        yield from against_own_server("vla_eval", stock=True)
