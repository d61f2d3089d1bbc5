"""The RuntimeModel contract, as checks that any implementation can run against itself.

    @pytest.mark.parametrize("check", CHECKS)
    async def test_my_model(check):
        await check(MyModel())

Each check takes a fresh model, and raises AssertionError if it breaks the contract. They compare
within the model's `tolerance`, and so by default bit for bit.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from .errors import EpisodeLostError, InvalidInputError, MotorpoolError
from .ids import new_episode_ids
from .model import Result, RuntimeModel, unwrap
from .rows import Prediction, PredictRequest, take
from .specs import BYTES, UNNAMED, Array, Tensors, TensorSpec

Check = Callable[[RuntimeModel], Awaitable[None]]
CHECKS: list[Check] = []

_ROWS = 5
_ANY_OBSERVATION = {UNNAMED: TensorSpec((3,), np.dtype(np.float32))}


def _check(check: Check) -> Check:
    CHECKS.append(check)
    return check


class _Episodes:
    """New episodes. Row i has the same seed and observations in every instance."""

    def __init__(self, model: RuntimeModel) -> None:
        self.ids = new_episode_ids(_ROWS)
        self._specs = model.spec.observations or _ANY_OBSERVATION

    def at(self, step: int, *rows: int) -> PredictRequest:
        rng = np.random.default_rng(step)
        observations = {
            key: self._random(spec, rng) for key, spec in self._specs.items() if not spec.optional
        }
        seeds = np.arange(_ROWS, dtype=np.uint64)
        request = PredictRequest(self.ids, np.full(_ROWS, step), observations, seeds)
        return request.take(np.isin(np.arange(_ROWS), rows)) if rows else request

    @staticmethod
    def _random(spec: TensorSpec, rng: np.random.Generator) -> Array:
        if spec.dtype == BYTES:
            return np.array([b"task %d" % row for row in range(_ROWS)], BYTES)
        shape = [_ROWS, *(16 if size is None else size for size in spec.shape)]
        return rng.uniform(0, 1 if spec.dtype.kind == "f" else 2, shape).astype(spec.dtype)


async def _alone(model: RuntimeModel, row: int, last_step: int) -> Tensors:
    """What one episode gets at a step, with no other in any of its calls."""
    episodes = _Episodes(model)
    answers = [await model.predict(episodes.at(step, row)) for step in range(last_step + 1)]
    return answers[-1].actions


async def _assert_as_alone(
    model: RuntimeModel, result: Result, step: int, rows: dict[int, int]
) -> None:
    """`rows` maps rows of the result to the episodes that they must equal."""
    prediction = unwrap(result)
    assert not rows.keys() & {fault.row for fault in prediction.faults}, prediction.faults
    for row, episode in rows.items():
        got = take(prediction.actions, slice(row, row + 1))
        for key, values in (await _alone(model, episode, step)).items():
            where, near = f"episode {episode}, step {step}", model.tolerance
            np.testing.assert_allclose(got[key], values, near, near, err_msg=where)


def _all_but(*rows: int) -> dict[int, int]:
    return {row: row for row in range(_ROWS) if row not in rows}


def _assert_faults(prediction: Prediction, error: type[MotorpoolError], *rows: int) -> None:
    assert [fault.row for fault in prediction.faults] == list(rows), prediction.faults
    assert all(isinstance(fault.error, error) for fault in prediction.faults), prediction.faults


@_check
async def actions_are_rows_by_frames(model: RuntimeModel) -> None:
    prediction = await model.predict(_Episodes(model).at(0))
    assert prediction.actions
    assert not prediction.faults
    for key, values in prediction.actions.items():
        assert len(values) == _ROWS
        assert values.shape[1] == model.spec.chunk or model.spec.chunk is None
        if model.spec.actions is not None:
            declared = model.spec.actions[key]
            assert (values.shape[2:], values.dtype) == (declared.shape, declared.dtype)


@_check
async def the_request_is_not_changed(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    request, ids = episodes.at(0), episodes.ids.copy()
    await model.predict(request)
    assert request.episodes.tolist() == ids.tolist()
    assert not request.steps.any()
    for key, values in episodes.at(0).observations.items():
        np.testing.assert_array_equal(request.observations[key], values)


@_check
async def batched_rows_equal_rows_alone(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    for step in range(4):
        await _assert_as_alone(model, await model.predict(episodes.at(step)), step, _all_but())


@_check
async def concurrent_episodes_at_different_steps_stay_apart(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    for tick in range(_ROWS):
        started = range(tick + 1)
        calls = [model.predict(episodes.at(tick - row, row)) for row in started]
        for row, prediction in zip(started, await asyncio.gather(*calls), strict=True):
            await _assert_as_alone(model, prediction, tick - row, {0: row})


@_check
async def a_group_gives_each_request_its_own_result(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    malformed = replace(episodes.at(0, 2), steps=np.zeros(3, np.int64))
    first, second, third = await model.predict_group(
        [episodes.at(0, 3, 4), malformed, episodes.at(0, 0)]
    )
    await _assert_as_alone(model, first, 0, {0: 3, 1: 4})
    assert isinstance(second, InvalidInputError), second
    await _assert_as_alone(model, third, 0, {0: 0})
    assert await model.predict_group([]) == []


@_check
async def a_malformed_request_changes_no_state(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    await model.predict(episodes.at(0))
    good = episodes.at(1)
    twice: Array = episodes.ids[[0, 1, 2, 3, 3]]
    for malformed in (
        replace(good, observations=take(good.observations, slice(1, None))),
        replace(episodes.at(2), steps=good.steps, episodes=twice),
        replace(good, steps=good.steps - 2),
    ):
        (result,) = await model.predict_group([malformed])
        assert isinstance(result, InvalidInputError), result
    await _assert_as_alone(model, await model.predict(good), 1, _all_but())


@_check
async def nan_fails_its_own_row_which_can_try_again(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    await model.predict(episodes.at(0))
    request = episodes.at(1)
    floats = [values for values in request.observations.values() if values.dtype.kind == "f"]
    if not floats:
        return
    floats[0][2] = np.nan
    prediction = await model.predict(request)
    _assert_faults(prediction, InvalidInputError, 2)
    await _assert_as_alone(model, prediction, 1, _all_but(2))
    await _assert_as_alone(model, await model.predict(episodes.at(1, 2)), 1, {0: 2})


@_check
async def a_repeated_step_does_not_advance_twice(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    for step in (0, 0, 1, 1, 1, 2):
        await _assert_as_alone(model, await model.predict(episodes.at(step)), step, _all_but())
    for result in await model.predict_group([episodes.at(3), episodes.at(3)]):
        await _assert_as_alone(model, result, 3, _all_but())


@_check
async def only_step_zero_creates_state(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    await model.predict(episodes.at(0, 0, 1, 2, 4))
    request = episodes.at(1)
    request.steps[0] = 10_000
    prediction = await model.predict(request)
    _assert_faults(prediction, EpisodeLostError, *((0, 3) if model.spec.stateful else ()))
    await _assert_as_alone(model, prediction, 1, _all_but(0, 3))


@_check
async def reset_drops_only_the_episodes_named(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    await model.predict(episodes.at(0))
    await model.reset_adapter(episodes.ids[1:2])
    await model.reset_adapter(np.concatenate([episodes.ids[1:2], new_episode_ids(2)]))
    prediction = await model.predict(episodes.at(1))
    _assert_faults(prediction, EpisodeLostError, *((1,) if model.spec.stateful else ()))
    await _assert_as_alone(model, prediction, 1, _all_but(1))


@_check
async def release_ends_the_episodes_in_time(model: RuntimeModel) -> None:
    episodes = _Episodes(model)
    await model.predict(episodes.at(0))
    for _ in range(2):
        await asyncio.wait_for(model.release_adapter(5.0), 5.0)
    (result,) = await model.predict_group([episodes.at(1)])
    if isinstance(result, MotorpoolError):
        assert isinstance(result, EpisodeLostError), result
    elif model.spec.stateful:
        _assert_faults(result, EpisodeLostError, *range(_ROWS))
