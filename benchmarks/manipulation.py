"""Imported policies, served, against LeRobot in process; and batched decoding of action tokens."""

import functools
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from motorpool.driver import connect
from tests.support import peers
from tests.support.processes import ROOT, motorpool, start

from .harness import TOKEN, Figure, interleaved, production_server, share

POLICIES = {"act": (1.5, 10, 7), "diffusion": (1.0, 1, 3), "smolvla": (1.0, 2, 5)}
"""The target, how many chunks make a turn, and how many turns there are."""
EPISODES = 16
ACTION_TOKENS = """
[[prompt]]
text = "<|im_start|>User: What action should the robot take to "
[[prompt]]
from = "task"
[[prompt]]
state = "state"
size = 8
bins = [48000, 48255]
[[prompt]]
text = "<end_of_utterance>\\nAssistant:"
[tokens]
frames = 4
size = 8
bins = [48000, 48255]
"""

_RNG = np.random.default_rng(0)


def observation(shapes: dict[str, list[int]], task: str | None) -> dict[str, Any]:
    """Each is new, so that nothing of it is cached."""
    values: dict[str, Any] = {
        key: _RNG.integers(256, size=(*shape[1:], 3), dtype=np.uint8)
        if len(shape) == 3
        else np.append(_RNG.normal(size=shape[0] - 1), 0.1)
        for key, shape in shapes.items()
    }
    return values | ({} if task is None else {"task": task})


def against_lerobot(kind: str, at_least: float, count: int, turns: int) -> Iterator[Figure]:
    checkpoint, bundle = (ROOT / "build" / "lerobot" / name for name in (kind, f"{kind}-bundle"))
    pipes = {"stdin": subprocess.PIPE, "stderr": None}
    program = [peers.EXPORT_PYTHON, "-m"]
    with start("benchmarks.lerobot_peer", kind, checkpoint, program=program, **pipes) as peer:
        described = json.loads(peer.stdout.readline())
        if not bundle.exists():
            motorpool("motorpool.cli", "import", checkpoint, "--out", bundle, program=program)

        def theirs(precision: str) -> float:
            print(precision, count, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        with (
            production_server(bundle) as server,
            connect(server.address, token=TOKEN, timeout_s=600) as policy,
        ):

            def ours() -> float:
                observations = [observation(**described) for _ in range(count)]
                begun = time.perf_counter()
                for first in observations:
                    with policy.episode() as episode:
                        episode.act(first)
                return count / (time.perf_counter() - begun)

            # LeRobot keeps SmolVLA in bfloat16, which some CPUs run faster and others far slower.
            precisions = ["float32", *["bfloat16"] * (kind == "smolvla")]
            trials = {"ours": ours} | {p: functools.partial(theirs, p) for p in precisions}
            results = interleaved(trials, turns)
    for precision in precisions:
        name = f"{kind}, served, of LeRobot in process in {precision}"
        yield share(name, results["ours"], results[precision], "chunks/s", at_least)


def action_tokens() -> Figure:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = peers.as_policy(peers.smolvlm(), Path(scratch), ACTION_TOKENS)
        with production_server(bundle) as server, connect(server.address, token=TOKEN) as policy:

            def rate(num_lanes: int, calls: int) -> float:
                begun, tasks = time.perf_counter(), ["stack the blocks"] * num_lanes
                for _ in range(calls):
                    with policy.lanes(num_lanes) as lanes:
                        lanes.act({"task": tasks, "state": _RNG.uniform(-1, 1, (num_lanes, 8))})
                return num_lanes * calls / (time.perf_counter() - begun)

            trials = {"together": lambda: rate(EPISODES, 1), "alone": lambda: rate(1, 4)}
            results = interleaved(trials, 5)
    name = f"{EPISODES} episodes' 32-token actions on SmolVLM's decoder, of one at a time"
    return share(name, *results.values(), "chunks/s", 4)


def run() -> Iterator[Figure]:
    yield action_tokens()
    for kind, settings in POLICIES.items():
        yield from against_lerobot(kind, *settings)
