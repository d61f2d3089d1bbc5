"""Chunk replay, prefetch, history rows and ensembling, against a step-by-step loop."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from motorpool.adapters.bundle.manifest import Action, Input, Manifest, Part
from motorpool.adapters.bundle.statistics import Statistics
from motorpool.adapters.pipeline import Pipeline
from motorpool.core import (
    EpisodeLostError,
    History,
    InvalidInputError,
    MockModel,
    PredictRequest,
    RuntimeModel,
    UnsupportedError,
    new_episode_ids,
)
from motorpool.driver import LaneError
from motorpool.engine import load_policy
from motorpool.engine.policy import Policy
from motorpool.engine.python import PythonForward

from ..support import graphs
from ..support.local import connection, play
from ..support.released import write_bundle


def chunk_for(window, frames):
    """Depends on every value in the window and on its place, and is exact in float32."""
    digest = (window.astype(np.int64) * np.arange(1, window.shape[-1] + 1) ** 2).sum(-1) % 1009
    return (digest[..., None] * 16 + np.arange(frames)).astype(np.float32)[..., None]


def windowed(frames, length, stride, start, seen=None, previous_action=True):
    """A policy that reads windows of its observation and of its previous action."""

    def model(inputs):
        if seen is not None:
            seen.update(map(tuple, inputs["obs"].tolist()))
        return chunk_for(inputs["obs"], frames)

    memory = {"history": length, "stride": stride, "start": start} if length > 1 else {}
    parts = (
        Part(source="x", size=1, **memory),
        *[Part(previous_action=True, **memory)] * previous_action,
    )
    inputs = {"obs": Input(shape=[len(parts) * length], parts=parts)}
    manifest = Manifest(model="", inputs=inputs, action=Action(chunk=True))
    forward = PythonForward(model, manifest)
    pipeline = Pipeline(manifest, forward.find_signature(), Statistics(None))
    return Policy(forward, pipeline, pipeline.spec)


def step_by_step(observations, *, frames, horizon, lead, length, stride, start):
    """Each step's window, and its action."""
    previous, windows, actions = [0.0], [], []
    for step in range(len(observations)):
        past = range(step - (length - 1) * stride, step + 1, stride)
        terms = (observations, previous)
        windows.append(
            tuple(t[max(s, 0)] * (s >= 0 or start == "repeat") for t in terms for s in past)
        )
        predicted_at = max(0, step // horizon * horizon - lead)
        actions.append(
            float(chunk_for(np.array(windows[predicted_at]), frames)[step - predicted_at, 0])
        )
        previous.append(actions[-1])
    return windows, actions


@st.composite
def playbacks(draw):
    horizon = draw(st.integers(1, 6))
    lead = draw(st.integers(0, horizon))
    return {"horizon": horizon, "lead": lead, "frames": horizon + lead + draw(st.integers(0, 2))}


@settings(max_examples=150)
@given(
    playback=playbacks(),
    length=st.integers(1, 4),
    stride=st.integers(1, 3),
    start=st.sampled_from(["repeat", "zeros"]),
    lengths=st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=3), min_size=1, max_size=4),
)
def test_the_model_sees_the_window_that_a_step_by_step_loop_gives_it(
    playback, length, stride, start, lengths
):
    seen, memory = set(), {"length": length, "stride": stride, "start": start}
    policy = windowed(playback["frames"], **memory, seen=seen)
    seen.clear()
    ticks = max(map(sum, lengths))
    observations = np.arange(1.0, len(lengths) * ticks + 1).reshape(len(lengths), ticks)
    ends = [np.cumsum(lane).tolist() for lane in lengths]

    async def run():
        connected = connection(policy, horizon=playback["horizon"], prefetch=playback["lead"])
        async with connected.lanes(len(lengths)) as lanes:
            for tick in range(ticks):
                played.append((await lanes.act(observations[:, tick, None]))[:, 0])
                await lanes.restart([tick + 1 in lane for lane in ends])

    played, expected = [], set()
    asyncio.run(run())
    for lane, lane_ends in enumerate(ends):
        for begin, end in zip([0, *lane_ends], [*lane_ends, ticks], strict=True):
            windows, actions = step_by_step(observations[lane, begin:end], **playback, **memory)
            assert [tick[lane] for tick in played[begin:end]] == actions
            expected |= {
                w
                for s, w in enumerate(windows)
                if s == 0 or (s + playback["lead"]) % playback["horizon"] == 0
            }
    assert seen == expected
    assert policy.num_episodes == 0


class Watched(RuntimeModel):
    def __init__(self, model):
        self.model, self.spec, self.wants_history = model, model.spec, model.wants_history
        self.requests, self.gate = [], asyncio.Event()
        self.gate.set()

    async def predict(self, request):
        self.requests.append(request)
        await self.gate.wait()
        return await self.model.predict(request)


@pytest.mark.parametrize(
    ("length", "history"),
    [(5, [None, [1, 2], [4, 5, 6]]), (3, [None, [1, 2], [5, 6]]), (1, [None] * 3)],
)
def test_each_observation_is_sent_once_and_only_if_history_reaches_it(length, history):
    model = Watched(windowed(5, length, 1, "repeat"))
    play(model, [[float(step)] for step in range(8)], horizon=4, prefetch=1)
    assert [request.steps.tolist() for request in model.requests] == [[0], [3], [7]]
    assert [r.history and r.history.steps.tolist() for r in model.requests] == history
    assert [
        r.history and r.history.observations["x"].ravel().tolist() for r in model.requests
    ] == history
    assert [request.played.tolist() for request in model.requests] == [[0], [2], [3]]


