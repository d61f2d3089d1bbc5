"""Matches an env's spaces to a model, so that a mismatch is refused before the first step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..core.checks import check_spelling, type_mismatch
from ..core.errors import InvalidInputError, UnsupportedError
from ..core.specs import (
    UNNAMED,
    Array,
    ModelSpec,
    Playback,
    Spaces,
    Specs,
    TensorSpec,
    describe_all,
)


def match(spec: ModelSpec, spaces: Spaces, playback: Playback) -> ModelSpec:
    """The model's spec as a route presents it: the env's actions, and the agreed horizon."""
    problems = [*_observation_problems(spec, spaces), *_action_problems(spec, spaces)]
    if problems:
        raise InvalidInputError(
            "\n".join(
                [
                    "the env doesn't fit the policy:",
                    *(f"- {problem}" for problem in problems),
                    f"The env emits {_show(spaces.observations)} "
                    f"and takes {_show(spaces.actions)}.",
                    f"The policy reads {_show(spec.observations)} and gives {_show(spec.actions)}.",
                ]
            )
        )
    actions = spaces.actions or spec.actions
    if spec.actions is not None and spaces.actions is not None:
        actions = {
            env_key: replace(spaces.actions[env_key], dtype=spec.actions[key].dtype)
            for key, env_key in pair_actions(spec.actions, spaces.actions).items()
        }
    if playback.ensemble is None:
        playback = replace(playback, ensemble=spec.ensemble)
    horizon = agree_horizon(spec, playback)
    return replace(spec, actions=actions, horizon=horizon, ensemble=playback.ensemble)


def pair_actions(given: Specs, taken: Specs) -> dict[str, str]:
    """The env's key for each of the model's actions. One of each needs no names."""
    if len(given) == len(taken) == 1:
        return dict(zip(given, taken, strict=True))
    return {key: key for key in given if key in taken}


def agree_horizon(spec: ModelSpec, playback: Playback) -> int:
    """The horizon to play. Raises UnsupportedError for playback that can't be right."""
    horizon, lead = playback.horizon or spec.horizon, playback.prefetch
    if spec.limits_change and (lead or playback.ensemble is not None):
        raise UnsupportedError(
            "[guard] max_change holds only if each chunk is played from its first frame, as it is: "
            "use neither prefetch nor ensemble"
        )
    if spec.chunk is not None and horizon + lead > spec.chunk:
        raise UnsupportedError(
            f"a horizon of {horizon} and a prefetch lead of {lead} need chunks of "
            f"{horizon + lead} frames, but the policy's have {spec.chunk}"
            + ". If its action is a chunk, set [action] chunk = true"
            * (spec.chunk == 1)
        )
    if lead > horizon:
        raise UnsupportedError(f"the prefetch lead ({lead}) can't exceed the horizon ({horizon})")
    if spec.recurrent and horizon not in (1, spec.horizon):
        raise UnsupportedError(
            f"a recurrent policy's state advances once a predict, so at a horizon of {horizon} it "
            f"would miss steps. If it was trained so, put `horizon = {horizon}` in policy.toml"
        )
    if spec.recurrent and lead % horizon:
        raise UnsupportedError(
            f"a recurrent policy needs evenly spaced predicts: use a prefetch of 0 or {horizon}"
        )
    if playback.ensemble is not None and spec.reads_previous_action:
        raise UnsupportedError(
            "this policy reads its previous action, and an ensembled action is none of its own"
        )
    if playback.ensemble is not None and not spec.continuous:
        raise UnsupportedError(
            "discrete actions, thresholded ones and rotations can't be averaged by ensembling"
        )
    return horizon


def _show(specs: Specs | None) -> str:
    return "anything" if specs is None else describe_all(specs)


def _observation_problems(spec: ModelSpec, spaces: Spaces) -> Iterator[str]:
    if spec.observations is None or spaces.observations is None:
        return
    for key, wanted in spec.observations.items():
        bare = spaces.observations.get(UNNAMED) if key == spec.sole_key else None
        given = spaces.observations.get(key, bare)
        if given is None:
            if wanted.optional:
                check_spelling(key, spaces.observations.keys() - spec.observations.keys())
            else:
                yield (
                    f"the env has no observation {key!r}; policy.toml can name another in `from`, "
                    "and a rollout in --rename"
                )
        elif not wanted.fits(given.shape) and not (wanted.image and given.dtype.hasobject):
            yield f"observation {key!r} must be {wanted}, but the env's is {given}"
        elif reason := type_mismatch(given.dtype, wanted):
            yield f"observation {key!r} must be {wanted}, but the env's is {given} ({reason})"


def _action_problems(spec: ModelSpec, spaces: Spaces) -> Iterator[str]:
    if spaces.actions is None:
        return
    if not spaces.actions or any(
        None in taken.shape or taken.dtype.hasobject for taken in spaces.actions.values()
    ):
        yield "the env's actions must be numbers of a fixed shape"
    elif spec.actions is not None:
        pairs = pair_actions(spec.actions, spaces.actions)
        if not len(pairs) == len(spec.actions) == len(spaces.actions):
            yield "the policy's actions and the env's have different names"
        for key, env_key in pairs.items():
            if problem := _action_problem(spec.actions[key], spaces.actions[env_key]):
                yield problem


def _action_problem(given: TensorSpec, taken: TensorSpec) -> str | None:
    mismatch = f"the env takes {taken}, but the policy gives {given}"
    if given.dtype.kind == "f" and taken.dtype.kind != "f":
        return f"{mismatch}. If those are logits or probabilities, set [action] choose"
    ours, theirs = ([size for size in spec.shape if size != 1] for spec in (given, taken))
    if ours != theirs or (given.dtype.kind != "f" and taken.dtype.kind == "f"):
        chunk = len(ours) > len(theirs) and ours[1:] == theirs
        return mismatch + ". If that is a chunk, set [action] chunk = true" * chunk
    if taken.bounds is None:
        return None
    low, high = np.broadcast_arrays(*taken.bounds)
    if given.dtype.kind != "f" and given.bounds is not None:
        same = np.all(given.bounds[0] == low) and np.all(given.bounds[1] == high)
        return (
            None if same else f"the policy chooses {_span(*given.bounds)}, not {_span(low, high)}"
        )
    if given.squashed and np.any(np.isfinite(low) & (low != -1) | np.isfinite(high) & (high != 1)):
        return (
            f"the policy's action ends in tanh, so it runs from -1 to 1, but the env's runs "
            f"{_span(low, high)}. Declare its scaling under [action] in policy.toml: "
            f"scale = {_numbers((high - low) / 2)} and offset = {_numbers((high + low) / 2)} "
            "stretch it over the env's bounds, as Stable-Baselines3's SAC and TD3 do; "
            "scale = 1 leaves it as it is"
        )
    return None


def _span(low: Array, high: Array) -> str:
    return f"from {_numbers(low)} to {_numbers(high)}"


def _numbers(values: Array) -> str:
    texts = [f"{value:.7g}" for value in np.ravel(values)[:64]]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
