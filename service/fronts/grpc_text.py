"""The text service on the gRPC front."""

import contextlib
from typing import Any

import grpc

from ...core.model import as_error
from ...core.wire import codec, text_codec
from ...protos import text_pb2 as pb
from .. import text
from ..dispatch import Dispatch
from .grpc_calls import Context, fail, one_message, unary

SERVICE = "motorpool.v1.TextService"


def handlers(dispatch: Dispatch) -> dict[str, Any]:
    async def generate(data: bytes, context: Context) -> None:
        try:
            message = codec.parse(pb.GenerateRequest, data)
            messages, sampling = (
                text_codec.decode_messages(message.messages),
                text_codec.decode_sampling(message),
            )
            # At the call's deadline gRPC cancels this, and so the generation.
            async with contextlib.aclosing(
                text.generate(dispatch, message.model, messages, sampling)
            ) as pieces:
                async for piece in pieces:
                    await context.write(text_codec.encode_piece(piece).SerializeToString())
        except Exception as error:
            fail(context, as_error(error))

    async def score(message: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        scores = await text.score(
            dispatch,
            message.model,
            text_codec.decode_messages(message.messages),
            message.options[:],
            conditional=not message.allow_none,
            timeout_s=context.time_remaining(),
        )
        return text_codec.encode_scores(scores)

    return {
        "Generate": grpc.stream_stream_rpc_method_handler(one_message(generate)),
        "Score": unary(pb.ScoreRequest, score),
    }
