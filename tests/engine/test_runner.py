"""Which passes may run on the event loop."""

import threading

import numpy as np
import pytest

from motorpool.core import PredictRequest, new_episode_ids
from motorpool.engine import load_policy

from ..support import graphs

BRANCHING = """(float[1, 4] obs) => (float[1, 4] actions) {
    total = ReduceSum <keepdims = 0> (obs)  positive = Greater(total, zero)
    actions = If (positive) <then_branch = a () => (float[1, 4] x) { x = Neg(obs) },
                             else_branch = b () => (float[1, 4] y) { y = Abs(obs) }> }"""


async def ran_on_the_loop(policy, *values):
    """For each request that reached the model."""
    threads, run = [], policy._forward.run
    policy._forward.run = lambda *given: threads.append(threading.get_ident()) or run(*given)
    for value in values:
        seen = {"obs": np.full((1, 4), value)}
        await policy.predict(PredictRequest(new_episode_ids(1), np.zeros(1, np.int64), seen))
    return [thread == threading.get_ident() for thread in threads]


@pytest.mark.parametrize(("first", "expected"), [(1.0, [False, True]), (np.nan, [False])])
async def test_only_a_pass_that_ran_teaches_that_passes_are_short(models, first, expected):
    policy = load_policy(models / "mlp.onnx")
    policy._runner._max_inline_s = 60
    assert await ran_on_the_loop(policy, first, 1.0) == expected


async def test_a_graph_whose_time_depends_on_its_values_never_runs_there(tmp_path):
    policy = load_policy(graphs.write(tmp_path / "m.onnx", BRANCHING, zero=np.float32(0)))
    assert not any(await ran_on_the_loop(policy, *[1.0] * 5))
