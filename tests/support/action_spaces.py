"""A graph that gives logits, and a check of an action against its space."""

import numpy as np
from gymnasium.spaces import Dict, Tuple

from .graphs import write

SCORES = np.float32([0.1, 0.9, -0.3, 0.7, -0.2])
LOGITS = "(float[1, 5] obs) => (float[1, 5] logits) { logits = Identity(obs) }"


def graph(folder, text):
    return write(folder / "m.onnx", text, sizes=np.array([3, 2]))


def assert_is(space, action, expected):
    """In the space's own structure and types, and equal."""
    if isinstance(space, Tuple | Dict):
        assert type(action) is type(expected)
        assert len(action) == len(expected)
        for key in space.keys() if isinstance(space, Dict) else range(len(space)):
            assert_is(space[key], action[key], expected[key])
    else:
        assert (action.dtype, action.shape) == (space.dtype, space.shape)
        np.testing.assert_allclose(action, expected, rtol=1e-6)
