"""What the gRPC services share: who may call, errors as statuses, and unary calls."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ...core.errors import MotorpoolError, UnauthenticatedError
from ...core.model import as_error
from ...core.wire import codec
from ...core.wire.framing import FramingError, Status, status_of
from ..security import Security

ADMIN, HEALTH = "motorpool.v1.AdminService", "grpc.health.v1.Health"

Context = grpc.aio.ServicerContext[Any, Any]
_M = TypeVar("_M", bound=Message)


def check_call(security: Security, path: str, token: str | None, *, from_a_page: bool) -> None:
    """Raises UnauthenticatedError. Health needs no token."""
    service = path.removeprefix("/").partition("/")[0]
    if from_a_page:
        raise UnauthenticatedError("web pages may not call this server")
    if service != HEALTH:
        security.authenticate(token, admin=service == ADMIN)


def unary(kind: type[_M], handle: Callable[[_M, Context], Awaitable[Message]]) -> Any:
    async def call(data: bytes, context: Context) -> bytes:
        try:
            # Parsed here rather than by gRPC, which would give garbage an untyped error.
            return (await handle(codec.parse(kind, data), context)).SerializeToString()
        except Exception as error:
            fail(context, as_error(error))
            return b""

    return grpc.stream_unary_rpc_method_handler(one_message(call))


def one_message(handle: Callable[[bytes, Context], Awaitable[object]]) -> Any:
    """As a handler of a stream of requests, since grpcio never ends a unary call that has none."""

    async def call(_: object, context: Context) -> object:
        if isinstance(data := await context.read(), bytes):
            return await handle(data, context)
        return fail(context, FramingError("the call has no whole message", Status.UNIMPLEMENTED))

    return call


def fail(context: Context, error: MotorpoolError) -> None:
    """Sets a call's status. `context.abort` would leave a cycle that keeps the request alive."""
    encoded = codec.encode_error(error.with_traceback(None))
    context.set_code(grpc.StatusCode[status_of(error).name])
    context.set_details(encoded.message)
    context.set_trailing_metadata(((codec.ERROR_METADATA_KEY, encoded.SerializeToString()),))
