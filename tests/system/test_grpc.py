"""gRPC's specification, as a stock client meets it on the port and on its slow twin."""

import asyncio
import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme
from google.protobuf import descriptor_pb2
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from motorpool import core
from motorpool.driver import connect, connect_async
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub
from motorpool.service.security import Address
from motorpool.service.server import Settings
from motorpool.service.server import running as serving

from ..support.echo import EchoServer, echoed, step, streamed
from ..support.graphs import Alone, original
from ..support.processes import Server
from ..support.raw import POLICY, Raw, framed
from ..support.waiting import until
from ..support.wire import action, error_of, new_id, row

MAX_BYTES = 2**20
SEEN = [0.1, 0.2, 0.3, 0.4]
ALONE = ("grpc.use_local_subchannel_pool", 1)
COMPRESSIONS = [grpc.Compression.Gzip, grpc.Compression.Deflate]


@pytest.fixture(scope="module")
def running(models, port_flags, tmp_path_factory):
    arguments = (models / "lstm.onnx", "--max-message-bytes", MAX_BYTES, *port_flags)
    with EchoServer(tmp_path_factory.mktemp("echo"), *arguments) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.check_unharmed()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [ALONE]) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return PolicyServiceStub(channel)


@pytest.fixture
def route(stub):
    return stub.Resolve(pb.ResolveRequest(model="echo")).route_id


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(*arguments, **options))
    return caught.value


def open_stream(stub, **options):
    """The queue that feeds it, which None closes, and its replies."""
    outbox = queue.SimpleQueue()
    return outbox, stub.PredictStream(iter(outbox.get, None), **options)


def test_a_calls_deadline_takes_its_request_out_of_the_queue(server, stub, route):
    def given_up():  # The client resets the call at the same moment.
        outcomes = ("deadline_exceeded", "cancelled")
        return sum(server.metric("responses_total", outcome=outcome) for outcome in outcomes)

    before = given_up()
    with server.held():
        assert (
            failure(stub.Predict, step(route), timeout=0.2).code() == StatusCode.DEADLINE_EXCEEDED
        )
        late = failure(stub.PredictStream, iter([streamed(route)]), timeout=0.2)
        assert late.code() == StatusCode.DEADLINE_EXCEEDED
        server.wait_for_rows(0)
    assert given_up() == before + 2


def test_a_messages_deadline_is_typed_and_counted_and_spares_its_stream(server, stub, route):
    before = server.metric("responses_total", outcome="deadline_exceeded")
    outbox, replies = open_stream(stub)
    with server.held():
        for _ in range(2):  # The second has the form of the first.
            outbox.put(streamed(route, timeout_ms=20))
            assert next(replies).results[0].error.kind == pb.ERROR_KIND_DEADLINE_EXCEEDED
    outbox.put(streamed(route, 7))
    outbox.put(None)
    assert [*map(echoed, replies)] == [7]
    assert server.metric("responses_total", outcome="deadline_exceeded") == before + 2


def test_a_cancelled_call_leaves_the_queue(server, stub, route):
    before = server.metric("responses_total", outcome="cancelled")
    with server.held():
        calls = [stub.Predict.future(step(route)), stub.PredictStream(iter([streamed(route)]))]
        server.wait_for_rows(2)
        for call in calls:
            call.cancel()
        server.wait_for_rows(0)
    assert server.metric("responses_total", outcome="cancelled") == before + 2


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=["gzip", "deflate"])
def test_any_call_may_be_compressed(stub, route, compression):
    reply = stub.Predict(step(route, 3, size=50_000), compression=compression)
    assert action(reply).tolist() == [3] * 50_000
    messages = [streamed(route, n, size=size) for n, size in enumerate([1, 999, 999, 200_000, 1])]
    replies = stub.PredictStream(iter(messages), compression=compression)
    assert [*map(echoed, replies)] == [0, 1, 2, 3, 4]
    relayed = failure(stub.Resolve, pb.ResolveRequest(model="a" * 999), compression=compression)
    assert error_of(relayed).kind == pb.ERROR_KIND_UNKNOWN_MODEL


@pytest.mark.parametrize("compression", [None, *COMPRESSIONS], ids=["plain", "gzip", "deflate"])
def test_the_size_limit_is_exact_and_holds_once_decompressed(channel, stub, route, compression):
    unparsed = channel.unary_unary(POLICY + "Predict")
    codes = [
        failure(unparsed, bytes(MAX_BYTES + n), compression=compression).code() for n in (0, 1)
    ]
    assert codes == [StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED]
    for call, message in (
        (stub.PredictStream, iter([streamed(route, size=MAX_BYTES)])),
        (stub.Resolve, pb.ResolveRequest(model="a" * MAX_BYTES)),
    ):
        assert failure(call, message, compression=compression).code() == codes[1]
    assert action(stub.Predict(step(route, 2))) == 2


