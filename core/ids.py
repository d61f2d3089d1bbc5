"""Episode ids: UUIDv7s, held as one array of 16-byte entries."""

import uuid

import numpy as np

from .specs import Array

EPISODE_ID = np.dtype("V16")


def new_episode_ids(count: int) -> Array:
    """Ids that have never been used. Their timestamps can run ahead: read no time from them."""
    import uuid6  # Here, so that chunk replay imports with NumPy alone.

    return np.frombuffer(b"".join(uuid6.uuid7().bytes for _ in range(count)), EPISODE_ID).copy()


def format_episode_id(episode: np.void) -> str:
    return str(uuid.UUID(bytes=episode.tobytes()))


def seeds_from_ids(episodes: Array) -> Array:
    """A fresh seed for each episode, from the random half of its id."""
    return np.ascontiguousarray(episodes).view(np.uint64)[1::2].copy()
