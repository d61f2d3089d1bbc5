"""Sends many clients' single rows together, for a policy that keeps nothing between steps.

For a small model, a request's way through the dispatch costs several times its row's share of the
forward pass. So the rows that arrive together go as one request.
"""

import asyncio
from collections.abc import Awaitable

import numpy as np

from ...core.errors import MotorpoolError
from ...core.grouping import let_arrivals_join
from ...core.ids import new_episode_ids
from ...core.model import RuntimeModel, as_error
from ...core.rows import PredictRequest, concatenate
from ...core.specs import Tensors

_Waiting = tuple[Tensors, "asyncio.Future[Tensors]"]


class RowPool:
    def __init__(self, route: RuntimeModel, *, max_rows: int) -> None:
        self._route, self._max_rows = route, max_rows
        self._episodes = new_episode_ids(1)
        self._waiting: list[_Waiting] = []
        self._sending: set[asyncio.Task[None]] = set()

    def run_alone(self, row: Tensors) -> Awaitable[Tensors]:
        """As `submit`, in the caller's own task."""
        return only_row(self._route, PredictRequest(self._episodes[:1], np.zeros(1, np.int64), row))

    def submit(self, row: Tensors) -> "asyncio.Future[Tensors]":
        """The chunk for one checked row."""
        loop = asyncio.get_running_loop()
        if not 0 < len(self._waiting) < self._max_rows:
            self._waiting = []
            self._sending.add(task := loop.create_task(self._send(self._waiting)))
            task.add_done_callback(self._sending.discard)
        self._waiting.append((row, future := loop.create_future()))
        return future

    async def _send(self, waiting: list[_Waiting]) -> None:
        await let_arrivals_join(waiting.__len__)
        if waiting is self._waiting:
            self._waiting = []
        if (lacking := len(waiting) - len(self._episodes)) > 0:
            self._episodes = np.concatenate([self._episodes, new_episode_ids(lacking)])
        rows, steps = concatenate([row for row, _ in waiting]), np.zeros(len(waiting), np.int64)
        actions: Tensors = {}
        errors: dict[int, MotorpoolError]
        try:
            reply = await self._route.predict(
                PredictRequest(self._episodes[: len(steps)], steps, rows)
            )
            actions, errors = reply.actions, {fault.row: fault.error for fault in reply.faults}
        except Exception as error:
            errors = dict.fromkeys(range(len(waiting)), as_error(error))
        for row, (_, future) in enumerate(waiting):
            if future.cancelled():
                continue
            if row in errors:
                future.set_exception(errors[row])
            else:
                future.set_result({key: chunks[row] for key, chunks in actions.items()})


async def only_row(route: RuntimeModel, request: PredictRequest) -> Tensors:
    prediction = await route.predict(request)
    if prediction.faults:
        raise prediction.faults[0].error
    return {key: chunks[0] for key, chunks in prediction.actions.items()}
