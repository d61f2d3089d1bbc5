"""Running a server: tokens, TLS, loading while serving, limits, health and draining."""

import asyncio
import shutil
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from motorpool import core
from motorpool.driver import connect, connect_async
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub

from ..support import graphs
from ..support.graphs import Alone, original
from ..support.processes import Server, motorpool
from ..support.released import write_bundle
from ..support.waiting import until
from ..support.wire import action, http, new_id, row

SEEN = np.array([0.1, 0.2, 0.3, 0.4])
ADMIN = {"MOTORPOOL_ADMIN_TOKEN": "admin-secret"}
OBEDIENT = "tests.support.toys:obedient"


@pytest.fixture(scope="module")
def guarded(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offered")
    shutil.copytree(models, folder, dirs_exist_ok=True)
    graphs.mlp(folder / "wide.onnx", inputs=9)
    write_bundle(folder / "python", "tests.support.toys:doubler")
    (folder / "broken.onnx").write_bytes(b"broken")
    tokens = folder / "tokens"
    tokens.write_text("# robots\r\nfirst\r\n\r\n second \r\n", encoding="utf-8-sig")
    with Server("mock", "--models-dir", folder, "--token-file", tokens, env=ADMIN) as server:
        server.token = "first"
        yield server


def administer(server, *arguments, code=0, env=ADMIN):
    return motorpool(*arguments, "--server", server.address, env=env, code=code)


def test_every_port_needs_a_token_but_health_does_not(guarded):
    for token in (None, "firs", "first2"):
        with pytest.raises(core.UnauthenticatedError):
            connect(guarded.address, model="mock", token=token)
    with connect(guarded.address, model="mock", token="second") as policy:
        assert policy.episode().act(SEEN).shape == (4,)
    with grpc.insecure_channel(guarded.address) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            next(PolicyServiceStub(channel).PredictStream(iter([pb.PredictStreamRequest()])))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    statuses = [http(guarded, path)[0] for path in ("/health", "/ready", "/metrics", "/v1/models")]
    assert statuses == [200, 200, 401, 401]
    assert http(guarded, "/v1/models", Authorization="Bearer first")[0] == 200


def test_the_unix_sockets_take_stock_predicts_with_the_token_that_resolve_gives(guarded):
    def bearer(token):
        return [("authorization", f"Bearer {token}")]

    with grpc.insecure_channel(guarded.address) as channel:
        request = pb.ResolveRequest(model="mock")
        route = PolicyServiceStub(channel).Resolve(request, metadata=bearer("first"))
    assert not route.HasField("local_socket")  # Or a client of 0.1.0 would speak its own framing.
    offer, message = route.unix_socket, row(route.route_id, new_id(), 0, SEEN)
    for name in (offer.name, offer.shared_name):
        with grpc.insecure_channel(f"unix-abstract:{name}") as channel:
            stub = PolicyServiceStub(channel)
            assert action(stub.Predict(message, metadata=bearer(offer.token))).shape == (4,)
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                stub.Predict(message)
            with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
                stub.Resolve(request, metadata=bearer(offer.token))
    with grpc.insecure_channel(guarded.address) as channel:
        release = pb.ReleaseRequest(route_id=route.route_id)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            PolicyServiceStub(channel).Release(release, metadata=bearer(offer.token))
        PolicyServiceStub(channel).Release(release, metadata=bearer("first"))


def test_administration_needs_its_own_token_and_the_operators_folder(guarded, server, models):
    assert "admin bearer token" in administer(
        guarded, "load", "mlp.onnx", env={"MOTORPOOL_ADMIN_TOKEN": "first"}, code=1
    )
    assert "administration is off" in administer(server, "unload", "mock", code=1)
    for name, words in {
        str(models / "mlp.onnx"): "has no",
        f"../{models.name}/mlp.onnx": "has no",
        "tests.support.toys:doubler": "has no",
        "python": "only be named when the server starts",
        "broken.onnx": "isn't an ONNX model",
    }.items():
        assert words in administer(guarded, "load", f"mock={name}", "--replace", code=1)
    assert "in use" in administer(guarded, "load", "mock=mlp.onnx", code=1)
    assert "version       mock" in motorpool(
        "inspect", f"{guarded.url}/mock", env={"MOTORPOOL_TOKEN": "first"}
    )


@pytest.mark.parametrize("first", ["lstm.onnx", "mlp.onnx"])
def test_running_episodes_finish_on_the_version_they_started_with(guarded, models, first):
    old, new = (Alone(original(models / name)) for name in (first, "lstm2.onnx"))
    old_version = administer(guarded, "load", f"walker={first}").split()[-1]
    options = {"model": "walker", "token": "first"}
    with (
        connect(guarded.address, **options) as policy,
        connect(guarded.address, **options, pin_version=True) as pinned,
    ):
        lanes = policy.lanes(2)
        first_action = old.act(SEEN)
        np.testing.assert_array_equal(lanes.act([SEEN] * 2), [first_action] * 2)
        new_version = administer(guarded, "load", "walker=lstm2.onnx", "--replace").split()[-1]
        lanes.restart([False, True])
        for _ in range(2):
            np.testing.assert_array_equal(lanes.act([SEEN] * 2), [old.act(SEEN), new.act(SEEN)])
            assert lanes.last_reply.versions == [old_version, new_version]
        np.testing.assert_array_equal(pinned.episode().act(SEEN), first_action)

        administer(guarded, "load", "walker=wide.onnx", "--replace")
        (unfit := policy.episode()).act(SEEN)
        assert unfit.last_reply.versions == [new_version]
        administer(guarded, "unload", "walker")
        with pytest.raises(core.UnknownModelError):
            lanes.act([SEEN] * 2)
    assert guarded.metric("state_bytes") == 0


def test_tls_covers_both_ports(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for name, pem in {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }.items():
        pem.write_to_path(tmp_path / name)
    with Server("mock", "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key") as server:
        with connect(server.address, tls_ca=tmp_path / "ca") as policy:
            assert policy.episode().act(SEEN).shape == (4,)
        for address in (server.address, f"grpcs://{server.address}"):
            with pytest.raises(core.UnreachableError):
                connect(address)
        assert (
            http(server, "/ready", context=ssl.create_default_context(cafile=tmp_path / "ca"))[0]
            == 200
        )
        with pytest.raises(OSError):  # noqa: PT011
            http(server, "/ready")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.org"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "rebound.example.org:80"},
    ],
)
def test_a_web_page_cant_call_the_loopback_port(server, headers):
    assert (
        http(server, "/v1/predict", {"model": "mlp", "observation": [0] * 4}, **headers)[0] == 401
    )


