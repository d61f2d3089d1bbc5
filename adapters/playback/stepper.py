"""Steps a set of lanes on a RuntimeModel. `connect`, rollouts and WebSocket fronts all use it."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from ...core.checks import check_observations
from ...core.errors import EpisodeLostError
from ...core.host.waiting import Pending, Waiter
from ...core.ids import EPISODE_ID, new_episode_ids, seeds_from_ids
from ...core.model import Result, RuntimeModel, as_error, unwrap
from ...core.rows import Prediction, PredictRequest, RowFault, marked, stitch, take
from ...core.specs import Array, Playback, Tensors
from .janitor import Janitor
from .replay import HistoryBuffer, Replay

_T = TypeVar("_T")
_Step: TypeAlias = tuple[Tensors, Sequence[RowFault]]


@dataclass(eq=False)
class _Prefetch:
    asked: Array
    """The lanes in the request."""
    wanted: Array
    """Those whose episodes haven't ended since."""
    reply: Pending[Result]


class Stepper:
    """Keeps each lane's episode, step and chunk. Lanes are picked by boolean masks.

    Requests hold its arrays while in flight, so they are replaced rather than changed.
    """

    def __init__(
        self, model: RuntimeModel, num_lanes: int, playback: Playback, waiter: Waiter
    ) -> None:
        """`model` must have been matched or resolved with this playback. All lanes begin idle."""
        self._model, self._waiter = model, waiter
        self._janitor = Janitor(model, waiter)
        self.episodes = np.zeros(num_lanes, EPISODE_ID)
        self.steps = np.zeros(num_lanes, np.int64)
        self.active = np.zeros(num_lanes, bool)
        self._all_active = False
        self._seeds = np.zeros(num_lanes, np.uint64) if model.spec.seeded else None
        self.last = Prediction({})
        """The latest reply."""

        horizon, self._lead = model.spec.horizon, playback.prefetch
        self._replay = self._history = None
        if horizon > 1 or playback.prefetch or model.spec.ensemble is not None:
            self._replay = Replay(
                num_lanes, horizon=horizon, lead=self._lead, ensemble=model.spec.ensemble
            )
        if horizon > 1 and model.wants_history:
            needed = model.spec.history_rows or horizon
            self._history = HistoryBuffer(num_lanes, rows=min(horizon - 1, needed))
        self._prefetches: list[_Prefetch] = []
        self._quiet_steps = 0
        """In this many steps to come, every lane only plays a frame that it has."""
        self._played: _Step = {}, ()
        self._ahead: tuple[Array, _Step] | None = None
        """A step that was played from chunks but never handed over, and the steps after it."""
        self._midway = self._broken = False
        """Whether the chunks' state is being changed, and whether that was ever cut short."""

    def start(self, lanes: Array, seeds: Array | None) -> None:
        """Begins new episodes, ending any that those lanes had. `seeds` has one for each."""
        self.stop(lanes)
        episodes = new_episode_ids(int(lanes.sum()))
        self.episodes = _with(self.episodes, lanes, episodes)
        self.steps = _with(self.steps, lanes, 0)
        if self._seeds is not None:
            self._seeds = _with(
                self._seeds, lanes, seeds_from_ids(episodes) if seeds is None else seeds
            )
        self._set_active(self.active | lanes)

    def stop(self, lanes: Array) -> None:
        """Ends episodes, and drops their remaining frames and any reply in flight for them."""
        if np.count_nonzero(lanes := lanes & self.active):
            self._janitor.discard(self.episodes[lanes], self._leave(lanes))

    async def close(self) -> None:
        episodes = self.episodes[self.active]
        await self._janitor.close(episodes, self._leave(self.active))

    async def step(self, observations: Tensors) -> tuple[Tensors, Sequence[RowFault]]:
        """Each active lane's action, and a fault for each that got none and so didn't advance.

        Both observations and actions have an entry for every lane. If this raises, none advanced.
        """
        # The model widens floats itself, after the wire. Those kept for history must have one type.
        spec, widen = self._model.spec, self._history is not None
        observations = check_observations(observations, spec, len(self.steps), widen=widen)
        if self._replay is not None:
            return await self._step_from_chunks(self._replay, observations)
        request = PredictRequest(self.episodes, self.steps, observations, self._seeds)
        if self._all_active:
            prediction = self.last = await self._model.predict(request)
        else:
            self.last = await self._model.predict(request.take(self.active))
            prediction = stitch([(self.active, self.last)])
        everyone = self._all_active and not prediction.faults
        self.steps = self.steps + (1 if everyone else self._without(prediction.faults))
        return {
            key: frames[:, 0].copy() for key, frames in prediction.actions.items()
        }, prediction.faults

    def interrupted(self, steps: Array) -> None:
        """Takes back a step that was cancelled or interrupted. `steps` is from before it."""
        if self._midway:
            self._broken = True
        elif self._replay is not None and self.steps is not steps:
            self._ahead = self.steps, self._played
        self.steps = steps

    async def _step_from_chunks(
        self, replay: Replay, observations: Tensors
    ) -> tuple[Tensors, Sequence[RowFault]]:
        if self._broken:
            raise EpisodeLostError("an interrupt cut a step short, so these episodes can't go on")
        if self._ahead is not None:
            (self.steps, self._played), self._ahead = self._ahead, None
            return self._played
        remembered: Tensors = {}
        if self._history is not None:
            remembered = self._remembered(observations)
            self._history.check(remembered)

        eventful, self._midway = not self._quiet_steps, True
        faults, asked = await self._fetch(replay, observations) if eventful else ([], None)
        going = self._without(faults)
        if self._history is not None:
            if asked is not None:
                self._history.clear(going & asked)
            self._history.append(
                going if asked is None else going & ~asked, remembered, replay.played
            )
        actions = replay.play(going, self.steps)
        self.steps = self.steps + going
        self._quiet_steps = (
            replay.quiet_steps(self.active, self.steps) if eventful else self._quiet_steps - 1
        )
        self._played, self._midway = (actions, faults), False
        if self._prefetches:
            await self._waiter.let_run()  # The caller may now block the loop in a simulator.
        return actions, faults

    async def _fetch(self, replay: Replay, observations: Tensors) -> tuple[list[RowFault], Array]:
        """Gets each lane a frame for this step, and prefetches. Also gives the lanes that asked."""
        faults = await self._collect_prefetched(replay)
        asked = self._without(faults) & replay.starved(self.steps)
        if np.count_nonzero(asked):
            request = self._request(replay, asked, observations, copy=self._model.keeps_requests)
            prediction = await self._waiting(self._model.predict(request))
            faults += self._load(replay, asked, asked, prediction, prefetched=False)
        if self._lead:
            ahead = self._without(faults) & ~asked & replay.should_prefetch(self.steps)
            if np.count_nonzero(ahead):
                request = self._request(replay, ahead, observations, copy=True)
                self._prefetches.append(
                    _Prefetch(ahead, ahead, self._waiter.start(self._prefetch(request)))
                )
                asked = asked | ahead
        return sorted(faults, key=lambda fault: fault.row), asked

    async def _collect_prefetched(self, replay: Replay) -> list[RowFault]:
        """Waits for the chunks that are due now, however late, so timing can't change a result."""
        faults: list[RowFault] = []
        while self._prefetches and (self._prefetches[0].wanted & replay.starved(self.steps)).any():
            result = await self._waiting(self._prefetches[0].reply())
            due = self._prefetches.pop(0)
            self._midway = isinstance(result, Prediction)
            faults += self._load(replay, due.asked, due.wanted, unwrap(result), prefetched=True)
        return faults

    async def _waiting(self, work: Awaitable[_T]) -> _T:
        """Whatever ends this wait, the step can be taken again."""
        self._midway = False
        result = await work
        self._midway = True
        return result

    async def _prefetch(self, request: PredictRequest) -> Result:
        try:
            return await self._model.predict(request)
        except Exception as error:
            return as_error(error)

    def _request(
        self, replay: Replay, lanes: Array, observations: Tensors, *, copy: bool
    ) -> PredictRequest:
        """Those lanes' rows. Only with `copy` may the caller reuse its buffers before the reply."""
        return PredictRequest(
            self.episodes[lanes],
            self.steps[lanes],
            take(observations, lanes) if copy or not lanes.all() else observations,
            None if self._seeds is None else self._seeds[lanes],
            replay.played[lanes],
            None if self._history is None else self._history.rows(lanes, self.steps),
        )

    def _load(
        self,
        replay: Replay,
        asked: Array,
        wanted: Array,
        prediction: Prediction,
        *,
        prefetched: bool,
    ) -> list[RowFault]:
        self.last, rows = prediction, np.flatnonzero(asked).tolist()
        faults = [RowFault(rows[f.row], f.error) for f in prediction.faults if wanted[rows[f.row]]]
        if (good := wanted & ~marked(len(asked), faults)).any():
            replay.load(
                good, self.steps, take(prediction.actions, good[asked]), prefetched=prefetched
            )
        return faults

    def _remembered(self, observations: Tensors) -> Tensors:
        specs = self._model.spec.observations
        return {key: v for key, v in observations.items() if specs is None or specs[key].history}

    def _without(self, faults: Sequence[RowFault]) -> Array:
        return self.active & ~marked(len(self.active), faults) if faults else self.active

    def _leave(self, lanes: Array) -> list[Pending[Result]]:
        """Makes lanes idle. Returns the predicts in flight that include any of them."""
        in_flight = [p.reply for p in self._prefetches if (p.wanted & lanes).any()]
        for prefetch in self._prefetches:
            prefetch.wanted = prefetch.wanted & ~lanes
        self._prefetches = [prefetch for prefetch in self._prefetches if prefetch.wanted.any()]
        if self._replay is not None:
            self._replay.restart(lanes)
        if self._history is not None:
            self._history.clear(lanes)
        if self._broken or self._ahead is not None:
            self._broken, self._ahead = bool((self.active & ~lanes).any()), None
        self._set_active(self.active & ~lanes)
        return in_flight

    def _set_active(self, active: Array) -> None:
        self.active, self._all_active = active, bool(active.all())
        self._quiet_steps = 0


def _with(array: Array, lanes: Array, values: Array | int) -> Array:
    array = array.copy()
    array[lanes] = values
    return array
