"""Several discrete choices from one vector of scores."""

from collections.abc import Sequence

import numpy as np

from ..core.specs import Array


def best_in_branches(scores: Array, counts: Sequence[int]) -> Array:
    """[..., len(counts)] indices, from the scores of one branch after another on the last axis."""
    branches = np.split(scores, np.cumsum(counts)[:-1], axis=-1)
    return np.stack([branch.argmax(axis=-1) for branch in branches], axis=-1)