def test_a_start_that_cant_be_right_is_refused(server, models):
    for arguments, words in (
        (("mock", "--listen", "0.0.0.0:0"), "--allow-unauthenticated"),
        (("mock", "--listen", "127.0.0.1:0", "--http", "[::]:0"), "--allow-unauthenticated"),
        (("mock", "--listen", server.address), "is another server using it"),
        (("mock", "mock"), "ALIAS=POLICY"),
        (("missing.onnx",), "doesn't exist"),
        (("mock", "--models-dir", models), "admin"),
    ):
        shown = motorpool("serve", *arguments, code=1)
        assert words in shown
        assert "Traceback" not in shown


def test_three_raw_1080p_cameras_fit_and_a_far_larger_message_does_not(server, transport):
    cameras = {name: np.zeros((1080, 1920, 3), np.uint8) for name in ("left", "right", "wrist")}
    with connect(server.address, model="mock", transport=transport) as policy:
        assert policy.episode().act(cameras).shape == (4,)
        with pytest.raises(core.TooLargeError, match="max-message-bytes"):
            policy.episode().act(np.zeros(2**27, np.uint8))


async def test_the_client_honours_retry_after_and_http_says_it(models):
    with Server(models / "lstm.onnx", "--max-state-bytes", 128) as server:
        async with connect_async(server.address) as policy:
            await (first := policy.episode()).act(SEEN)
            status, reply, headers = http(
                server, "/v1/predict", {"observation": [0] * 4, "step": 0}
            )
            assert (status, headers["Retry-After"]) == (529, "1")
            assert "max-state-bytes" in reply["error"]["message"]
            waiting = asyncio.create_task(policy.episode().act(SEEN))
            await asyncio.to_thread(
                until, lambda: server.metric("responses_total", outcome="overloaded") >= 2
            )
            await first.close()
            assert (await waiting).shape == (2,)


def test_sigterm_turns_readiness_off_and_drains():
    with (
        Server(OBEDIENT) as server,
        connect(server.address) as policy,
        ThreadPoolExecutor(1) as pool,
    ):
        episode = policy.episode()
        in_flight = pool.submit(episode.act, [1.0, 0, 7])
        until(lambda: server.metric("queue_rows"))
        server.process.send_signal(signal.SIGTERM)
        until(lambda: http(server, "/ready")[0] == 503)
        with grpc.insecure_channel(server.address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.NOT_SERVING
        with pytest.raises(core.OverloadedError, match="shutting down"):
            connect(server.address)
        assert in_flight.result().tolist() == [7]
        assert episode.act([0.0, 0, 8]).tolist() == [8]
        episode.close()
        assert server.process.wait(5) == 0


async def test_a_cancelled_call_leaves_the_servers_queue(server, transport):
    before = server.metric("responses_total", outcome="cancelled")
    async with connect_async(server.address, model="obedient", transport=transport) as policy:
        calls = [asyncio.create_task(policy.episode().act([0.3, 0, 1])) for _ in range(2)]
        await asyncio.to_thread(until, lambda: server.metric("queue_rows") == 2)
        calls[1].cancel()
        await calls[0]
    assert server.metric("responses_total", outcome="cancelled") == before + 1


def test_a_restart_doesnt_move_a_running_episode_to_the_version_that_replaced_its_own(models):
    new = Alone(original(models / "tanh.onnx")).act(SEEN)
    with Server(f"m={models / 'mlp.onnx'}", "--models-dir", models, env=ADMIN) as first:
        policy = connect(first.address)
        (early := policy.episode()).act(SEEN)
        assert "earlier version: 1" in administer(first, "load", "m=tanh.onnx", "--replace")
        np.testing.assert_array_equal(policy.episode().act(SEEN), new)
    with Server(f"m={models / 'tanh.onnx'}", listen=first.address), policy:
        with pytest.raises(core.EpisodeLostError, match="other weights"):
            early.act(SEEN)
        np.testing.assert_array_equal(policy.episode().act(SEEN), new)
