"""Graphs with an op that some GPU's provider lacks or gets wrong, by that op's name."""

import numpy as np

from . import graphs


def _sizes(*values):
    return np.array(values)


CASES = {
    "Attention": ([2, 5, 4], "y = Attention(obs, obs, obs, mask)", {"mask": (5, 5)}),
    "Attention, scaled": ([2, 5, 4], "y = Attention <scale = 0.3> (obs, obs, obs)", {}),
    "Conv": (
        [6, 5, 7],
        "y = Conv <pads = [1, 1, 1, 1]> (obs, k, b)",
        {"k": (32, 6, 3, 3), "b": (32,)},
    ),
    "Conv, along one axis": ([9, 8], "y = Conv <strides = [2]> (obs, k)", {"k": (32, 9, 3)}),
    "ConvTranspose": (
        [4, 6],
        "y = ConvTranspose <strides = [2], pads = [1, 1]> (obs, k, b)",
        {"k": (4, 3, 4), "b": (3,)},
    ),
    "ConvTranspose, lopsided": (
        [4, 6],
        "y = ConvTranspose <strides = [3], pads = [2, 0], output_padding = [1]> (obs, k)",
        {"k": (4, 3, 5)},
    ),
    "Cos": ([50], "x = Mul(obs, far)  y = Cos(x)", {"far": np.float32(100)}),
    "GatherND": (
        [3],
        "n = GatherND(table, at)  x = Cast <to = 1> (n)  y = Mul(obs, x)",
        {"table": _sizes(5, 6, 7, 8), "at": _sizes([3], [0], [-2])},
    ),
    "GroupNormalization": (
        [6, 4, 5],
        "y = GroupNormalization <num_groups = 3, epsilon = 0.01> (obs, scale, bias)",
        {"scale": (6,), "bias": (6,)},
    ),
    "RMSNormalization": ([3, 8], "x = RMSNormalization(obs, scale)  y = Elu(x)", {"scale": (8,)}),
    "Resize": (
        [3, 20, 30],
        'y = Resize <antialias = 1, mode = "linear", axes = [2, 3]> (obs, "", "", size)',
        {"size": _sizes(7, 11)},
    ),
    "Sin": ([50], "x = Mul(obs, far)  y = Sin(x)", {"far": np.float32(100)}),
    "Split": (
        [27],
        "a, b, c, d, e, f, g, h, i, j, k, l, m, n = Split <axis = -1, num_outputs = 14> (obs)"
        "  x = Concat <axis = 1> (n, m, l, k, j, i, h)"
        "  y = Concat <axis = 1> (g, f, e, d, c, b, a, x)",
        {},
    ),
}


def write(folder, name):
    row, nodes, weights = CASES[name]
    text = f"(float{[1, *row]} obs) => (float[1, M] actions) {{ {nodes}  actions = Flatten(y) }}"
    return graphs.write(folder / "policy.onnx", text, opset=23, **weights)