async def test_a_late_chunk_is_waited_for_and_only_when_it_is_due():
    model = Watched(MockModel(chunk=6))
    episode = connection(model, horizon=4, prefetch=2).episode()
    actions = [await episode.act(np.zeros(1))]
    model.gate.clear()
    actions += [await episode.act(np.zeros(1)) for _ in range(3)]
    due = asyncio.create_task(episode.act(np.zeros(1)))
    assert not (await asyncio.wait([due], timeout=0.05))[0]
    model.gate.set()
    prompt = connection(MockModel(chunk=6), horizon=4, prefetch=2).episode()
    np.testing.assert_array_equal(
        [*actions, await due], [await prompt.act(np.zeros(1)) for _ in range(5)]
    )


@pytest.mark.parametrize(("horizon", "lead"), [(1, 0), (2, 0), (2, 1)])
async def test_ensembling_weighs_the_oldest_chunk_most(horizon, lead):
    policy = windowed(5, 1, 1, "repeat", previous_action=False)
    lanes = connection(policy, horizon=horizon, prefetch=lead, ensemble=0.3).lanes(1)
    for _ in range(2):
        for step in range(9):
            asked = [max(0, due - lead) for due in range(0, step + 1, horizon)]
            votes = [
                chunk_for(np.array([at + 1]), 5)[step - at, 0] for at in asked if step - at < 5
            ]
            expected = np.average(votes, weights=np.exp(-0.3 * np.arange(len(votes))))
            assert (await lanes.act([[step + 1.0]]))[0, 0] == pytest.approx(expected)
        await lanes.restart([True])


async def test_a_lane_that_fails_at_a_chunks_start_can_try_again_while_others_play():
    memory = {"length": 2, "stride": 1, "start": "repeat"}
    lanes = connection(windowed(2, **memory), horizon=2).lanes(2)
    played = [await lanes.act([[1.0], [1.0]]), await lanes.act([[2.0], [2.0]])]
    with pytest.raises(LaneError) as caught:
        await lanes.act([[3.0], [np.nan]])
    played += [caught.value.actions, await lanes.act([[4.0], [3.0]])]
    _, expected = step_by_step([1, 2, 3, 4], frames=2, horizon=2, lead=0, **memory)
    assert [actions[0, 0] for actions in played] == expected
    assert played[3][1, 0] == expected[2]


@pytest.mark.parametrize(
    ("rows", "played", "error", "message"),
    [
        ([], 3, EpisodeLostError, "expected step 1, got step 4"),
        ([3], 3, EpisodeLostError, "expected step 1, got step 3"),
        ([1, 3], 3, EpisodeLostError, "expected step 2, got step 3"),
        ([1, 2], 3, EpisodeLostError, "expected step 3, got step 4"),
        ([1, 2, 3], 1, InvalidInputError, "no such frame"),
    ],
)
async def test_a_gap_names_the_episode_and_both_steps_and_changes_nothing(
    rows, played, error, message
):
    matched, episodes = connection(windowed(4, 3, 1, "repeat"), horizon=4).model, new_episode_ids(1)

    def request(step, rows, played):
        steps = np.array(rows, np.int64)
        history = History(np.array([len(rows)]), steps, {"x": steps[:, None] + 1.0}, steps - 1)
        seen = {"x": np.array([[step + 1.0]])}
        return PredictRequest(episodes, np.array([step]), seen, None, np.array([played]), history)

    await matched.predict(request(0, [], 0))
    (fault,) = (await matched.predict(request(4, rows, played))).faults
    assert isinstance(fault.error, error)
    assert message in str(fault.error)
    assert episodes.tobytes().hex() in str(fault.error).replace("-", "")
    _, expected = step_by_step(
        [1, 2, 3, 4, 5], frames=4, horizon=4, lead=0, length=3, stride=1, start="repeat"
    )
    for _ in range(2):
        assert (await matched.predict(request(4, [1, 2, 3], 3))).actions[""][0, 0, 0] == expected[4]


@pytest.mark.parametrize(
    ("playback", "message"),
    [
        ({"horizon": 4, "prefetch": 1}, "need chunks of 5 frames"),
        ({"horizon": 1, "prefetch": 2}, "can't exceed the horizon"),
        ({"ensemble": 0.01}, "reads its previous action"),
    ],
)
def test_playback_that_cant_be_right_is_refused(playback, message):
    with pytest.raises(UnsupportedError, match=message):
        connection(windowed(4, 1, 1, "repeat"), **playback)


def test_a_recurrent_graph_plays_only_the_horizon_that_it_declares(tmp_path):
    graphs.lstm(tmp_path / "m.onnx", outputs=3)
    with pytest.raises(UnsupportedError, match="put `horizon = 2` in policy"):
        connection(load_policy(write_bundle(tmp_path, "m.onnx", "action.chunk = true")), horizon=2)
    policy = load_policy(write_bundle(tmp_path, "m.onnx", "horizon = 2\naction.chunk = true"))
    alone = graphs.Alone(graphs.original(tmp_path / "m.onnx"))
    expected = [action for _ in range(3) for action in alone.act(np.ones(4))[:2]]
    np.testing.assert_allclose(play(policy, [np.ones(4)] * 6), expected, atol=1e-6)
