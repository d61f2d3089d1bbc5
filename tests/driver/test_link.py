"""The client's side of HTTP/2, against a scripted server on `h2`."""

import asyncio
import socket

import h2.config
import h2.connection
import h2.events
import psutil
import pytest
from h2.errors import ErrorCodes

from motorpool import core
from motorpool.core.host.waiting import OnLoop, OnThreads, finish
from motorpool.driver.transport.endpoint import Endpoint
from motorpool.driver.transport.link import Link

from ..support.raw import framed

HEAD = [(":status", "200"), ("content-type", "application/grpc")]


class Scripted(asyncio.Protocol):
    """Each call that has been sent in full gets the next of the `script`'s answers."""

    def __init__(self, script):
        self.script = script
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.h2.initiate_connection()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            if isinstance(event, h2.events.StreamEnded):
                self.script.pop(0)(self.h2, event.stream_id)
        self.flush()

    def flush(self):
        self.transport.write(self.h2.data_to_send())


def answer(connection, stream_id, *, end=True):
    connection.send_headers(stream_id, HEAD)
    connection.send_data(stream_id, framed(b"yes"))
    if end:
        connection.send_headers(stream_id, [("grpc-status", "0")], end_stream=True)


def reset(code):
    return lambda connection, stream_id: connection.reset_stream(stream_id, code)


@pytest.fixture
async def scripted():
    """Its address, its script, and its connections."""
    script, peers = [], []

    def accept():
        peers.append(Scripted(script))
        return peers[-1]

    async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", script, peers
        for peer in peers:
            peer.transport.abort()


@pytest.fixture(params=["blocking", "asyncio"])
async def caller(request):
    """Makes a function that calls an address, on one link."""
    blocking, links = request.param == "blocking", []

    def make(url, timeout_s=5):
        endpoint = Endpoint.parse(url)
        links.append(
            link := Link(endpoint.addresses[0], endpoint, OnThreads() if blocking else OnLoop())
        )

        def call():
            work = link.call("PolicyService/Reset", b"", timeout_s)
            return asyncio.to_thread(finish, work) if blocking else work

        return call

    yield make
    for link in links:
        link.close()


async def test_a_ping_between_calls_costs_nothing(scripted, caller):
    address, script, peers = scripted
    script += [answer] * 2
    assert await (call := caller(address))() == b"yes"
    peers[0].h2.ping(bytes(8))
    peers[0].flush()
    assert (await call(), len(peers)) == (b"yes", 1)


async def test_only_a_refused_call_is_sent_again_and_not_for_ever(scripted, caller):
    address, script, _ = scripted
    call, refuse = caller(address), reset(ErrorCodes.REFUSED_STREAM)
    script += [refuse, refuse, answer]
    assert await call() == b"yes"
    for first in ([reset(ErrorCodes.INTERNAL_ERROR)], [refuse] * 99):
        script[:] = [*first, answer]
        with pytest.raises(core.UnreachableError):
            await call()


async def test_a_call_that_the_server_cancels_at_its_deadline_is_late(scripted):
    address, script, peers = scripted
    script += [lambda *call: answer(*call, end=False), answer]
    link = Link(address, Endpoint.parse(address), OnLoop())
    replies = link.replies("TextService/Generate", b"", 0.2)
    assert await anext(replies) == b"yes"
    await asyncio.sleep(0.2)  # A slow reader of the replies, for whom no timer runs.
    peers[0].h2.reset_stream(1, ErrorCodes.CANCEL)
    await link.call("PolicyService/Reset", b"", 5)  # Its answer comes after the reset.
    with pytest.raises(core.DeadlineExceededError):
        await anext(replies)
    link.close()


@pytest.mark.parametrize("scheme", ["grpc", "grpcs"])
async def test_a_silent_server_costs_the_timeout_and_no_descriptor(caller, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with pytest.raises(core.DeadlineExceededError):
            await caller(f"{scheme}://127.0.0.1:{port}", timeout_s=0.1)()
        async with asyncio.timeout(5):
            while any(c.raddr[1:] == (port,) for c in psutil.Process().net_connections()):
                await asyncio.sleep(0.01)
