"""The openpi and vla-eval fronts, spoken to by hand. tests/wires has the published clients."""

import asyncio
import contextlib
import io
import json
import re
import shutil
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgpack
import numpy as np
import PIL.Image
import pytest
import trustme
import websockets
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.sync.client import connect as dial

from motorpool.core import (
    EpisodeLostError,
    InvalidInputError,
    PredictRequest,
    Spaces,
    TensorSpec,
    TooLargeError,
    UnreachableError,
    new_episode_ids,
)
from motorpool.core.conformance import CHECKS
from motorpool.core.packing import pack_openpi, pack_vla_eval, unpack
from motorpool.driver import connect
from motorpool.driver.transport.openpi import OpenpiEndpoint, OpenpiModel
from motorpool.engine import load_policy

from ..support import graphs
from ..support.local import play
from ..support.processes import Server, motorpool
from ..support.released import write_bundle
from ..support.runs import outcomes
from ..support.waiting import until

FRONTS = ("--openpi", "127.0.0.1:0", "--vla-eval", "127.0.0.1:0")
CAMERA = """
[[inputs.obs.parts]]
from = "images/front"
image = {{ model_layout = "hwc", range = [0, 255], channels = "{}" }}
"""


@pytest.fixture(scope="module")
def policies(models, tmp_path_factory):
    """By alias. Each reads `obs`, but for the cameras."""
    found = {name: models / f"{name}.onnx" for name in ("mlp", "lstm")}
    declared = {
        "chunked": ((4, 2), "horizon = 3\n[action]\nchunk = true"),
        "windowed": ((4, 2), "horizon = 3\n[action]\nchunk = true\n[inputs.obs]\nhistory = 4"),
        "timed": ((1,), "[[inputs.obs.parts]]\nstep = true"),
        "noisy": ((2,), '[[inputs.obs.parts]]\nnoise = "normal"'),
        "rgb": ((4, 6, 3), CAMERA.format("rgb")),
        "bgr": ((4, 6, 3), CAMERA.format("bgr")),
    }
    for name, (shape, declarations) in declared.items():
        graphs.echo((folder := tmp_path_factory.mktemp(name)) / "policy.onnx", *shape)
        found[name] = write_bundle(folder, "policy.onnx", declarations)
    return found


def serving(policies, *options, **keywords):
    return Server(
        *(f"{alias}={path}" for alias, path in policies.items()), *FRONTS, *options, **keywords
    )


@pytest.fixture(scope="module")
def stock(policies):
    with serving(policies, "--rename", "observation/state=obs") as running:
        yield running


def seen(policy, count, seed=0):
    shape = load_policy(policy).spec.observations["obs"].shape
    return np.random.default_rng(seed).normal(size=(count, *shape))


def alone(policy, observations, **options):
    return np.array(play(load_policy(policy), list(observations), **options))


@contextlib.contextmanager
def openpi(url, **options):
    with dial(url, compression=None, max_size=None, **options) as socket:
        socket.metadata = unpack(socket.recv())

        def ask(message):
            socket.send(pack_openpi(message))
            reply = socket.recv()
            return reply if isinstance(reply, str) else unpack(reply)

        socket.ask = ask
        yield socket


@contextlib.contextmanager
def vla_eval(url, **options):
    with dial(url, compression=None, max_size=None, **options) as socket:

        def tell(kind, payload, seq=0):
            socket.send(
                pack_vla_eval({"type": kind, "payload": payload, "seq": seq, "timestamp": 0})
            )

        def ask(payload, kind="observation"):
            tell(kind, payload, 7)
            reply = unpack(socket.recv())
            assert reply["seq"] == 7 or "can't be decoded" in reply["payload"]["error"]
            return reply["payload"]

        socket.tell, socket.ask = tell, ask
        yield socket


def test_a_stock_client_gets_whole_chunks_under_its_own_keys(stock, policies):
    (observation,) = seen(policies["chunked"], 1)
    with openpi(f"{stock.openpi}/chunked") as client:
        reply = client.ask({"observation/state": observation, "prompt": "unread"})
    assert reply.keys() == {"actions", "server_timing"}
    assert reply["server_timing"]["infer_ms"] > 0
    np.testing.assert_array_equal(reply["actions"], observation.astype(np.float32))


