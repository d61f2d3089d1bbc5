"""The TypeScript and C++ examples against a real server, with the Python client as their twin."""

import re
import time
import uuid
from collections import defaultdict

import numpy as np
import pytest

from motorpool.driver import connect

from ..support import graphs
from ..support.processes import ROOT, Server, start
from ..support.waiting import until

PROGRAMS = {
    "typescript": ["node", ROOT / "sdks/typescript/dist/example.js"],
    "cpp": [ROOT / "build/sdks/cpp/example"],
}
TOKEN = "sdk-token"
# Three lanes for twelve ticks. The second episode fails at step 3, and the last three are cut off.
LENGTHS = [5, 3, 5, 5, 5, 5, 3, 2, 2]


@pytest.fixture(params=PROGRAMS)
def example(request):
    def launch(server, alias, token=TOKEN):
        env = {"MOTORPOOL_TOKEN": token} if token else {}
        return start(server.address, alias, program=PROGRAMS[request.param], env=env)

    return launch


@pytest.fixture(scope="module")
def guarded(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdks")
    graphs.mlp(folder / "wide.onnx", inputs=5)
    graphs.write(
        folder / "chunked/policy.onnx",
        """(float[1, 4] obs) => (float[1, 3, 2] actions) {
            flat = MatMul(obs, w)  actions = Reshape(flat, shape) }""",
        w=(4, 6),
        shape=np.array([1, 3, 2]),
    )
    (folder / "chunked/policy.toml").write_text('model = "policy.onnx"\naction.chunk = true')
    with Server(
        models / "lstm.onnx", folder / "wide.onnx", folder / "chunked", "mock", token=TOKEN
    ) as running:
        yield running


def finish(process, code=0):
    with process:
        try:
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == code, err
    return out, err


def episodes_in(out):
    """Each episode's actions by its id, in the order that they began."""
    episodes = defaultdict(list)
    for line in out.splitlines():
        episode, step, *action = line.split()
        actions = episodes[uuid.UUID(episode)]
        assert int(step) == len(actions)
        actions.append(np.array(action, np.float32))
    return episodes


def assert_same_as_python(out, server, alias):
    episodes = episodes_in(out)
    assert [len(actions) for actions in episodes.values()] == LENGTHS
    with connect(server.address, model=alias, token=TOKEN) as policy:
        for number, actions in enumerate(episodes.values(), 1):
            observation = (number - np.arange(4, dtype=np.float32)) / 4
            with policy.episode() as episode:
                for action in actions:
                    expected = episode.act(observation)
                    assert action.tobytes() == expected.tobytes()
                    observation = observation / 2 + np.tile(expected, 2)


@pytest.mark.parametrize("alias", ["lstm", "chunked"])
def test_actions_are_the_python_clients_bit_for_bit(example, guarded, alias):
    out, _ = finish(example(guarded, alias))
    assert_same_as_python(out, guarded, alias)


def test_episode_ids_are_fresh_uuid7s(example, guarded):
    before_ms = time.time_ns() // 10**6
    ids = [id_ for _ in range(2) for id_ in episodes_in(finish(example(guarded, "mock"))[0])]
    assert len({id_.bytes[8:] for id_ in ids}) == 2 * len(LENGTHS)
    for id_ in ids:
        assert (id_.version, id_.variant) == (7, uuid.RFC_4122)
        assert before_ms <= id_.int >> 80 <= time.time_ns() // 10**6


def test_a_row_fault_is_reported_for_its_episode_alone(example, guarded):
    out, err = finish(example(guarded, "lstm"))
    second = list(episodes_in(out))[1]
    assert re.fullmatch(rf"\w*INVALID_INPUT: episode {second}: .* holds NaN\n", err)


@pytest.mark.parametrize(
    ("alias", "token", "words"),
    [
        ("lsmt", TOKEN, "UNKNOWN_MODEL: no model 'lsmt'"),
        ("wide", TOKEN, "INVALID_INPUT: the env doesn't fit"),
        ("lstm", "wrong", "UNAUTHENTICATED: "),
        ("lstm", None, "UNAUTHENTICATED: "),
    ],
)
def test_a_refusal_is_shown_with_its_kind(example, guarded, alias, token, words):
    out, err = finish(example(guarded, alias, token), code=1)
    assert not out
    assert words in err


def test_it_waits_for_room_and_leaves_nothing_behind(example, models):
    """With room for just its three lanes, it finishes only if it resets each episode that ends."""
    with Server(models / "lstm.onnx", "--max-episodes", 3, token=TOKEN) as server:
        with connect(server.address, token=TOKEN) as policy, policy.episode() as episode:
            episode.act(np.zeros(4))
            process = example(server, "lstm")
            until(lambda: server.metric("responses_total", outcome="overloaded"))
        out, _ = finish(process)
        assert server.metric("routes") == server.metric("live_episodes") == 0
        assert_same_as_python(out, server, "lstm")


def test_an_error_on_the_stream_still_releases_the_route(example, models):
    with Server(models / "lstm.onnx", "--max-request-rows", 2) as server:
        _, err = finish(example(server, "lstm", token=None), code=1)
        assert "TOO_LARGE: " in err
        assert server.metric("routes") == 0


def test_a_server_that_dies_mid_stream_is_an_error_not_a_hang(example, models):
    with Server(models / "lstm.onnx", "--max-episodes", 3) as server:
        with connect(server.address, reconnect_s=0) as policy:
            policy.episode().act(np.zeros(4))
            process = example(server, "lstm", token=None)
            until(lambda: server.metric("responses_total", outcome="overloaded"))
            server.kill()
        out, err = finish(process, code=1)
    assert not out
    assert len(err.splitlines()) == 1
