"""A Python policy is probed for memory, for noise, and for rows that affect each other."""

import asyncio
import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from motorpool.core import BackendFailedError, PolicyError, UnsupportedError
from motorpool.core.summary import summarize
from motorpool.driver import LaneError
from motorpool.driver.rollout import Settings, evaluate
from motorpool.engine import load_policy, probe
from motorpool.engine.forward import RemembersError
from motorpool.engine.patterns import has_pattern

from ..support import toys
from ..support.local import connection, play
from ..support.released import write_bundle

WEIGHTS = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)
SEEN = np.random.default_rng(1).normal(size=(5, 4)).astype(np.float32)


def network(x):
    return np.tanh(x @ WEIGHTS[:, :2] / 2)


def hidden_noise():
    """Seeded, but with no generator to rewind, like a JAX key."""
    keys = itertools.count()
    return lambda shape: np.random.default_rng(next(keys)).normal(size=shape)


def recurrent(update, read=lambda state, x: state):
    """Its state starts afresh when the number of rows changes, so it never raises."""
    state = np.zeros((1, 2))

    def act(x):
        nonlocal state
        state = update(state if len(state) == len(x) else np.zeros((len(x), 2)), network(x))
        return read(state, x)

    return act


def fading(read=lambda state, x: state):
    return recurrent(lambda state, y: 0.5 * state + y, read)


def fading_with_hidden_noise():
    noise = hidden_noise()
    return fading(lambda state, x: state + 0.02 * noise(state.shape))


def queueing(frames):
    queue = deque()

    def act(x):
        if not queue:
            queue.extend(frames(x))
        return queue.popleft()

    return act


def delaying():
    past = deque(maxlen=6)
    return lambda x: past.append(x) or network(past[0])


def counting(act):
    steps = itertools.count()
    return lambda x: act(x, next(steps))


REMEMBERING = {
    "sum": lambda: recurrent(np.add),
    "fading": fading,
    "faint": lambda: recurrent(lambda state, y: 0.01 * state + y),
    "saturating": lambda: recurrent(np.maximum),
    "behind_argmax": lambda: fading(lambda state, x: state.argmax(axis=1)),
    "with_noise": lambda: fading(lambda state, x: state + np.random.normal(size=state.shape)),
    "with_hidden_noise": fading_with_hidden_noise,
    "short_queue": lambda: queueing(lambda x: np.split(x @ WEIGHTS[:, :10] + 1, 5, axis=1)),
    "long_queue": lambda: queueing(lambda x: np.split(x @ WEIGHTS + 1, 100, axis=1)),
    "held_action": lambda: queueing(lambda x: [network(x)] * 100),
    "delay": delaying,
    "gait_phase": lambda: counting(lambda x, step: network(x) + np.sin(step / 3)),
    "first_step": lambda: counting(lambda x, step: network(x) + (step == 0)),
}


def sampling(normal):
    return lambda x: network(x) + normal(size=(len(x), 2))


def own_generator(make):
    generator = make()
    return lambda x: network(x) + generator.normal(size=(len(x), 2))


GENERATOR = np.random.default_rng(0)


class Sampler:
    def __call__(self, x):
        return network(x) + GENERATOR.normal(size=(len(x), 2))


SAMPLING = {
    "modules_generator": Sampler,
    "numpy": lambda: sampling(np.random.normal),
    "python": lambda: lambda x: network(x) + np.array([[random.random()] for _ in x]),
    "own_generator": lambda: own_generator(np.random.default_rng),
    "own_random_state": lambda: own_generator(lambda: np.random.RandomState(0)),
    "seldom": lambda: lambda x: network(x) * (np.random.random((len(x), 1)) > 1e-9),
}


def with_hidden_noise(act):
    noise = hidden_noise()
    return lambda x: act(network(x), noise((len(x), 2)))


MIXING = {
    "mean": lambda x: network(x - x.mean(axis=0) / 2),
    "faint": lambda x: network(x) + 3e-4 * x.max(),
    "rows_as_time": lambda x: network(x).cumsum(axis=0),
    "count": lambda x: network(x) / len(x),
    "behind_argmax": lambda x: network(x - x.mean(axis=0) * 2).argmax(axis=1),
    "only_the_first": lambda x: network(x[:1]),
    "raising": lambda x: network(x.reshape(1, 4)),
}

current = None


def factory():
    return current


