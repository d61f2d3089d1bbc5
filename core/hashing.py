"""Counter-based random numbers: each depends on its key alone, never on what else is in a batch."""

import numpy as np

from .specs import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(keys: Array) -> Array:
    """Scrambles uint64 keys, one to one, with the SplitMix64 finaliser."""
    bits = keys + _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniforms(keys: Array, count: int) -> Array:
    """[len(keys), count] float64 values, strictly between 0 and 1."""
    bits = mix(keys[:, None] + np.arange(count, dtype=np.uint64) * _GOLDEN)
    return ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
