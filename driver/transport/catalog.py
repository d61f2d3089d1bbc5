"""Lists, loads and unloads a server's models."""

from dataclasses import dataclass

from google.protobuf.message import Message

from ...core.host.waiting import OnThreads, finish
from ...core.specs import ModelSpec
from ...core.wire import spec_codec
from ...protos import policy_pb2 as pb
from .endpoint import Endpoint
from .link import Link


@dataclass(frozen=True)
class ServedModel:
    alias: str
    version: str
    spec: ModelSpec


@dataclass(frozen=True)
class LoadedModel(ServedModel):
    finishing_episodes: int
    """Those that are still running on an earlier version."""
    num_staying: int
    staying: list[tuple[str, str, str]]
    """Clients whose new episodes stay on an earlier version too: the first few, each with that
    version and the reason."""


def list_models(endpoint: Endpoint) -> list[ServedModel]:
    """Those of the endpoint's first server, sorted by alias."""
    data = _call(
        endpoint, endpoint.addresses[0], "PolicyService/ListModels", pb.ListModelsRequest()
    )
    return list(map(_decode, pb.ListModelsResponse.FromString(data).models))


def load_model(endpoint: Endpoint, alias: str, name: str, *, replace: bool) -> list[LoadedModel]:
    """Has each server load `name` from its models folder. The token must be the admin's."""
    message = pb.LoadModelRequest(alias=alias, name=name, replace=replace)
    replies = [_call(endpoint, at, "AdminService/LoadModel", message) for at in endpoint.addresses]
    return [
        LoadedModel(
            **vars(_decode(reply.model)),
            finishing_episodes=reply.finishing_episodes,
            num_staying=reply.num_staying,
            staying=[(route.client, route.version, route.reason) for route in reply.staying],
        )
        for reply in map(pb.LoadModelResponse.FromString, replies)
    ]


def unload_model(endpoint: Endpoint, alias: str) -> None:
    for address in endpoint.addresses:
        _call(endpoint, address, "AdminService/UnloadModel", pb.UnloadModelRequest(alias=alias))


def _call(endpoint: Endpoint, address: str, method: str, message: Message) -> bytes:
    link = Link(address, endpoint, OnThreads())
    try:
        return finish(link.call(method, message.SerializeToString(), endpoint.timeout_s))
    finally:
        link.close()


def _decode(message: pb.Model) -> ServedModel:
    return ServedModel(message.alias, message.version, spec_codec.decode_model_spec(message.spec))
