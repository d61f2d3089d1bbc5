"""From spawning `motorpool serve` on Go1 to the first action, in a client that is running."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from motorpool.driver import connect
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


def run() -> Iterator[Figure]:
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
    yield Figure("start to first action", statistics.median(served), "{:.2f} s", detail, at_most=1)
