"""Other HTTP/2 programs on the gRPC port: nghttp2's load generator, and nginx as a proxy."""

import asyncio
import contextlib
import socket
import subprocess

import grpc
import numpy as np
import pytest

from motorpool import core
from motorpool.driver import connect, connect_async
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub

from ..support.echo import EchoServer, echoed, step, streamed
from ..support.graphs import Alone, original
from ..support.raw import POLICY, framed
from ..support.waiting import until
from ..support.wire import action, error_of, new_id, row
from .programs import require

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{ worker_connections 4096; }}
http {{
    log_format calls $request_uri; access_log access.log calls;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream motorpool {{ server {upstream}; keepalive 16; }}
    server {{
        listen {address} http2; client_max_body_size 0; {settings}
        location / {{ grpc_pass grpc://motorpool; }}
    }}
}}
"""
GOAWAYS = "keepalive_requests 40;"
IDLING = "grpc_read_timeout 1s; client_body_timeout 1s; keepalive_timeout 1s;"


@pytest.fixture(scope="module")
def running(models, tmp_path_factory):
    with EchoServer(tmp_path_factory.mktemp("echo"), models / "lstm.onnx") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.check_unharmed()


@pytest.fixture
def proxy(server, tmp_path):
    """Starts nginx with some settings, and gives its address."""
    require("nginx")
    with contextlib.ExitStack() as stack:

        def start(settings=""):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            text = NGINX.format(upstream=server.address, address=address, settings=settings)
            (tmp_path / "nginx.conf").write_text(text)
            command = ["nginx", "-p", tmp_path, "-c", "nginx.conf"]
            stack.callback((process := stack.enter_context(subprocess.Popen(command))).kill)
            until(lambda: (tmp_path / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            return address

        yield start


def ended_streams(folder):
    return (folder / "access.log").read_text().count("PredictStream")


def observations(seed, steps=6):
    return np.random.default_rng(seed).normal(size=(steps, 4))


def expected(models, seed):
    alone = Alone(original(models / "lstm.onnx"))
    return [alone.act(seen) for seen in observations(seed)]


@pytest.mark.parametrize(("connections", "streams"), [(50, 4), (1, 3000)])
def test_h2load_has_every_predict_answered(server, tmp_path, connections, streams):
    require("h2load")
    with grpc.insecure_channel(server.address) as channel:
        route = PolicyServiceStub(channel).Resolve(pb.ResolveRequest(model="lstm")).route_id
    (body := tmp_path / "body").write_bytes(framed(row(route, new_id(), 0, [1, 2, 3, 4])))
    before = server.metric("responses_total", outcome="ok")
    command = ["h2load", "-n6000", f"-c{connections}", f"-m{streams}", "-d", body]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    url = f"http://{server.address}{POLICY}Predict"
    assert "6000 succeeded" in subprocess.check_output([*command, url], text=True, timeout=60)
    assert server.metric("responses_total", outcome="ok") == before + 6000  # h2load can't tell.


def test_a_stock_client_works_through_nginx(server, proxy):
    with grpc.insecure_channel(proxy(GOAWAYS)) as channel:
        stub = PolicyServiceStub(channel)
        route = stub.Resolve(pb.ResolveRequest(model="echo")).route_id
        assert [action(stub.Predict(step(route, n))) for n in range(100)] == [*range(100)]
        for compression in (None, grpc.Compression.Gzip):
            messages = [streamed(route, n, size=1 + n % 2 * 500_000) for n in range(6)]
            replies = stub.PredictStream(iter(messages), compression=compression)
            assert [*map(echoed, replies)] == [*range(6)]
        with pytest.raises(grpc.RpcError) as caught:
            stub.Predict(step("guess"))
        assert error_of(caught.value).kind == pb.ERROR_KIND_ROUTE_LOST
        with server.held():
            call = stub.Predict.future(step(route))
            server.wait_for_rows(1)
            call.cancel()
            server.wait_for_rows(0)


@pytest.mark.parametrize("settings", ["keepalive_requests 2;", IDLING], ids=["goaways", "idling"])
def test_our_blocking_client_works_through_nginx(server, proxy, models, tmp_path, caplog, settings):
    address = proxy(settings)
    with connect(address, model="lstm") as policy:
        for seed in range(5):
            with policy.episode() as episode:
                actions = [episode.act(seen) for seen in observations(seed)[:3]]
                until(lambda seed=seed: seed or settings != IDLING or ended_streams(tmp_path))
                actions += [episode.act(seen) for seen in observations(seed)[3:]]
            np.testing.assert_array_equal(actions, expected(models, seed))
    with connect(address, model="echo") as policy:
        large = np.arange(2e6, dtype="f4")
        np.testing.assert_array_equal(policy.episode().act({"x": large}), large)
    with pytest.raises(core.UnknownModelError):
        connect(address, model="nothing")
    assert not caplog.records


@pytest.mark.parametrize("settings", [GOAWAYS, IDLING], ids=["goaways", "idling"])
async def test_300_episodes_at_once_work_through_nginx(
    server, proxy, models, tmp_path, caplog, settings
):
    halfway, before = asyncio.Barrier(301), server.metric("live_episodes")

    async def play(seed):
        async with policy.episode() as episode:
            actions = [await episode.act(seen) for seen in observations(seed)[:3]]
            await halfway.wait()
            return actions + [await episode.act(seen) for seen in observations(seed)[3:]]

    async def pause():
        await asyncio.to_thread(until, lambda: settings != IDLING or ended_streams(tmp_path) > 100)
        await halfway.wait()

    async with connect_async(proxy(settings), model="lstm") as policy:
        _, *played = await asyncio.gather(pause(), *map(play, range(300)))
    for seed, actions in enumerate(played):
        np.testing.assert_array_equal(actions, expected(models, seed))
    assert not caplog.records
    assert server.metric("live_episodes") == before
