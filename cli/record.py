"""motorpool record"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.checks import check_observations
from ..core.errors import InvalidInputError, PolicyError
from ..core.nesting import to_tensors
from ..core.rows import concatenate
from ..core.specs import ModelSpec, Tensors
from ..driver.rollout import EpisodeInfo, Settings, Step, StepHooks, Task, evaluate
from ..engine.loading import needing_extra
from .options import EnvOptions
from .output import show

if TYPE_CHECKING:
    from ..engine.pairs import Pairs
    from ..engine.policy import Policy

_ENVS = EnvOptions()


def record(
    bundle: Path,
    /,
    *,
    env: str | None = None,
    pairs: Path | None = None,
    episodes: int = 2,
    steps: int = 16,
    replace: bool = False,
    env_options: EnvOptions = _ENVS,
) -> None:
    """Record a bundle's profile, and the pairs that prove it at each load.

    With neither --env nor --pairs, it records the files' hashes alone.

    Parameters
    ----------
    bundle
        A folder with policy.toml.
    env
        Record what the bundle does now, on the CPU, in this env.
    pairs
        Take the pairs from this .npz file, written by the training code. The bundle must match it.
    episodes
        How many episodes to record in the env.
    steps
        How many steps of each.
    replace
        Overwrite a profile that the bundle already has.
    """
    with needing_extra():
        from ..adapters.bundle.folder import PAIRS, PROFILE, Bundle
        from ..engine.assembly import load_bundle
        from ..engine.pairs import Pairs

    opened = Bundle.open(bundle)
    if not opened.on_disk or (env and pairs):
        raise InvalidInputError(
            "name a folder with policy.toml, and at most one of --env and --pairs"
        )
    if (opened.folder / PROFILE).exists() and not replace:
        raise InvalidInputError(f"{opened.folder / PROFILE} exists. --replace records it anew")
    kept = opened.folder / PAIRS
    if env and kept.exists() and not replace:
        raise InvalidInputError(f"{kept} exists. --replace records over it")

    if opened.is_language_model:
        from ..engine.text.checkpoint import Checkpoint

        if env or pairs:
            raise InvalidInputError("a language model's profile has hashes, but no pairs")
        opened.write_profile(
            opened.profile(Checkpoint.read(opened.folder).files, pairs=False), pairs=False
        )
        show([f"wrote {opened.folder / PROFILE}"])
        return
    policy, profile = load_bundle(opened, "cpu", check=False)
    recorded = None
    if env is not None:
        settings = Settings(episodes=episodes, max_steps=steps, horizon=1, lanes=1, retries=0)
        recorded = _play(policy, env_options.tasks([env]), settings)
    elif pairs is not None or kept.exists():
        recorded = Pairs.load(pairs or kept)
    if recorded is not None:
        try:
            recorded.verify(policy, profile)
        except PolicyError as error:
            hint = f". If that is meant, record new pairs with --env or --pairs, or delete {kept}"
            raise PolicyError(f"{error}{hint * (pairs is None)}") from None
        recorded.save(kept)
    opened.write_profile(profile, pairs=recorded is not None)
    count = 0 if recorded is None else len(recorded.steps)
    show([f"wrote {opened.folder / PROFILE} with {count} pairs"])


class _Observations(StepHooks):
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._step = spec, 0
        self.rows: list[tuple[int, int, Tensors]] = []

    def on_reset(self, episode: EpisodeInfo, observation: Any) -> None:
        self._step = 0
        self._add(episode, observation)

    def on_step(self, episode: EpisodeInfo, step: Step) -> None:
        self._step += 1
        if not (step.terminated or step.truncated):
            self._add(episode, step.observation)

    def _add(self, episode: EpisodeInfo, observation: Any) -> None:
        read = check_observations(
            to_tensors(observation, self._spec, add_row_axis=True), self._spec, 1
        )
        self.rows.append((self._step, episode.seed, {key: v.copy() for key, v in read.items()}))


def _play(policy: "Policy", tasks: list[Task], settings: Settings) -> "Pairs":
    from ..engine.pairs import Pairs

    seen = _Observations(policy.spec)
    if not (summary := evaluate(tasks, policy, settings, hooks=[seen]))["complete"]:
        raise InvalidInputError(f"the episodes failed: {'; '.join(summary['error_causes'])}")
    steps, seeds, observations = zip(*seen.rows, strict=True)
    columns = np.array(steps), np.array(seeds, np.uint64), concatenate(observations)
    return Pairs(*columns, Pairs(*columns, {}).replay(policy))
