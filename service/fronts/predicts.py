"""Predicts and resets in protobuf, for the two gRPC fronts."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from ...core.errors import MotorpoolError, TooLargeError
from ...core.ids import EPISODE_ID
from ...core.model import Result
from ...core.rows import Prediction
from ...core.wire import codec
from ...core.wire.fields import Buffer
from ...core.wire.shared import SharedMemory
from ...core.wire.splicing import Contents
from ...protos import policy_pb2 as pb
from ..dispatch import Dispatch
from ..requests import Decoded, Gathering, Request

MAX_GROUP_REQUESTS = 4096


def submit_stream_message(
    dispatch: Dispatch, data: Buffer, memory: SharedMemory | None, reply: Callable[[bytes], None]
) -> tuple[pb.PredictStreamRequest, Sequence[Request]]:
    """Raises MotorpoolError only where there are no requests to put an error in the place of."""
    message, contents = codec.parse_stream_message(data)
    if (count := len(message.requests)) > MAX_GROUP_REQUESTS:
        raise TooLargeError(f"a message may group {MAX_GROUP_REQUESTS:,} requests")
    gathering = Gathering(count, lambda results: reply(codec.encode_results(results)))
    timeout_s, requests = message.timeout_ms / 1000 or None, list[Request]()
    for index, one in enumerate(message.requests):
        aside, on_result = contents[index] if contents else None, partial(gathering.put, index)
        requests += _submit(dispatch, one, memory, aside, timeout_s, on_result)
    return message, requests


def submit_unary(
    dispatch: Dispatch,
    data: Buffer,
    memory: SharedMemory | None,
    timeout_s: float | None,
    reply: Callable[[bytes | MotorpoolError], None],
) -> Sequence[Request]:
    """Raises MotorpoolError if it doesn't parse."""

    def encode(result: Result) -> None:
        if isinstance(result, Prediction):
            codec.encode_prediction(result, response := pb.PredictResponse())
            reply(response.SerializeToString())
        else:
            reply(result)

    message, aside = codec.parse_request(data)
    return _submit(dispatch, message, memory, aside, timeout_s, encode)


def reset(dispatch: Dispatch, message: pb.ResetRequest) -> asyncio.Future[None]:
    episodes = codec.decode_column("episode_ids", message.episode_ids, EPISODE_ID)
    return dispatch.reset(message.route_id, episodes)


def _submit(
    dispatch: Dispatch,
    message: pb.PredictRequest,
    memory: SharedMemory | None,
    aside: Contents | None,
    timeout_s: float | None,
    on_result: Callable[[Result], None],
) -> Sequence[Request]:
    try:
        request = Decoded(codec.decode_request(message, memory, aside), timeout_s, on_result)
    except MotorpoolError as error:
        on_result(dispatch.refused(error))
        return ()
    dispatch.submit(message.route_id, request)
    return (request,)
