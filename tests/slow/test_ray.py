"""A real two-node Ray cluster, in a network namespace that has only loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ..support.processes import ROOT, environment, motorpool, start
from ..support.runs import WALK, count_episodes, outcomes, summary_of
from ..support.waiting import until

HEAD = "127.0.0.2:6390"
RAY = [
    Path(sys.executable).with_name("ray"),
    "start",
    "--block",
    "--num-cpus=1",
    "--object-store-memory=100000000",
]
pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def node(*options):
    """Gives a function that kills the node, with all its processes."""
    variables = environment(RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1")
    process = subprocess.Popen([*RAY, *options], env=variables, stdout=subprocess.PIPE, text=True)

    def kill():
        if process.poll() is None:
            for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()

    with process:
        try:
            assert any("will now block" in line for line in process.stdout)
            yield kill
        finally:
            kill()


def lose_a_node(policy, out):
    command = (
        "rollout",
        WALK,
        "--policy",
        policy,
        "--episodes",
        200,
        "--lanes",
        4,
        "--env-arg",
        "step_s=0.003",
    )
    motorpool(*command, "--out", out / "undisturbed")
    with (
        tempfile.TemporaryDirectory(prefix="ray") as logs,
        node(
            "--head",
            "--node-ip-address=127.0.0.2",
            "--port=6390",
            "--include-dashboard=false",
            f"--temp-dir={logs}",
        ),
        node(f"--address={HEAD}", "--node-ip-address=127.0.0.3") as kill_second,
    ):
        driver = start(*command, "--out", out / "ray", "--ray", HEAD, "--replicas", 2)
        until(lambda: count_episodes(out / "ray") >= 20 or driver.poll() is not None, 120)
        kill_second()
        shown = "".join(driver.communicate())
    print(shown)
    assert driver.returncode == 0
    assert outcomes(out / "ray") == outcomes(out / "undisturbed")
    summary = summary_of(out / "ray")
    assert summary["provenance"]["workers"] == 2
    assert any("Ray worker was lost" in cause for cause in summary["setbacks"])


def test_losing_a_node_changes_no_episode(models, tmp_path):
    isolated = [
        "unshare",
        "--net",
        *["--map-root-user"] * (os.geteuid() != 0),
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    if not os.environ.get("CI") and subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    subprocess.run(
        [*isolated, sys.executable, "-m", __name__, models / "lstm.onnx", tmp_path],
        cwd=ROOT,
        check=True,
    )


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    lose_a_node(*map(Path, sys.argv[1:]))
