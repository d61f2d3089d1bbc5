"""One side's processes, a server and its load, and the accounts of what they use."""

import contextlib
import dataclasses
import ipaddress
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tests.support import peers
from tests.support.processes import ROOT, environment

from .harness import end_with_parent, production_server
from .sides import Job, Load, Outcome

ENVIRONMENTS = {
    "openpi": "openpi",
    "released": "released",
    "rlmesh": "rlmesh",
    "rlmesh_vector": "rlmesh",
    "triton": "triton",
    "vla_eval": "vla-eval",
}
"""Of the modules in sides/ that are peers'. The others run in this one."""
TIMEOUT_S = 60.0
_LEAD_S = 0.05
"""For the clients' threads to start."""


class SideError(Exception):
    """The side couldn't do the work, or did it wrongly."""


@dataclass(frozen=True)
class Side:
    name: str
    server: str | None
    client: str
    """Both are modules in sides/. The server "ours" is `motorpool serve`, as is "released"."""
    settings: Sequence[dict[str, Any]] = ({},)
    """Those to choose from. Each module explains its own, and these are for any:

    - `processes`: how many the clients are spread over
    - `blocking`: a thread for each client, though there is an asyncio one
    """
    load: Load | None = None
    """In place of the one that the other sides of its contest get."""

    @property
    def is_peer(self) -> bool:
        return (self.server or self.client) in ENVIRONMENTS


@dataclass(frozen=True, kw_only=True)
class Turn:
    clients: int
    rows_per_s: float
    p50_s: float | None
    p99_s: float | None
    server_cores: float | None
    request_cpu_s: float | None
    """The server's CPU time for each request."""
    server_mb: float | None
    """Resident, summed over its processes."""
    client_cores: float | None
    returns: list[float]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return f"127.0.0.1:{holder.getsockname()[1]}"


def wait_until_listening(address: str, server: subprocess.Popen) -> bool:
    """False if the server exits first, or takes too long."""
    host, port = address.split(":")
    deadline = time.monotonic() + TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((host, int(port))) == 0:
                return True
        time.sleep(0.002)
    return False


def _interpreter(module: str) -> Path:
    peer = ENVIRONMENTS.get(module)
    python = peers.interpreter(peer) if peer else Path(sys.executable)
    if not python.exists():
        raise SideError(f"it isn't installed: run make build/peers/{peer}/installed")
    return python


