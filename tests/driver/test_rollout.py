"""The rollout driver, through its Python API and in this process."""

import asyncio

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from motorpool.core import InvalidInputError, MockModel, MotorpoolError
from motorpool.driver.rollout import RunHooks, Settings, StepHooks, Task, evaluate, evaluate_async
from motorpool.driver.spaces import to_specs
from motorpool.engine import load_policy

from ..support import toys
from ..support.graphs import Alone, original

WALKING = to_specs(toys.Walk().action_space)


class Results(RunHooks):
    def __init__(self):
        self.by_index, self.events = {}, []

    def on_run_start(self, planned, done):
        self.events.append((planned, done))

    def on_episode(self, result):
        assert result.number not in self.by_index
        self.by_index[result.number] = result._replace(episode_id="", task="")

    def on_run_end(self, summary):
        self.events.append(summary["episodes"])


def run(envs, policy=None, *hooks, **settings):
    results = Results()
    summary = evaluate(envs, policy or MockModel(), Settings(**settings), hooks=[results, *hooks])
    return summary, results.by_index


def test_each_episode_equals_a_plain_loop_from_its_seed(models):
    session, env, results = original(models / "lstm.onnx"), toys.Walk(limit=0.2), Results()
    policy, settings = load_policy(models / "lstm.onnx"), Settings(episodes=30, seed=100, lanes=7)
    evaluate(Task(toys.Walk, {"limit": 0.2}), policy, settings, hooks=[results])
    for index, result in results.by_index.items():
        alone, (seen, _), rewards, done = Alone(session), env.reset(seed=100 + index), [], False
        while not done:
            seen, reward, done, _, info = env.step(alone.act(seen).clip(-0.2, 0.2))
            rewards.append(reward)
        assert (result.seed, result.steps, result.success) == (
            100 + index,
            len(rewards),
            info["is_success"],
        )
        assert result.total_reward == np.cumsum(rewards)[-1]
    assert results.events == [(30, 0), 30]
    assert policy.num_episodes == 0


class Slow(MockModel):
    """It yields in each call, and notes how it is called."""

    def __init__(self, fuses):
        super().__init__(actions=WALKING)
        self.fuses_predicts, self.in_flight, self.most_in_flight = fuses, 0, 0
        self.groups, self.ended, self.released = [], [], 0

    def for_spaces(self, spaces):
        return self

    async def _counted(self, work):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0.001)
        self.in_flight -= 1
        return await work

    async def predict(self, request):
        return await self._counted(super().predict(request))

    async def predict_group(self, requests):
        self.groups.append(len(requests))
        return await self._counted(asyncio.gather(*(MockModel.predict(self, r) for r in requests)))

    async def reset_adapter(self, episodes):
        self.ended += episodes.tolist()
        raise RuntimeError("a failed reset is only logged")

    async def release_adapter(self, timeout_s):
        self.released += 1


@pytest.mark.parametrize(("fuses", "in_flight"), [(True, 1), (False, 2)])
def test_a_fusing_model_has_one_grouped_predict_in_flight_and_any_other_one_a_group(
    fuses, in_flight
):
    summary, results = run(toys.Walk, model := Slow(fuses), episodes=12, lanes=4)
    assert (model.most_in_flight, max(model.groups, default=0)) == (in_flight, 2 * fuses)
    assert (len(set(model.ended)), model.released, summary["errors"]) == (12, 1, 0)
    assert results == run(toys.Walk, episodes=12, lanes=1)[1]


async def test_no_group_waits_for_the_slowest():
    others_done = asyncio.Event()

    class StallsOnce(MockModel):
        stalled = False

        def for_spaces(self, spaces):
            return self

        async def predict(self, request):
            if not self.stalled:
                self.stalled = True
                await others_done.wait()
            return await super().predict(request)

    class Counts(RunHooks):
        def on_episode(self, result):
            if result.number == 5:
                others_done.set()

    policy = StallsOnce(actions=WALKING)
    summary = await evaluate_async(
        toys.Walk, policy, Settings(episodes=6, lanes=2), hooks=[Counts()]
    )
    assert summary["complete"]


class Ends(StepHooks):
    def __init__(self):
        self.observations = {}

    def on_step(self, episode, step):
        if step.terminated:
            self.observations[episode.index] = step.observation.tolist()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("lanes", [1, 5])
def test_a_vector_env_gives_the_same_episodes_in_every_autoreset_mode(mode, lanes):
    _, expected = run(toys.Walk, None, plain := Ends(), episodes=13)
    summary, results = run(
        Task(toys.vector_walk, {"mode": mode}), None, vector := Ends(), episodes=13, lanes=lanes
    )
    assert (results, vector.observations) == (expected, plain.observations)
    assert summary["seeded"]


def test_a_vector_env_with_one_seed_for_all_lanes_is_reported():
    summary, results = run(Task("CartPole-v1", vector=True), episodes=20, lanes=8)
    assert (len(results), summary["seeded"], summary["success_rate"]) == (20, False, None)
    assert "no seed for each episode" in summary["notes"][0]


def test_nested_and_text_spaces_work_alone_and_vectorised():
    summary, results = run(toys.Kitchen, episodes=5)
    assert summary["success_rate"] == 1
    assert run(lambda: gymnasium.vector.SyncVectorEnv([toys.Kitchen] * 2), episodes=5)[1] == results


