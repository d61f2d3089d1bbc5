"""One model of every kind that runs on a device, and requests for any of them."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

from motorpool.core import PredictRequest, new_episode_ids
from motorpool.core.specs import BYTES
from motorpool.engine.importing import import_checkpoint

from . import checkpoints, graphs, released
from .processes import ROOT

_scratch = tempfile.TemporaryDirectory()

CAMERA = """
[[inputs.pixels.parts]]
from = "camera"
subtract = [0.4, 0.5, 0.6]
image = {resize = [6, 8], fit = "pad", model_layout = "chw", model_channels = "bgr", range = [0, 1]}
"""
TASKS = [b"reach the red target", b"open the drawer", b"stack the blocks, and then wait"]


def _camera(folder):
    text = """(float[1, 3, 6, 8] pixels) => (float[1, 2] actions) {
        map = Conv(pixels, kernel)  flat = Flatten(map)  actions = MatMul(flat, w) }"""
    graphs.write(folder / "policy.onnx", text, kernel=(4, 3, 3, 3), w=(96, 2))
    return released.write_bundle(folder, "policy.onnx", CAMERA)


def _row_by_row(folder):
    """Recurrent. No rule batches a normalisation whose scale differs from row to row."""
    text = """(float[1, 4] obs, float[1, 4] h_in) => (float[1, 2] actions, float[1, 4] h_out) {
        scale = Reshape(obs, flat)  a = Add(h_in, obs)  b = LayerNormalization(a, scale)
        h_out = Tanh(b)  actions = MatMul(h_out, w) }"""
    return graphs.write(folder / "policy.onnx", text, w=(4, 2), flat=[4])


def _imported(folder, **settings):
    import_checkpoint(str(checkpoints.write(folder / "in", **settings)), folder / "out")
    return folder / "out"


GRAPHS = {
    "mlp": lambda folder: graphs.mlp(folder / "policy.onnx"),
    "lstm": lambda folder: graphs.lstm(folder / "policy.onnx"),
    "camera": _camera,
    "row by row": _row_by_row,
}
STORED = {
    "stored bundle": ROOT / "tests" / "formats" / "bundle-1",
    "stored denoiser": ROOT / "tests" / "formats" / "denoiser-1",
    "token actions": ROOT / "examples" / "instructed",
}
IMPORTED = {name: ROOT / "build" / "imported" / name for name in ("act", "diffusion", "smolvla")}
"""make imports these."""
LANGUAGE = {"language": _imported, "vision-language": functools.partial(_imported, vision=True)}
RELEASED = [pytest.param(name, marks=pytest.mark.released) for name in released.ACTIONS]


@functools.cache
def source(name):
    """What to load."""
    if make := (GRAPHS | LANGUAGE).get(name):
        (folder := Path(_scratch.name, name.replace(" ", "_"))).mkdir()
        return make(folder)
    return (STORED | IMPORTED).get(name) or released.model(name)


def observations(spec, count, rng):
    """Random rows of all that a policy must be sent."""

    def column(tensor):
        if tensor.dtype == BYTES:
            return np.array([TASKS[i] for i in rng.integers(len(TASKS), size=count)], BYTES)
        shape = [count, *(size or 24 for size in tensor.shape)]
        return rng.uniform(0, 256 if tensor.image else 1, shape).astype(tensor.dtype)

    return {key: column(tensor) for key, tensor in spec.observations.items() if not tensor.optional}


def first_step(policy, count, seed=0):
    """A request that begins so many new episodes."""
    seen = observations(policy.spec, count, np.random.default_rng([seed, count]))
    steps, seeds = np.zeros(count, np.int64), np.arange(count, dtype=np.uint64)
    return PredictRequest(new_episode_ids(count), steps, seen, seeds)
