"""What to roll out, and how."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.errors import InvalidInputError
from ...core.nesting import parse_renames
from ...core.specs import Playback

VIDEO_CHOICE = re.compile(r"(?P<kind>first|failures)(:(?P<count>\d+))?|\d+(, ?\d+)*")


@dataclass(frozen=True)
class Task:
    env: str | Callable[..., Any]
    """A Gymnasium id, "module:factory", or the factory itself."""
    kwargs: Mapping[str, Any] = field(default_factory=dict[str, Any])
    name: str | None = None
    imports: tuple[str, ...] = ()
    """Modules that register the id."""
    vector: bool = False
    """It is natively vectorised: an id is made with `gymnasium.make_vec`."""
    folder: Path = field(default_factory=Path.cwd)
    """Where modules are looked for first."""

    def describe(self) -> dict[str, Any]:
        """As JSON values, which are the same each time that the same task is given."""
        env = name_of(self.env)
        kwargs = json.loads(json.dumps(dict(self.kwargs), default=name_of))
        return {"name": self.name or env, "env": env, "kwargs": kwargs, "vector": self.vector}


@dataclass(frozen=True, kw_only=True)
class Settings:
    episodes: int = 10
    """For each task."""
    seed: int = 0
    """Episode i is reset with this seed plus i."""
    lanes: int | None = None
    """Envs at once, over all workers. By default up to 64 a worker, or fewer if slow to make."""
    workers: int | None = None
    """Processes. By default one a core; 0 runs in this process."""
    out: Path | None = None
    """The folder for the results. The same command resumes a run that is there."""
    resume: bool = False
    """Vouch for a policy with no content hash, or an edited env, as the run's own."""

    horizon: int | None = None
    """Frames to play from each chunk. By default the bundle's, else 1."""
    prefetch: int = 0
    """Ask for each chunk this many steps before it is needed."""
    ensemble: float | None = None
    """Average overlapping chunks as ACT does, with this decay (ACT uses 0.01)."""

    rename: tuple[str, ...] = ()
    """OURS=THEIRS: the policy's name for one of the env's observation keys."""
    prompt: str | None = None
    """An instruction, as the observation `prompt`."""

    max_steps: int | None = None
    """Truncate each episode after this many steps."""
    max_episode_s: float | None = None
    """Truncate each episode after this much wall time. Results then depend on the load."""
    max_run_s: float | None = None
    """Stop the run, unfinished and resumable, after this much wall time."""
    rate_hz: float | None = None
    """Step at this real-time rate, and count the actions that come late."""
    retries: int = 3
    """How many more times an episode may run after an error."""

    video: str | None = None
    """Replay episodes to MP4: first[:N], failures[:N], or indices such as 3,17."""
    trajectories: bool = False
    """Save each episode's observations, actions and rewards as .npz."""

    def __post_init__(self) -> None:
        positive = ("episodes", "lanes", "max_steps", "max_episode_s", "max_run_s", "rate_hz")
        for name in (*positive, "seed", "workers", "retries"):
            value = getattr(self, name)
            if value is not None and not (
                0 < value < 2**62 or (value == 0 and name not in positive)
            ):
                least = "above 0" if name in positive else "0 or more"
                raise InvalidInputError(f"{name.replace('_', '-')} must be {least}, not {value}")
        if self.video is not None and not VIDEO_CHOICE.fullmatch(self.video):
            raise InvalidInputError(
                f"video is first[:N], failures[:N], or indices such as 3,17, not {self.video!r}"
            )
        if self.out is None and (self.video or self.trajectories):
            raise InvalidInputError("videos and trajectories need a folder, in --out")
        _ = self.playback, parse_renames(self.rename)

    @property
    def playback(self) -> Playback:
        return Playback(horizon=self.horizon, prefetch=self.prefetch, ensemble=self.ensemble)


def name_of(thing: Any) -> str:
    """A name for a function or a value that is the same in every process."""
    if isinstance(thing, str):
        return thing
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}:{thing.__qualname__}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing))