@pytest.fixture
def load(tmp_path, monkeypatch):
    # The probe's clock stands still, so that a busy machine doesn't make these models seem slow.
    monkeypatch.setattr(probe, "time", SimpleNamespace(monotonic=float))

    def load(model, declarations=None):
        monkeypatch.setitem(globals(), "current", model)
        source = f"{__name__}:factory"
        if declarations is not None:
            source = write_bundle(tmp_path, source, declarations)
        return load_policy(source)

    return load


def step(policy, observations, count=None):
    async def once():
        async with connection(policy).lanes(count or len(observations)) as lanes:
            return await lanes.act(observations)

    return asyncio.run(once())


@pytest.mark.parametrize("first", [SEEN, 0 * SEEN[:1]], ids=["rows", "one_of_zeros"])
@pytest.mark.parametrize("kind", REMEMBERING)
def test_one_that_remembers_is_refused_from_its_first_request(load, kind, first):
    policy = load(REMEMBERING[kind]())
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r'(?s)remembers.*state = "next_hidden"'):
            step(policy, first)


@pytest.mark.parametrize("kind", ["fading", "short_queue", "first_step"])
def test_in_a_bundle_it_is_refused_at_load(load, kind):
    act = REMEMBERING[kind]()
    with pytest.raises(PolicyError, match="remembers between calls"):
        load(lambda inputs: act(inputs["obs"]), "inputs.obs.shape = [4]")


def test_memory_that_shows_only_in_declared_state_is_refused(load):
    act = fading()
    declared = 'inputs.obs.shape = [4]\ninputs.h = {shape = [2], state = "next"}'
    with pytest.raises(PolicyError, match="remembers between calls"):
        load(lambda inputs: {"action": inputs["h"], "next": act(inputs["obs"])}, declared)


@pytest.mark.parametrize("kind", SAMPLING)
def test_one_that_samples_says_so_and_is_still_batched(load, kind):
    policy = load(SAMPLING[kind]())
    first, second = step(policy, SEEN), step(policy, SEEN)
    said = summarize(policy.spec)
    assert (said["samples"], said["reproducible"], said["batched"]) == (True, False, True)
    assert np.array_equal(first, second) == (kind == "seldom")


@pytest.mark.parametrize(
    "act", [np.add, lambda y, noise: noise, lambda y, noise: (y + noise / 2).argmax(axis=1)]
)
def test_noise_that_cant_be_repeated_is_served_row_by_row(load, act):
    step(policy := load(with_hidden_noise(act)), SEEN)
    said = summarize(policy.spec)
    assert (said["samples"], said["reproducible"], said["batched"]) == (True, False, False)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_noise_that_the_bundle_draws_is_reproducible(load):
    declared = 'inputs.obs.shape = [4]\ninputs.z = {shape = [2], parts = [{noise = "uniform"}]}'
    policy = load(lambda inputs: network(inputs["obs"]) + np.log(inputs["z"]), declared)
    assert policy.spec.reproducible
    assert policy.spec.findings["batched"]
    np.testing.assert_array_equal(play(policy, SEEN, seed=1), play(policy, SEEN, seed=1))


def test_noise_doesnt_hide_that_rows_affect_each_other(load):
    step(policy := load(lambda x: MIXING["mean"](x) + np.random.normal(size=(len(x), 2))), SEEN)
    assert not policy.spec.reproducible
    assert not policy.spec.findings["batched"]


def test_noise_isnt_taken_for_a_pattern():
    rng = np.random.default_rng(0)
    for _ in range(50):
        shape = rng.choice([32, 64]), rng.integers(1, 20)
        for answers in (rng.standard_cauchy(shape), rng.random(shape) < rng.random() ** 3):
            assert not has_pattern(answers.astype(float), period=8)


@pytest.mark.parametrize("kind", MIXING)
def test_rows_that_affect_each_other_get_what_they_would_alone(load, kind):
    policy, alone = load(act := MIXING[kind]), [MIXING[kind](row[None])[0] for row in SEEN]
    play(policy, [0 * SEEN[0]])
    np.testing.assert_array_equal(step(policy, SEEN), alone)
    assert policy.spec.reproducible
    assert not policy.spec.findings["batched"]
    bundled = load(lambda inputs: act(inputs["obs"]), "inputs.obs.shape = [4]")
    np.testing.assert_array_equal(step(bundled, SEEN), alone)


