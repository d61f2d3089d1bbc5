"""A policy in two files: an encoder, and the network that it feeds."""

import json

from motorpool.engine import load_policy

from .graphs import write

ENCODER = (
    "(float[1, 8] history) => (float[1, 3] latent) { a = MatMul(history, w) latent = Tanh(a) }"
)
POLICY = """(float[1, 3] latent, float[1, 3] obs) => (float[1, 2] actions) {
    a = Add(latent, obs)  actions = MatMul(a, w) }"""


def load(folder, declarations="", models=("encoder.onnx", "policy.onnx")):
    (folder / "policy.toml").write_text(f"model = {json.dumps(models)}\n{declarations}")
    return load_policy(folder)


def write_pair(folder):
    """Both call a weight `w` and a value `a`."""
    write(folder / "encoder.onnx", ENCODER, w=(8, 3))
    write(folder / "policy.onnx", POLICY, w=(3, 2), seed=1)
    return folder
