"""Policies in this process, driven through the same client classes as served ones."""

import asyncio

from motorpool.adapters.spaces.matched import MatchedModel
from motorpool.core import Playback, Spaces
from motorpool.core.host.waiting import OnLoop
from motorpool.driver import AsyncConnection
from motorpool.driver.spaces import to_specs
from motorpool.engine import load_policy

from . import graphs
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