def test_a_sampling_policy_draws_afresh_for_each_request(stock):
    with openpi(f"{stock.openpi}/noisy") as client:
        assert len({client.ask({})["actions"].tobytes() for _ in range(4)}) == 4


@pytest.mark.parametrize(
    ("alias", "why"),
    [
        ("lstm", "recurrent"),
        ("windowed", "history"),
        ("timed", "reads the step"),
        ("", "say which"),
    ],
)
def test_a_stock_client_is_refused_what_could_not_be_right(stock, alias, why):
    with openpi(f"{stock.openpi}/{alias}") as client:
        assert why in client.ask({"obs": np.zeros(2)})
        with pytest.raises(websockets.ConnectionClosedError) as closed:
            client.recv()
    assert closed.value.rcvd.code == 1011


def test_a_port_that_could_serve_nothing_is_refused_at_the_start(policies):
    assert "--openpi-episodes" in motorpool(
        "serve", policies["lstm"], *FRONTS, "--listen", "127.0.0.1:0", code=1
    )


@pytest.mark.parametrize("marks", ["connection", "roboarena", "behavior", "key:episode"])
def test_declared_episodes_get_the_actions_that_they_would_alone(policies, marks):
    with serving(policies, "--openpi-episodes", marks) as server:
        for alias in ("lstm", "windowed"):
            with contextlib.ExitStack() as stack:
                for episode in range(3):
                    if marks == "connection" or episode == 0:
                        client = stack.enter_context(openpi(f"{server.openpi}/{alias}"))
                    if marks == "roboarena" and episode == 1:
                        assert isinstance(client.ask({"endpoint": "reset"}), str)
                    if marks == "behavior":
                        client.send(pack_openpi({"reset": True}))
                    marked = {
                        "endpoint": "infer",
                        "session_id": f"{alias}{episode // 2}",
                        "episode": np.int64(episode + 10 * len(alias)),
                    }
                    observations = seen(policies[alias], 8, episode)
                    replies = [client.ask({"obs": o, **marked}) for o in observations]
                    actions = [
                        r["action"] if marks == "behavior" else r["actions"][0] for r in replies
                    ]
                    np.testing.assert_array_equal(actions, alone(policies[alias], observations))
        until(lambda: server.metric("live_episodes") == server.metric("routes") == 0)


def test_a_behavior_client_is_known_by_its_reset(stock, policies):
    observations = seen(policies["chunked"], 5)
    with openpi(f"{stock.openpi}/chunked") as client:
        for _ in range(2):
            client.send(pack_openpi({"reset": True}))
            actions = [client.ask({"obs": o})["action"] for o in observations]
            np.testing.assert_array_equal(actions, alone(policies["chunked"], observations))


def test_an_arena_batch_is_answered_in_order(stock, policies):
    observations = seen(policies["mlp"], 40)
    with openpi(f"{stock.openpi}/mlp") as client:
        assert client.metadata["batch_inference"]
        replies = client.ask({"batch": [{"obs": o} for o in observations]})["batch"]
    np.testing.assert_array_equal(
        [r["actions"][0] for r in replies], alone(policies["mlp"], observations)
    )


def test_an_arena_batch_keeps_episodes_apart_by_their_ids(policies):
    episodes = [seen(policies["lstm"], 4, seed) for seed in range(3)]
    with serving(policies, "--openpi-episodes", "key:id") as server:
        with openpi(f"{server.openpi}/lstm") as client:
            actions = [[], [], []]
            for step in range(4):
                order = np.roll([0, 1, 2], step).tolist()
                batch = [{"obs": episodes[i][step], "id": i} for i in order]
                for i, reply in zip(order, client.ask({"batch": batch})["batch"], strict=True):
                    actions[i].append(reply["actions"][0])
            np.testing.assert_array_equal(actions, [alone(policies["lstm"], e) for e in episodes])
            for other in range(100, 120):
                client.ask({"obs": episodes[0][0], "id": other})
            assert server.metric("live_episodes") == 14
            assert client.ask({"obs": episodes[0][0], "id": 0}).startswith("episode_lost")
        with openpi(f"{server.openpi}/lstm") as again:
            assert "another connection" in again.ask({"obs": episodes[0][0], "id": 119})
        for message in ({"obs": episodes[0][0]}, {"batch": [{"obs": episodes[0][0], "id": 9}] * 2}):
            with openpi(f"{server.openpi}/lstm") as client:
                assert client.ask(message).startswith("invalid_input")


