"""The examples, as their READMEs say to run them."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from motorpool.driver.rollout.recorders import headless_backend

from ..support.processes import ROOT, motorpool
from ..support.runs import outcomes, summary_of

pytestmark = pytest.mark.timeout(1200)


def run_example(name, out, *options, **env):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [ROOT / "examples" / name / "run.sh", *map(str, options), "--out", out]
    subprocess.run(command, env=os.environ | {"PORT": str(port)} | env, check=True)
    return out


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_meta_world_arm_succeeds_from_unseen_starts(tmp_path, prefetch):
    run_example("metaworld", tmp_path, "--prefetch", prefetch)
    summary = summary_of(tmp_path)
    assert (summary["episodes"], summary["provenance"]["horizon"]) == (100, 8)
    assert summary["success_rate"] >= 0.9


def success_by_task(out):
    return {task: scores["success_rate"] for task, scores in summary_of(out)["tasks"].items()}


@pytest.fixture(scope="module")
def instructed(tmp_path_factory):
    return run_example("instructed", tmp_path_factory.mktemp("instructed"))


def test_the_instructed_arm_succeeds_at_each_task_from_unseen_starts(instructed):
    assert [scores["episodes"] for scores in summary_of(instructed)["tasks"].values()] == [50] * 3
    assert min(success_by_task(instructed).values()) >= 0.8


def test_the_instructed_arm_fails_with_its_instructions_swapped(instructed, tmp_path):
    swapped = [
        run_example("instructed", tmp_path / swap, "--env-arg", f"swap={swap}", EPISODES="15")
        for swap in "12"
    ]
    for out in swapped:
        assert not any(episode["error"] for episode in outcomes(out).values())
        assert summary_of(out)["success_rate"] <= summary_of(instructed)["success_rate"] - 0.3
    # Carrying the puck to the goal does for any task, so each fails under only one of the swaps.
    for task, rate in success_by_task(instructed).items():
        assert min(success_by_task(out)[task] for out in swapped) <= rate - 0.5


def test_the_instructed_arm_acts_identically_without_reuse(instructed, tmp_path):
    bundle = shutil.copytree(ROOT / "examples/instructed", tmp_path / "bundle")
    manifest = bundle / "policy.toml"
    assert "reuse = true" in manifest.read_text()
    manifest.write_text(manifest.read_text().replace("reuse = true", "reuse = false"))
    motorpool("record", bundle, "--replace")
    fresh = run_example("instructed", tmp_path / "out", BUNDLE=str(bundle))
    versions = {summary_of(out)["provenance"]["policy_version"] for out in (fresh, instructed)}
    assert len(versions) == 2, "the changed bundle was served"
    assert outcomes(fresh) == outcomes(instructed)


@pytest.mark.skipif(
    not (shutil.which("chromium") and headless_backend()), reason="needs Chromium and OSMesa"
)
def test_the_demo_ends_in_a_report_whose_video_plays_in_a_browser(tmp_path):
    shown = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo/run.py"], cwd=tmp_path, text=True
    )
    assert shown.split()[-1] == "runs/demo/report.html"
    assert summary_of(tmp_path / "runs/demo")["mean_return"] > 1000

    # The report allows no scripts, so a copy that does says what the browser made of it.
    page = re.sub(r"<meta http-equiv[^>]*>", "", (tmp_path / "runs/demo/report.html").read_text())
    probe = "const v = document.querySelector('video'); "
    probe += "document.title = `${v.videoWidth}x${v.videoHeight}`"
    (tmp_path / "page.html").write_text(f"{page}<script>onload = () => {{ {probe} }}</script>")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    quiet += " --disable-component-update --disable-sync"
    flags = [
        *quiet.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command = ["chromium", "--headless", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    assert "<title>400x240</title>" in subprocess.check_output(
        command, text=True, stderr=subprocess.DEVNULL
    )
