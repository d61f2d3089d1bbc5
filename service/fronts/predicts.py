"""Predict messages in protobuf, for the two fronts that carry them."""

import asyncio

from ...core.errors import MotorpoolError, TooLargeError
from ...core.model import Result
from ...core.wire import codec
from ...core.wire.shared import SharedMemory
from ...core.wire.splicing import Contents
from ...protos import policy_pb2 as pb
from ..dispatch import Dispatch

MAX_GROUP_REQUESTS = 4096


async def answer_stream_message(
    dispatch: Dispatch, data: bytes, memory: SharedMemory | None = None
) -> bytes:
    """Raises MotorpoolError only where there are no requests to put an error in the place of."""
    try:
        message, contents = codec.parse_stream_message(data)
        if len(requests := message.requests) > MAX_GROUP_REQUESTS:
            raise TooLargeError(f"a message may group {MAX_GROUP_REQUESTS:,} requests")
    except MotorpoolError as error:
        raise dispatch.refused(error) from None
    timeout_s, reply = message.timeout_ms / 1000 or None, pb.PredictStreamResponse()
    asides = contents or [None] * len(requests)
    if len(requests) == 1:
        result = await answer(dispatch, requests[0], timeout_s, memory, asides[0])
        codec.encode_result(result, reply.results.add())
    else:
        pairs = zip(requests, asides, strict=True)
        for result in await asyncio.gather(
            *(answer(dispatch, request, timeout_s, memory, aside) for request, aside in pairs)
        ):
            codec.encode_result(result, reply.results.add())
    return reply.SerializeToString()


async def answer(
    dispatch: Dispatch,
    message: pb.PredictRequest,
    timeout_s: float | None,
    memory: SharedMemory | None = None,
    aside: Contents | None = None,
) -> Result:
    try:
        request = codec.decode_request(message, memory, aside)
    except MotorpoolError as error:
        return dispatch.refused(error)
    try:
        return await dispatch.predict(message.route_id, request, timeout_s)
    except MotorpoolError as error:
        # Its traceback would keep the request alive until the collector next runs.
        return error.with_traceback(None)
