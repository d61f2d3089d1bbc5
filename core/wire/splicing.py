"""Large predict messages, whose tensors' contents go around protobuf.

Protobuf would copy them three more times on the way out, and twice on the way in. Fields may come
in any order, so protobuf still writes and reads all the others.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError

from ...protos import policy_pb2 as pb
from .fields import Buffer, Reader, UnusualError, field

MIN_BYTES = 2**18
"""Below this, copies cost less than reading fields in Python."""
BYTES_PER_FIELD = 2**12
"""Copying so many takes about as long as reading one field."""

_REQUESTS = pb.PredictStreamRequest.REQUESTS_FIELD_NUMBER
_OBSERVATIONS = pb.PredictRequest.OBSERVATIONS_FIELD_NUMBER
_HISTORY = pb.PredictRequest.HISTORY_FIELD_NUMBER
_PAST_OBSERVATIONS = pb.History.OBSERVATIONS_FIELD_NUMBER
_DATA, _ITEMS = pb.Tensor.DATA_FIELD_NUMBER, pb.Tensor.ITEMS_FIELD_NUMBER


class Content(NamedTuple):
    """Those two fields of a Tensor."""

    data: Buffer = b""
    items: Sequence[Buffer] = ()


class Contents(NamedTuple):
    """Of each tensor of a PredictRequest, in order."""

    observations: list[Content]
    history: list[Content]


def join(message: pb.PredictStreamRequest, contents: Sequence[Contents]) -> list[Buffer]:
    """The parts of a message, as if its tensors had these contents. It uses the message up."""
    parts: list[Buffer] = []
    for request, own in zip(message.requests, contents, strict=True):
        inner = _tensor_fields(_OBSERVATIONS, request.observations, own.observations)
        if request.HasField("history"):
            past = _tensor_fields(_PAST_OBSERVATIONS, request.history.observations, own.history)
            inner += field(_HISTORY, [request.history.SerializeToString(), *past])
            request.ClearField("history")
        parts += field(_REQUESTS, [request.SerializeToString(), *inner])
    del message.requests[:]
    return [message.SerializeToString(), *parts]


def _tensor_fields(
    number: int, tensors: "RepeatedCompositeFieldContainer[pb.Tensor]", contents: list[Content]
) -> list[Buffer]:
    """Takes the tensors out of their message."""
    parts: list[Buffer] = []
    for tensor, (data, items) in zip(tensors, contents, strict=True):
        inner = field(_DATA, [data]) if data else []
        for item in items:
            inner += field(_ITEMS, [item])
        parts += field(number, [tensor.SerializeToString(), *inner])
    del tensors[:]
    return parts


def cut(data: Buffer) -> tuple[pb.PredictStreamRequest, list[Contents]] | None:
    """Undoes `join`, with contents that are views of the data. None where protobuf should parse it
    whole, which includes all that is malformed.
    """
    with contextlib.suppress(UnusualError, DecodeError):
        rest, (requests,) = (reader := _reader(data)).split(memoryview(data), _REQUESTS)
        message = pb.PredictStreamRequest.FromString(rest)
        return message, [_cut_request(reader, part, message.requests.add()) for part in requests]
    return None


def cut_request(data: Buffer) -> tuple[pb.PredictRequest, Contents] | None:
    """As `cut`, for a request on its own."""
    with contextlib.suppress(UnusualError, DecodeError):
        message = pb.PredictRequest()
        return message, _cut_request(_reader(data), memoryview(data), message)
    return None


def _reader(data: Buffer) -> Reader:
    return Reader(max_fields=64 + len(data) // BYTES_PER_FIELD)


def _cut_request(reader: Reader, data: memoryview, out: pb.PredictRequest) -> Contents:
    rest, (tensors, histories) = reader.split(data, _OBSERVATIONS, _HISTORY)
    out.MergeFromString(rest)
    contents = Contents([_cut_tensor(reader, t, out.observations.add()) for t in tensors], [])
    for history in histories:  # A message that comes twice is merged.
        rest, (tensors,) = reader.split(history, _PAST_OBSERVATIONS)
        out.history.SetInParent()
        out.history.MergeFromString(rest)
        contents.history.extend(
            _cut_tensor(reader, t, out.history.observations.add()) for t in tensors
        )
    return contents


def _cut_tensor(reader: Reader, data: memoryview, out: pb.Tensor) -> Content:
    rest, (values, items) = reader.split(data, _DATA, _ITEMS)
    out.MergeFromString(rest)
    return Content(values[-1] if values else b"", items)  # Of bytes that come twice, the last win.
