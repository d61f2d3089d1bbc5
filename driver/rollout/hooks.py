"""Hooks for a rollout's events. Subclass one or both, and override what you need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..results.records import EpisodeResult


class RunHooks:
    """Called in the process that started the run."""

    def on_run_start(self, planned: int, done: int) -> None:
        """`done` of the planned episodes were in the folder already."""

    def on_progress(self, steps: int) -> None:
        """This many more env steps have been taken."""

    def on_episode(self, result: EpisodeResult) -> None:
        """An episode has been scored. It comes once, however often the episode had to run."""

    def on_replay(self, episodes: list[int]) -> None:
        """These episodes are about to be played again, for their videos."""

    def on_run_end(self, summary: Mapping[str, Any]) -> None:
        """Also for a run that was interrupted."""


@dataclass(frozen=True)
class EpisodeInfo:
    index: int
    seed: int
    task: str
    metadata: Mapping[str, Any]
    """The env's `metadata`."""
    render: Callable[[], Any]
    """Returns the env's current image."""


@dataclass(frozen=True)
class Step:
    action: Any
    observation: Any
    """What followed the action: at the end, the terminal observation. Copy it to keep it."""
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class StepHooks:
    """Called beside the env, so in a copy in each worker process unless `workers` is 0.

    Episodes interleave, and one that runs again starts over with `on_reset`.
    """

    def on_reset(self, episode: EpisodeInfo, observation: Any) -> None: ...

    def on_step(self, episode: EpisodeInfo, step: Step) -> None: ...

    def on_end(self, episode: EpisodeInfo) -> Mapping[str, bytes] | None:
        """May return files, by name, which go in the run's folder if the episode is scored."""
