"""`connect`, against real servers."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box

from motorpool import core
from motorpool.driver import LaneError, connect, connect_async

from ..support.graphs import Alone, original
from ..support.processes import Server
from ..support.waiting import until

SEEN = np.random.default_rng(0).normal(size=(12, 6, 4))


def alone(path, observations):
    episode = Alone(original(path))
    return [episode.act(seen) for seen in observations]


def test_restarted_lanes_begin_afresh_and_the_others_carry_on(server, models, transport):
    with connect(f"{server.url}/lstm", transport=transport) as policy, policy.lanes(6) as lanes:
        actions = [lanes.act(seen) for seen in SEEN[:5]]
        lanes.restart(np.arange(6) % 2 == 1)
        actions = np.array(actions + [lanes.act({"obs": seen}) for seen in SEEN[5:]])
    np.testing.assert_array_equal(actions[:, 0], alone(models / "lstm.onnx", SEEN[:, 0]))
    np.testing.assert_array_equal(actions[5:, 3], alone(models / "lstm.onnx", SEEN[5:, 3]))


def test_threads_share_a_connection(server, models, transport):
    def robot(lane):
        with policy.episode() as episode:
            assert episode.id.version == 7
            return [episode.act(seen) for seen in SEEN[:, lane]]

    with (
        connect(server.address, model="lstm", transport=transport) as policy,
        ThreadPoolExecutor(6) as pool,
    ):
        for lane, actions in enumerate(pool.map(robot, range(6))):
            np.testing.assert_array_equal(actions, alone(models / "lstm.onnx", SEEN[:, lane]))


async def test_hundreds_of_episodes_share_a_connection_and_forward_passes(server):
    async with connect_async(server.address, model="lstm") as policy:
        episodes = [policy.episode() for _ in range(300)]
        for seen in SEEN[:3, 0]:
            actions = await asyncio.gather(*(episode.act(seen) for episode in episodes))
            assert (np.array(actions) == actions[0]).all()
        assert max(episode.last_reply.timing.batch_rows for episode in episodes) > 1


async def test_the_blocking_client_works_inside_an_event_loop(server):
    with connect(server.address, model="doubler") as policy, policy.episode() as episode:
        action = episode.act([1, 2, 3])
    action += 1  # It is the caller's own.
    assert action.tolist() == [3, 5]


def test_a_reply_says_who_answered_and_what_it_cost(server):
    with connect(server.address, model="mock") as policy, policy.episode() as episode:
        episode.act({"state": [1.0], "task": "pick up the cup"})
        reply = episode.last_reply
    assert (reply.versions, reply.usage) == (["mock"], core.Usage(1, 1, 4, 0, True))
    assert reply.timing.forward_s > 0


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        (np.zeros(5), r"observation 'obs': expected float32\[4\] for each row, got float64\[5\]"),
        (np.zeros((1, 4)), r"got float64\[1, 4\]"),
        ({"state": np.zeros(4)}, "observation 'obs' is missing.*got 'state'"),
        ("forward", "numbers and bytes don't convert"),
        ([1, [2, 3]], "isn't an array"),
        (None, "expected numbers"),
        (np.array([0, 1, np.nan, 0]), "observation 'obs' holds NaN"),
    ],
)
def test_a_bad_observation_is_named_and_the_episode_goes_on(server, models, seen, message):
    with connect(server.address, model="lstm") as policy, policy.episode() as episode:
        episode.act(SEEN[0, 0])
        with pytest.raises(core.InvalidInputError, match=message):
            episode.act(seen)
        np.testing.assert_array_equal(
            episode.act(SEEN[1, 0]), alone(models / "lstm.onnx", SEEN[:2, 0])[1]
        )


def test_only_the_lanes_that_cause_a_failure_fail(server):
    seen = np.array([[0, wish, 1, 2] for wish in (0, 1, 0, 2, 3, 0)], float)
    with connect(server.address, model="obedient") as policy, pytest.raises(LaneError) as caught:
        policy.lanes(6).act(seen)
    kinds = {lane: type(error) for lane, error in caught.value.errors.items()}
    assert kinds == {1: core.BackendFailedError, 3: core.BrokenReplyError, 4: core.BrokenReplyError}
    assert caught.value.actions[:, 1].tolist() == [2, 0, 2, 0, 0, 2]
    assert "toys.py" not in str(caught.value.errors[1])
    until(lambda: any("Traceback" in line and "toys.py" in line for line in server.log))


def test_actions_are_clipped_to_the_routes_bounds(server):
    with connect(server.address, model="doubler", action_space=Box(-3, 3, (2,))) as policy:
        assert policy.episode().act([1.0, -7.0]).tolist() == [2, -3]


def test_mistakes_in_connecting_are_named(server):
    with pytest.raises(core.UnknownModelError, match="did you mean 'lstm'"):
        connect(server.address, model="ltsm")
    with pytest.raises(core.UnknownModelError, match=r"say which model.*'doubler', 'lstm'"):
        connect(server.address)
    with pytest.raises(core.InvalidInputError, match="ends in tanh"):
        connect(server.address, model="tanh", action_space=Box(-2, 2, (2,)))
    with pytest.raises(core.InvalidInputError, match="expected HOST:PORT"):
        connect("localhost")
    with pytest.raises(core.UnreachableError):
        connect(server.http)
    with connect(server.address, model="mock") as policy, policy.lanes(3) as lanes:
        with pytest.raises(core.InvalidInputError, match="takes a mask"):
            lanes.restart([0, 1, 2])
        with pytest.raises(core.InvalidInputError, match="expected 3 seeds"):
            policy.lanes(3, seeds=[1, 2])


def test_after_a_restart_state_is_lost_loudly_and_all_else_carries_on(models, transport):
    policies = (models / "lstm.onnx", models / "mlp.onnx", f"swapped={models / 'lstm.onnx'}")
    with Server(*policies) as first:
        routes = [
            connect(first.address, model=m, transport=transport) for m in ("lstm", "mlp", "swapped")
        ]
        stateful, stateless, _ = episodes = [route.episode() for route in routes]
        before = [episode.act(SEEN[0, 0]) for episode in episodes]
    with Server(*policies[:2], f"swapped={models / 'lstm2.onnx'}", listen=first.address):
        with pytest.raises(core.EpisodeLostError, match=f"{stateful.id}.*isn't held"):
            stateful.act(SEEN[1, 0])
        np.testing.assert_array_equal(routes[0].episode().act(SEEN[0, 0]), before[0])
        np.testing.assert_array_equal(stateless.act(SEEN[0, 0]), before[1])
        with pytest.raises(core.RouteLostError, match="another version"):
            routes[2].episode().act(SEEN[0, 0])
        for route in routes:
            route.close()


async def test_a_frozen_or_dead_server_never_hangs_a_client(models, transport):
    options = {"timeout_s": 0.4, "reconnect_s": 0.1, "transport": transport}
    expected = alone(models / "lstm.onnx", SEEN[:2, 0])
    with Server(models / "lstm.onnx") as server, connect(server.address, **options) as blocking:
        async with connect_async(server.address, **options) as policy:
            episode = blocking.episode()
            for act in (lambda seen: asyncio.to_thread(episode.act, seen), policy.episode().act):
                await act(SEEN[0, 0])
                server.process.send_signal(signal.SIGSTOP)
                with pytest.raises(core.DeadlineExceededError):
                    await act(SEEN[1, 0])
                server.process.send_signal(signal.SIGCONT)
                np.testing.assert_array_equal(await act(SEEN[1, 0]), expected[1])
            server.kill()
            with pytest.raises(core.UnreachableError):
                await act(SEEN[2, 0])
            with pytest.raises(core.UnreachableError):
                episode.act(SEEN[2, 0])


async def test_an_episode_survives_cut_connections_with_no_step_taken_twice(server, models):
    """Behind a forwarded port the client keeps to gRPC. Some replies are lost on the way back."""
    losing, cuts = asyncio.Event(), 0

    async def forward(reader, writer):
        async def pump(source, sink, lossy):
            nonlocal cuts
            while data := await source.read(65536):
                if lossy and losing.is_set() and len(data) > 60:
                    losing.clear()
                    cuts += 1
                    break
                sink.write(data)
            sink.close()

        far_reader, far_writer = await asyncio.open_connection(*server.address.split(":"))
        await asyncio.gather(
            pump(reader, far_writer, False), pump(far_reader, writer, True), return_exceptions=True
        )

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0)
    async with connect_async(f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}/lstm") as policy:
        episode, actions = policy.episode(), []
        for step, seen in enumerate(SEEN[:, 0]):
            if step % 3 == 0:
                losing.set()
            actions.append(await episode.act(seen))
    proxy.close()
    assert cuts == 4
    np.testing.assert_array_equal(actions, alone(models / "lstm.onnx", SEEN[:, 0]))


def test_an_episode_stays_on_its_replica_and_new_ones_avoid_a_dead_one(models):
    expected = alone(models / "lstm.onnx", SEEN[:3, 0])
    with (
        Server(models / "lstm.onnx") as first,
        Server(models / "lstm.onnx") as second,
        connect([first.address, second.address], reconnect_s=0.1) as policy,
    ):
        episodes = [policy.episode() for _ in range(4)]
        for step in range(2):
            np.testing.assert_array_equal(
                [e.act(SEEN[step, 0]) for e in episodes], [expected[step]] * 4
            )
        assert first.metric("live_episodes") == second.metric("live_episodes") == 2
        first.kill()
        for _ in range(3):
            np.testing.assert_array_equal(policy.episode().act(SEEN[0, 0]), expected[0])
        with ThreadPoolExecutor(4) as pool:
            outcomes = [pool.submit(episode.act, SEEN[2, 0]) for episode in episodes]
        assert sum(isinstance(o.exception(), core.EpisodeLostError) for o in outcomes) == 2
        assert sum(not o.exception() and (o.result() == expected[2]).all() for o in outcomes) == 2


def test_episode_ids_never_repeat():
    ids = core.new_episode_ids(5000).tolist()
    assert len(set(ids)) == 5000
    assert {uuid.UUID(bytes=key).version for key in ids} == {7}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        (
            "motorpool.adapters.playback.replay",
            {"grpc", "google", "msgspec", "uuid6", "rich", "PIL", "scipy"},
        ),
        (
            "motorpool.driver.rollout",
            {"onnxruntime", "onnx", "msgspec", "gymnasium", "ray", "scipy"},
        ),
    ],
)
def test_light_modules_stay_light(module, unwanted):
    code = (
        f"import sys; known = {{*sys.modules}}; import {module}; print(*{{*sys.modules}} - known)"
    )
    imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not unwanted & set(imported.stdout.split())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_get_their_own_actions_and_leave_the_parents_route(
    server, models, transport
):
    expected = [alone(models / "lstm.onnx", SEEN[:, lane]) for lane in range(6)]

    def robot(lane):
        with own, pytest.raises(core.InvalidInputError, match="before a fork"):
            own.act(SEEN[1, lane])
        with policy:
            for _ in range(10):
                with policy.episode() as episode:
                    actions = [episode.act(seen) for seen in SEEN[:, lane]]
                np.testing.assert_array_equal(actions, expected[lane])

    with connect(server.address, model="lstm", transport=transport, timeout_s=10) as policy:
        (own := policy.episode()).act(SEEN[0, 0])
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=robot, args=(lane,)) for lane in range(1, 6)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * 5
        np.testing.assert_array_equal(own.act(SEEN[1, 0]), expected[0][1])
