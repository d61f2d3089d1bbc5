"""What a release stored must open in every later one. The files in formats/ are never rewritten."""

import shutil

import numpy as np

from motorpool.engine import load_policy, load_token_engine

from ..support import checkpoints
from ..support.processes import ROOT, motorpool
from ..support.runs import WALK, outcomes

FORMATS = ROOT / "tests" / "formats"


def test_a_recorded_bundle_of_format_1_still_proves_itself():
    assert load_policy(FORMATS / "bundle-1").spec.findings["pairs"]["count"] == 8


def test_an_imported_diffusion_policy_of_format_1_still_proves_itself():
    assert load_policy(FORMATS / "denoiser-1").spec.findings["pairs"]["count"] == 3


def test_an_imported_language_model_of_format_1_still_runs():
    engine = load_token_engine(folder := FORMATS / "language-1", device="cpu")
    engine.prefill([5, 6, 7])
    expected = checkpoints.plain_logits(folder, checkpoints.embed(folder, [5, 6, 7]).astype(float))
    np.testing.assert_allclose(engine.next_logits([]), expected * 1000, atol=1)


def test_a_run_of_format_1_still_resumes(tmp_path):
    shutil.copytree(FORMATS / "run-1", out := tmp_path / "run")
    options = ("--policy", FORMATS / "bundle-1", "--episodes", 6, "--workers", 0, "--out", out)
    motorpool("rollout", WALK, *options, "--resume")  # The toy env's file may have been edited.
    assert outcomes(FORMATS / "run-1").items() < outcomes(out).items()
    assert "no difference" in motorpool("compare", FORMATS / "run-1", out)
