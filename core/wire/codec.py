"""Arrays, requests and errors, to and from protobuf.

Decoders take bytes from the network: they raise InvalidInputError, and allocate no more than came.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError, Message

from ...protos import policy_pb2 as pb
from ..errors import (
    ERROR_TYPES,
    BackendFailedError,
    ErrorKind,
    InvalidInputError,
    MotorpoolError,
    OverloadedError,
    RequestError,
    kind_of,
)
from ..ids import EPISODE_ID
from ..model import Result
from ..rows import History, Prediction, PredictRequest, RowFault, Timing, Usage, size_in_bytes
from ..specs import BYTES, Array, Tensors
from . import splicing
from .fields import Buffer
from .shared import SharedMemory
from .splicing import Content, Contents

ERROR_METADATA_KEY = "motorpool-error-bin"

_M = TypeVar("_M", bound=Message)
DTYPES: dict[int, np.dtype[Any]] = {
    code: BYTES if name == "DATA_TYPE_BYTES" else np.dtype(name.removeprefix("DATA_TYPE_").lower())
    for name, code in pb.DataType.items()
    if code != pb.DATA_TYPE_UNSPECIFIED
}
DTYPE_CODES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in DTYPES.items()}
_KIND_CODES: dict[ErrorKind, Any] = {
    kind: pb.ErrorKind.Value(f"ERROR_KIND_{kind.name}") for kind in ErrorKind
}
_ERROR_TYPES = {code: ERROR_TYPES[kind] for kind, code in _KIND_CODES.items()}
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def parse(kind: type[_M], data: Buffer) -> _M:
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise InvalidInputError(f"the message isn't a {kind.__name__}") from None


def parse_stream_message(data: Buffer) -> tuple[pb.PredictStreamRequest, Sequence[Contents] | None]:
    """A large message's tensors are left empty, and each request's contents are given beside it."""
    cut = splicing.cut(data) if len(data) >= splicing.MIN_BYTES else None
    return cut or (parse(pb.PredictStreamRequest, data), None)


def parse_request(data: Buffer) -> tuple[pb.PredictRequest, Contents | None]:
    """As `parse_stream_message`, for a unary call."""
    cut = splicing.cut_request(data) if len(data) >= splicing.MIN_BYTES else None
    return cut or (parse(pb.PredictRequest, data), None)


def encode_tensors(
    tensors: Tensors,
    out: "RepeatedCompositeFieldContainer[pb.Tensor]",
    memory: SharedMemory | None = None,
    aside: list[Content] | None = None,
) -> None:
    """With `aside`, each tensor's content goes there uncopied, and not in its message."""
    for name, values in tensors.items():
        code = DTYPE_CODES.get(values.dtype)
        if code is None:
            raise InvalidInputError(f"tensor {name!r}: the wire has no type for {values.dtype}")
        is_bytes = code == pb.DATA_TYPE_BYTES
        offset = None if memory is None or is_bytes else memory.write(values)
        if aside is not None:
            out.add(name=name, dtype=code, shape=values.shape, shared_offset=offset)
            aside.append(_content(values) if offset is None else Content())
        elif is_bytes:
            out.add(name=name, dtype=code, shape=values.shape, items=values.tolist())
        elif offset is not None:
            out.add(name=name, dtype=code, shape=values.shape, shared_offset=offset)
        else:
            out.add(name=name, dtype=code, shape=values.shape, data=values.tobytes())


def _content(values: Array) -> Content:
    if values.dtype == BYTES:
        return Content(items=values.tolist())
    return Content(values.ravel().view(np.uint8).data)


def decode_tensors(
    messages: Iterable[pb.Tensor],
    memory: SharedMemory | None = None,
    aside: Sequence[Content] | None = None,
) -> dict[str, Array]:
    """Read-only arrays. `aside` has their contents, if the messages don't."""
    tensors: dict[str, Array] = {}
    for message in messages:
        name, shape, dtype = message.name, message.shape[:], DTYPES.get(message.dtype)
        content = message if aside is None else aside[len(tensors)]
        if name in tensors:
            raise InvalidInputError(f"tensor {name!r} came twice")
        if dtype is None:
            raise InvalidInputError(f"tensor {name!r}: dtype {message.dtype} is no DataType")
        try:
            if dtype is BYTES:
                tensors[name] = np.array([*map(bytes, content.items)], BYTES).reshape(shape)
            elif memory is not None and message.HasField("shared_offset"):
                tensors[name] = memory.view(message.shared_offset, dtype, shape[:65])
            else:
                values = np.frombuffer(content.data, dtype).reshape(shape)
                tensors[name] = values if aside is None else _aligned(values)
        except ValueError:
            came = f"{len(content.items)} items" if dtype is BYTES else f"{len(content.data)} bytes"
            raise InvalidInputError(
                f"tensor {name!r}: {came} don't make {dtype} of shape {shape[:16]}"
            ) from None
    return tensors


