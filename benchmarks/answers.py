"""What the clients send, and the check of what comes back."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from .forward import alone, session, zero_state
from .sides import Model, Observation

CYCLE = 4
"""A lane sends this many observations, over and over."""
_REPLAYED_LANES = 4


class WrongAnswerError(Exception):
    pass


def check_close(got: Any, expected: Any, what: str, *, tolerance: float = 1e-4) -> None:
    got, expected = np.asarray(got).ravel(), np.ravel(expected)
    if got.size != expected.size:
        raise WrongAnswerError(f"{what} has {got.size} values, not {expected.size}")
    if not np.allclose(got, expected, rtol=tolerance, atol=tolerance):
        raise WrongAnswerError(f"{what} is off by {np.abs(got - expected).max():.3g}")


@functools.cache
class Answers:
    """Arrays of [steps, lanes, ...]. Each robot and each lane has observations of its own.

    There are CYCLE steps of observations, and actions for those or for a whole episode.
    """

    def __init__(self, model: Model) -> None:
        with np.load(model.answers) as arrays:
            self._observations = dict(arrays)
        self._actions = self._observations.pop("actions")
        for key, values in self._observations.items():
            if values.dtype.kind == "S":  # Image files.
                self._observations[key] = values.astype(object)
        self._session = session(model.given if Path(model.released).is_dir() else model.released)

    def observations(self, client: int, lanes: int | None) -> list[Observation]:
        rows = self._rows(client, lanes)
        maps = [{k: v[step, rows] for k, v in self._observations.items()} for step in range(CYCLE)]
        return [keys.get("obs", keys) for keys in maps]

    def check(self, client: int, lanes: int | None, step: int, actions: Any) -> None:
        """Past the stored actions, a recurrent model's are checked by replaying a few lanes."""
        rows = self._rows(client, lanes)
        stored = len(self._actions)
        if step < stored or not zero_state(self._session, 1):
            check_close(actions, self._actions[step % stored, rows], f"step {step}")
            return
        observations = self._observations["obs"][:, rows]
        for lane in np.linspace(0, lanes - 1, _REPLAYED_LANES, dtype=int):
            episode = ({"obs": observations[past % CYCLE, lane]} for past in range(step + 1))
            *_, expected = alone(self._session, episode)
            check_close(actions[lane], expected, f"step {step} of lane {lane}")

    def _rows(self, client: int, lanes: int | None) -> int | slice:
        return client if lanes is None else slice(client * lanes, (client + 1) * lanes)
