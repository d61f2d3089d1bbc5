"""Policies that other people trained and released, through a real server."""

import json

import gymnasium
import numpy as np
import pytest
from scipy import stats

from motorpool.driver import connect
from motorpool.driver.results import read_run

from ..support import released, robots
from ..support.graphs import Alone, original
from ..support.processes import Server, motorpool
from ..support.released import ACTIONS

pytestmark = pytest.mark.released

KINFER_STATE = """
[inputs."buffer.1"]
state = "x.3"
[[inputs."prev_actions.1".parts]]
previous_action = true
"""


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    bundles = [
        released.write_bundle(
            folder / "kinfer", released.model("kinfer_gpr_walking"), KINFER_STATE
        ),
        released.isaaclab_g1_bundle(folder / "raw_g1"),
        released.ant_bundle(folder / "ant"),
        released.ant_bundle(folder / "unnormalised_ant", normalize=False),
    ]
    with Server(*map(released.model, ACTIONS), *bundles) as server:
        yield server


def rollout(env, policy, out, *options):
    motorpool("rollout", env, "--policy", policy, "--out", out, *options)
    return json.loads((out / "summary.json").read_text())


def test_all_are_batched(zoo):
    listing = {
        model["alias"]: model
        for model in json.loads(motorpool("inspect", zoo.url, "--json"))["models"]
    }
    assert [name for name in ACTIONS if not listing[name]["batched"]] == []
    for declaration in KINFER_STATE.strip().splitlines():
        assert declaration in "\n".join(listing["kinfer_gpr_walking"]["notes"])


@pytest.mark.parametrize("alias", [*(name for name in ACTIONS if "hallway" not in name), "kinfer"])
def test_lanes_agree_with_plain_onnx_runtime_at_batch_one(zoo, alias, transport):
    name = "kinfer_gpr_walking" if alias == "kinfer" else alias
    state = {"buffer.1": "x.3", "prev_actions.1": "actions"} if alias == "kinfer" else None
    session, rng = original(released.model(name)), np.random.default_rng(0)
    # ONNX Runtime's Sin and Cos round a lone value otherwise than a vector of them.
    rounding = 2e-6 if "kinfer" in alias else 0
    alone = [Alone(session, ACTIONS[name], state) for _ in range(9)]
    with connect(zoo.address, model=alias, transport=transport) as policy, policy.lanes(9) as lanes:
        for _ in range(6):
            seen = {
                key: rng.normal(size=(9, *s.shape)) for key, s in policy.spec.observations.items()
            }
            expected = [a.act({key: v[i] for key, v in seen.items()}) for i, a in enumerate(alone)]
            np.testing.assert_allclose(lanes.act(seen), expected, rtol=0, atol=rounding)
        assert lanes.last_reply.timing.batch_rows == 9


def test_the_sampled_policy_agrees_in_distribution(zoo):
    session, count = original(released.model("mlagents_hallway")), 3000
    seen = {"obs_0": np.zeros(105), "obs_1": np.zeros(3)}
    alone = [Alone(session, "discrete_actions") for _ in range(count)]
    with connect(zoo.address, model="mlagents_hallway") as policy:
        lanes = policy.lanes(count, seeds=range(count))
        for _ in range(3):  # Later steps depend on the recurrent state.
            served = lanes.act({key: np.tile(values, (count, 1)) for key, values in seen.items()})
            plain = [a.act(seen | {"action_masks": np.ones(5)}) for a in alone]
            table = np.array(
                [np.bincount(np.ravel(drawn), minlength=5) for drawn in (served, plain)]
            )
            # The original's sampler takes no seed, so the bound must be far out.
            assert stats.chi2_contingency(table[:, table.any(axis=0)]).pvalue > 1e-7
        with policy.episode(seed=5) as episode:
            assert [episode.act(seen) for _ in range(3)][-1] == served[5]


@pytest.mark.parametrize(
    ("alias", "robot", "count"),
    [
        ("playground_go1", robots.Go1, 32),
        ("unitree_g1_lstm", robots.G1, 32),
        ("raw_g1", robots.RawG1, 5),
    ],
)
async def test_robots_that_start_at_different_times_walk_at_the_reference_speed(
    zoo, alias, robot, count
):
    speeds, largest_batch = await robots.walk(zoo.address, alias, robot, count)
    print(f"{alias}: {np.mean(speeds):.3f} m/s, from {min(speeds):.3f} to {max(speeds):.3f}")
    np.testing.assert_allclose(speeds, robot.SPEED, atol=0.03)
    assert largest_batch > 1 or count < 32


def test_cartpole_reaches_its_reference_return(zoo, tmp_path):
    summary = rollout("CartPole-v1", f"{zoo.url}/sb3_ppo_cartpole", tmp_path, "--episodes", 20)
    assert (summary["mean_return"], summary["steps"], summary["errors"]) == (500, 10_000, 0)


@pytest.mark.parametrize(
    ("env", "name", "episodes", "reference"),
    [
        ("HalfCheetah-v5", "sb3_sac_halfcheetah", 20, pytest.approx(9404, abs=50)),
        ("tests.support.robots:G1", "unitree_g1_lstm", 5, pytest.approx(0.915, abs=0.01)),
    ],
)
def test_returns_are_bit_identical_to_a_plain_loop_at_any_layout(
    zoo, tmp_path, env, name, episodes, reference
):
    session, plain = original(released.model(name)), []
    one = robots.G1() if ":" in env else gymnasium.make(env)
    for seed in range(episodes):
        alone, (observation, _), total, done = (
            Alone(session, ACTIONS[name]),
            one.reset(seed=seed),
            0.0,
            False,
        )
        while not done:
            action = alone.act(observation).clip(one.action_space.low, one.action_space.high)
            observation, reward, terminated, truncated, _ = one.step(action.astype(np.float32))
            total, done = total + reward, terminated or truncated
        plain.append(total)
    print(f"{name}: {np.mean(plain):.3f}")
    assert np.mean(plain) == reference

    served, local = f"{zoo.url}/{name}", released.model(name)
    layouts = [
        (served, 3, 1, "auto"),
        (served, 20, 2, "grpc"),
        (local, 1, 0, "auto"),
        (local, 7, 3, "auto"),
    ]
    for number, (policy, lanes, workers, transport) in enumerate(layouts):
        options = ("--lanes", lanes, "--workers", workers, "--transport", transport)
        rollout(env, policy, tmp_path / str(number), "--episodes", episodes, *options)
        assert [e.total_reward for e in read_run(tmp_path / str(number)).episodes()] == plain


def test_ant_reaches_its_return_through_a_bundle_and_is_worse_unnormalised(zoo, tmp_path):
    options = ("--env-arg", "include_cfrc_ext_in_observation=False", "--episodes")
    summary = rollout("Ant-v5", f"{zoo.url}/ant", tmp_path / "a", *options, 20)
    print(f"ant: {summary['mean_return']:.0f}")
    assert summary["mean_return"] == pytest.approx(5096, abs=100)

    rollout("Ant-v5", f"{zoo.url}/unnormalised_ant", tmp_path / "b", *options, 5)
    words = motorpool("compare", tmp_path / "a", tmp_path / "b")
    assert "Return: B is worse than A" in words
    assert "15 of A's episodes had no partner: 5-19" in words
