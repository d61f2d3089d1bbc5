"""gRPC reflection, as v1 and v1alpha. They differ in name alone, and grpcio has only the latter."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ...core.errors import MotorpoolError
from ...core.wire import codec
from .grpc_calls import Context, fail

_NAMES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def handlers(services: Sequence[str]) -> dict[str, dict[str, Any]]:
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    with contextlib.suppress(TypeError):  # A later grpcio has registered it already.
        descriptor_pool.Default().Add(text_format.Parse(renamed, type(alpha)()))
    servicer: Any = reflection.aio.ReflectionServicer([*services, *_NAMES])  # pyright: ignore[reportAttributeAccessIssue]

    async def answer(messages: AsyncIterator[bytes], context: Context) -> None:
        parsed = (codec.parse(reflection_pb2.ServerReflectionRequest, m) async for m in messages)
        try:
            async for reply in servicer.ServerReflectionInfo(parsed, context):
                await context.write(reply.SerializeToString())
        except MotorpoolError as error:
            fail(context, error)

    handler = grpc.stream_stream_rpc_method_handler(answer)
    return {name: {"ServerReflectionInfo": handler} for name in _NAMES}
