"""A real server under faults and load. `make test` runs these short, and `make soak` at length.

Only the long runs assert on times and rates, which need a quiet machine.
"""

import asyncio
import collections
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from motorpool import core
from motorpool.core.wire import codec
from motorpool.driver import Endpoint, connect
from motorpool.driver.transport.catalog import load_model
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub

from ..support import graphs, released, wire
from ..support.graphs import Alone, original
from ..support.malformed import malformed_requests
from ..support.processes import Server
from ..support.waiting import until


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def recurrent(tmp_path):
    """The G1 LSTM where the released policies are at hand, else a model of its shape."""
    if released.AVAILABLE:
        return shutil.copy(released.model("unitree_g1_lstm"), tmp_path / "a.onnx")
    return graphs.lstm(tmp_path / "a.onnx", inputs=47, outputs=12)


class UnrulyClient:
    """Runs episodes over the raw stream, and misbehaves before about one step in five."""

    def __init__(self, address, sessions, seed, tally):
        self._address, self._sessions, self._tally = address, sessions, tally
        self._rng = random.Random(seed)
        self._connect()

    def _connect(self):
        self._channel = grpc.aio.insecure_channel(
            self._address, [("grpc.use_local_subchannel_pool", 1)]
        )
        self._stub = PolicyServiceStub(self._channel)
        self._call = self._stub.PredictStream()

    async def run(self, steps):
        route = (await self._stub.Resolve(pb.ResolveRequest())).route_id
        while steps > 0:
            episode, alone, length = wire.new_id(), None, self._rng.randint(1, 15)
            for step in range(length):
                seen = [self._rng.gauss(0, 1) for _ in range(47)]
                request = wire.row(route, episode, step, seen)
                replies = [*await self._misbehave(request), (await self._send(request)).prediction]
                if alone is None:
                    alone, (version,) = (
                        Alone(self._sessions[replies[-1].versions[0]]),
                        replies[-1].versions,
                    )
                expected = alone.act(seen)
                for reply in replies:
                    assert reply.versions == [version]
                    np.testing.assert_array_equal(wire.action(reply), expected)
                self._tally[version] += len(replies)
            steps -= length
            if self._rng.random() < 0.8:  # The others are left for the release to drop.
                await self._stub.Reset(pb.ResetRequest(route_id=route, episode_ids=episode))
        await self._stub.Release(pb.ReleaseRequest(route_id=route))
        await self._channel.close()

    async def _send(self, request, **options):
        await self._call.write(pb.PredictStreamRequest(requests=[request], **options))
        return (await self._call.read()).results[0]

    async def _misbehave(self, request):
        """Returns the answers that it got meanwhile."""
        ways = ("cancel", "disconnect", "repeat", "deadline", "shape", "nan", "gap")
        if self._rng.random() > 0.2:
            return []
        self._tally[way := self._rng.choice(ways)] += 1
        if way in ("cancel", "disconnect"):
            await self._call.write(pb.PredictStreamRequest(requests=[request]))
            await asyncio.sleep(self._rng.random() * 0.002)
            self._call.cancel()
            if way == "disconnect":
                await self._channel.close()
                self._connect()
            else:
                self._call = self._stub.PredictStream()
            return []
        if way in ("repeat", "deadline"):
            result = await self._send(request, timeout_ms=int(way == "deadline"))
            late = result.error.kind == pb.ERROR_KIND_DEADLINE_EXCEEDED
            self._tally["expired"] += late
            return [] if late else [result.prediction]
        step = int.from_bytes(request.steps, "little") + 2 * (way == "gap")
        seen = {"shape": [0] * 46, "nan": [np.nan] * 47, "gap": [0] * 47}[way]
        result = await self._send(wire.row(request.route_id, request.episode_ids, step, seen))
        assert result.error.kind or result.prediction.faults[0].error.kind
        return []


async def test_every_answer_equals_its_episode_run_alone_whatever_the_clients_do(recurrent, long):
    other = onnx.load(recurrent)
    for tensor in other.graph.initializer:
        if (values := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values * np.float32(0.9), tensor.name))
    onnx.save(other, recurrent.with_name("b.onnx"))

    with Server("--models-dir", recurrent.parent, env={"MOTORPOOL_ADMIN_TOKEN": "admin"}) as server:
        admin, names = Endpoint.parse(server.address, token="admin"), ("a.onnx", "b.onnx")
        sessions = {
            load_model(admin, "g1", n, replace=True)[0].version: original(recurrent.with_name(n))
            for n in names
        }
        tally = collections.Counter()
        clients = [UnrulyClient(server.address, sessions, seed, tally) for seed in range(256)]
        playing = asyncio.gather(*(client.run(600 if long else 25) for client in clients))
        while not (await asyncio.wait([playing], timeout=0.3))[0]:
            await asyncio.to_thread(
                load_model, admin, "g1", names[tally["swaps"] % 2], replace=True
            )
            tally["swaps"] += 1
        playing.result()
        print(f"{sum(tally[version] for version in sessions):,} answers checked; {dict(tally)}")
        assert all(tally[version] for version in sessions)
        assert [
            server.metric(name) for name in ("live_episodes", "state_bytes", "routes", "queue_rows")
        ] == [0] * 4
        assert not [line for line in server.log if "Traceback" in line]


