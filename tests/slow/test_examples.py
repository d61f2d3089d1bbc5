"""The examples, as their READMEs say to run them."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from motorpool.driver.rollout.recorders import headless_backend

from ..support.processes import ROOT
from ..support.runs import summary_of

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_meta_world_arm_succeeds_from_unseen_starts(tmp_path, prefetch):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [ROOT / "examples/metaworld/run.sh", "--prefetch", str(prefetch), "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"PORT": str(port)}, check=True)
    summary = summary_of(tmp_path)
    assert (summary["episodes"], summary["provenance"]["horizon"]) == (100, 8)
    assert summary["success_rate"] >= 0.9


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
