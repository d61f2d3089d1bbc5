"""Every gRPC service, on grpcio. Behind the port it gets all calls but predicts and resets.

It can also serve the port alone, which is the slow twin that the protocol's tests compare with.
"""

import asyncio
import logging
import secrets
import sys
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message

from ...core.errors import MotorpoolError
from ...core.specs import Playback, Spaces, Terms
from ...core.wire import http2, spec_codec
from ...protos import policy_pb2 as pb
from ..admin import Admin
from ..dispatch import Dispatch, resolve
from ..models import Version
from ..security import Address, Security, cant_listen
from . import grpc_text, health, reflection
from .grpc_calls import ADMIN, HEALTH, Context, check_call, fail, one_message, unary
from .predicts import reset, submit_stream_message, submit_unary
from .relay import PEER_KEY

_POLICY = "motorpool.v1.PolicyService"
_PEER_BYTES = 128
"""Room for the header that the relay adds."""
_MAX_LISTED = 100
"""Of the routes that stay behind at a replacement, and of the versions that a lost one had."""


class GrpcioFront:
    def __init__(
        self, dispatch: Dispatch, admin: Admin, security: Security, *, relayed: bool = False
    ) -> None:
        self._dispatch, self._admin, self._security = dispatch, admin, security
        self._relayed = relayed
        self.unix_socket: pb.UnixSocket | None = None
        """What Resolve offers."""
        self._draining = asyncio.Event()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_the_servers_fault)
        max_header_bytes = http2.MAX_HEADER_BYTES + (_PEER_BYTES if relayed else 0)
        self._server = grpc.aio.server(
            interceptors=[_Gate(dispatch, security)],
            options=[
                ("grpc.max_receive_message_length", dispatch.limits.max_message_bytes),
                # By default a second server would share the port, and take half of the clients.
                ("grpc.so_reuseport", 0),
                # By default a client that pings to keep its connection alive is disconnected.
                ("grpc.http2.max_ping_strikes", 0),
                # By default it refuses calls at random once their metadata passes 8 KiB.
                ("grpc.max_metadata_size", max_header_bytes),
                ("grpc.absolute_max_metadata_size", max_header_bytes),
                # By default it cancels new calls once 1,000 are waiting to be taken up.
                ("grpc.server.max_pending_requests", 4 * http2.MAX_STREAMS),
                ("grpc.server.max_pending_requests_hard_limit", 4 * http2.MAX_STREAMS),
            ],
        )
        self._services = {
            _POLICY: {
                "ListModels": unary(pb.ListModelsRequest, self._list_models),
                "Resolve": unary(pb.ResolveRequest, self._resolve),
                "Predict": grpc.stream_unary_rpc_method_handler(one_message(self._predict)),
                "PredictStream": grpc.stream_stream_rpc_method_handler(self._predict_stream),
                "Reset": unary(pb.ResetRequest, self._reset),
                "Release": unary(pb.ReleaseRequest, self._release),
            },
            ADMIN: {
                "LoadModel": unary(pb.LoadModelRequest, self._load_model),
                "UnloadModel": unary(pb.UnloadModelRequest, self._unload_model),
            },
            grpc_text.SERVICE: grpc_text.handlers(dispatch),
        }
        self._services |= reflection.handlers([*self._services, HEALTH])
        self._services[HEALTH] = health.handlers([*self._services, HEALTH], self._draining)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*service) for service in self._services.items()]
        )

    async def start(self, address: Address) -> Address:
        """Returns the address with the port that it got."""
        try:
            if (tls := self._security.tls) is None:
                port = self._server.add_insecure_port(str(address))
            else:
                pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
                credentials = grpc.ssl_server_credentials([pair])
                port = self._server.add_secure_port(str(address), credentials)
        except RuntimeError:
            raise cant_listen(address) from None
        await self._server.start()
        return Address(address.host, port)

    async def start_privately(self) -> str | tuple[str, int]:
        """Returns where the relay finds it. It checks tokens there as it would on the port."""
        if sys.platform == "linux":
            address = f"motorpool-{secrets.token_hex(8)}"
            self._server.add_insecure_port(f"unix-abstract:{address}")
        else:
            address = "127.0.0.1", self._server.add_insecure_port("127.0.0.1:0")
        await self._server.start()
        return address

    async def stop_being_ready(self) -> None:
        self._draining.set()

    async def stop(self) -> None:
        await self._server.stop(grace=0.1)  # Time for the last replies to be written.

    async def _predict_stream(self, _: object, context: Context) -> None:
        def submit(data: bytes, reply: Any) -> Any:
            return submit_stream_message(self._dispatch, data, None, reply)[1]

        while (data := await context.read()) is not grpc.aio.EOF:  # pyright: ignore[reportAttributeAccessIssue]
            if (reply := await self._answer(partial(submit, data), context)) is None:
                return
            await context.write(reply)

    async def _predict(self, data: bytes, context: Context) -> bytes:
        submit = partial(submit_unary, self._dispatch, data, None, context.time_remaining())
        return await self._answer(submit, context) or b""

    async def _answer(self, submit: Any, context: Context) -> bytes | None:
        """None if the call has failed."""
        result: asyncio.Future[bytes | MotorpoolError] = asyncio.Future()
        try:
            requests = submit(partial(resolve, result))
        except MotorpoolError as error:
            return fail(context, self._dispatch.refused(error))
        try:
            reply = await result
        finally:
            for request in requests:
                request.cancel()
        return reply if isinstance(reply, bytes) else fail(context, reply)

    async def _list_models(self, message: pb.ListModelsRequest, context: Context) -> Message:
        return pb.ListModelsResponse(models=map(_model, self._dispatch.models.listing()))

    async def _resolve(self, message: pb.ResolveRequest, context: Context) -> Message:
        spaces = Spaces(
            *(spec_codec.decode_specs(message, side) for side in ("observations", "actions"))
        )
        playback = Playback(
            horizon=message.horizon if message.HasField("horizon") else None,
            prefetch=message.prefetch,
            ensemble=message.ensemble if message.HasField("ensemble") else None,
        )
        metadata: Any = context.invocation_metadata()
        peer = dict(metadata).get(PEER_KEY) if self._relayed else context.peer().partition(":")[2]
        route = self._dispatch.resolve(
            message.model,
            Terms(spaces, playback, message.pin_version),
            f"gRPC {unquote(peer or '')}",
            earlier_versions=[version[:200] for version in message.earlier_versions[:_MAX_LISTED]],
        )
        return pb.ResolveResponse(
            route_id=route.id,
            model=route.alias,
            spec=spec_codec.encode_model_spec(route.spec),
            wants_history=self._dispatch.binding(route).matched.wants_history,
            unix_socket=self.unix_socket,
        )

    async def _reset(self, message: pb.ResetRequest, context: Context) -> Message:
        await reset(self._dispatch, message)
        return pb.ResetResponse()

    async def _release(self, message: pb.ReleaseRequest, context: Context) -> Message:
        await self._dispatch.release(message.route_id)
        return pb.ReleaseResponse()

    async def _load_model(self, message: pb.LoadModelRequest, context: Context) -> Message:
        loaded = await self._admin.load(message.alias, message.name, replace=message.replace)
        return pb.LoadModelResponse(
            model=_model(loaded.version),
            finishing_episodes=loaded.finishing_episodes,
            num_staying=len(loaded.staying),
            staying=[route._asdict() for route in loaded.staying[:_MAX_LISTED]],
        )

    async def _unload_model(self, message: pb.UnloadModelRequest, context: Context) -> Message:
        await self._admin.unload(message.alias)
        return pb.UnloadModelResponse()


class _Gate(grpc.aio.ServerInterceptor):
    """Checks each call's token, once, before any of its messages is read."""

    def __init__(self, dispatch: Dispatch, security: Security) -> None:
        self._dispatch, self._security = dispatch, security

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path, metadata = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        try:
            token = metadata.get("authorization")
            check_call(self._security, path, token, from_a_page="origin" in metadata)
        except MotorpoolError as error:
            counted = path.rpartition("/")[2].startswith(("Predict", "Generate", "Score"))
            refusal = self._dispatch.refused(error) if counted else error

            async def refuse(_: object, context: Context) -> None:
                fail(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def _is_the_servers_fault(record: logging.LogRecord) -> bool:
    """grpcio also logs a traceback for a call that ended early, or metadata that isn't UTF-8."""
    kind = record.exc_info and record.exc_info[0]
    return not kind or kind.__name__ not in ("ExecuteBatchError", "UnicodeDecodeError")


def _model(version: Version) -> pb.Model:
    spec = spec_codec.encode_model_spec(version.model.spec)
    return pb.Model(alias=version.alias, spec=spec, version=version.id)
