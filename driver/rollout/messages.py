"""What passes between a run and its workers. All of it can be pickled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np

from ...core.errors import MotorpoolError
from ...core.specs import Array
from ..results.records import EpisodeResult
from .hooks import StepHooks
from .policies import PolicySource
from .settings import Settings, Task

Blame = Literal["episode", "shared", "infrastructure"]
"""What caused an error. "shared" means any of the episodes that ran together."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One worker's share of a round."""

    tasks: Sequence[Task]
    number: int = 0
    workers: int = 1
    episodes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """Indices, in the order to start them, which is task by task."""
    lanes: int = 1
    flexible: bool = False
    """`lanes` is only an upper limit."""
    alone: bool = False
    """Run one episode at a time, even in a vector env."""
    render: bool = False
    again: bool = False
    """This isn't the run's first round, so a server that doesn't answer may be restarting."""
    policy: PolicySource
    settings: Settings
    hooks: Sequence[StepHooks]


@dataclass(frozen=True, kw_only=True)
class Opened:
    """What a worker reports once it has made a task's envs and opened its model."""

    lanes: int
    policy: dict[str, Any]
    """The policy's version and horizon, and where it runs."""
    task: str
    env_code: str | None
    """A hash of the file that defines the env's factory, if it has one."""
    seeded: bool
    reproducible: bool
    versions: dict[str, str]


@dataclass(frozen=True)
class Setback:
    """An attempt at an episode that ended in an error."""

    result: EpisodeResult
    """As far as it got, with the cause in `error`."""
    blame: Blame
    kind: str = ""
    """What has to be the same for the error to have recurred."""
    in_env: bool = False
    """The env raised it."""


@dataclass
class Effort:
    """Sums, over workers and requests."""

    steps: int = 0
    requests: int = 0
    batch_rows: int = 0
    env_s: float = 0.0
    queue_s: float = 0.0
    wire_s: float = 0.0
    model_s: float = 0.0
    elapsed_s: float = 0.0

    def add(self, other: "Effort") -> None:
        for item in fields(self):
            setattr(self, item.name, getattr(self, item.name) + getattr(other, item.name))


@dataclass
class Report:
    """What has happened in a worker since its last report."""

    results: list[EpisodeResult] = field(default_factory=list[EpisodeResult])
    setbacks: list[Setback] = field(default_factory=list[Setback])
    files: dict[int, Mapping[str, bytes]] = field(default_factory=dict[int, Mapping[str, bytes]])
    """By episode."""
    effort: Effort = field(default_factory=Effort)
    opened: Opened | None = None
    """Set when the worker has begun another task, or its policy has been probed."""
    moving_on: bool = False
    """The worker is about to make another task's envs, which may take any time."""
    unseeded: bool = False
    """The worker's envs have used a global random generator, which all lanes share."""


class WorkerLostError(MotorpoolError):
    """A worker's process or machine is gone, or its envs no longer work."""