def test_trailers_carry_the_status_its_message_and_the_typed_error(channel, stub, route):
    assert stub.Predict.with_call(step(route))[1].code() == StatusCode.OK
    odd = step(route)
    odd.observations[0].name, odd.observations[0].data = "né 100%41 " + "機" * 5000, b"short"
    for call, message in (
        (stub.Predict, odd),
        (stub.Resolve, pb.ResolveRequest(model="né 100%41")),
    ):
        error = failure(call, message)
        assert "né 100%41" in error.details()
        assert error.details().strip() == error_of(error).message.strip()
    replies = channel.stream_stream(POLICY + "PredictStream")(iter([b"", b"\xff"]))
    assert next(replies) == b""
    assert error_of(failure(lambda: replies)).kind == pb.ERROR_KIND_INVALID_INPUT
    for path in (POLICY + "predict", "/nothing.Here/Predict"):
        assert failure(channel.unary_unary(path), b"").code() == StatusCode.UNIMPLEMENTED


def test_any_call_takes_metadata_up_to_the_limit_and_none_beyond(stub, route):
    for call, message in ((stub.Predict, step(route)), (stub.ListModels, pb.ListModelsRequest())):
        for _ in range(5):  # By default grpcio refuses these at random.
            call(message, metadata=[("baggage", "a" * 15_000), ("trace-bin", b"\0\xff")])
        error = failure(call, message, metadata=[("baggage", "a" * 20_000)])
        assert error.code() == StatusCode.RESOURCE_EXHAUSTED


def test_keepalive_pings_are_answered_however_often_they_come(server, route):
    with Raw(server) as raw:
        for _ in range(10):
            raw.sync()
        raw.send(call := raw.open("PredictStream"), framed(streamed(route, 1)))
        for _ in range(10):
            raw.sync()
        raw.send(call, framed(streamed(route, 2)), end=True)
        assert [*map(echoed, raw.finish(call).messages())] == [1, 2]


async def test_a_burst_of_3000_new_calls_is_answered(server, route):
    async with grpc.aio.insecure_channel(server.address, [ALONE]) as channel:
        stub = PolicyServiceStub(channel)
        with server.held():
            calls = [stub.Predict(step(route, n)) for n in range(3000)]
            await asyncio.to_thread(server.wait_for_rows, 3000)
        assert [action(reply) for reply in await asyncio.gather(*calls)] == [*range(3000)]
        calls = [stub.ListModels(pb.ListModelsRequest()) for _ in range(3000)]
        assert {len(reply.models) for reply in await asyncio.gather(*calls)} == {2}


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_every_service_is_reflected_and_healthy(channel, version):
    def ask(**question):
        info = channel.stream_stream(
            f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        )
        (reply,) = info(
            iter([reflection_pb2.ServerReflectionRequest(**question).SerializeToString()])
        )
        return reflection_pb2.ServerReflectionResponse.FromString(reply)

    names = [service.name for service in ask(list_services="").list_services_response.service]
    assert len(names) == 6
    assert {f"motorpool.v1.{name}Service" for name in ("Policy", "Admin", "Text")} < {*names}
    health = health_pb2_grpc.HealthStub(channel)
    for name in names:
        data = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto[0]
        file = descriptor_pb2.FileDescriptorProto.FromString(data)
        assert name in [f"{file.package}.{service.name}" for service in file.service]
        request = health_pb2.HealthCheckRequest(service=name)
        assert health.Check(request).status == next(health.Watch(request)).status == 1
    unknown = health_pb2.HealthCheckRequest(service="nothing")
    assert failure(health.Check, unknown).code() == StatusCode.NOT_FOUND


def test_tls_and_a_token_work_for_a_stock_client_and_for_ours(tmp_path, port_flags):
    issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    tls = ("--tls-cert", pem, "--tls-key", pem)
    with EchoServer(tmp_path, *tls, *port_flags, token="secret") as server:
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(server.address, credentials) as channel:
            stub, bearer = PolicyServiceStub(channel), [("authorization", "Bearer secret")]
            route = stub.Resolve(pb.ResolveRequest(), metadata=bearer).route_id
            messages = [streamed(route, n, size=100_000) for n in range(3)]
            assert [*map(echoed, stub.PredictStream(iter(messages), metadata=bearer))] == [0, 1, 2]
            assert failure(stub.Predict, step(route)).code() == StatusCode.UNAUTHENTICATED
        with grpc.insecure_channel(server.address) as channel:
            assert (
                failure(PolicyServiceStub(channel).Predict, step(route)).code()
                == StatusCode.UNAVAILABLE
            )

        options, seen = {"tls_ca": tmp_path / "ca", "token": "secret"}, np.arange(1e6, dtype="f4")

        async def act():
            async with connect_async(server.address, **options) as policy:
                return await policy.episode().act({"x": seen})

        with connect(server.address, **options) as policy:
            np.testing.assert_array_equal(policy.episode().act({"x": seen}), seen)
        np.testing.assert_array_equal(asyncio.run(act()), seen)
    assert "Traceback" not in "".join(server.log)


