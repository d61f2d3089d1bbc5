"""Specs, to and from protobuf. Decoders raise InvalidInputError."""

import json
import math
from typing import Any, get_args

import numpy as np

from ...protos import policy_pb2 as pb
from ..errors import InvalidInputError
from ..specs import Array, ImageOrder, ModelSpec, Specs, TensorSpec
from .codec import DTYPE_CODES, DTYPES

MAX_SPEC_ELEMENTS = 2**26


def encode_specs(specs: Specs | None) -> pb.TensorSpecs | None:
    if specs is None:
        return None
    return pb.TensorSpecs(tensors=[_encode_spec(name, spec) for name, spec in specs.items()])


def decode_specs(parent: Any, field: str) -> Specs | None:
    """The specs in a field of `parent`, or None if it is absent."""
    if not parent.HasField(field):
        return None
    return {message.name: _decode_spec(message) for message in getattr(parent, field).tensors}


def _encode_spec(name: str, spec: TensorSpec) -> pb.TensorSpec:
    low, high = (_encode_bound(bound, spec) for bound in spec.bounds or (None, None))
    return pb.TensorSpec(
        name=name,
        dtype=DTYPE_CODES[spec.dtype],
        shape=[-1 if size is None else size for size in spec.shape],
        low=low,
        high=high,
        optional=spec.optional,
        history=spec.history,
        image=spec.image,
        squashed=spec.squashed,
    )


def _encode_bound(bound: Array | None, spec: TensorSpec) -> list[float]:
    if bound is None:
        return []
    values = np.asarray(bound, np.float64)
    if values.size == 1:
        return values.ravel().tolist()
    return np.broadcast_to(values, [size or 1 for size in spec.shape]).ravel().tolist()


def _decode_spec(message: pb.TensorSpec) -> TensorSpec:
    where = f"the spec of {message.name!r}"
    sizes = [abs(size) for size in message.shape[:9]]
    if len(sizes) > 8 or math.prod(size or 1 for size in sizes) > MAX_SPEC_ELEMENTS:
        raise InvalidInputError(f"{where}: over 8 axes or {MAX_SPEC_ELEMENTS:,} elements")
    if message.dtype not in DTYPES:
        raise InvalidInputError(f"{where}: dtype {message.dtype} is no DataType")
    bounds = None
    if message.low or message.high:
        low, high = np.array(message.low or [-np.inf]), np.array(message.high or [np.inf])
        if not {low.size, high.size} <= {1, math.prod(sizes)} or not (low <= high).all():
            raise InvalidInputError(f"{where}: expected low <= high, once or for each element")
        low, high = (bound.reshape(sizes if bound.size > 1 else ()) for bound in (low, high))
        bounds = (low, high)
    return TensorSpec(
        tuple(None if size < 0 else size for size in message.shape),
        DTYPES[message.dtype],
        bounds,
        optional=message.optional,
        history=message.history,
        image=next((order for order in get_args(ImageOrder) if order == message.image), None),
        squashed=message.squashed,
    )


_SPEC_SCALARS = (
    "horizon",
    "stateful",
    "recurrent",
    "reads_previous_action",
    "continuous",
    "seeded",
    "reproducible",
)


def encode_model_spec(spec: ModelSpec) -> pb.ModelSpec:
    return pb.ModelSpec(
        observations=encode_specs(spec.observations),
        actions=encode_specs(spec.actions),
        chunk=spec.chunk,
        ensemble=spec.ensemble,
        history_rows=spec.history_rows,
        version=spec.version,
        findings_json=json.dumps(dict(spec.findings)),
        **{name: getattr(spec, name) for name in _SPEC_SCALARS},
    )


def decode_model_spec(message: pb.ModelSpec) -> ModelSpec:
    return ModelSpec(
        observations=decode_specs(message, "observations"),
        actions=decode_specs(message, "actions"),
        chunk=message.chunk or None,
        ensemble=message.ensemble if message.HasField("ensemble") else None,
        history_rows=message.history_rows or None,
        version=message.version or None,
        findings=json.loads(message.findings_json),
        **{name: getattr(message, name) for name in _SPEC_SCALARS},
    )
