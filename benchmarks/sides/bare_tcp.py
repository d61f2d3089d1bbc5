"""The most that serving over TCP could give: raw float32 rows on a socket, with no protocol, checks
or episodes. Each connection has a thread and its own recurrent state.
"""

import contextlib
import socket
import threading
from collections.abc import Generator

import numpy as np

from ..forward import Forward, session
from . import Act, Job


def serve(job: Job) -> None:
    host, port = job.address.split(":")
    with socket.create_server((host, int(port))) as listener:
        while True:
            threading.Thread(target=_answer, args=(job, listener.accept()[0]), daemon=True).start()


def _answer(job: Job, peer: socket.socket) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    forward = Forward(job)
    rows = np.empty((job.load.lanes, forward.inputs[0].shape[-1]), np.float32)
    while peer.recv_into(rows, rows.nbytes, socket.MSG_WAITALL):
        peer.sendall(forward(rows))


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    host, port = job.address.split(":")
    shape = job.load.lanes, session(job.load.model.given).get_outputs()[0].shape[-1]
    with socket.create_connection((host, int(port))) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def act(observations: np.ndarray) -> np.ndarray:
            peer.sendall(observations)
            actions = np.empty(shape, np.float32)
            peer.recv_into(actions, actions.nbytes, socket.MSG_WAITALL)
            return actions

        yield act
