"""The sides that several rows share."""

from collections.abc import Sequence
from typing import Any

from .running import Side

OPENPI = Side("openpi", "openpi", "openpi", [{}, {"uvloop": True}])
RLMESH = Side("RLMesh", "rlmesh", "rlmesh")

PROCESSES = ({}, {"processes": 2})
"""Many clients may be in one process or two."""
RLMESH_FOR_MANY = Side("RLMesh", "rlmesh", "rlmesh", PROCESSES)
TRITON_FOR_MANY = Side(
    "Triton",
    "triton",
    "triton",
    [
        {},
        {"delay_us": 0},
        {"delay_us": 500},
        {"delay_us": 2000},
        {"delay_us": 0, "instances": 2},
        {"delay_us": 0, "processes": 2},
        {"delay_us": 500, "processes": 2},
    ],
)


def released(**settings: Any) -> tuple[Side, Side]:
    """Version 0.1.0, with its own client and server, on the same two transports."""
    default, tcp = (
        Side(side.name.replace("motorpool", "0.1.0"), "released", "released", side.settings)
        for side in motorpool(**settings)
    )
    return default, tcp


def motorpool(choices: Sequence[dict[str, Any]] = ({},), **settings: Any) -> tuple[Side, Side]:
    """With its default transport, and with the one that a client on another machine gets."""
    ways = [settings | choice for choice in choices]
    return (
        Side("motorpool (default, Unix socket)", "ours", "ours", ways),
        Side("motorpool over TCP", "ours", "ours", [way | {"transport": "grpc"} for way in ways]),
    )
