"""How long a policy takes to load and give its first action, here and in version 0.1.0."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from motorpool.driver import connect
from tests.support import graphs, peers, released
from tests.support.processes import start

from . import models
from .answers import Answers, check_close
from .contest import OPTIONS
from .forward import alone, session
from .harness import TOKEN, Figure, end_with_parent, interleaved, spread
from .running import free_address, wait_until_listening

_BARE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(None, {"obs": numpy.zeros((1, 48), numpy.float32)})[0].size, flush=True)
"""
_LOADS = """
import sys, time
from motorpool.engine import load_policy
def act():
    begun = time.perf_counter()
    load_policy(sys.argv[1], device="cpu").warm_up([1])
    return time.perf_counter() - begun
print(act(), flush=True)
print(min(act() for _ in range(int(sys.argv[2]))))
"""
_HEAVY = {"a 100 MB MLP": (2048, 6), "a 600 MB MLP": (4096, 9)}
"""The width and number of its square layers. Weights of over 512 MiB are loaded otherwise."""


class _Times(NamedTuple):
    in_a_new_process: float
    again: float


def run() -> Iterator[Figure]:
    yield _served()
    if not OPTIONS.peers:
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Both versions are installed as source, which would be compiled or not as it happened.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        small = [released.model(policy) for policy in released.ACTIONS]
        yield from _against_released("the released policies", small, env, reloads=8)
        for label, (width, depth) in _HEAVY.items():
            path = _heavy_mlp(folder / f"{width}.onnx", width, depth)
            yield from _against_released(label, [path], env, reloads=1)


def _against_released(
    label: str, paths: list[Path], env: Mapping[str, str], *, reloads: int
) -> Iterator[Figure]:
    """Of the mean over these policies. Each has its best turn, as noise only ever adds time."""
    pythons = sys.executable, peers.interpreter("released")
    load = functools.partial(_load, env=env, reloads=reloads)
    turns = 2 if OPTIONS.quick else 7  # The first may compile bytecode.
    times = [[[load(python, path) for python in pythons] for _ in range(turns)] for path in paths]
    best_ms = 1000 * np.min(times, axis=1)  # [policy, version, field of _Times]
    for index, field in enumerate(_Times._fields):
        ours, before = best_ms[:, :, index].T
        detail = f"{ours.mean():,.1f} against {before.mean():,.1f} ms"
        if len(paths) > 1:
            detail += f"; each from {min(ours / before):.0%} to {max(ours / before):.0%}"
        name = f"loading {label} {field.replace('_', ' ')}, of 0.1.0's time"
        yield Figure(name, ours.mean() / before.mean(), "{:.0%}", detail, at_most=1)


def _load(python: str | Path, path: Path, env: Mapping[str, str], reloads: int) -> _Times:
    begun = time.perf_counter()
    with start("-c", _LOADS, path, reloads, program=[python], env=env) as script:
        script.stdout.readline()
        first_s, again_s = time.perf_counter() - begun, script.stdout.read()
        assert script.wait() == 0, script.stderr.read()
    return _Times(first_s, float(again_s))


def _heavy_mlp(path: Path, width: int, depth: int) -> Path:
    """With external weights."""
    layers = " ".join(f"y{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(y{n})" for n in range(depth))
    text = f"(float[1, {width}] x0) => (float[1, {width}] x{depth}) {{ {layers} }}"
    rng = np.random.default_rng(0)
    weights = {
        f"w{n}": rng.standard_normal((width, width), np.float32) / width**0.5 for n in range(depth)
    }
    model = onnx.load(graphs.write(path, text, **weights))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def _served() -> Figure:
    """From spawning `motorpool serve` on Go1 to the first action, in a client that is running."""
    model = models.go1()
    observation = Answers(model).observations(0, None)[1]
    (expected,) = alone(session(model.released), [{"obs": observation}])

    def ours() -> float:
        address, begun = free_address(), time.perf_counter()
        with start(
            *("serve", model.released, "--listen", address),
            env={"MOTORPOOL_TOKEN": TOKEN},
            stdout=subprocess.DEVNULL,
            preexec_fn=end_with_parent,
        ) as server:
            try:
                # Or the figure would be that of the client's wait between attempts.
                if not wait_until_listening(address, server):
                    server.kill()
                    raise AssertionError(f"the server didn't start:\n{server.stderr.read()}")
                with connect(address, token=TOKEN) as policy, policy.episode() as episode:
                    action, elapsed_s = episode.act(observation), time.perf_counter() - begun
            finally:
                server.kill()
        check_close(action, expected, "the first action")
        return elapsed_s

    def bare() -> float:
        begun = time.perf_counter()
        with start("-c", _BARE, model.released, program=[sys.executable]) as script:
            int(script.stdout.readline())
            return time.perf_counter() - begun

    served, floor = interleaved({"ours": ours, "bare": bare}, 2 if OPTIONS.quick else 7).values()
    detail = f"{spread(served)} s; a bare ONNX Runtime script takes {spread(floor)}"
    return Figure("start to first action", statistics.median(served), "{:.2f} s", detail, at_most=1)