@pytest.mark.parametrize("alias", ["lstm", "chunked", "windowed", "noisy"])
def test_vla_eval_episodes_get_the_actions_that_they_would_alone(stock, policies, alias):
    with vla_eval(f"{stock.vla_eval}/{alias}") as client:
        assert client.ask({"protocol_version": 1}, "hello")["protocol_version"] == 1
        for index in range(2):
            observations = (
                [{}] * 7 if alias == "noisy" else [{"obs": o} for o in seen(policies[alias], 7)]
            )
            client.tell("episode_start", {"task": {"episode_idx": index}})
            actions = [client.ask(o)["actions"] for o in observations[:4]]
            if alias != "noisy":
                assert "'obs' is missing" in client.ask({})["error"]
            actions += [client.ask(o)["actions"] for o in observations[4:]]
            client.tell("episode_end", {})
            np.testing.assert_array_equal(actions, alone(policies[alias], observations, seed=index))


def test_after_a_reconnect_only_a_policy_without_state_goes_on(stock, policies):
    for alias, key in (("mlp", "actions"), ("lstm", "error")):
        with vla_eval(f"{stock.vla_eval}/{alias}") as client:
            assert key in client.ask({"obs": seen(policies[alias], 1)[0]})


def test_observations_sent_without_waiting_are_answered_in_order(stock, policies):
    observations = seen(policies["lstm"], 200)
    with vla_eval(f"{stock.vla_eval}/lstm") as client:
        client.tell("episode_start", {})
        for seq, observation in enumerate(observations):
            client.tell("observation", {"obs": observation}, seq)
        actions = [unpack(client.recv())["payload"]["actions"] for _ in observations]
    np.testing.assert_array_equal(actions, alone(policies["lstm"], observations))


@pytest.mark.parametrize("alias", ["rgb", "bgr"])
def test_an_image_sent_as_a_file_is_the_array_that_it_was(stock, policies, alias):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    png = {"__image__": True, "format": "png", "data": file.getvalue(), "shape": [4, 6, 3]}
    with vla_eval(f"{stock.vla_eval}/{alias}") as client:
        action = client.ask({"images": {"front": png, "unread": png | {"data": b"junk"}}})[
            "actions"
        ]
        assert "JPEG or PNG" in client.ask({"images": {"front": png | {"data": b"junk"}}})["error"]
    np.testing.assert_array_equal(action, alone(policies[alias], [{"images/front": pixels}])[0])


def test_one_forward_pass_holds_rows_from_all_three_fronts(tmp_path):
    gate = {"GATE": str(tmp_path / "open")}
    with (
        Server("tests.support.toys:gated", *FRONTS, env=gate) as server,
        connect(server.address, transport="grpc") as policy,
        openpi(server.openpi) as first,
        vla_eval(server.vla_eval) as second,
        ThreadPoolExecutor(4) as pool,
    ):

        def over_grpc(value):
            with policy.episode() as episode:
                return episode.act({"x": np.array([value])})

        pool.submit(over_grpc, 0.0)  # It holds the model, so that the others wait together.
        until((tmp_path / "open.waiting").exists)
        jobs = [
            pool.submit(over_grpc, 1.0),
            pool.submit(lambda: first.ask({"x": np.array([10.0])})["actions"][0]),
            pool.submit(lambda: second.ask({"x": np.array([100.0])})["actions"]),
        ]
        until(lambda: server.metric("queue_rows") == 4)
        (tmp_path / "open").touch()
        assert [job.result().tolist() for job in jobs] == [[1], [10], [100]]
        assert sorted(np.load(tmp_path / "open.npy").ravel()) == [1, 10, 100]
        assert server.metric("responses_total", outcome="ok") == 4


