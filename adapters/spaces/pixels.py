"""Gives an env's 8-bit images to a model that is known to scale them itself."""

from dataclasses import replace

import numpy as np

from ...core.rows import PredictRequest
from ...core.specs import UNNAMED, ModelSpec, Specs


def with_envs_pixels(spec: ModelSpec, emitted: Specs | None) -> Specs | None:
    """The model's observation specs, with its "pixels" inputs in the env's shape and type.

    If nothing changes, the result is `spec.observations` itself.
    """
    if spec.observations is None or emitted is None:
        return spec.observations
    changed = {}
    for key, wanted in spec.observations.items():
        given = emitted.get(key, emitted.get(UNNAMED) if key == spec.sole_key else None)
        if wanted.coding == "pixels" and given is not None and given.dtype == np.uint8:
            channels, *size = wanted.shape
            if given.shape in (wanted.shape, (*size, channels)):
                changed[key] = replace(wanted, shape=given.shape, dtype=given.dtype, coding=None)
    return {**spec.observations, **changed} if changed else spec.observations


def as_models_pixels(request: PredictRequest, spec: ModelSpec) -> PredictRequest:
    """Converts the images of a request that was checked against `with_envs_pixels`."""
    observations = dict(request.observations)
    for key, wanted in (spec.observations or {}).items():
        if wanted.coding == "pixels":
            images = observations[key]
            if images.shape[1:] != wanted.shape:
                images = np.moveaxis(images, -1, 1)
            observations[key] = np.ascontiguousarray(images, wanted.dtype)
    return replace(request, observations=observations)
