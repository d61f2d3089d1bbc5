"""What `motorpool rollout` writes, and that it resumes what a release wrote."""

import json
import shutil

import av
import numpy as np
import pytest

from motorpool.driver.results import read_run

from ..support.processes import ROOT, motorpool
from ..support.runs import WALK, outcomes


def test_the_command_writes_tasks_trajectories_videos_and_a_report(tmp_path):
    names = ["<script>alert(1)</script>", "[bold]plain"]
    shown = motorpool(
        *(
            "rollout",
            "tests.support.toys:Walk",
            "--policy",
            "mock",
            "--episodes",
            5,
            "--out",
            tmp_path,
        ),
        *("--task", f"label={names[0]}", "--task", f"label={names[1]}", "--env-arg", "limit=1.5"),
        *("--trajectories", "--video", "failures"),
    )
    summary, episodes = (
        json.loads((tmp_path / "summary.json").read_text()),
        list(read_run(tmp_path).episodes()),
    )
    assert [(e.number, e.seed, e.task) for e in episodes] == [
        (i, i, f"label={names[i % 2]}") for i in range(10)
    ]
    for name, task in summary["tasks"].items():
        assert name in shown
        assert task["success_rate"] == np.mean([e.success for e in episodes if e.task == name])
    assert summary["provenance"]["seeds"] == [0, 9]

    with np.load(tmp_path / "trajectories" / "000003.npz") as saved:
        assert (len(saved["observation"]), len(saved["action"])) == (
            episodes[3].steps + 1,
            episodes[3].steps,
        )
        assert saved["reward"].sum() == pytest.approx(episodes[3].total_reward)
        assert saved["observation"][-1].sum() == saved["reward"][-1]

    failures = [e for e in episodes if not e.success]
    assert [(video["index"], video["matches"]) for video in summary["videos"]] == [
        (e.number, True) for e in failures
    ]
    with av.open(tmp_path / summary["videos"][0]["file"]) as video:
        assert video.streams.video[0].codec.name == "h264"
        assert len(list(video.decode())) == failures[0].steps + 1

    report = (tmp_path / "report.html").read_text()
    assert "<script" not in report
    assert "&lt;script&gt;alert(1)" in report
    assert report.count("data:video/mp4;base64") == len(failures)


def test_a_run_of_format_1_still_resumes(tmp_path):
    formats = ROOT / "tests" / "formats"
    shutil.copytree(formats / "run-1", out := tmp_path / "run")
    options = ("--policy", formats / "bundle-1", "--episodes", 6, "--workers", 0, "--out", out)
    motorpool("rollout", WALK, *options, "--resume")  # The toy env's file may have been edited.
    assert outcomes(formats / "run-1").items() < outcomes(out).items()
    assert "no difference" in motorpool("compare", formats / "run-1", out)
