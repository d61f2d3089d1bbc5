"""Runs the parity suites and the benchmarks on CUDA and WebGPU, and writes one report.

It carries on past a failure, and cuts steps short so as to end in time. It exits with 1 unless
every step passed.
"""

import argparse
import contextlib
import datetime
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

DEVICES = ("cuda", "webgpu")
BENCHMARKS = ("gpu", "gpu_passes")
SUITES_SHARE = 0.4
"""Of the time. The suites run side by side, and then each benchmark has the machine to itself."""
CORES_A_SUITE = 2
NAME_THE_CARD = """
import sys, onnxruntime
from motorpool.core import PolicyError
from motorpool.engine.onnx.choosing import choose_device
try:
    print(f"{choose_device(sys.argv[1])}, with ONNX Runtime {onnxruntime.__version__}")
except PolicyError as error:
    sys.exit(str(error))
"""
_MAX_LINES = 300


@dataclass
class Step:
    device: str
    name: str
    arguments: list[str]
    """Python's."""
    outcome: str = "not run"
    elapsed_s: float = 0.0
    output: str = ""

    def run(self, deadline: float) -> None:
        if (limit_s := deadline - (start := time.monotonic())) <= 0:
            self.outcome = "not run: no time was left"
            return
        environment = os.environ | {"MOTORPOOL_TEST_DEVICE": self.device, "PYTHONUNBUFFERED": "1"}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *self.arguments], **options)
            try:
                code = process.wait(limit_s)
                self.outcome = f"FAILED, with exit code {code}" if code else "passed"
            except subprocess.TimeoutExpired:
                self.outcome = "CUT SHORT"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With any server that it has left.
                process.wait()
            log.seek(0)
            self.output, self.elapsed_s = log.read().strip(), time.monotonic() - start
        print(f"{self.device}, {self.name}: {self.outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--spent-s", type=float, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--minutes", type=float, default=7.8, help="to end within")
    parser.add_argument("--device", choices=DEVICES, help="run on this one alone")
    arguments = parser.parse_args()
    start = time.monotonic() - arguments.spent_s
    deadline = start + 60 * arguments.minutes

    devices = [arguments.device] if arguments.device else DEVICES
    starts = [Step(device, "start", ["-c", NAME_THE_CARD, device]) for device in devices]
    steps = [*starts]
    try:
        for step in starts:
            step.run(min(deadline, time.monotonic() + 60))
        started = [step.device for step in starts if step.outcome == "passed"]
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-rfEsP"]
        files = sorted(Path("tests", "gpu").glob("test_*.py"), reverse=True)  # The longest first.
        suites = [Step(d, file.name, [*pytest, str(file)]) for file in files for d in started]
        timed = [Step(d, name, ["-m", "benchmarks", name]) for d in started for name in BENCHMARKS]
        steps += suites + timed
        run_all(suites, timed, deadline)
    finally:
        arguments.out.write_text(report(starts, steps, time.monotonic() - start), encoding="utf-8")
        print(f"wrote {arguments.out.resolve()}")
    sys.exit(any(step.outcome != "passed" for step in steps))


def run_all(suites: list[Step], timed: list[Step], deadline: float) -> None:
    suites_end = time.monotonic() + SUITES_SHARE * (deadline - time.monotonic())
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // CORES_A_SUITE)) as threads:
        list(threads.map(lambda suite: suite.run(suites_end), suites))
    for number, step in enumerate(timed):
        now = time.monotonic()  # What one leaves unused goes to those after it.
        step.run(now + (deadline - now) / (len(timed) - number))


def report(starts: list[Step], steps: list[Step], elapsed_s: float) -> str:
    cards = [f"- {step.device}: {step.output.rpartition(chr(10))[2]}" for step in starts]
    lines = ["# motorpool on a GPU", "", *cards, ""]
    if any("a software adapter" in card for card in cards):
        lines += ["**A software adapter's times show only that the benchmarks run.**", ""]
    lines += [
        f"{datetime.date.today()}, {platform.platform()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}. It took {elapsed_s:.0f} s.",
        "",
        "| device | step | outcome | seconds |",
        "|---|---|---|---|",
        *(f"| {s.device} | {s.name} | {s.outcome} | {s.elapsed_s:.0f} |" for s in steps),
    ]
    for step in (step for step in steps if step.output):
        shown = (f"    {line}" for line in step.output.splitlines()[-_MAX_LINES:])
        lines += ["", f"## {step.device}: {step.name}", "", *shown]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
