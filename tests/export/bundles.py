"""Imports one small policy of each LeRobot type, for the suites that run on a GPU provider.

python -m tests.export.bundles FOLDER
"""

import sys
import tempfile
from pathlib import Path

from motorpool.engine.importing import import_checkpoint

from . import checkpoints
from .checkpoints import ACT, DIFFUSION, SMOLVLA, STATE, TOP, WRIST

# The images are tiny, since a software adapter takes seconds over each.
ONE_CAMERA = {STATE: (5,), TOP: (3, 40, 56)}
POLICIES = {
    "act": (ONE_CAMERA, ACT | {"n_action_steps": 3}),
    "diffusion": (
        ONE_CAMERA,
        DIFFUSION | {"num_inference_steps": 10, "resize_shape": (32, 32), "use_group_norm": True},
    ),
    "smolvla": (ONE_CAMERA | {WRIST: (3, 96, 128)}, SMOLVLA | {"num_vlm_layers": 2}),
}


def main(out):
    for kind, (shapes, settings) in POLICIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            if kind == "smolvla":
                settings = settings | {
                    "vlm_model_name": checkpoints.small_vlm(Path(scratch, "vlm"))
                }
            saved = checkpoints.write(Path(scratch, "checkpoint"), kind, shapes, **settings)
            import_checkpoint(str(saved), out / kind)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
