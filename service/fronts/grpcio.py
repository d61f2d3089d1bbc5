"""The gRPC front: it translates protobuf to and from the dispatch, and errors to statuses."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ...core.errors import InvalidInputError, MotorpoolError, UnauthenticatedError
from ...core.ids import EPISODE_ID
from ...core.model import unwrap
from ...core.specs import Playback, Spaces
from ...core.wire import codec, spec_codec
from ...protos import policy_pb2 as pb
from ..admin import Admin
from ..dispatch import Dispatch
from ..registry import Entry
from ..security import Address, Security
from . import grpc_text
from .grpc_calls import Context, fail, unary, unary_on_bytes
from .local import LocalFront
from .predicts import answer, answer_stream_message

_POLICY, _ADMIN = "motorpool.v1.PolicyService", "motorpool.v1.AdminService"


class GrpcFront:
    def __init__(
        self, dispatch: Dispatch, admin: Admin, security: Security, local: LocalFront | None
    ) -> None:
        self._local, self._port = local, 0
        self._dispatch, self._admin, self._security = dispatch, admin, security
        self._health: Any = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        self._server = grpc.aio.server(
            interceptors=[_Gate(dispatch, security)],
            options=[
                ("grpc.max_receive_message_length", dispatch.limits.max_message_bytes),
                # By default a second server would share the port, and take half of the clients.
                ("grpc.so_reuseport", 0),
                # Clients ping every 20 s, which by default would get them disconnected.
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
                ("grpc.keepalive_permit_without_calls", 1),
            ],
        )
        policy = {
            "ListModels": unary(pb.ListModelsRequest, self._list_models),
            "Resolve": unary(pb.ResolveRequest, self._resolve),
            "Predict": unary_on_bytes(self._predict),
            "PredictStream": grpc.stream_stream_rpc_method_handler(self._predict_stream),
            "Reset": unary(pb.ResetRequest, self._reset),
            "Release": unary(pb.ReleaseRequest, self._release),
        }
        admin_calls = {
            "LoadModel": unary(pb.LoadModelRequest, self._load_model),
            "UnloadModel": unary(pb.UnloadModelRequest, self._unload_model),
        }
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(_POLICY, policy),
                grpc.method_handlers_generic_handler(_ADMIN, admin_calls),
                grpc.method_handlers_generic_handler(
                    grpc_text.SERVICE, grpc_text.handlers(dispatch)
                ),
            ]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [
            _POLICY,
            _ADMIN,
            grpc_text.SERVICE,
            health.SERVICE_NAME,
            reflection.SERVICE_NAME,
        ]
        reflection.enable_server_reflection(services, self._server)

    async def start(self, address: Address) -> Address:
        """Returns the address with the port that it got."""
        try:
            if (tls := self._security.tls) is None:
                port = self._server.add_insecure_port(str(address))
            else:
                pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
                port = self._server.add_secure_port(
                    str(address), grpc.ssl_server_credentials([pair])
                )
        except RuntimeError:
            raise InvalidInputError(
                f"can't listen on {address}: is another server using it?"
            ) from None
        self._port = port
        await self._health.set(_POLICY, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return Address(address.host, port)

    async def stop_being_ready(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await self._server.stop(grace=0.1)  # Time for the last replies to be written.

    async def _predict_stream(self, _: object, context: Context) -> None:
        while (data := await context.read()) is not grpc.aio.EOF:  # pyright: ignore[reportAttributeAccessIssue]
            try:
                reply = await answer_stream_message(self._dispatch, data)
            except MotorpoolError as error:
                fail(context, error)
                return
            except asyncio.CancelledError as cancelled:
                # gRPC keeps this exception in a cycle, which mustn't keep the request too.
                raise cancelled.with_traceback(None) from None
            finally:
                del data
            # A batch's replies are all encoded before any is written. Alternating with gRPC and
            # the kernel, the same Python runs on cold caches, at half the speed.
            await asyncio.sleep(0)
            await context.write(reply)

    async def _predict(self, data: bytes, context: Context) -> Message:
        message, contents = codec.parse_request(data)
        result = await answer(self._dispatch, message, context.time_remaining(), aside=contents)
        codec.encode_prediction(unwrap(result), reply := pb.PredictResponse())
        return reply

    async def _list_models(self, message: pb.ListModelsRequest, context: Context) -> Message:
        return pb.ListModelsResponse(models=map(_model, self._dispatch.registry.entries()))

    async def _resolve(self, message: pb.ResolveRequest, context: Context) -> Message:
        spaces = Spaces(
            *(spec_codec.decode_specs(message, side) for side in ("observations", "actions"))
        )
        playback = Playback(
            horizon=message.horizon if message.HasField("horizon") else None,
            prefetch=message.prefetch,
            ensemble=message.ensemble if message.HasField("ensemble") else None,
        )
        pinned = message.pin_version
        route_id, route = self._dispatch.resolve(
            message.model, spaces, playback, follows=lambda old, new: not pinned
        )
        return pb.ResolveResponse(
            route_id=route_id,
            model=route.alias,
            spec=spec_codec.encode_model_spec(route.spec),
            wants_history=route.wants_history,
            local_socket=self._local
            and pb.LocalSocket(
                name=self._local.name,
                key=self._local.key,
                max_message_bytes=self._dispatch.limits.max_message_bytes,
                port=self._port,
            ),
        )

    async def _reset(self, message: pb.ResetRequest, context: Context) -> Message:
        episodes = codec.decode_column("episode_ids", message.episode_ids, EPISODE_ID)
        await self._dispatch.reset(message.route_id, episodes)
        return pb.ResetResponse()

    async def _release(self, message: pb.ReleaseRequest, context: Context) -> Message:
        await self._dispatch.release(message.route_id)
        return pb.ReleaseResponse()

    async def _load_model(self, message: pb.LoadModelRequest, context: Context) -> Message:
        entry = await self._admin.load(message.alias, message.name, replace=message.replace)
        return pb.LoadModelResponse(model=_model(entry))

    async def _unload_model(self, message: pb.UnloadModelRequest, context: Context) -> Message:
        await self._admin.unload(message.alias)
        return pb.UnloadModelResponse()


class _Gate(grpc.aio.ServerInterceptor):
    """Checks each call's token, once, before any of its messages is read. Health needs none."""

    def __init__(self, dispatch: Dispatch, security: Security) -> None:
        self._dispatch, self._security = dispatch, security

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        service, _, method = handler_call_details.method.removeprefix("/").partition("/")
        metadata = dict(handler_call_details.invocation_metadata)
        try:
            if "origin" in metadata:
                raise UnauthenticatedError("web pages may not call this server")
            if service != health.SERVICE_NAME:
                self._security.authenticate(metadata.get("authorization"), admin=service == _ADMIN)
        except MotorpoolError as error:
            refusal = (
                self._dispatch.refused(error)
                if method.startswith(("Predict", "Generate", "Score"))
                else error
            )

            async def refuse(_: object, context: Context) -> None:
                fail(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def _model(entry: Entry) -> pb.Model:
    spec = spec_codec.encode_model_spec(entry.model.spec)
    return pb.Model(alias=entry.alias, spec=spec, version=entry.version)
