"""Real `motorpool` processes on loopback, for the tests and the benchmarks."""

import json
import os
import queue
import re
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
MOTORPOOL = [sys.executable, "-m", "motorpool.cli"]


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not re.fullmatch("MOTORPOOL.*_TOKEN", k)}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path} | extra


def start(*arguments, env=None, program=MOTORPOOL, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    command = [*program, *map(str, arguments)]
    return subprocess.Popen(command, text=True, env=environment(**env or {}), **options)


def motorpool(*arguments, code=0, **options):
    """Runs a command to its end. Returns its output if it succeeds, and else its errors too."""
    with start(*arguments, **options) as process:
        out, err = process.communicate()
    assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
    return out + err if code else out


class Server:
    """`motorpool serve`, with its HTTP port too. By default both ports are free ones."""

    def __init__(self, *arguments, listen="127.0.0.1:0", token=None, env=None, **options):
        self.token, self.log = token, []
        self.process = start(
            *("serve", *arguments, "--listen", listen, "--http", "127.0.0.1:0"),
            *("--log-format", "json"),
            env=(env or {}) | ({"MOTORPOOL_TOKEN": token} if token else {}),
            stdout=subprocess.DEVNULL,
            **options,
        )
        self._ready = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        ready = self._ready.get()
        assert ready, "the server didn't start:\n" + "".join(self.log)
        self.address, self.http = ready["grpc"], ready["http"]
        self.openpi, self.vla_eval = (f"ws://{ready.get(key)}" for key in ("openpi", "vla_eval"))
        self.url = f"grpc://{self.address}"

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line)
                if '"event": "ready"' in line:
                    self._ready.put(json.loads(line))
        self._ready.put(None)

    def scrape(self):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        request = urllib.request.Request(f"http://{self.http}/metrics", headers=headers)
        with urllib.request.urlopen(request) as reply:
            return reply.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == f"motorpool_{name}" and labels.items() <= sample.labels.items()
        )

    def memory_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def cpu_s(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def num_files(self):
        return psutil.Process(self.process.pid).num_fds()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
