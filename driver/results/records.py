"""One line of episodes.jsonl."""

import json
import math
from typing import Literal, NamedTuple, Self


class EpisodeResult(NamedTuple):
    number: int
    """Its place in the plan: `index` in the file."""
    seed: int
    episode_id: str
    task: str
    steps: int
    total_reward: float
    """`return` in the file."""
    success: bool | None
    """None if the env didn't say."""
    terminated: bool
    truncated: bool
    capped: Literal["steps", "time"] | None = None
    """Which of the run's own caps cut it short."""
    error: str | None = None
    """Why it failed, if an error that recurs from its seed ended it."""
    missed_deadlines: int = 0

    def to_json(self) -> str:
        return json.dumps(dict(zip(_KEYS, self, strict=True)))

    @classmethod
    def from_json(cls, line: str | bytes) -> Self:
        """Raises ValueError."""
        try:
            values = json.loads(line)
            result = cls(*(values[key] for key in _KEYS))
            whole = (result.number, result.seed, result.steps, result.missed_deadlines)
            sound = all(type(n) is int and n >= 0 for n in whole) and math.isfinite(
                result.total_reward
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"a field is missing or mistyped: {error}") from None
        if not sound or result.success not in (True, False, None):
            raise ValueError("a field has an impossible value")
        return result


_KEYS = tuple(
    {"number": "index", "total_reward": "return"}.get(f, f) for f in EpisodeResult._fields
)
