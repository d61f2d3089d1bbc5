"""What the probe finds of a Python policy reaches clients and rollouts."""

import functools

import numpy as np
import pytest

from motorpool.driver import connect
from motorpool.driver.rollout import Settings, evaluate
from motorpool.engine import load_policy

from ..support import toys
from ..support.processes import Server


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    ("source", "reproducible"),
    [("tests.support.toys:doubler", True), ("tests.support.toys:noisy", False)],
)
def test_a_rollouts_summary_has_the_verdict_of_its_own_first_step(source, reproducible, served):
    def run(policy):
        return evaluate(toys.Walk, policy, Settings(episodes=4, workers=0))

    if served:
        with Server(source) as server:
            summary = run(server.url)
    else:
        summary = run(functools.partial(load_policy, source))
    assert summary["reproducible"] == reproducible
    assert any("noise" in note for note in summary["notes"]) != reproducible


def test_a_clients_spec_learns_the_verdict():
    with Server("tests.support.toys:doubler") as server, connect(server.address) as policy:
        assert policy.spec.awaits_probe
        assert not policy.spec.reproducible
        policy.episode().act(np.random.default_rng(1).normal(size=4).astype(np.float32))
        with connect(server.address) as later:
            assert policy.spec.reproducible
            assert later.spec.reproducible
