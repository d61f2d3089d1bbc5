"""Through `motorpool serve` on the device, with real clients and real robots."""

import numpy as np
import pytest

from motorpool.core.text import Sampling
from motorpool.driver import connect, connect_text

from ..support import kinds, released, robots
from ..support.local import assert_near
from ..support.processes import Server
from .conftest import DEVICE

pytestmark = pytest.mark.timeout(900)


@pytest.mark.released
@pytest.mark.parametrize(
    ("source", "robot"),
    [
        (lambda _: released.model("playground_go1"), robots.Go1),
        (lambda _: released.model("unitree_g1_lstm"), robots.G1),
        (released.isaaclab_g1_bundle, robots.RawG1),
    ],
    ids=["go1", "g1_lstm", "isaaclab_g1"],
)
async def test_32_robots_walk_at_the_reference_speed(tmp_path, source, robot):
    with Server(f"walker={source(tmp_path)}", "--device", DEVICE) as server:
        speeds, largest_batch = await robots.walk(server.address, "walker", robot, 32)
    print(f"{np.mean(speeds):.3f} m/s, from {min(speeds):.3f} to {max(speeds):.3f}")
    np.testing.assert_allclose(speeds, robot.SPEED, atol=0.03)
    assert largest_batch > 1


@pytest.mark.parametrize("name", ["token actions", "act", "smolvla"])
def test_lanes_get_the_cpus_actions(name, device):
    def play(where):
        rng = np.random.default_rng(0)
        with (
            Server(kinds.source(name), "--device", where) as server,
            connect(server.address, timeout_s=600) as policy,
            policy.lanes(3, seeds=range(3)) as lanes,
        ):
            assert policy.spec.findings["device"] == where
            return [lanes.act(kinds.observations(policy.spec, 3, rng)) for _ in range(5)]

    got, expected = np.array(play(DEVICE)), np.array(play("cpu"))
    print(f"within {np.abs(got - expected).max() / np.abs(expected).max():.1g} of the CPU")
    assert_near(got, expected, device.tolerance)


def test_a_language_model_writes_and_scores_as_on_the_cpu(device):
    def ask(where):
        with (
            Server(kinds.source("language"), "--device", where) as server,
            connect_text(server.address) as model,
        ):
            pieces = model.generate("hello", Sampling(max_tokens=24, temperature=0))
            text = "".join(piece.text for piece in pieces)
            return text, model.score("which?", ["left", "stop", "back"]).probabilities

    (text, chances), (expected_text, expected) = ask(DEVICE), ask("cpu")
    assert text == expected_text != ""
    assert_near(chances, expected, device.tolerance)
