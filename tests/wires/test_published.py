"""The published openpi and vla-eval packages, unmodified, each in an environment of its own."""

import json
import socket
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from motorpool.driver import connect

from ..support import graphs, peers
from ..support.processes import Server, motorpool, start
from ..support.released import write_bundle
from ..support.runs import outcomes
from ..support.waiting import until
from . import toy

HERE = Path(__file__).parent
DECLARED = """horizon = 3
[[inputs.pixels.parts]]
from = "camera"
image = {{ model_layout = "hwc", range = [0, 1] }}
[[inputs.state.parts]]
from = "state"
size = 4
{}
"""
RENAMES = ("observation/state=state", "observation/image=camera", "images/front=camera")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    bundles = []
    for alias, history in (("plain", 1), ("remembering", 3)):
        folder = tmp_path_factory.mktemp(alias)
        text = f"""(float[1, 8, 8, 3] pixels, float[1, {4 * history}] state)
            => (float[1, 5, 2] action_chunk) {{
            flat = Flatten(pixels)  x = Concat <axis = 1> (flat, state)  y = MatMul(x, w)
            z = Sin(y)  action_chunk = Reshape(z, shape) }}"""
        graphs.write(
            folder / "policy.onnx", text, w=(192 + 4 * history, 10), shape=np.array([1, 5, 2])
        )
        write_bundle(folder, "policy.onnx", DECLARED.format(f"history = {history}"))
        bundles.append(f"{alias}={folder}")
    fronts = ("--openpi", "plain=127.0.0.1:0", "--vla-eval", "remembering=127.0.0.1:0")
    with Server(*bundles, *fronts, *(f"--rename={r}" for r in RENAMES), token="secret") as running:
        running.vla_eval = running.vla_eval.replace("//", "//me:secret@")
        yield running


def over_grpc(server, alias):
    def play(seed):
        with policy.episode() as episode:
            return toy.episode(
                seed, lambda state, image: episode.act({"state": state, "camera": image})
            )

    with connect(server.address, model=alias, token="secret", transport="grpc") as policy:
        return [play(seed) for seed in range(2)]


def run(environment, *arguments):
    command = [peers.interpreter(environment), HERE / "toy.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_openpis_client_and_broker_get_the_actions_of_grpc(server):
    done = run("openpi", "openpi", server.openpi, "3")
    assert json.loads(done.stdout or "null") == over_grpc(server, "plain"), done.stderr


def test_openpis_client_is_told_why_it_cannot_have_history(server):
    assert (
        "never signal a reset"
        in run("openpi", "openpi", f"{server.openpi}/remembering", "3").stderr
    )


@pytest.mark.parametrize("alias", ["plain", "remembering"])
def test_vla_evals_client_gets_the_actions_of_grpc(server, alias):
    done = run("vla-eval", "vla_eval", f"{server.vla_eval}/{alias}")
    assert json.loads(done.stdout or "null") == over_grpc(server, alias), done.stderr


def test_vla_evals_harness_completes_a_run_from_its_command_line(server, tmp_path):
    benchmark = {"benchmark": "toy_benchmark:Toy", "episodes_per_task": 2, "max_steps": 50}
    (tmp_path / "toy.yaml").write_text(json.dumps({"benchmarks": [benchmark]}))
    program = [peers.interpreter("vla-eval").with_name("vla-eval")]
    arguments = ("run", "--config", "toy.yaml", "--no-docker", "--server-url", server.vla_eval)
    shown = motorpool(*arguments, program=program, cwd=tmp_path, env={"PYTHONPATH": str(HERE)})
    actions = [json.loads((tmp_path / f"actions{index}.json").read_text()) for index in range(2)]
    assert actions == over_grpc(server, "remembering")
    assert "100.0%" in shown


def test_a_rollout_drives_openpis_own_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with start(
        HERE / "toy.py", "openpi_server", port, program=[peers.interpreter("openpi")]
    ) as hosted:
        try:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            command = (
                "rollout",
                "Pendulum-v1",
                "--policy",
                f"ws://127.0.0.1:{port}",
                "--horizon",
                3,
            )
            command += ("--episodes", 5, "--lanes", 4, "--max-steps", 12)
            motorpool(*command, "--prompt", "swing up", "--out", tmp_path)
            assert "KeyError: 'prompt'" in motorpool(*command, code=1)
        finally:
            hosted.kill()
    for seed, outcome in outcomes(tmp_path).items():
        env, total = gymnasium.make("Pendulum-v1"), 0.0
        observation, _ = env.reset(seed=seed)
        for _ in range(4):
            for action in observation[:1] * np.float32([[1], [2], [3]]):
                observation, reward, *_ = env.step(action.clip(-2, 2))
                total += float(reward)
        assert outcome["return"] == total
    assert len(outcomes(tmp_path)) == 5