def test_chunks_give_the_same_episodes_at_any_number_of_lanes():
    playback = {"episodes": 15, "horizon": 3, "prefetch": 2}
    _, results = run(toys.Walk, MockModel(chunk=5), lanes=1, **playback)
    assert run(toys.Walk, MockModel(chunk=5), lanes=6, **playback)[1] == results
    assert run(toys.Walk, MockModel(chunk=5), lanes=6, episodes=15)[1] != results


def test_caps_truncate_and_say_so():
    _, results = run(toys.Walk, episodes=6, max_steps=4)
    assert {(r.steps, r.truncated, r.capped, r.success) for r in results.values()} == {
        (4, True, "steps", None)
    }
    _, results = run(Task(toys.Walk, {"step_s": 0.01}), episodes=1, max_episode_s=0.015)
    assert results[0].capped == "time"
    summary, _ = run(Task(toys.Walk, {"step_s": 0.01}), episodes=500, lanes=1, max_run_s=0.5)
    assert (summary["complete"], summary["errors"]) == (False, 0)


def test_pacing_holds_the_rate_and_counts_late_actions():
    summary, _ = run(toys.Walk, episodes=1, rate_hz=20, max_steps=5)
    assert summary["time"]["elapsed_s"] >= 0.19
    summary, _ = run(Task(toys.Walk, {"step_s": 0.01}), episodes=2, rate_hz=200, max_steps=5)
    assert summary["missed_deadlines"] == 8


@pytest.mark.parametrize("env", [toys.Walk, toys.vector_walk])
@pytest.mark.parametrize(
    ("trouble", "cause", "steps"),
    [
        ("raise", "the physics diverged", 2),
        ("nan", "holds NaN", 3),
        ("reward", "reward isn't finite", 2),
    ],
)
def test_an_error_that_recurs_is_a_failure_and_one_that_doesnt_is_nothing(
    tmp_path, env, trouble, cause, steps
):
    _, undisturbed = run(env, episodes=8, lanes=4)
    options = {"trouble": trouble, "troubled": [2]}
    summary, results = run(Task(env, options | {"once": str(tmp_path)}), episodes=8, lanes=4)
    assert (results, summary["errors"], summary["failed_by_error"]) == (undisturbed, 0, 0)
    assert summary["setbacks"]

    summary, results = run(Task(env, options), episodes=8, lanes=4)
    failed = results.pop(2)
    assert (failed.success, failed.steps, summary["errors"], summary["failed_by_error"]) == (
        False,
        steps,
        0,
        1,
    )
    assert cause in failed.error
    assert results == {index: result for index, result in undisturbed.items() if index != 2}


@pytest.mark.parametrize("env", [toys.Walk, toys.vector_walk])
def test_an_env_that_cant_reset_is_an_error_and_no_part_of_the_score(env):
    summary, results = run(
        Task(env, {"trouble": "reset", "troubled": [5]}), episodes=6, seed=1, lanes=3
    )
    assert (summary["errors"], summary["complete"], 4 in results) == (1, False, False)
    assert summary["mean_return"] == pytest.approx(
        np.mean([r.total_reward for r in results.values()])
    )


def test_a_task_that_cant_run_stops_the_run_before_any_episode(models):
    with pytest.raises(InvalidInputError, match="doesn't fit"):
        evaluate(
            [toys.Walk, "CartPole-v1"], load_policy(models / "mlp.onnx"), hooks=[seen := Results()]
        )
    assert not seen.by_index
    with pytest.raises(InvalidInputError, match="can't be made"):
        evaluate("NoSuchEnv-v0", MockModel())
    with pytest.raises(MotorpoolError, match="can be pickled"):
        evaluate(lambda: toys.Walk(), MockModel)


def test_an_observation_that_isnt_in_its_space_is_named(models):
    def lying():
        return gymnasium.wrappers.TransformObservation(
            toys.Walk(), lambda seen: seen[:3], Box(0, 1, (4,))
        )

    with pytest.raises(InvalidInputError, match=r"expected float32\[4\]"):
        evaluate(lying, load_policy(models / "mlp.onnx"))


class Altered(gymnasium.Wrapper):
    def __init__(self, alter):
        super().__init__(toys.Walk())
        self._alter = alter

    def step(self, action):
        return self._alter(*super().step(action))


def test_a_broken_env_or_an_outage_is_never_scored():
    summary, _ = run(lambda: Altered(lambda *_: 1 / 0), episodes=3)
    assert (summary["episodes"], summary["errors"]) == (0, 3)
    summary, _ = run(Task(toys.Walk, {"trouble": "outage", "troubled": [1]}), episodes=3)
    assert (summary["episodes"], summary["errors"], summary["failed_by_error"]) == (2, 1, 0)
    with pytest.raises(InvalidInputError, match="as in Gymnasium"):
        run(lambda: Altered(lambda *returned: returned[:4]))


@pytest.mark.parametrize("value", [np.nan, "False", 0.25, {"task": False}])
def test_success_is_never_guessed(value):
    with pytest.raises(InvalidInputError, match="must be a bool"):
        run(lambda: Altered(lambda *returned: (*returned[:4], {"success": value})))


def test_an_env_that_draws_from_a_global_generator_is_reported():
    summary, _ = run(lambda: Altered(lambda seen, _, *rest: (seen, np.random.random(1), *rest)))
    assert (summary["seeded"], summary["reproducible"]) == (False, False)
    assert run(toys.Walk)[0]["reproducible"]
