"""How many episodes may be live at once, over all routes."""

import math

from ..core.errors import OverloadedError, TooLargeError

_RETRY_AFTER_MS = 250


class EpisodeBudget:
    """A new episode that doesn't fit is refused. A live one is never evicted for it."""

    def __init__(self, *, max_episodes: float = math.inf, max_bytes: float = math.inf) -> None:
        self._max_episodes, self._max_bytes = max_episodes, max_bytes
        self.num_episodes = 0
        self.num_bytes = 0
        self.closed = False
        """Set while a server drains."""

    def take(self, count: int, bytes_each: int) -> None:
        if count and self.closed:
            raise OverloadedError("the server is shutting down", _RETRY_AFTER_MS)
        for name, held, wanted, limit in (
            ("max-episodes", self.num_episodes, count, self._max_episodes),
            ("max-state-bytes", self.num_bytes, count * bytes_each, self._max_bytes),
        ):
            if held + wanted > limit:
                message = (
                    f"{count:,} new episodes don't fit: {name} is {limit:,}, and {held:,} in use"
                )
                if wanted > limit:
                    raise TooLargeError(message)
                raise OverloadedError(message, _RETRY_AFTER_MS)
        self.num_episodes += count
        self.num_bytes += count * bytes_each

    def give_back(self, count: int, bytes_each: int) -> None:
        self.num_episodes -= count
        self.num_bytes -= count * bytes_each
