"""gRPC reflection, as v1 and v1alpha. They differ in name alone, and grpcio has only the latter."""

import contextlib
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection, reflection_pb2

_NAMES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def handlers(services: Sequence[str]) -> dict[str, dict[str, Any]]:
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    with contextlib.suppress(TypeError):  # A later grpcio has registered it already.
        descriptor_pool.Default().Add(text_format.Parse(renamed, type(alpha)()))
    servicer: Any = reflection.aio.ReflectionServicer([*services, *_NAMES])  # pyright: ignore[reportAttributeAccessIssue]
    handler = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return {name: {"ServerReflectionInfo": handler} for name in _NAMES}
