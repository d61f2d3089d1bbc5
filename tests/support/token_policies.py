"""Token-action bundles on a tiny decoder, put together from sections of policy.toml."""

import io

import numpy as np
import PIL.Image

from . import checkpoints

BINS = """
[tokens]
frames = 3
size = 2
bins = [240, 200]
"""
NUMBERS = """
[tokens]
frames = 3
size = 2
numbers = 200
"""
INSTRUCTION = """
[[prompt]]
text = "<s>You are a careful robot. Task: "
[[prompt]]
from = "task"
"""
STATE = """
[[prompt]]
state = "arm"
size = 3
bins = [100, 150]
"""
STEPS = """
[[prompt]]
state = "arm"
size = 3
projection = "arm"
each_step = true
[[prompt]]
text = ";"
each_step = true
[[prompt]]
text = " Act:"
[context]
max_steps = 4
when_full = "{}"
"""
CAMERA = """
[[prompt]]
image = "pixels"
each_step = true
[context]
max_steps = 3
when_full = "restart"
[[inputs.pixels.parts]]
from = "camera"
image = { resize = [32, 32], fit = "stretch", model_layout = "chw", range = [-1, 1] }
"""


def bundle(folder, *sections, decoder="", vision=False):
    checkpoints.write(folder, arm=True, vision=vision)
    head = f'model = "config.json"\n[decoder]\n{decoder or "num_cells = 2048"}\n'
    (folder / "policy.toml").write_text(head + "".join(sections))
    return folder


def observations(count, task="stack", seed=0):
    arms = np.random.default_rng(seed).uniform(-1, 1, (count, 3)).astype(np.float32)
    return [{"task": task, "arm": arm} for arm in arms]


def png(seed, size=(40, 56)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
