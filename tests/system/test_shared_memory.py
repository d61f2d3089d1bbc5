"""Large observations from a client on the server's machine."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest

from motorpool.core.wire import shared
from motorpool.driver import connect, connect_async

from ..support.processes import Server
from ..support.waiting import until


def mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:motorpool")


def large(seed):
    return np.random.default_rng(seed).normal(size=(2, 30_000)).astype(np.float32)


def test_large_observations_arrive_whole_and_their_memory_is_let_go(server, transport):
    with (
        connect(server.address, model="doubler", transport=transport) as policy,
        policy.episode() as episode,
    ):
        for observation in (
            large(0),
            np.asfortranarray(large(1)),
            np.ones(2),
            large(2)[:, ::2],
            large(3).astype(float),
            np.tile(large(4), 20),  # Enough for several threads to copy.
        ):
            np.testing.assert_array_equal(episode.act(observation), 2 * observation)
        assert mappings(server.process.pid) == (transport == "auto")
    until(lambda: mappings(server.process.pid) == 0)


async def test_concurrent_requests_never_share_their_memory(server):
    async def play(seed):
        async with policy.episode() as episode:
            for observation in map(large, range(seed, seed + 4)):
                np.testing.assert_array_equal(await episode.act(observation), 2 * observation)

    async with connect_async(server.address, model="doubler") as policy:
        await asyncio.gather(*map(play, range(0, 280, 4)))  # More than get local streams.
        assert mappings(server.process.pid) > 1


def test_a_model_may_keep_a_request():
    with Server("tests.support.toys:Hoarder") as server, connect(server.address) as policy:
        with policy.episode() as episode:
            actions = [episode.act(large(seed)) for seed in range(3)]
        assert mappings(server.process.pid) == 1
    np.testing.assert_array_equal(actions, [large(0)[0]] * 3)


@pytest.mark.parametrize(
    ("offset", "shape"), [(0, [4]), (65, [4]), (64, [2**31, 2**31]), (2**63, [0])]
)
def test_a_view_must_be_aligned_in_range_and_after_the_last(offset, shape):
    with os.fdopen(shared.create(4096)) as file:
        memory = shared.SharedMemory(file.fileno(), writable=False)
    assert not memory.view(0, np.dtype("f4"), [4]).flags.writeable
    with pytest.raises(ValueError):  # noqa: PT011
        memory.view(offset, np.dtype("f4"), shape)
