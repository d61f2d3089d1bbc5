"""The wire, as a client in another language would meet it."""

from contextlib import nullcontext

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from motorpool.core import ErrorKind
from motorpool.core.errors import ERROR_TYPES
from motorpool.core.wire import codec, framing
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub
from motorpool.service import metrics
from motorpool.service.fronts import http as http_front

from ..support.graphs import Alone, original
from ..support.processes import Server
from ..support.wire import action, error_of, http, new_id, row

SEEN = [0.1, 0.2, 0.3, 0.4]
STATUSES = {
    "INVALID_INPUT": ("INVALID_ARGUMENT", 422),
    "UNSUPPORTED": ("INVALID_ARGUMENT", 422),
    "UNKNOWN_MODEL": ("NOT_FOUND", 404),
    "EPISODE_LOST": ("FAILED_PRECONDITION", 409),
    "ROUTE_LOST": ("FAILED_PRECONDITION", 409),
    "UNAUTHENTICATED": ("UNAUTHENTICATED", 401),
    "TOO_LARGE": ("RESOURCE_EXHAUSTED", 413),
    "OVERLOADED": ("UNAVAILABLE", 529),
    "DEADLINE_EXCEEDED": ("DEADLINE_EXCEEDED", 504),
    "BROKEN_REPLY": ("INTERNAL", 500),
    "BACKEND_FAILED": ("INTERNAL", 500),
}


@pytest.fixture(scope="module")
def server(server, usual_policies, port_flags):
    with Server(*usual_policies, *port_flags) if port_flags else nullcontext(server) as running:
        yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return PolicyServiceStub(channel)


@pytest.fixture
def alone(models):
    return Alone(original(models / "lstm.onnx"))


@pytest.mark.parametrize("kind", ErrorKind)
def test_every_kind_of_error_has_every_mapping(kind):
    assert (grpc.StatusCode[framing.STATUS[kind].name].name, http_front.STATUS[kind]) == STATUSES[
        kind.name
    ]
    assert (
        type(codec.decode_error(codec.encode_error(ERROR_TYPES[kind]("why")))) is ERROR_TYPES[kind]
    )
    assert kind.name.lower() in metrics.OUTCOMES


def test_unary_calls_run_an_episode_on_a_route_that_outlives_its_connection(server, stub, alone):
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as other:
        route = PolicyServiceStub(other).Resolve(pb.ResolveRequest(model="lstm")).route_id
    episode = new_id()
    for step in range(3):
        reply = stub.Predict(row(route, episode, step, SEEN))
        np.testing.assert_array_equal(action(reply), alone.act(SEEN))
    assert (reply.usage.rows, reply.usage.frames, reply.timing.batch_rows) == (1, 1, 1)

    stub.Reset(pb.ResetRequest(route_id=route, episode_ids=episode))
    assert (
        stub.Predict(row(route, episode, 3, SEEN)).faults[0].error.kind
        == pb.ERROR_KIND_EPISODE_LOST
    )
    stub.Release(pb.ReleaseRequest(route_id=route))
    with pytest.raises(grpc.RpcError) as caught:
        stub.Predict(row(route, new_id(), 0, SEEN))
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert error_of(caught.value).kind == pb.ERROR_KIND_ROUTE_LOST


def test_a_group_on_the_stream_is_one_pass_with_errors_in_band(stub, alone):
    first, second = (stub.Resolve(pb.ResolveRequest(model="lstm")).route_id for _ in range(2))
    requests = [
        row(first, new_id(), 0, SEEN),
        row(first, new_id(), 0, [1]),
        row("guess", new_id(), 0, SEEN),
        row(second, new_id(), 0, SEEN),
    ]
    expected = alone.act(SEEN)
    replies = list(stub.PredictStream(iter([pb.PredictStreamRequest(requests=requests)] * 2)))
    assert len(replies) == 2
    for good, short, unrouted, other in (reply.results for reply in replies):
        np.testing.assert_array_equal(
            [action(good.prediction), action(other.prediction)], [expected] * 2
        )
        assert good.prediction.timing.batch_rows == 2
        assert (short.error.kind, unrouted.error.kind) == (
            pb.ERROR_KIND_INVALID_INPUT,
            pb.ERROR_KIND_ROUTE_LOST,
        )
        assert "'obs'" in short.error.message


def test_a_route_cant_read_advance_or_reset_anothers_episode(stub, alone):
    mine, theirs = (stub.Resolve(pb.ResolveRequest(model="lstm")).route_id for _ in range(2))
    episode = new_id()
    np.testing.assert_array_equal(
        action(stub.Predict(row(mine, episode, 0, SEEN))), alone.act(SEEN)
    )
    assert stub.Predict(row(theirs, episode, 1, SEEN)).faults
    stub.Predict(row(theirs, episode, 0, [9, 9, 9, 9]))
    stub.Reset(pb.ResetRequest(route_id=theirs, episode_ids=episode))
    stub.Release(pb.ReleaseRequest(route_id=theirs))
    np.testing.assert_array_equal(
        action(stub.Predict(row(mine, episode, 1, SEEN))), alone.act(SEEN)
    )


def test_health_reflection_and_the_listing_answer(channel, stub):
    for service in ("", "motorpool.v1.PolicyService"):
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "motorpool.v1.PolicyService" in database.get_services()
    assert database.FindFileContainingSymbol("motorpool.v1.PolicyService").service
    aliases = [model.alias for model in stub.ListModels(pb.ListModelsRequest()).models]
    assert aliases == sorted(aliases)


def test_http_predicts_one_step_or_an_episode_on_a_route(server, alone):
    status, reply, _ = http(server, "/v1/predict", {"model": "doubler", "observation": [1, 2, 3]})
    assert (status, reply["action"], reply["usage"]["rows"]) == (200, [2, 4], 1)

    route = http(server, "/v1/resolve", {"model": "lstm"})[1]["route_id"]
    body = {"route_id": route, "episode_id": new_id().hex(), "observation": {"obs": SEEN}}
    for step in range(2):
        assert (
            http(server, "/v1/predict", body | {"step": step})[1]["action"]
            == alone.act(SEEN).tolist()
        )
    assert (
        http(server, "/v1/reset", {"route_id": route, "episode_ids": [body["episode_id"]]})[0]
        == 200
    )
    assert http(server, "/v1/predict", body | {"step": 2})[0] == 409
    assert http(server, "/v1/release", {"route_id": route})[0] == 200
    assert http(server, "/v1/models")[1]["models"][1]["alias"] == "lstm"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 422, "JSON"),
        ({"model": "mlp", "observation": [1]}, 422, "expected float32[4]"),
        ({"model": "mlp", "obs": SEEN}, 422, "unknown field `obs`"),
        ({"model": "lstm", "observation": SEEN}, 422, "keeps state"),
        ({"model": "mlpp", "observation": SEEN}, 404, "did you mean 'mlp'"),
        ({"model": "obedient", "observation": [0, 1, 0]}, 500, "the model failed"),
        ({"model": "obedient", "observation": [0, 3, 0]}, 500, "NaN"),
        ({"model": "obedient", "observation": [0.3, 0, 0], "timeout_ms": 20}, 504, "no answer"),
        ({"model": "mlp", "observation": [0] * 1_500_000}, 413, "HTTP body"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_http_errors_have_their_statuses(server, body, status, words):
    got, reply, _ = http(server, "/v1/predict", body)
    assert got == status
    assert words in reply["error"]["message"]
