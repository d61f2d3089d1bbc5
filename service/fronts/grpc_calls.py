"""What the gRPC front's services share: errors as statuses, and unary calls."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ...core.errors import ErrorKind, MotorpoolError, kind_of
from ...core.model import as_error
from ...core.wire import codec

STATUS = {
    ErrorKind.INVALID_INPUT: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorKind.UNSUPPORTED: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorKind.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    ErrorKind.EPISODE_LOST: grpc.StatusCode.FAILED_PRECONDITION,
    ErrorKind.ROUTE_LOST: grpc.StatusCode.FAILED_PRECONDITION,
    ErrorKind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    ErrorKind.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.OVERLOADED: grpc.StatusCode.UNAVAILABLE,
    ErrorKind.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorKind.BROKEN_REPLY: grpc.StatusCode.INTERNAL,
    ErrorKind.BACKEND_FAILED: grpc.StatusCode.INTERNAL,
}

Context = grpc.aio.ServicerContext[Any, Any]
_M = TypeVar("_M", bound=Message)


def unary(kind: type[_M], handle: Callable[[_M, Context], Awaitable[Message]]) -> Any:
    # Parsed here rather than by gRPC, which would give garbage an untyped error.
    return unary_on_bytes(lambda data, context: handle(codec.parse(kind, data), context))


def unary_on_bytes(handle: Callable[[bytes, Context], Awaitable[Message]]) -> Any:
    async def call(data: bytes, context: Context) -> bytes:
        try:
            return (await handle(data, context)).SerializeToString()
        except Exception as error:
            fail(context, as_error(error))
            return b""

    return grpc.unary_unary_rpc_method_handler(call)


def fail(context: Context, error: MotorpoolError) -> None:
    """Sets a call's status. `context.abort` would leave a cycle that keeps the request alive."""
    encoded = codec.encode_error(error.with_traceback(None))
    context.set_code(STATUS[kind_of(error)])
    context.set_details(encoded.message)
    context.set_trailing_metadata(((codec.ERROR_METADATA_KEY, encoded.SerializeToString()),))