def _aligned(values: Array) -> Array:
    """A view of a message may start at any byte, which a model's kernels needn't allow for."""
    if not values.flags.aligned:
        values = values.copy()
        values.flags.writeable = False
    return values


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
    aside: Contents | None = None,
) -> None:
    now, past = aside or (None, None)
    out.route_id = route_id
    out.episode_ids = request.episodes.tobytes()
    out.steps = request.steps.tobytes()
    encode_tensors(request.observations, out.observations, memory, now)
    if request.seeds is not None:
        out.seeds = request.seeds.tobytes()
    if request.played is not None:
        out.played = request.played.tobytes()
    if request.history is not None:
        out.history.counts = request.history.counts.tobytes()
        out.history.steps = request.history.steps.tobytes()
        out.history.played = request.history.played.tobytes()
        encode_tensors(request.history.observations, out.history.observations, memory, past)


def encode_stream_message(
    route_id: str, requests: Sequence[PredictRequest], timeout_ms: int, memory: SharedMemory | None
) -> list[Buffer]:
    """The parts of a PredictStreamRequest. A large one's are views of its arrays."""
    message = pb.PredictStreamRequest(timeout_ms=timeout_ms)
    if not _worth_splicing(requests, memory):
        for request in requests:
            encode_request(route_id, request, message.requests.add(), memory)
        return [message.SerializeToString()]
    contents = [Contents([], []) for _ in requests]
    for request, aside in zip(requests, contents, strict=True):
        encode_request(route_id, request, message.requests.add(), memory, aside)
    return splicing.join(message, contents)


def _worth_splicing(requests: Sequence[PredictRequest], memory: SharedMemory | None) -> bool:
    num_bytes = sum(map(size_in_bytes, requests))
    if num_bytes < splicing.MIN_BYTES:
        return False
    num_items = sum(v.size for r in requests for v in r.observations.values() if v.dtype == BYTES)
    # Shared memory takes all but files and text. Each of those is a field of its own.
    return (memory is None or num_items > 0) and num_bytes >= num_items * splicing.BYTES_PER_FIELD


def decode_request(
    message: pb.PredictRequest, memory: SharedMemory | None = None, aside: Contents | None = None
) -> PredictRequest:
    now, past = aside or (None, None)
    seeds, played = message.seeds, message.played
    return PredictRequest(
        decode_column("episode_ids", message.episode_ids, EPISODE_ID),
        decode_column("steps", message.steps, _INT64),
        decode_tensors(message.observations, memory, now),
        decode_column("seeds", seeds, _UINT64) if seeds else None,
        decode_column("played", played, _INT64) if played else None,
        _decode_history(message.history, memory, past) if message.HasField("history") else None,
    )


def _decode_history(
    message: pb.History, memory: SharedMemory | None, aside: Sequence[Content] | None
) -> History:
    steps = decode_column("history.steps", message.steps, _INT64)
    played = decode_column("history.played", message.played, _INT64)
    return History(
        decode_column("history.counts", message.counts, _INT64),
        steps,
        decode_tensors(message.observations, memory, aside),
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


def encode_results(results: Iterable[Result]) -> bytes:
    """A PredictStreamResponse."""
    message = pb.PredictStreamResponse()
    for result in results:
        if isinstance(result, Prediction):
            encode_prediction(result, message.results.add().prediction)
        else:
            message.results.add(error=encode_error(result))
    return message.SerializeToString()


def decode_results(data: Buffer) -> list[Result]:
    return [
        decode_error(one.error) if one.HasField("error") else decode_prediction(one.prediction)
        for one in parse(pb.PredictStreamResponse, data).results
    ]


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
