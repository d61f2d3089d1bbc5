"""Policies in this process, driven through the same client classes as served ones."""

import asyncio

import numpy as np

from motorpool.adapters.spaces.matched import MatchedModel
from motorpool.core import Playback, Spaces
from motorpool.core.host.waiting import OnLoop
from motorpool.driver import AsyncConnection
from motorpool.driver.spaces import to_specs
from motorpool.engine import load_policy

from . import graphs
from .graphs import Alone, original
from .released import write_bundle


def connection(model, observation_space=None, action_space=None, **playback):
    spaces, playback = (
        Spaces(to_specs(observation_space), to_specs(action_space)),
        Playback(**playback),
    )
    return AsyncConnection(MatchedModel(model, spaces, playback), playback, OnLoop(), action_space)


def play(model, observations, seed=None, **options):
    """The actions of one episode."""

    async def episode():
        async with connection(model, **options).episode(seed) as running:
            return [await running.act(observation) for observation in observations]

    return asyncio.run(episode())


def echoing(folder, declarations, *shape, **options):
    """A bundle whose model gives back its input."""
    graphs.echo(folder / "policy.onnx", *shape, **options)
    return load_policy(write_bundle(folder, "policy.onnx", declarations))


def act_in_lanes(policy, steps, **options):
    async def run():
        first = steps[0]
        count = len(next(iter(first.values())) if isinstance(first, dict) else first)
        async with connection(policy).lanes(count, **options) as lanes:
            return [await lanes.act(observations) for observations in steps]

    return asyncio.run(run())


def assert_as_alone(path, shapes, *, batched=True, lanes=5, **reference):
    policy, rng = load_policy(path), np.random.default_rng(0)
    assert policy.spec.findings["batched"] is batched, policy.spec.findings["batching"]
    steps = [
        {key: rng.normal(size=(lanes, *shape)) for key, shape in shapes.items()} for _ in range(3)
    ]
    served, session = (
        act_in_lanes(policy, steps),
        original(path if path.is_file() else path / "m.onnx"),
    )
    for lane in range(0, lanes, max(1, lanes // 5)):
        alone = Alone(session, **reference)
        for observations, actions in zip(steps, served, strict=True):
            expected = alone.act({key: values[lane] for key, values in observations.items()})
            np.testing.assert_allclose(actions[lane], expected, rtol=1e-5, atol=1e-5)
    return policy


def assert_near(got, expected, tolerance):
    """Within a share of the expected values' size, as the device promises."""
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def python_bundle(folder, module, body, declarations=""):
    write_bundle(folder, f"{module}:load", f"inputs.obs.shape = [2]\n{declarations}")
    (folder / f"{module}.py").write_text(f"import sys\ndef load(): return lambda x: {body}")
    return folder
