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
"""The pause between resets. Among thousands of lanes, some episodes end at every step."""


class Janitor:
    def __init__(self, model: RuntimeModel, waiter: Waiter) -> None:
        self._model, self._waiter = model, waiter
        self._lock = threading.Lock()
        self._ended: list[tuple[Array, Sequence[Pending[Any]]]] = []
        self._sweeping = False
        self._sweeper: Pending[None] | None = None

    def discard(self, episodes: Array, in_flight: Sequence[Pending[Any]]) -> None:
        """Resets these episodes in the background. It first waits for their predicts in flight,
        which could otherwise create their state again.
        """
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
            for pending in in_flight:
                await pending()
        episodes = np.concatenate([episodes for episodes, _ in ended])
        try:
            if len(episodes):
                await self._model.reset_adapter(episodes)
        except Exception as error:
            log.warning("%d ended episodes couldn't be reset: %s", len(episodes), error)
