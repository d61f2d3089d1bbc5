"""The sides that several rows share."""

from typing import Any

from .running import Side

OPENPI = Side("openpi", "openpi", "openpi", [{}, {"uvloop": True}])
RLMESH = Side("RLMesh", "rlmesh", "rlmesh")

RLMESH_FOR_MANY = Side("RLMesh", "rlmesh", "rlmesh", [{}, {"processes": 2}])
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


def motorpool(**settings: Any) -> tuple[Side, Side]:
    """With its default transport, and with the one that a client on another machine gets."""
    return (
        Side("motorpool (default, Unix socket)", "ours", "ours", [settings]),
        Side("motorpool over TCP", "ours", "ours", [settings | {"transport": "grpc"}]),
    )
