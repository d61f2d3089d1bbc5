"""Sampling noise that depends on the episode's seed and step, and on nothing else."""

import zlib

import numpy as np

from ...core.hashing import mix, uniforms
from ...core.specs import Array


def draw(kind: str, stream: str, seeds: Array, steps: Array, size: int) -> Array:
    """float32[rows, size] of normal, uniform or gumbel noise. Each stream is independent."""
    keys = mix(mix(mix(seeds) + np.uint64(zlib.crc32(stream.encode()))) + steps.astype(np.uint64))
    if kind == "normal":
        radius, angle = uniforms(keys, size), uniforms(mix(keys), size)
        return (np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)).astype(np.float32)
    if kind == "gumbel":
        return -np.log(-np.log(uniforms(keys, size))).astype(np.float32)
    # Rounding down keeps float32 below 1.
    return (np.floor(uniforms(keys, size) * 2**24) * 2.0**-24).astype(np.float32)