async def offer(address, *, rows, per_s, seconds):
    """Sends requests at a fixed rate, answered or not. Gives rows a second, and refusal times."""
    refusals, answered = [], 0
    async with grpc.aio.insecure_channel(address) as channel:
        stub = PolicyServiceStub(channel)
        route, message = (await stub.Resolve(pb.ResolveRequest())).route_id, pb.PredictRequest()
        request = core.PredictRequest(
            core.new_episode_ids(rows), np.zeros(rows, int), {"": np.zeros((rows, 4096), "f")}
        )
        codec.encode_request(route, request, message)

        async def send():
            nonlocal answered
            sent_at = time.perf_counter()
            try:
                await stub.Predict(message)
                answered += rows
            except grpc.RpcError as error:
                if wire.error_of(error).kind != pb.ERROR_KIND_OVERLOADED:
                    raise
                refusals.append(time.perf_counter() - sent_at)

        start = time.perf_counter()
        async with asyncio.TaskGroup() as sending:
            for number in range(int(per_s * seconds)):
                await asyncio.sleep(start + number / per_s - time.perf_counter())
                sending.create_task(send())
        return answered / (time.perf_counter() - start), refusals


async def test_at_ten_times_capacity_refusals_are_quick_and_the_rest_is_served(long):
    """The model does 1,000 rows a second, so capacity is 62.5 requests of 16 rows."""
    seconds = 20 if long else 1.5
    with Server("tests.support.toys:steady", "--max-queue-rows", 256) as server:
        peak, _ = await offer(server.address, rows=16, per_s=66, seconds=seconds / 2)
        before_mb = server.memory_mb()
        rate, refusals = await offer(server.address, rows=16, per_s=625, seconds=seconds)
        grown_mb = server.memory_mb() - before_mb
    median_ms, p99_ms = np.percentile(refusals, [50, 99]) * 1000
    print(
        f"{rate / peak:.0%} of peak; {len(refusals):,} refusals "
        f"in {median_ms:.1f} ms (p99 {p99_ms:.1f}); grew {grown_mb:.0f} MB"
    )
    assert len(refusals) > 400 * seconds
    assert grown_mb < 100
    if long:
        assert rate >= 0.8 * peak
        assert p99_ms < 50


def test_memory_is_flat_over_many_episodes(recurrent, long):
    ticks, rng = 5500 if long else 600, np.random.default_rng(0)
    seen, episodes = rng.normal(size=(1024, 47)), 0
    with Server(recurrent) as server:
        for tenth in range(10):
            if tenth == 2:
                warm_mb = server.memory_mb()
            with connect(server.address, transport=("auto", "grpc")[tenth % 2]) as policy:
                lanes = policy.lanes(1024)
                for _ in range(ticks // 10 * (1 + (tenth < 2 and long))):
                    lanes.act(seen)
                    lanes.restart(done := rng.random(1024) < 0.025)
                    episodes += done.sum()
                lanes.close()
        growth, rows = server.memory_mb() / warm_mb - 1, server.metric("rows_total", outcome="ok")
        print(
            f"{rows:,.0f} predictions, {episodes:,} episodes: {growth:+.1%} from {warm_mb:.0f} MB"
        )
        assert server.metric("live_episodes") == 0
    assert growth < 0.05


def test_every_malformed_request_gets_a_typed_error(tmp_path, long):
    graphs.lstm(tmp_path / "m.onnx", inputs=10, outputs=4)
    parts = '[[inputs.obs.parts]]\nfrom = "x"\nsize = 3\nhistory = 3\n'
    parts += "[[inputs.obs.parts]]\nprevious_action = true"
    released.write_bundle(tmp_path, "m.onnx", f"horizon = 4\naction.chunk = true\n{parts}")
    with Server(tmp_path) as server, grpc.insecure_channel(server.address) as channel:
        stub, kinds = PolicyServiceStub(channel), collections.Counter()
        raw = channel.unary_unary(
            "/motorpool.v1.PolicyService/Predict", None, pb.PredictResponse.FromString
        )
        route, episode = stub.Resolve(pb.ResolveRequest()).route_id, wire.new_id()
        stub.Predict(wire.row(route, episode, 0, [0, 0, 0]))
        good, bad = malformed_requests(route, episode, 10_000 if long else 1500)
        for data in bad:
            try:
                (fault,) = raw(data).faults
                error = fault.error
            except grpc.RpcError as failure:
                error = wire.error_of(failure)
            kinds[pb.ErrorKind.Name(error.kind).removeprefix("ERROR_KIND_")] += 1
        print(dict(kinds))
        assert kinds.keys() == {"INVALID_INPUT", "EPISODE_LOST", "ROUTE_LOST"}
        assert len(wire.action(stub.Predict(good))) == 4
        assert server.metric("live_episodes") == 1
        assert not [line for line in server.log if "Traceback" in line]


def test_health_answers_during_a_long_forward_pass(server, long):
    seconds, waits = 5 if long else 1, []
    with (
        connect(server.address, model="obedient") as policy,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        passing = pool.submit(policy.episode().act, [seconds, 0, 1])
        until(lambda: server.metric("queue_rows"))
        while not passing.done():
            for check in (
                lambda: health.Check(health_pb2.HealthCheckRequest()),
                lambda: wire.http(server, "/health"),
            ):
                start = time.perf_counter()
                check()
                waits.append(time.perf_counter() - start)
            time.sleep(0.01)
    print(
        f"{len(waits)} health checks during a {seconds} s pass, "
        f"the slowest in {max(waits) * 1000:.1f} ms"
    )
    assert len(waits) > 10
    if long:
        assert max(waits) < 0.1
