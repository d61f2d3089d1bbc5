"""Tells a model which episodes have ended, without holding up the ones that haven't."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.host.waiting import Pending, Waiter
from ...core.model import RuntimeModel
from ...core.specs import Array

log = logging.getLogger(__name__)

_PAUSE_S = 0.02
"""Between calls. Among thousands of lanes some end at every step, and a call isn't cheap."""


class Janitor:
    def __init__(self, model: RuntimeModel, waiter: Waiter) -> None:
        self._model, self._waiter = model, waiter
        self._lock = threading.Lock()
        self._ended: list[tuple[Array, Sequence[Pending[Any]]]] = []
        self._sweeping = False
        self._sweeper: Pending[None] | None = None

    def discard(self, episodes: Array, in_flight: Sequence[Pending[Any]]) -> None:
        """They are reset once the predicts in flight have landed, which could else outlive that."""
        with self._lock:
            self._ended.append((episodes, in_flight))
            if not self._sweeping:
                self._sweeping = True
                self._sweeper = self._waiter.start(self._sweep())

    async def close(self, episodes: Array, in_flight: Sequence[Pending[Any]]) -> None:
        """Resets these too, and returns when all is done."""
        await self._reset([(episodes, in_flight)])
        if self._sweeper is not None:
            await self._sweeper()

    async def _sweep(self) -> None:
        while True:
            with self._lock:
                ended, self._ended = self._ended, []
                if not ended:
                    self._sweeping = False
                    return
            await self._reset(ended)
            await self._waiter.sleep(_PAUSE_S)

    async def _reset(self, ended: list[tuple[Array, Sequence[Pending[Any]]]]) -> None:
        for _, in_flight in ended:
            for job in in_flight:
                await job()
        episodes = np.concatenate([episodes for episodes, _ in ended])
        try:
            if len(episodes):
                await self._model.reset_adapter(episodes)
        except Exception as error:
            log.warning("%d ended episodes couldn't be reset: %s", len(episodes), error)
