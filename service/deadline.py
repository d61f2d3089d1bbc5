"""A request's deadline: `asyncio.timeout`, at a quarter of its cost and with a typed error."""

import asyncio

from ..core.errors import DeadlineExceededError


class Deadline:
    """Cancels what its block is waiting for, which takes a queued request out of its queue."""

    __slots__ = ("_expired", "_timeout_s", "_timer")

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._timer: asyncio.TimerHandle | None = None
        self._expired: asyncio.Task[object] | None = None

    def __enter__(self) -> None:
        if self._timeout_s is not None and (task := asyncio.current_task()) is not None:
            if self._timeout_s <= 0:
                raise self._error()
            self._timer = task.get_loop().call_later(self._timeout_s, self._expire, task)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # If the task was cancelled by its client as well, that stands.
        if self._expired and self._expired.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._error() from None

    def _expire(self, task: "asyncio.Task[object]") -> None:
        self._expired = task
        task.cancel()

    def _error(self) -> DeadlineExceededError:
        seconds = max(self._timeout_s or 0, 0)
        return DeadlineExceededError(f"no answer within {seconds:.3g} s, queue time included")