class _Child:
    """A process of sides/, which is sent pickles and replies with them."""

    def __init__(self, role: str, module: str, log: Path) -> None:
        self._role, self._log = role, log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [_interpreter(module), "-m", "benchmarks.sides", role, module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if role == "load" else output,
                stderr=output,
                cwd=ROOT,
                env=environment(no_proxy="127.0.0.1"),
                preexec_fn=end_with_parent,
            )

    def send(self, message: object) -> None:
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
        except OSError:
            raise self.failure() from None

    def receive(self) -> Any:
        timer = threading.Timer(TIMEOUT_S, self.process.kill)
        timer.start()
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            if timer.finished.wait(0.1):
                raise SideError(f"no answer in {TIMEOUT_S:.0f} s") from None
            raise self.failure() from None
        finally:
            timer.cancel()

    def failure(self) -> SideError:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return SideError(f"{self._role} failed: {lines[-1][:300] if lines else 'it said nothing'}")

    def close(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


class Running(contextlib.ExitStack):
    """A side at one of its settings, ready for loads on this model. Raises SideError."""

    def __init__(self, side: Side, settings: dict[str, Any], load: Load) -> None:
        super().__init__()
        self.settings, self._loads = settings, []
        with contextlib.ExitStack() as starting:
            starting.callback(self.close)
            self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self._job = Job(load=load, settings=settings, address="", scratch=str(self._scratch))
            self._loads = [self._start("load", side.client, n) for n in range(self._job.processes)]
            self._server = [] if side.server is None else self._serve(side)
            _hear(self._loads)
            starting.pop_all()

    def __exit__(self, *_: object) -> None:
        """The clients go first, or the server would wait for them."""
        for child in self._loads:
            child.close()
        super().__exit__(None, None, None)

    def run(self, load: Load) -> Turn:
        children = self._loads[: load.clients]
        clients = [psutil.Process(child.process.pid) for child in children]

        def accounts() -> np.ndarray:
            return np.array([time.monotonic(), _cpu_s(self._server), _cpu_s(clients)])

        for number, child in enumerate(children):
            child.send(dataclasses.replace(self._job, load=load, process=number))
        _hear(children)
        _tell(children, time.monotonic() + _LEAD_S)
        time.sleep(0 if load.env else _LEAD_S + load.warm_up_s)
        before = accounts()
        _hear(children)
        wall_s, server_s, client_s = accounts() - before
        server_mb = sum(process.memory_info().rss for process in self._server) / 1e6
        _tell(children, None)
        outcomes: list[Outcome] = _hear(children)

        elapsed_s = max(o.end for o in outcomes) - min(o.start for o in outcomes)
        latencies_s = np.concatenate([o.latencies_s for o in outcomes])
        p50_s, p99_s = np.percentile(latencies_s, [50, 99]) if latencies_s.size else (None, None)
        busy_s = elapsed_s if load.env else wall_s  # The server idles while a rollout starts up.
        rows_per_s = sum(o.rows for o in outcomes) / elapsed_s
        server_cores = server_s / busy_s if self._server else None
        requests_per_s = rows_per_s / (load.lanes or 1)
        return Turn(
            clients=load.clients,
            rows_per_s=rows_per_s,
            p50_s=p50_s,
            p99_s=p99_s,
            server_cores=server_cores,
            # A rollout may split its lanes between requests.
            request_cpu_s=server_cores / requests_per_s if self._server and not load.env else None,
            server_mb=server_mb if self._server else None,
            client_cores=None if load.env else client_s / busy_s,
            returns=[value for o in outcomes for value in o.returns or ()],
        )

    def _start(self, role: str, module: str, number: int = 0) -> _Child:
        child = _Child(role, module, self._scratch / f"{role}-{number}.log")
        return self.enter_context(contextlib.closing(child))

    def _serve(self, side: Side) -> list[psutil.Process]:
        if side.server in ("ours", "released"):
            wire = self.settings.get("wire")
            front = (f"--{wire.replace('_', '-')}", "127.0.0.1:0") if wire else ()
            options = (*front, "--device", self.settings.get("device", "cpu"))
            program = [_interpreter(side.server), "-m", "motorpool.cli"]
            ours = self.enter_context(
                production_server(self._job.load.model.released, *options, program=program)
            )
            address = getattr(ours, wire or "address").removeprefix("ws://")
            self._job, process = dataclasses.replace(self._job, address=address), ours.process
        else:
            address, child = free_address(), self._start("serve", side.server)
            self._job, process = dataclasses.replace(self._job, address=address), child.process
            child.send(self._job)
            if not wait_until_listening(address, process):
                raise child.failure()
        root = psutil.Process(process.pid)
        _check_loopback(tree := [root, *root.children(recursive=True)])
        return tree


def _hear(children: list[_Child]) -> list[Any]:
    return [child.receive() for child in children]


def _tell(children: list[_Child], message: object) -> None:
    for child in children:
        child.send(message)


def _cpu_s(processes: list[psutil.Process]) -> float:
    try:
        return sum(sum(process.cpu_times()[:2]) for process in processes)
    except psutil.Error:
        raise SideError("one of its processes exited") from None


def _check_loopback(processes: list[psutil.Process]) -> None:
    for process in processes:
        for connection in process.net_connections():
            host = ipaddress.ip_address(connection.laddr.ip)
            if not (getattr(host, "ipv4_mapped", None) or host).is_loopback:
                raise SideError(f"it has a socket on {host}, beyond loopback")
