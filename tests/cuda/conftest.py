"""The real CUDA build of ONNX Runtime, on stand-in libraries. `make test-cuda-stand-in` runs it."""

import pytest

from motorpool.engine.onnx import placement
from motorpool.engine.pairs import Pairs


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "calls.log"))


@pytest.fixture
def trusting(monkeypatch):
    """The stand-in computes nothing, so a model loads only if its results aren't judged."""
    monkeypatch.setattr(placement, "difference", lambda got, expected: 0.0)
    monkeypatch.setattr(Pairs, "verify", lambda *_: 0.0)