@pytest.mark.parametrize(
    "act",
    [
        network,
        lambda x: np.ones((len(x), 2)),
        lambda x: network(x) * (1 + 1e-4 * (len(x) > 1)),
        lambda x: np.log(x + 2) * (1 + 1e-6 * (len(x) > 1)),
        lambda x: (network(x) * (1 + 2e-3 * (len(x) > 1))).astype(np.float16).astype(np.float32),
        counting(lambda x, step: network(x) * (1 + 1e-6 * (step % 3))),
        counting(lambda x, step: {"action": network(x), "calls": np.full(len(x), step)}),
    ],
    ids=["plain", "constant", "tf32", "logarithm", "half", "unordered_sums", "diagnostics"],
)
def test_rounding_is_neither_memory_nor_noise_nor_mixing(load, act):
    policy = load(act)
    assert not policy.spec.reproducible
    assert not summarize(policy.spec)["samples"]
    step(policy, SEEN)
    assert policy.spec.reproducible
    assert policy.spec.findings["batched"]


@pytest.mark.parametrize(
    ("observation", "read"),
    [
        (np.zeros((8, 8, 3), np.uint8), lambda x: x.mean(axis=(1, 2))),
        ("pick it up", lambda x: np.array([[sum(text)] for text in x], float)),
        (np.array([0, 0, 0]), lambda x: WEIGHTS[0, :2][x]),
        (np.array([True, False, True]), lambda x: x * WEIGHTS[0, :3]),
    ],
    ids=["image", "text", "ids", "flags"],
)
def test_any_kind_of_observation_is_varied(load, observation, read):
    for share in (0, 1):
        policy = load(lambda x, share=share: read(x["o"]) + share * read(x["o"]).max())
        play(policy, [{"o": observation}])
        assert policy.spec.findings["batched"] == (not share)


def test_text_that_must_be_known_is_left_as_it_came(load):
    policy = load(lambda x: network(x["x"]) + [[{b"push": 1}[task]] for task in x["task"]])
    play(policy, [{"x": SEEN[0], "task": "push"}])
    assert policy.spec.findings["batched"]


def test_one_that_takes_no_made_up_row_is_probed_again_on_a_real_one(load):
    last = [0]

    def act(texts):
        last[:] = last[-1], {b"push": 0, b"pull": 1}[texts[0]]
        return np.full((len(texts), 1), float(last[0]))

    policy = load(lambda x: act(x["task"]))
    play(policy, [{"task": "push"}] * 2)
    assert not policy.spec.findings["batched"]
    with pytest.raises(UnsupportedError, match="remembers"):
        play(policy, [{"task": "pull"}])


def test_a_first_request_that_fails_leaves_the_probe_to_the_next(load):
    policy = load(MIXING["mean"])
    with pytest.raises(BackendFailedError):
        play(policy, [[1.0]])
    assert policy.spec.awaits_probe
    with pytest.raises(LaneError) as caught:
        step(policy, np.vstack([np.full(4, np.nan), SEEN]))
    assert list(caught.value.errors) == [0]
    assert policy.spec.findings["batched"] is False


def test_a_slow_model_gets_few_calls_and_only_once(load, monkeypatch):
    calls = []
    policy = load(lambda x: calls.append(len(x)) or 2 * x)
    monkeypatch.setattr(probe, "time", SimpleNamespace(monotonic=calls.__len__))  # 1 s a call.
    step(policy, SEEN)
    step(policy, SEEN)
    assert calls == [1, 1, 1, 3, 6, 5, 5]


def test_a_rollout_of_one_that_remembers_ends_with_the_way_out(load):
    with pytest.raises(UnsupportedError, match=r"policy\.toml"):
        evaluate(toys.Walk, load(fading()), Settings(episodes=4))


@pytest.mark.parametrize("seed", range(12))
def test_fading_memory_behind_an_argmax_is_not_taken_for_noise(seed):
    weights, state = np.random.default_rng(seed).normal(size=(4, 2)), np.zeros((1, 2))

    def act(inputs):
        state[:] = (0.3, 0.5, 0.9)[seed % 3] * state + inputs[""] @ weights
        return {"": state.argmax(axis=1)}

    row = {"": SEEN[:1] / 30}
    with pytest.raises(RemembersError):
        probe.Probe(act, act, row, act(row)).judge([])


def test_rows_that_mix_only_in_a_large_batch_are_found():
    def act(inputs):
        return {"": inputs[""] * min(1, 100 / np.linalg.norm(inputs[""]))}

    row = {"": np.float32([[1, -1, 1, -1]])}
    assert "other rows" in probe.Probe(act, act, row, act(row)).judge([]).refusal
