"""A step that is cut short can be taken again, or says that it can't. It is never half taken."""

import asyncio
import itertools
import sys

import numpy as np
import pytest

from motorpool.core import EpisodeLostError

from ..support.local import connection, echoing

WINDOWED = "horizon = 4\n[action]\nchunk = true\n[inputs.obs]\nhistory = 8"
SEEN = np.random.default_rng(0).normal(size=(12, 2))
PLAYBACKS = pytest.mark.parametrize(
    "playback", [{"horizon": 1}, {}, {"prefetch": 2}], ids=["steps", "chunks", "prefetch"]
)


async def played(policy, playback, first_try):
    async with connection(policy, **playback).episode() as episode:
        actions = []
        for step, seen in enumerate(SEEN):
            action = await first_try(step, episode.act(seen))
            actions.append(await episode.act(seen) if action is None else action)
    return actions


@PLAYBACKS
@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_cancelled_step_is_taken_again(tmp_path, playback, turns):
    async def cancelling(step, acting):
        task = asyncio.create_task(acting)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    policy = echoing(tmp_path, WINDOWED, 8, 2)
    expected = await played(policy, playback, lambda step, acting: acting)
    np.testing.assert_array_equal(await played(policy, playback, cancelling), expected)


@PLAYBACKS
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_ctrl_c_in_any_call_of_the_client_gives_no_wrong_action(tmp_path, playback):
    policy = echoing(tmp_path, WINDOWED, 8, 2)
    expected = await played(policy, playback, lambda step, acting: acting)

    async def interrupting(step, acting):
        calls = itertools.count()

        def trace(frame, event, _):
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            ours = ("playback" in file or file.endswith("aio.py")) and name != "act"
            if ours and name not in ("_prefetch", "interrupted") and next(calls) == place:
                raise KeyboardInterrupt

        sys.settrace(trace if step == when else None)
        try:
            return await acting
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)

    went_on = 0
    for when, place in itertools.product((2, 3, 4), range(24)):  # noqa: B007
        try:
            np.testing.assert_array_equal(await played(policy, playback, interrupting), expected)
            went_on += 1
        except EpisodeLostError:
            assert playback != {"horizon": 1}
    assert went_on > 20
