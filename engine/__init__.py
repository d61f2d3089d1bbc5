"""Policies and language models, and what loads them."""

import os

from .loading import load_language_model, load_policy, load_token_engine
from .options import DeviceChoice

# ONNX Runtime would otherwise report to its makers. It reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["DeviceChoice", "load_language_model", "load_policy", "load_token_engine"]
