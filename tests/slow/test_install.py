"""As users install it: outside the checkout, in environments of their own."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from motorpool.driver import connect

from ..support.processes import ROOT, Server
from ..support.runs import summary_of

UV = os.environ.get("UV", "uv")
CHEETAH = ROOT / "examples" / "demo" / "cheetah.onnx"
pytestmark = pytest.mark.timeout(1200)


def run(*command, cwd=None, code=0, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(folder, *requirements):
    run(UV, "venv", "--python", sys.executable, folder / "venv")
    run(UV, "pip", "install", "--python", folder / "venv", *requirements, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, without what is ignored."""
    folder = tmp_path_factory.mktemp("source")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -m source",
    ):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    run(UV, "build", "--wheel", "--out-dir", folder := tmp_path_factory.mktemp("wheel"), source)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_serves_and_rolls_out(origin, source, wheel, tmp_path):
    url = wheel.as_uri() if origin == "wheel" else f"git+{source.as_uri()}"
    programs = install(tmp_path, f"motorpool[cpu,sim] @ {url}")
    with Server(
        CHEETAH, program=[programs / "motorpool"], cwd=tmp_path, env={"PYTHONPATH": ""}
    ) as server:
        run(
            programs / "motorpool",
            "rollout",
            "HalfCheetah-v5",
            "--policy",
            server.url,
            "--out",
            "out",
            cwd=tmp_path,
        )
    assert summary_of(tmp_path / "out")["mean_return"] > 3000
    assert "No module named 'service'" in run(
        programs / "python", "-c", "import service", cwd=tmp_path, code=1
    )


def test_the_base_install_runs_on_old_libraries_without_onnx_runtime(wheel, tmp_path):
    old = ("protobuf==5.26.1", "numpy==1.26.4", "grpcio==1.65.5", "gymnasium==0.29.1")
    programs = install(tmp_path, wheel, *old)
    assert "`cpu` extra" in run(programs / "motorpool", "serve", CHEETAH, cwd=tmp_path, code=1)
    with Server("mock") as server:
        for transport in ("auto", "grpc"):
            options = ("--policy", server.url, "--transport", transport, "--out", transport)
            assert "Warning" not in run(
                programs / "motorpool", "rollout", "CartPole-v1", *options, cwd=tmp_path
            )
            code = f"""
from motorpool.driver import connect
with connect({server.address!r}, transport={transport!r}) as policy, policy.lanes(3) as lanes:
    print(lanes.act([[0.0]] * 3).shape)"""
            assert run(programs / "python", "-W", "error", "-c", code, cwd=tmp_path) == "(3, 4)\n"
    run(
        programs / "motorpool",
        "rollout",
        "CartPole-v1",
        "--policy",
        "mock",
        "--out",
        "local",
        cwd=tmp_path,
    )
    assert "no difference" in run(programs / "motorpool", "compare", "grpc", "local", cwd=tmp_path)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="about a machine with no GPU")
def test_the_gpu_extra_serves_on_the_cpu_but_never_falls_back_to_it(wheel, tmp_path):
    programs = install(tmp_path, f"motorpool[gpu] @ {wheel.as_uri()}")
    program = programs / "motorpool"
    with (
        Server(CHEETAH, program=[program], cwd=tmp_path) as server,
        connect(server.address) as policy,
        policy.episode() as episode,
    ):
        assert policy.spec.findings["device"] == "cpu"
        assert episode.act(np.zeros(17)).shape == (6,)
    assert "no NVIDIA card is visible" in run(program, "serve", CHEETAH, "--device", "cuda", code=1)

    # A card that is listed, but for which there is no driver.
    inspect = (program, "inspect", CHEETAH)
    (programs / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    (programs / "nvidia-smi").chmod(0o755)
    path = f"{programs}:{os.environ['PATH']}"
    shown = run(*inspect, code=1, PATH=path, CUDA_VISIBLE_DEVICES="0")
    assert "CUDA isn't available: it failed to start" in shown
