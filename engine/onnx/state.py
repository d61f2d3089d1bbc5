"""Recurrent state in arrays, for a model on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.episodes import grown
from ...core.replies import non_finite_rows
from ...core.specs import Array
from .graph import Port


class HostPools:
    def __init__(self, ports: Sequence[Port]) -> None:
        self._pools = {port: np.zeros((2, *port.row_shape), port.dtype) for port in ports}

    def reserve(self, capacity: int) -> None:
        for port, pool in self._pools.items():
            if capacity > len(pool):
                self._pools[port] = grown(pool, capacity)

    def read(self, banks: Array) -> dict[str, Any]:
        return {
            port.name: port.from_rows(pool.take(banks, 0)) for port, pool in self._pools.items()
        }

    def write(self, banks: Array, state: Mapping[str, Any]) -> Array:
        rows = {p.name: state[p.name].reshape(len(banks), *p.row_shape) for p in self._pools}
        for port, pool in self._pools.items():
            pool[banks] = rows[port.name]
        broken = non_finite_rows(rows)
        return np.zeros(len(banks), bool) if broken is None else broken
