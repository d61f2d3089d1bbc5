"""However a run is disturbed, it ends in the same episodes. These kill real processes."""

import json
import shutil
import signal

import psutil
import pytest

from ..support.processes import Server, motorpool, start
from ..support.runs import WALK, count_episodes, outcomes, summary_of
from ..support.waiting import until

EPISODES = 80


def command(policy, out, *options):
    plan = ("--episodes", EPISODES, "--lanes", 4, "--workers", 2, "--env-arg", "step_s=0.002")
    return ("rollout", WALK, "--policy", policy, "--out", out, *plan, *options)


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    motorpool(*command(models / "lstm.onnx", out := tmp_path_factory.mktemp("run")))
    return out


def under_way(policy, out, *options):
    """The driver and its descendants, once some episodes are written."""
    driver = start(*command(policy, out, *options))
    until(lambda: count_episodes(out) >= 8)
    return driver, psutil.Process(driver.pid).children(recursive=True)


def ended(processes):
    return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


def test_killing_the_server(models, finished, tmp_path):
    with Server(models / "lstm.onnx") as first:
        driver, _ = under_way(first.url, tmp_path)
    with Server(models / "lstm.onnx", listen=first.address):
        driver.communicate()
    assert (driver.returncode, outcomes(tmp_path)) == (0, outcomes(finished))
    assert summary_of(tmp_path)["setbacks"]


def test_killing_a_worker(server, finished, tmp_path):
    driver, children = under_way(f"{server.url}/lstm", tmp_path)
    next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
    driver.communicate()
    assert (driver.returncode, outcomes(tmp_path)) == (0, outcomes(finished))
    assert list(summary_of(tmp_path)["setbacks"]) == ["a worker died with exit code -9"]


@pytest.mark.parametrize(
    "sent", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name
)
def test_stopping_the_driver_leaves_no_process_and_a_folder_that_resumes(
    server, finished, tmp_path, sent
):
    driver, children = under_way(f"{server.url}/lstm", tmp_path)
    driver.send_signal(sent)
    _, errors = driver.communicate()
    until(lambda: ended(children), 5)
    assert "Traceback" not in errors
    kept = (tmp_path / "episodes.jsonl").read_text().splitlines()
    assert len(kept) < EPISODES
    if sent == signal.SIGKILL:
        with (tmp_path / "episodes.jsonl").open("a") as file:
            file.write('{"index": 79, "se')
    else:
        assert (driver.returncode, summary_of(tmp_path)["episodes"]) == (130, len(kept))

    motorpool(*command(f"{server.url}/lstm", tmp_path))
    assert outcomes(tmp_path) == outcomes(finished)
    assert set(kept) < set((tmp_path / "episodes.jsonl").read_text().splitlines())
    assert summary_of(tmp_path)["mean_return"] == summary_of(finished)["mean_return"]


def test_a_server_that_stays_dead_or_returns_changed_gives_errors_not_scores(
    models, finished, tmp_path
):
    with Server(models / "lstm.onnx") as first:
        driver, _ = under_way(first.url, tmp_path / "dead", "--reconnect-s", 0.1, "--retries", 1)
    driver.communicate()
    assert driver.returncode == 1
    assert summary_of(tmp_path / "dead")["errors"] == EPISODES - count_episodes(tmp_path / "dead")

    with Server(models / "lstm.onnx") as first:
        driver, _ = under_way(first.url, tmp_path / "changed")
    with Server(f"lstm={models / 'lstm2.onnx'}", listen=first.address):
        assert "a run never mixes two" in driver.communicate()[1]
    for name in ("dead", "changed"):
        assert outcomes(tmp_path / name).items() < outcomes(finished).items()


def test_an_episode_that_always_kills_its_worker_takes_no_other_with_it(tmp_path):
    trouble = ("--env-arg", "trouble=die", "--env-arg", "troubled=[1]", "--workers", 1)
    motorpool(
        "rollout", WALK, "--policy", "mock", "--episodes", 4, "--out", tmp_path, *trouble, code=1
    )
    assert (sorted(outcomes(tmp_path)), summary_of(tmp_path)["errors"]) == ([0, 2, 3], 1)


def test_a_stuck_episode_is_given_up_where_there_is_a_time_cap(tmp_path):
    options = (
        "--env-arg",
        "trouble=hang",
        "--env-arg",
        "troubled=[1]",
        "--max-episode-s",
        0.5,
        "--retries",
        0,
    )
    shown = motorpool(
        "rollout", WALK, "--policy", "mock", "--episodes", 4, "--out", tmp_path, *options, code=1
    )
    assert "stuck" in shown
    assert 1 not in outcomes(tmp_path)


def test_an_edited_env_resumes_only_when_vouched_for(tmp_path):
    arguments = ("rollout", "mine:Walk", "--policy", "mock", "--out", "run", "--workers", 0)
    (tmp_path / "mine.py").write_text("from tests.support import toys\nclass Walk(toys.Walk): ...")
    motorpool(*arguments, cwd=tmp_path)
    (tmp_path / "mine.py").write_text("from tests.support import toys\nclass Walk(toys.Walk): pass")
    assert "has changed since the run began" in motorpool(*arguments, cwd=tmp_path, code=1)
    motorpool(*arguments, "--resume", cwd=tmp_path)


def test_another_run_in_the_same_folder_is_refused_with_the_difference(models, finished, tmp_path):
    shutil.copytree(finished, out := tmp_path / "run")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    same = models / "lstm.onnx"
    for arguments, words in (
        (command(models / "lstm2.onnx", out, "--resume"), "policy version: was"),
        (command(same, out, "--seed", 1), "seed: was 0, is now 1"),
        (command(same, out, "--env-arg", "limit=1"), "'limit': 1"),
        (
            ("rollout", WALK, "--policy", same, "--out", out, "--env-arg", "step_s=0.002"),
            "grow, but not shrink",
        ),
    ):
        assert words in motorpool(*arguments, code=1)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before

    (out / "run.json").write_text(json.dumps(json.loads(before["run.json"]) | {"format": 2}))
    assert "from a later motorpool" in motorpool(*command(same, out), code=1)


def test_a_policy_with_no_hash_resumes_only_when_vouched_for(tmp_path):
    arguments = (
        "rollout",
        WALK,
        "--policy",
        "tests.support.toys:doubler",
        "--out",
        tmp_path,
        "--workers",
        0,
    )
    motorpool(*arguments, "--episodes", 3)
    assert "pass --resume" in motorpool(*arguments, "--episodes", 5, code=1)
    motorpool(*arguments, "--episodes", 5, "--resume")
    assert count_episodes(tmp_path) == 5


def test_a_run_that_scored_nothing_leaves_its_folder_to_the_corrected_command(tmp_path):
    plan = ("rollout", WALK, "--policy", "mock", "--episodes", 1, "--workers", 1, "--out", tmp_path)
    motorpool(*plan, "--env-arg", "trouble=die", "--env-arg", "troubled=[0]", code=1)
    assert summary_of(tmp_path)["episodes"] == 0
    motorpool(*plan)
    assert (summary_of(tmp_path)["episodes"], summary_of(tmp_path)["errors"]) == (1, 0)
