"""gRPC's health service. With grpcio's own, a watcher that doesn't read holds up the shutdown."""

import asyncio
from collections.abc import Collection
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ...core.errors import MotorpoolError
from ...core.wire import codec
from .grpc_calls import Context, fail, one_message, unary


def handlers(services: Collection[str], draining: asyncio.Event) -> dict[str, Any]:
    def report(service: str) -> HealthCheckResponse:
        if service and service not in services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if draining.is_set() else "SERVING")

    async def check(message: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if (reply := report(message.service)).status == reply.SERVICE_UNKNOWN:
            context.set_code(grpc.StatusCode.NOT_FOUND)
        return reply

    async def watch(data: bytes, context: Context) -> None:
        try:
            service = codec.parse(HealthCheckRequest, data).service
        except MotorpoolError as error:
            fail(context, error)
            return
        await context.write((first := report(service)).SerializeToString())
        await draining.wait()
        if (last := report(service)) != first:
            await context.write(last.SerializeToString())
        await asyncio.Event().wait()  # Until the call is cancelled.

    return {
        "Check": unary(HealthCheckRequest, check),
        "Watch": grpc.stream_stream_rpc_method_handler(one_message(watch)),
    }
