"""What is measured: one module for each server and its client, run in that side's environment.

A module has some of these, and each takes a `Job`:

- `serve`, which listens at the job's address until the process is ended.
- `connect` and `connect_async`, context managers that give one client's `act`.
- `episodes`, for loads with `episode_steps`. It is as `connect_async`, but gives a function that
  ends the client's episode, if it has one, and returns the `act` of a new one.
- `rollout`, where the side has a loop of its own for running envs.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

TOKEN = "benchmark"
CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)
"""For grpcio's clients. Without the first, a process's channels would share one connection."""

Observation = np.ndarray | dict[str, np.ndarray]
Act = Callable[[Observation], Any]
AsyncAct = Callable[[Observation], Awaitable[Any]]


@dataclass(frozen=True, kw_only=True)
class Model:
    released: str
    """The file as it was published, or a bundle's folder."""
    given: str
    """The file for servers other than motorpool's."""
    answers: str | None = None
    """An .npz of observations, and of the actions that each lane gets alone."""


@dataclass(frozen=True, kw_only=True)
class Load:
    model: Model
    clients: int = 1
    lanes: int | None = None
    """Rows in each client's requests. With None, a client is one robot and has no such axis."""
    period_s: float | None = None
    """Between a client's ticks. With None, it asks again as soon as it is answered."""
    episode_steps: int | None = None
    """Each robot begins a new episode this often, at its own phase. With None, it never does."""
    env: str | None = None
    """Observations come from one episode of this env in each lane, not from the model's answers."""
    warm_up_s: float = 0.2
    duration_s: float = 0.8


@dataclass(frozen=True, kw_only=True)
class Job:
    load: Load
    settings: dict[str, Any]
    address: str
    """HOST:PORT. Empty where there is no server."""
    scratch: str
    process: int = 0
    """Which of the load's processes this is."""

    @property
    def processes(self) -> int:
        return self.settings.get("processes", 1)

    @property
    def own_clients(self) -> range:
        return range(self.process, self.load.clients, self.processes)

    def seeds(self, client: int) -> range:
        lanes = self.load.lanes or 1
        return range(client * lanes, (client + 1) * lanes)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one process of a load did. Times are on the monotonic clock, which processes share."""

    rows: int
    start: float
    end: float
    latencies_s: list[float]
    returns: list[float] | None = None


def as_map(observation: Observation) -> dict[str, np.ndarray]:
    """For the wires that carry only maps."""
    return observation if isinstance(observation, dict) else {"obs": observation}


def from_map(message: dict[str, np.ndarray]) -> Observation:
    return message.get("obs", message)
