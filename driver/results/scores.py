"""The numbers of every planned episode, in columns: 15 bytes an episode."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.specs import Array
from .intervals import mean_interval, rate_interval
from .records import EpisodeResult

_MAX_CAUSES = 20


class Scores:
    """Episode i is of task i modulo the number of tasks. Sums go in that order, so that no figure
    depends on which episode finished first.
    """

    def __init__(self, tasks: Sequence[str], num_episodes: int) -> None:
        self.tasks = list(tasks)
        self.scored = np.zeros(num_episodes, bool)
        self.returns = np.zeros(num_episodes)
        self.steps = np.zeros(num_episodes, np.int32)
        self.judged = np.zeros(num_episodes, bool)
        """Where success is known."""
        self.succeeded = np.zeros(num_episodes, bool)
        self.errored: set[int] = set()
        self.causes = Counter[str]()
        self.capped = Counter[str]()
        self.missed_deadlines = 0

    def add(self, result: EpisodeResult) -> None:
        index = result.number
        self.scored[index] = True
        self.returns[index], self.steps[index] = result.total_reward, result.steps
        self.judged[index], self.succeeded[index] = result.success is not None, bool(result.success)
        self.missed_deadlines += result.missed_deadlines
        if result.capped is not None:
            self.capped[result.capped] += 1
        if result.error is not None:
            self.errored.add(index)
            count_cause(self.causes, result.error)

    def failures(self) -> Array:
        return np.flatnonzero(self.judged & ~self.succeeded)

    def with_success(self, episodes: slice = slice(None)) -> Array:
        """A mask of the episodes that count towards a success rate.

        An error is a failure, but errors alone don't make a rate where the env reports no success.
        """
        judged = self.judged.copy()
        judged[list(self.errored)] = False
        return self.judged[episodes] & judged[episodes].any()

    def summarize(self, episodes: slice = slice(None)) -> dict[str, Any]:
        returns = self.returns[episodes][self.scored[episodes]]
        outcomes = self.succeeded[episodes][self.with_success(episodes)]
        successes = int(outcomes.sum())
        return {
            "episodes": len(returns),
            "steps": int(self.steps[episodes].sum()),
            "mean_return": float(returns.mean()) if len(returns) else None,
            "return_interval": mean_interval(returns),
            "success_rate": successes / len(outcomes) if len(outcomes) else None,
            "success_interval": rate_interval(successes, len(outcomes)) if len(outcomes) else None,
            "success_episodes": len(outcomes),
        }

    def by_task(self) -> dict[str, dict[str, Any]]:
        count = len(self.tasks)
        return {name: self.summarize(slice(i, None, count)) for i, name in enumerate(self.tasks)}


def count_cause(causes: Counter[str], cause: str, count: int = 1) -> None:
    """Keeps the counter small, however varied the messages are."""
    causes[cause if cause in causes or len(causes) < _MAX_CAUSES else "other causes"] += count
