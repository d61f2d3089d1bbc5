"""What a release stored must open in every later one. The files in formats/ are never rewritten."""

import numpy as np

from motorpool.engine import load_policy, load_token_engine

from ..support import checkpoints
from ..support.processes import ROOT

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
