"""A server whose model gives back what it is sent, and can be held in its pass."""

import contextlib

import numpy as np

from motorpool.protos import policy_pb2 as pb

from .processes import Server
from .waiting import until
from .wire import action, new_id


class EchoServer(Server):
    def __init__(self, folder, *arguments, **options):
        self._gate = folder / "open"
        self._gate.touch()
        toy, env = "echo=tests.support.toys:gated", {"GATE": str(self._gate)}
        super().__init__(toy, *arguments, env=env, **options)

    @contextlib.contextmanager
    def held(self):
        self._gate.unlink()
        try:
            yield
        finally:
            self._gate.touch()

    def wait_for_rows(self, count):
        until(lambda: self.metric("queue_rows") == count)

    def check_unharmed(self):
        self.wait_for_rows(0)
        log, self.log[:] = "".join(self.log), []
        assert "Traceback" not in log, log


def step(route_id, value=1, *, size=1):
    """The first of a new episode."""
    data = np.full(size, value, "<f4").tobytes()
    tensor = pb.Tensor(name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=[1, size], data=data)
    return pb.PredictRequest(
        route_id=route_id, episode_ids=new_id(), steps=bytes(8), observations=[tensor]
    )


def streamed(route_id, value=1, *, size=1, timeout_ms=0):
    requests = [step(route_id, value, size=size)]
    return pb.PredictStreamRequest(requests=requests, timeout_ms=timeout_ms)


def echoed(reply):
    """The value in a stream's reply, parsed or not."""
    reply = pb.PredictStreamResponse.FromString(reply) if isinstance(reply, bytes) else reply
    assert not reply.results[0].HasField("error"), reply
    (value,) = np.unique(action(reply.results[0].prediction))
    return value
