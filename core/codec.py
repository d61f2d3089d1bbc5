"""Arrays, requests, specs and errors, to and from protobuf.

Decoders take bytes from the network: they raise InvalidInputError, and allocate no more than came.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar, get_args

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError, Message

from ..protos import policy_pb2 as pb
from .errors import (
    ERROR_TYPES,
    BackendFailedError,
    ErrorKind,
    InvalidInputError,
    MotorpoolError,
    OverloadedError,
    RequestError,
    kind_of,
)
from .ids import EPISODE_ID
from .model import Result
from .rows import History, Prediction, PredictRequest, RowFault, Timing, Usage
from .shared import SharedMemory
from .specs import BYTES, Array, ImageOrder, ModelSpec, Specs, Tensors, TensorSpec

ERROR_METADATA_KEY = "motorpool-error-bin"
MAX_SPEC_ELEMENTS = 2**26

_M = TypeVar("_M", bound=Message)
_DTYPES: dict[int, np.dtype[Any]] = {
    code: BYTES if name == "DATA_TYPE_BYTES" else np.dtype(name.removeprefix("DATA_TYPE_").lower())
    for name, code in pb.DataType.items()
    if code != pb.DATA_TYPE_UNSPECIFIED
}
_DTYPE_CODES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in _DTYPES.items()}
_KIND_CODES: dict[ErrorKind, Any] = {
    kind: pb.ErrorKind.Value(f"ERROR_KIND_{kind.name}") for kind in ErrorKind
}
_ERROR_TYPES = {code: ERROR_TYPES[kind] for kind, code in _KIND_CODES.items()}
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def parse(kind: type[_M], data: bytes) -> _M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidInputError(f"the message isn't a {kind.__name__}") from None


def encode_tensors(
    tensors: Tensors,
    out: "RepeatedCompositeFieldContainer[pb.Tensor]",
    memory: SharedMemory | None = None,
) -> None:
    for name, values in tensors.items():
        code = _DTYPE_CODES.get(values.dtype)
        if code is None:
            raise InvalidInputError(f"tensor {name!r}: the wire has no type for {values.dtype}")
        if code == pb.DATA_TYPE_BYTES:
            out.add(name=name, dtype=code, shape=values.shape, items=values.tolist())
        elif memory is not None and (offset := memory.write(values)) is not None:
            out.add(name=name, dtype=code, shape=values.shape, shared_offset=offset)
        else:
            out.add(name=name, dtype=code, shape=values.shape, data=values.tobytes())


def decode_tensors(
    messages: Iterable[pb.Tensor], memory: SharedMemory | None = None
) -> dict[str, Array]:
    """Read-only arrays."""
    tensors: dict[str, Array] = {}
    for message in messages:
        name, shape, dtype = message.name, message.shape[:], _DTYPES.get(message.dtype)
        if name in tensors:
            raise InvalidInputError(f"tensor {name!r} came twice")
        if dtype is None:
            raise InvalidInputError(f"tensor {name!r}: dtype {message.dtype} is no DataType")
        try:
            if dtype is BYTES:
                tensors[name] = np.array(message.items[:], BYTES).reshape(shape)
            elif memory is not None and message.HasField("shared_offset"):
                tensors[name] = memory.view(message.shared_offset, dtype, shape[:65])
            else:
                tensors[name] = np.frombuffer(message.data, dtype).reshape(shape)
        except ValueError:
            came = f"{len(message.items)} items" if dtype is BYTES else f"{len(message.data)} bytes"
            raise InvalidInputError(
                f"tensor {name!r}: {came} don't make {dtype} of shape {shape[:16]}"
            ) from None
    return tensors


def decode_column(name: str, data: bytes, dtype: np.dtype[Any]) -> Array:
    if len(data) % dtype.itemsize:
        raise InvalidInputError(
            f"{name}: expected {dtype.itemsize} bytes a row, got {len(data)} bytes in all"
        )
    return np.frombuffer(data, dtype)


def encode_request(
    route_id: str,
    request: PredictRequest,
    out: pb.PredictRequest,
    memory: SharedMemory | None = None,
) -> None:
    out.route_id = route_id
    out.episode_ids = request.episodes.tobytes()
    out.steps = request.steps.tobytes()
    encode_tensors(request.observations, out.observations, memory)
    if request.seeds is not None:
        out.seeds = request.seeds.tobytes()
    if request.played is not None:
        out.played = request.played.tobytes()
    if request.history is not None:
        out.history.counts = request.history.counts.tobytes()
        out.history.steps = request.history.steps.tobytes()
        out.history.played = request.history.played.tobytes()
        encode_tensors(request.history.observations, out.history.observations, memory)


def decode_request(
    message: pb.PredictRequest, memory: SharedMemory | None = None
) -> PredictRequest:
    seeds, played = message.seeds, message.played
    return PredictRequest(
        decode_column("episode_ids", message.episode_ids, EPISODE_ID),
        decode_column("steps", message.steps, _INT64),
        decode_tensors(message.observations, memory),
        decode_column("seeds", seeds, _UINT64) if seeds else None,
        decode_column("played", played, _INT64) if played else None,
        _decode_history(message.history, memory) if message.HasField("history") else None,
    )


def _decode_history(message: pb.History, memory: SharedMemory | None) -> History:
    steps = decode_column("history.steps", message.steps, _INT64)
    played = decode_column("history.played", message.played, _INT64)
    return History(
        decode_column("history.counts", message.counts, _INT64),
        steps,
        decode_tensors(message.observations, memory),
        played if len(played) else np.zeros_like(steps),
    )


def encode_prediction(prediction: Prediction, out: pb.PredictResponse) -> None:
    encode_tensors(prediction.actions, out.actions)
    for fault in prediction.faults:
        out.faults.add(row=fault.row, error=encode_error(fault.error))
    out.versions.extend(prediction.versions)
    timing, usage = out.timing, out.usage
    timing.queue_s, timing.adapt_s, timing.forward_s, timing.batch_rows = prediction.timing
    usage.rows, usage.frames, *tokens = prediction.usage
    if any(tokens):
        usage.MergeFrom(pb.Usage(**prediction.usage._asdict()))


def decode_prediction(message: pb.PredictResponse) -> Prediction:
    faults, t, u = message.faults, message.timing, message.usage
    return Prediction(
        decode_tensors(message.actions),
        [RowFault(fault.row, decode_error(fault.error)) for fault in faults] if faults else (),
        Timing(t.queue_s, t.adapt_s, t.forward_s, t.batch_rows),
        Usage(
            u.rows, u.frames, u.input_tokens, u.output_tokens, u.tokens_estimated, u.cached_tokens
        ),
        message.versions[:],
    )


def encode_result(result: Result, out: pb.PredictResult) -> None:
    if isinstance(result, Prediction):
        encode_prediction(result, out.prediction)
    else:
        out.error.CopyFrom(encode_error(result))


def decode_result(message: pb.PredictResult) -> Result:
    if message.HasField("error"):
        return decode_error(message.error)
    return decode_prediction(message.prediction)


def encode_error(error: MotorpoolError) -> pb.Error:
    return pb.Error(
        kind=_KIND_CODES[kind_of(error)],
        # It can quote the request, and must fit in gRPC's metadata.
        message=str(error).encode(errors="replace")[:1500].decode(errors="ignore"),
        retry_after_ms=error.retry_after_ms if isinstance(error, OverloadedError) else 0,
    )


def decode_error(message: pb.Error) -> RequestError:
    if message.kind == pb.ERROR_KIND_OVERLOADED:
        return OverloadedError(message.message, message.retry_after_ms)
    return _ERROR_TYPES.get(message.kind, BackendFailedError)(message.message)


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
        dtype=_DTYPE_CODES[spec.dtype],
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
    if message.dtype not in _DTYPES:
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
        _DTYPES[message.dtype],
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
