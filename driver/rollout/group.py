"""A group: a set of lanes that are stepped together. This is the rollout's inner loop."""

import asyncio
import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from ...adapters.playback.stepper import Stepper
from ...core.errors import BackendFailedError, BrokenReplyError, InvalidInputError
from ...core.host.factories import explain
from ...core.host.waiting import OnLoop
from ...core.ids import format_episode_id
from ...core.model import RuntimeModel
from ...core.rows import RowFault
from ...core.specs import UNNAMED, Array, Tensors
from ..results.records import EpisodeResult
from ..spaces import assemble, in_types, to_specs
from .envs import ACTION_MASKS, Envs, Stepped, global_randomness, success_of
from .hooks import EpisodeInfo, Step
from .journal import Journal
from .messages import Assignment, Blame, Setback, WorkerLostError

_Cap = Literal["steps", "time"]
_T = TypeVar("_T")
_MAX_FAILED_RESETS = 8


class Group:
    def __init__(
        self,
        envs: Envs,
        model: RuntimeModel,
        assignment: Assignment,
        task: str,
        queue: Iterator[int],
        journal: Journal,
    ) -> None:
        """`queue` has the indices of the episodes to run, and is shared with the other groups."""
        self._envs, self._assignment, self._task, self._queue, self._journal = (
            envs,
            assignment,
            task,
            queue,
            journal,
        )
        self._settings = assignment.settings
        self._stepper = Stepper(model, envs.size, assignment.settings.playback, OnLoop())
        offered, read = to_specs(envs.observation_space) or {}, model.spec.observations
        self._keys = [key for key in offered if read is None or key in read or key == UNNAMED]
        reads_masks = ACTION_MASKS in (read or {}) and ACTION_MASKS not in offered
        self._masked = reads_masks and envs.has_action_masks()
        self._action_specs = to_specs(envs.action_space) or {}

        self._playing: dict[int, EpisodeInfo] = {}
        self._lanes: list[int] = []  # Those in `_playing`, in order.
        self._returns = [0.0] * envs.size
        self._ticks = 0
        self._first_tick = np.zeros(envs.size, np.int64)
        self._missed = np.zeros(envs.size, np.int64)
        self._started_at = np.zeros(envs.size)
        self._success: list[bool | None] = [None] * envs.size
        self._calls = 0
        self._has_free_lanes = True
        self._next_tick: float | None = None

    async def run(self) -> None:
        while self._refill():
            actions, faults = await self._stepper.step(self._observations())
            for fault in faults:
                self._policy_failed(fault)
            if self._settings.rate_hz is not None:
                await self._pace(1 / self._settings.rate_hz)
            if self._lanes:
                self._advance(in_types(actions, self._action_specs))
            if self._journal.due(time.perf_counter()):
                self._journal.flush()
                await asyncio.sleep(0)  # A model in this process may never yield.
        await self._stepper.close()

    def _observations(self) -> Tensors:
        observations = self._envs.observations(self._keys)
        if not self._masked:
            return observations
        given = np.reshape(self._envs.action_masks(self._lanes), (len(self._lanes), -1))
        masks = np.ones((self._envs.size, given.shape[1]), bool)
        masks[self._lanes] = given
        return {**observations, ACTION_MASKS: masks}

    def _refill(self) -> bool:
        """Starts episodes in the free lanes. False when there is nothing left to play."""
        failures = 0
        while self._has_free_lanes and not (self._envs.in_waves and self._playing):
            free = [lane for lane in range(self._envs.size) if lane not in self._playing]
            indices = list(
                itertools.islice(self._queue, 1 if self._assignment.alone else len(free))
            )
            self._has_free_lanes = False
            crash = self._start(free[: len(indices)], indices) if indices else None
            if crash is not None and (failures := failures + 1) == _MAX_FAILED_RESETS:
                raise WorkerLostError(f"the env keeps failing to reset: {explain(crash)}")
        return bool(self._playing)

    def _start(self, lanes: list[int], indices: list[int]) -> Exception | None:
        seeds = [self._settings.seed + index for index in indices]
        crashes = self._in_envs(self._envs.reset, lanes, seeds)
        self._stepper.start(self._mask(lanes), np.array(seeds, np.uint64))
        self._missed[lanes], self._started_at[lanes] = 0, time.perf_counter()
        self._first_tick[lanes] = self._ticks
        for lane, index, seed in zip(lanes, indices, seeds, strict=True):
            render = functools.partial(self._envs.render, lane)
            self._playing[lane] = EpisodeInfo(index, seed, self._task, self._envs.metadata, render)
            self._returns[lane], self._success[lane] = 0.0, None
            for hooks in self._assignment.hooks if lane not in crashes else ():
                hooks.on_reset(self._playing[lane], self._envs.observation(lane))
        self._lanes = sorted(self._playing)
        for lane, error in crashes.items():  # No policy is to blame for a reset.
            blame = "shared" if self._envs.in_waves and len(lanes) > 1 else "infrastructure"
            self._set_back(lane, blame, f"the env's reset raised {explain(error)}", begun=False)
        return next(iter(crashes.values()), None)

    def _in_envs(self, call: Callable[[list[int], Any], _T], lanes: list[int], values: Any) -> _T:
        """Times a reset or step. At calls 1, 2, 4, 8 and so on, it also checks whether the envs use
        a global random generator.
        """
        self._calls += 1
        watched = global_randomness() if self._calls & (self._calls - 1) == 0 else None
        start = time.perf_counter()
        result = call(lanes, values)
        self._journal.add_env_time(time.perf_counter() - start)
        if watched is not None and watched != global_randomness():
            self._journal.report.unseeded = True
        return result

    async def _pace(self, period_s: float) -> None:
        now = time.perf_counter()
        if self._next_tick is None or now > self._next_tick:
            # An episode's clock starts with its first action.
            self._missed += self._first_tick < self._ticks
            self._next_tick = now
        await asyncio.sleep(self._next_tick - now)
        self._next_tick += period_s

    def _advance(self, actions: Tensors) -> None:
        lanes = self._lanes
        stepped = self._in_envs(self._envs.step, lanes, actions)
        self._journal.report.effort.steps += len(lanes)

        if stepped.crashes or not math.isfinite(sum(stepped.rewards)):
            self._envs_failed(lanes, stepped)
        returns = self._returns
        self._ticks += 1
        for lane, reward, info in zip(lanes, stepped.rewards, stepped.infos, strict=True):
            returns[lane] += reward
            if "success" in info or "is_success" in info:
                self._success[lane] = success_of(info, self._success[lane])

        caps = self._caps()
        if self._assignment.hooks:
            self._call_step_hooks(lanes, actions, stepped, caps)
        if caps or any(stepped.terminated) or any(stepped.truncated):
            self._end_those_done(lanes, stepped, caps)

    def _caps(self) -> dict[int, _Cap]:
        """The lanes that have reached one of the run's own caps."""
        caps: dict[int, _Cap] = {}
        if (limit := self._settings.max_episode_s) is not None:
            now = time.perf_counter()
            caps |= {lane: "time" for lane in self._lanes if now - self._started_at[lane] >= limit}
        if (limit := self._settings.max_steps) is not None:
            (long,) = np.nonzero(self._first_tick <= self._ticks - limit)
            caps |= {lane: "steps" for lane in long.tolist() if lane in self._playing}
        return caps

    def _call_step_hooks(
        self, lanes: list[int], actions: Tensors, stepped: Stepped, caps: dict[int, _Cap]
    ) -> None:
        for row, lane in enumerate(lanes):
            if lane in self._playing:
                terminated = bool(stepped.terminated[row])
                step = Step(
                    assemble(self._envs.action_space, {key: v[lane] for key, v in actions.items()}),
                    self._envs.observation(lane),
                    stepped.rewards[row],
                    terminated,
                    bool(stepped.truncated[row]) or (lane in caps and not terminated),
                    stepped.infos[row],
                )
                for hooks in self._assignment.hooks:
                    hooks.on_step(self._playing[lane], step)

    def _end_those_done(self, lanes: list[int], stepped: Stepped, caps: dict[int, _Cap]) -> None:
        ended: list[int] = []
        for lane, terminated, truncated in zip(
            lanes, stepped.terminated, stepped.truncated, strict=True
        ):
            if (terminated or truncated or lane in caps) and lane in self._playing:
                cap = None if terminated or truncated else caps[lane]
                result = self._result(lane, bool(terminated), bool(truncated or cap), cap)
                self._journal.report.results.append(result)
                ended.append(lane)
        self._free(ended)

    def _envs_failed(self, lanes: list[int], stepped: Stepped) -> None:
        blame = "shared" if self._envs.in_waves and len(lanes) > 1 else "episode"
        for lane, reward in zip(lanes, stepped.rewards, strict=True):
            if (error := stepped.crashes.get(lane)) is not None:
                outage = isinstance(error, OSError | MemoryError)  # As of a remote simulator.
                self._set_back(
                    lane,
                    "infrastructure" if outage else blame,
                    f"the env raised {explain(error)}",
                    type(error).__name__,
                    in_env=True,
                )
            elif not math.isfinite(reward):
                self._set_back(lane, "episode", "the env's reward isn't finite", "reward")

    def _policy_failed(self, fault: RowFault) -> None:
        error, began = fault.error, self._first_tick[fault.row] < self._ticks
        # A backend that fails from the first step is broken, whatever the episode.
        own = isinstance(error, InvalidInputError | BrokenReplyError) or (
            isinstance(error, BackendFailedError) and began
        )
        cause = re.sub(r"^episode [-0-9a-f]{36}: ", "", str(error))
        self._set_back(
            fault.row, "episode" if own else "infrastructure", cause, type(error).__name__
        )

    def _set_back(
        self,
        lane: int,
        blame: Blame,
        cause: str,
        kind: str = "",
        *,
        begun: bool = True,
        in_env: bool = False,
    ) -> None:
        result = self._result(lane, False, False, None)._replace(success=False, error=cause)
        self._journal.report.setbacks.append(Setback(result, blame, kind, in_env=in_env))
        self._free([lane], begun=begun)

    def _result(
        self, lane: int, terminated: bool, truncated: bool, cap: _Cap | None
    ) -> EpisodeResult:
        episode = self._playing[lane]
        return EpisodeResult(
            episode.index,
            episode.seed,
            format_episode_id(self._stepper.episodes[lane]),
            self._task,
            int(self._ticks - self._first_tick[lane]),
            self._returns[lane],
            self._success[lane],
            terminated,
            truncated,
            cap,
            missed_deadlines=int(self._missed[lane]),
        )

    def _free(self, lanes: list[int], *, begun: bool = True) -> None:
        for lane in lanes:
            episode, files = self._playing.pop(lane), {}
            for hooks in self._assignment.hooks if begun else ():
                files |= hooks.on_end(episode) or {}
            if files:
                self._journal.report.files[episode.index] = files
        if lanes:
            self._stepper.stop(self._mask(lanes))
            self._lanes, self._has_free_lanes = sorted(self._playing), True

    def _mask(self, lanes: Sequence[int]) -> Array:
        mask = np.zeros(self._envs.size, bool)
        mask[lanes] = True
        return mask
