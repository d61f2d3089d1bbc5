"""The client. `motorpool.driver.rollout` evaluates policies in Gymnasium envs."""

from ..core.text import Sampling
from .aio import AsyncConnection, AsyncEpisode, AsyncLanes, LaneError, connect_async
from .client import Connection, Episode, Lanes, connect
from .text import connect_text, connect_text_async
from .transport.endpoint import Endpoint

__all__ = [
    "AsyncConnection",
    "AsyncEpisode",
    "AsyncLanes",
    "Connection",
    "Endpoint",
    "Episode",
    "LaneError",
    "Lanes",
    "Sampling",
    "connect",
    "connect_async",
    "connect_text",
    "connect_text_async",
]