def test_running_episodes_go_on_to_their_end_through_a_drain(models, port_flags):
    with (
        Server(models / "lstm.onnx", *port_flags) as server,
        grpc.insecure_channel(server.address, [ALONE]) as channel,
        connect(server.address, transport="grpc") as policy,
        Raw(server, reading=False) as deaf,
    ):
        stub, states = PolicyServiceStub(channel), []
        route, ids = stub.Resolve(pb.ResolveRequest()).route_id, [new_id(), new_id()]
        alone, ours = Alone(original(models / "lstm.onnx")), policy.episode()
        outbox, replies = open_stream(stub)
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=30
        )
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        deaf.send(deaf.open("/grpc.health.v1.Health/Watch"), framed(b""), end=True)
        channel.subscribe(states.append)
        for number in range(4):
            if number == 2:
                server.process.send_signal(signal.SIGTERM)
                assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
                # GOAWAY idles the channel. grpcio has no way to send one and go on serving.
                until(lambda: port_flags or grpc.ChannelConnectivity.IDLE in states)
            outbox.put(pb.PredictStreamRequest(requests=[row(route, ids[0], number, SEEN)]))
            on_the_stream = action(next(replies).results[0].prediction)
            unary = action(stub.Predict(row(route, ids[1], number, SEEN)))
            np.testing.assert_array_equal(
                [on_the_stream, unary, ours.act(SEEN)], [alone.act(SEEN)] * 3
            )
        channel.unsubscribe(states.append)
        assert failure(stub.Predict, row(route, new_id(), 0, SEEN)).code() == StatusCode.UNAVAILABLE
        ours.close()
        stub.Reset(pb.ResetRequest(route_id=route, episode_ids=b"".join(ids)))
        assert server.process.wait(5) == 0
        assert failure(lambda: replies).code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
        outbox.put(None)
    assert "Traceback" not in "".join(server.log)


async def test_a_reply_that_is_ready_as_the_server_stops_still_goes_out():
    arrived, stopping = asyncio.Event(), asyncio.Event()

    async def release(route_id):
        arrived.set()
        await stopping.wait()

    async with serving({}, Settings(listen=Address("127.0.0.1", 0))) as server:
        server.dispatch.release = release
        channel = grpc.aio.insecure_channel(server.addresses["grpc"])
        call = PolicyServiceStub(channel).Release(pb.ReleaseRequest())
        await arrived.wait()
        stopping.set()
    async with channel:
        assert await call == pb.ReleaseResponse()


def test_an_ipv6_address_takes_ipv4_clients_too():
    """As [::] must. This one is on loopback alone."""
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    with Server("mock", listen="[::ffff:127.0.0.1]:0", token="secret") as server:
        connect(f"127.0.0.1:{server.address.rpartition(':')[2]}", token="secret").close()


def test_our_blocking_client_serves_many_threads(server, models):
    def play(seed):
        for _ in range(3):
            with policy.episode() as episode:
                alone = Alone(original(models / "lstm.onnx"))
                for seen in np.random.default_rng(seed).normal(size=(10, 4)):
                    np.testing.assert_array_equal(episode.act(seen), alone.act(seen))

    with connect(server.address, model="lstm") as policy, ThreadPoolExecutor(8) as threads:
        list(threads.map(play, range(8)))


async def test_our_asyncio_client_gets_replies_and_typed_errors(server, transport):
    options = {"model": "echo", "transport": transport}
    async with connect_async(server.address, **options) as policy:
        seen = [np.full(1 + n % 2 * 50_000, n, "f4") for n in range(150)]
        for sent, got in zip(
            seen, await asyncio.gather(*[policy.episode().act({"x": x}) for x in seen]), strict=True
        ):
            np.testing.assert_array_equal(got, sent)
        with pytest.raises(core.TooLargeError, match="max-message-bytes"):
            await policy.episode().act({"x": np.zeros(MAX_BYTES, "f4")})
    async with connect_async(server.address, **options, timeout_s=0.3) as policy:
        with server.held(), pytest.raises(core.DeadlineExceededError):
            await policy.episode().act({"x": seen[0]})
