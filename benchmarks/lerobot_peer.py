"""What runs in LeRobot's environment: its policy in process, on PyTorch's default threads.

python -m benchmarks.lerobot_peer KIND FOLDER saves the checkpoint if need be, and prints its
observations' shapes. Then for each line "PRECISION COUNT" it prints its chunks a second.
"""

import contextlib
import functools
import json
import sys
import time
from pathlib import Path

import numpy as np

from tests.export import checkpoints


def main(kind: str, folder: Path) -> None:
    shapes, settings = checkpoints.FULL_SIZE[kind]
    rng, task = np.random.default_rng(0), checkpoints.TASKS[0] if kind == "smolvla" else None

    @functools.cache
    def load(precision: str) -> checkpoints.InProcess:
        peer = checkpoints.InProcess(folder, float32=precision == "float32")
        peer.act(checkpoints.observation(shapes, rng, task))
        return peer

    with contextlib.redirect_stdout(sys.stderr):
        if not folder.exists():
            checkpoints.write(folder.with_suffix(".partial"), kind, shapes, **settings).rename(
                folder
            )
    print(json.dumps({"shapes": shapes, "task": task}), flush=True)
    for precision, count in map(str.split, sys.stdin):
        with contextlib.redirect_stdout(sys.stderr):
            peer = load(precision)
        observations = [checkpoints.observation(shapes, rng, task) for _ in range(int(count))]
        start = time.perf_counter()
        for observation in observations:
            peer.policy.reset()
            peer.act(observation)
        print(len(observations) / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
