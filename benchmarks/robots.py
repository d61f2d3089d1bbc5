"""One-robot clients, each with its own connection, as fast as they are answered.

They run Go1, but for two sides whose policies have state, and whose episodes end and restart.
"""

import dataclasses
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
    with_state = {
        "G1 LSTM": models.g1_lstm_episodes(),
        "Isaac Lab G1": models.isaaclab_g1_episodes(),
    }
    for clients in (32, models.ROBOTS):
        load = Load(model=models.go1(), clients=clients)
        stateful = [
            dataclasses.replace(
                tcp,
                name=f"{tcp.name}, {name}",
                load=dataclasses.replace(load, model=model, episode_steps=models.EPISODE_STEPS),
            )
            for name, model in with_state.items()
        ]
        sides = [*ours, *stateful, STOCK, *peers]
        yield (results := contest(f"{clients} one-robot clients", sides, load))
        yield from results.compare(ours, peers, at_least=3, judged=tcp)
        yield from results.compare(stateful, [tcp], at_least=0.6)
        yield from results.compare([STOCK], [field.TRITON_FOR_MANY], at_least=1.25)
        yield from results.compare(
            [STOCK], [field.TRITON_FOR_MANY], metric=SERVER_CPU, at_most=0.65
        )
