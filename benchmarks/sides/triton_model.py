"""The model.py that Triton's Python backend loads."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from benchmarks.forward import Forward


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        job = pickle.loads(Path(arguments["model_repository"], "job.pickle").read_bytes())
        self._forward = Forward(job)

    def execute(self, requests: list[Any]) -> list[Any]:
        """The requests all have as many rows."""
        rows = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        actions = self._forward(rows).reshape(len(requests), len(rows) // len(requests), -1)
        return [backend.InferenceResponse([backend.Tensor("actions", own)]) for own in actions]
