"""Matches an env's spaces to a model, so that a mismatch is refused before the first step."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.checks import check_spelling, type_mismatch
from ...core.errors import InvalidInputError, UnsupportedError
from ...core.specs import UNNAMED, ModelSpec, Playback, Spaces, Specs, describe_all
from .fitting import Fit, MisfitError, fit_actions
from .pixels import with_envs_pixels


def match(spec: ModelSpec, spaces: Spaces, playback: Playback) -> tuple[ModelSpec, list[Fit]]:
    """The spec that the client sees, with the env's actions and the agreed horizon; and where each
    of those actions comes from.
    """
    presented = replace(spec, observations=with_envs_pixels(spec, spaces.observations))
    problems = [*_observation_problems(presented, spaces)]
    fits: list[Fit] = []
    try:
        fits = fit_actions(spec.actions, spaces.actions)
    except MisfitError as error:
        problems.append(str(error))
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
    if playback.ensemble is None:
        playback = replace(playback, ensemble=spec.ensemble)
    actions = {fit.key: replace(fit.taken, dtype=fit.dtype) for fit in fits}
    continuous = spec.continuous and all(action.dtype.kind == "f" for action in actions.values())
    presented = replace(presented, actions=actions or None, continuous=continuous)
    horizon = agree_horizon(presented, playback)
    return replace(presented, horizon=horizon, ensemble=playback.ensemble), fits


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