def test_tokens_and_tls_guard_both_fronts(policies, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    authority.configure_trust(tls := ssl.create_default_context())
    message = {"obs": seen(policies["mlp"], 1)[0]}
    with serving(
        {"mlp": policies["mlp"]}, "--tls-cert", pem, "--tls-key", pem, token="secret"
    ) as server:
        first, second = (url.replace("ws:", "wss:") for url in (server.openpi, server.vla_eval))
        key = {"Authorization": "Api-Key secret"}
        with openpi(first, ssl=tls, additional_headers=key) as client:
            assert "actions" in client.ask(message)
        with vla_eval(second.replace("//", "//anyone:secret@"), ssl=tls) as client:
            assert "actions" in client.ask(message)
        for url, path in ((first, "/healthz"), (second, "/health")):
            assert (
                urllib.request.urlopen(url.replace("wss", "https") + path, context=tls).status
                == 200
            )
            for headers in (
                {},
                {"Authorization": "Api-Key wrong"},
                key | {"Origin": "http://a.test"},
            ):
                with pytest.raises(websockets.InvalidStatus, match="401"):
                    dial(url, ssl=tls, additional_headers=headers)


def test_limits_apply_and_metadata_can_be_replaced(policies, tmp_path):
    (tmp_path / "hello.json").write_text(json.dumps({"reset_pose": [0.5]}))
    options = (
        "--max-message-bytes",
        2000,
        "--max-routes",
        1,
        "--openpi-metadata",
        tmp_path / "hello.json",
    )
    message = {"obs": seen(policies["mlp"], 1)[0]}
    with serving({"mlp": policies["mlp"]}, *options) as server, openpi(server.openpi) as client:
        assert client.metadata == {"reset_pose": [0.5]}
        packed = pack_openpi(message)
        client.send([packed[:9], packed[9:]])
        assert "actions" in unpack(client.recv())
        with vla_eval(server.vla_eval) as other:
            assert "max-routes" in other.ask(message)["error"]
        for large in (bytes(2001), [bytes(1500)] * 2):
            with (
                openpi(server.openpi) as other,
                pytest.raises(websockets.ConnectionClosedError, match="1009"),
            ):
                other.recv(other.send(large))


def test_a_client_may_be_silent_until_its_route_has_expired(policies):
    with (
        serving({"mlp": policies["mlp"]}, "--idle-expiry-s", 0.1) as server,
        openpi(server.openpi) as client,
    ):
        for _ in range(2):
            assert "actions" in client.ask({"obs": seen(policies["mlp"], 1)[0]})
            until(lambda: server.metric("routes") == 0)


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return msgpack.packb({"x": {key.encode(): value for key, value in fields.items()}})


@pytest.mark.parametrize(
    ("data", "error"),
    [
        *(
            (array(dtype=dtype), InvalidInputError)
            for dtype in ("O", "V8", "<c8", "f4,f4", "(9", 3)
        ),
        *(
            (array(shape=shape), InvalidInputError)
            for shape in ([3], [2**62, 2**62], "2", [1] * 99)
        ),
        (array()[:-3], InvalidInputError),
        (b"\x91" * 5000, InvalidInputError),
        (msgpack.packb([1]), InvalidInputError),
        (msgpack.packb({"x": [0] * 5000}), TooLargeError),
        (msgpack.packb({"x": [[{}] * 4000] * 4000}), TooLargeError),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_decoding_is_bounded(data, error):
    with pytest.raises(error):
        unpack(data)


KEYS = st.sampled_from(
    ["obs", "batch", "reset", "endpoint", "type", "payload", "seq", "task", b"x", "__image__"]
)
LEAVES = st.none() | st.booleans() | st.integers(-5, 2**63) | st.floats() | st.binary(max_size=4)
LEAVES |= st.sampled_from(["observation", "hello", np.zeros(3), np.array(["a"]), np.zeros((0, 2))])
TREES = st.recursive(
    LEAVES, lambda t: st.lists(t, max_size=3) | st.dictionaries(KEYS, t, max_size=4)
)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, TREES, max_size=4))
def test_any_message_gets_an_answer_or_a_typed_error(stock, message):
    with openpi(f"{stock.openpi}/mlp") as first, vla_eval(f"{stock.vla_eval}/mlp") as second:
        first.send(pack_openpi(message))
        with contextlib.suppress(websockets.ConnectionClosed):
            first.send("the end")
        replies = [first.recv(), second.ask(message), second.ask(message, "hello")]
    assert "backend_failed" not in str(replies)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
async def test_an_openpi_server_as_a_model_keeps_the_contract(stock, check):
    model = OpenpiModel(OpenpiEndpoint(url=f"{stock.openpi}/mlp"), Spaces())
    model.spec = replace(model.spec, observations={"obs": TensorSpec((4,), np.dtype("f4"))})
    await check(model)
    await model.release_adapter(1)


def test_a_rollout_over_the_openpi_wire_equals_one_in_process(tmp_path):
    graphs.lstm(path := tmp_path / "lstm.onnx", inputs=3, outputs=1)
    common = ("rollout", "Pendulum-v1", "--episodes", 4, "--lanes", 3, "--max-steps", 20)
    motorpool(*common, "--policy", path, "--out", tmp_path / "local")
    with Server(path, *FRONTS, "--openpi-episodes", "connection", token="secret") as server:
        hosted = (*common, "--policy", server.openpi, "--rename", "=obs")
        assert "API key" in motorpool(*hosted, env={"MOTORPOOL_TOKEN": "secret"}, code=1)
        motorpool(*hosted, "--out", tmp_path / "hosted", env={"OPENPI_API_KEY": "secret"})
        wrong = motorpool(*hosted[:-2], env={"OPENPI_API_KEY": "secret"}, code=1)
        assert "'obs' is missing" in wrong
    assert "no openpi server answers" in motorpool(*hosted, code=1)
    assert outcomes(tmp_path / "hosted") == outcomes(tmp_path / "local")


async def test_a_hosted_episode_does_not_go_on_over_a_new_connection():
    hung_up = asyncio.Event()

    async def answer_once(socket):
        await socket.send(pack_openpi({}))
        await socket.recv()
        await socket.send(pack_openpi({"actions": np.zeros(2)}))
        await socket.close()
        hung_up.set()

    async with websockets.serve(answer_once, "127.0.0.1", 0) as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        model, episodes = OpenpiModel(OpenpiEndpoint(url=url), Spaces()), new_episode_ids(1)
        first, second = (
            PredictRequest(episodes, np.array([step]), {"obs": np.ones((1, 4))}) for step in (0, 1)
        )
        assert not (await model.predict(first)).faults
        await hung_up.wait()
        (fault,) = (await model.predict(second)).faults
        assert isinstance(fault.error, EpisodeLostError)


async def test_a_port_that_is_not_a_websocket_is_refused_at_once(stock):
    model = OpenpiModel(OpenpiEndpoint(url=f"ws://{stock.address}"), Spaces())
    with pytest.raises(UnreachableError, match="doesn't speak WebSocket"):
        await model.connect()


def test_a_stock_client_is_not_moved_to_a_version_that_needs_episodes(models):
    admin, message = {"MOTORPOOL_ADMIN_TOKEN": "admin"}, {"obs": np.ones(4)}
    arguments = (f"walk={models / 'mlp.onnx'}", *FRONTS, "--models-dir", models)
    with Server(*arguments, env=admin) as server, openpi(server.openpi) as client:
        before = client.ask(message)["actions"]
        told = motorpool(
            "load", "walk=lstm.onnx", "--replace", "--server", server.address, env=admin
        )
        assert re.search(r"connect again: 1\n +openpi 127.0.0.1:\d+, on \S+: it marks no", told)
        np.testing.assert_array_equal(client.ask(message)["actions"], before)
        with openpi(server.openpi) as late:
            assert "recurrent" in late.ask(message)


def test_merged_rows_get_their_own_answers_and_their_own_errors(stock, policies):
    def client(seed):
        observations, actions = seen(policies["mlp"], 60, seed), []
        with vla_eval(f"{stock.vla_eval}/mlp") as socket:
            for observation in observations:
                wrong = np.full(4, np.nan) if seed % 2 else np.zeros(5)
                assert socket.ask({"obs": wrong})["error"].startswith("invalid_input")
                actions.append(socket.ask({"obs": observation})["actions"])
        return observations, actions

    before = [stock.metric(name, model="mlp") for name in ("batch_rows_count", "rows_total")]
    with ThreadPoolExecutor(12) as pool:
        for observations, actions in list(pool.map(client, range(12))):
            np.testing.assert_array_equal(actions, alone(policies["mlp"], observations))
    after = [stock.metric(name, model="mlp") for name in ("batch_rows_count", "rows_total")]
    assert after[0] - before[0] < after[1] - before[1] == 12 * 60 + 6 * 60


def test_an_episode_finishes_on_its_version_and_the_next_takes_the_new_one(models):
    admin, message = {"MOTORPOOL_ADMIN_TOKEN": "admin"}, {"obs": np.ones(4)}
    old, new = (alone(models / f"{name}.onnx", [np.ones(4)])[0] for name in ("mlp", "tanh"))
    arguments = (f"walk={models / 'mlp.onnx'}", *FRONTS, "--models-dir", models)
    with Server(*arguments, env=admin) as server, vla_eval(server.vla_eval) as client:
        client.tell("episode_start", {})
        client.ask(message)
        with vla_eval(server.vla_eval) as unmarked:
            unmarked.ask(message)
            motorpool("load", "walk=tanh.onnx", "--replace", "--server", server.address, env=admin)
            np.testing.assert_array_equal(unmarked.ask(message)["actions"], new)
        np.testing.assert_array_equal(client.ask(message)["actions"], old)
        client.tell("episode_start", {})
        np.testing.assert_array_equal(client.ask(message)["actions"], new)
        until(lambda: server.metric("routes") == 1)


def test_one_connections_episodes_each_keep_their_version(models):
    admin, observations = {"MOTORPOOL_ADMIN_TOKEN": "admin"}, seen(models / "mlp.onnx", 3)
    old, new = (alone(models / f"{name}.onnx", observations) for name in ("mlp", "lstm"))
    arguments = (f"walk={models / 'mlp.onnx'}", *FRONTS, "--models-dir", models)
    with Server(*arguments, "--openpi-episodes", "key:id", env=admin) as server:
        with openpi(server.openpi) as client:
            client.ask({"obs": observations[0], "id": "early"})
            motorpool("load", "walk=lstm.onnx", "--replace", "--server", server.address, env=admin)
            for step, observation in enumerate(observations):
                for name, expected in (("late", new), ("early", old)):
                    reply = client.ask({"obs": observation, "id": name})
                    np.testing.assert_array_equal(reply["actions"][0], expected[step])
        until(lambda: server.metric("routes") == 0)


def test_a_lost_route_is_not_made_up_for_with_a_policy_that_needs_episodes(models):
    admin, message = {"MOTORPOOL_ADMIN_TOKEN": "admin"}, {"obs": np.ones(4)}
    arguments = (f"walk={models / 'mlp.onnx'}", *FRONTS, "--models-dir", models)
    with (
        Server(*arguments, env=admin) as server,
        openpi(server.openpi) as stock,
        vla_eval(server.vla_eval) as harness,
    ):
        assert "actions" in stock.ask(message).keys() & harness.ask(message).keys()
        motorpool("unload", "walk", "--server", server.address, env=admin)
        motorpool("load", "walk=lstm.onnx", "--server", server.address, env=admin)
        assert "recurrent" in stock.ask(message)
        for _ in range(2):
            assert harness.ask(message)["error"].startswith("episode_lost")
        harness.tell("episode_start", {})
        expected = alone(models / "lstm.onnx", [np.ones(4)])[0]
        np.testing.assert_array_equal(harness.ask(message)["actions"], expected)


def test_a_client_that_marks_no_episodes_gets_a_replacement_at_its_next_request(policies, tmp_path):
    admin = {"MOTORPOOL_ADMIN_TOKEN": "admin"}
    for alias in ("noisy", "chunked"):
        shutil.copytree(policies[alias], tmp_path / alias)
    message = {"obs": seen(policies["chunked"], 1)[0]}
    arguments = (f"walk={tmp_path / 'noisy'}", *FRONTS, "--models-dir", tmp_path)
    with Server(*arguments, env=admin) as server, openpi(server.openpi) as client:
        assert client.ask(message)["actions"].shape == (1, 2)
        told = motorpool("load", "walk=chunked", "--replace", "--server", server.address, env=admin)
        assert told.startswith("walk is version")
        np.testing.assert_array_equal(client.ask(message)["actions"], np.float32(message["obs"]))


def test_max_batch_rows_holds_for_an_arena_batch(policies):
    batch = [{"obs": observation} for observation in seen(policies["mlp"], 100)]
    with (
        serving({"mlp": policies["mlp"]}, "--max-batch-rows", 8) as server,
        openpi(server.openpi) as client,
    ):
        assert len(client.ask({"batch": batch})["batch"]) == 100
        assert server.metric("batch_rows_bucket", le="8") == server.metric("batch_rows_count") == 13
