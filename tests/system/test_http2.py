"""The gRPC port under a raw HTTP/2 client, which does what stock ones seldom or never do."""

import gzip
import struct
import sys
import zlib

import hpack
import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import HeadersFrame

from motorpool.core.wire import http2
from motorpool.core.wire.framing import Status
from motorpool.protos import policy_pb2 as pb

from ..support.echo import EchoServer, echoed, step, streamed
from ..support.raw import Raw, framed, request_headers
from ..support.waiting import until

MIB = 2**20
MAX_BYTES, MAX_QUEUE_BYTES = 16 * MIB, 40 * MIB
HEALTH = "/grpc.health.v1.Health/"
REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    limits = ("--max-message-bytes", MAX_BYTES, "--max-queue-bytes", MAX_QUEUE_BYTES)
    with EchoServer(tmp_path_factory.mktemp("echo"), "mock", *limits) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.check_unharmed()


@pytest.fixture
def raw(server):
    with Raw(server) as opened:
        yield opened


@pytest.fixture
def route(raw):
    return raw.resolve("echo")


def check_it_serves(raw, route):
    call = raw.call("PredictStream", framed(streamed(route, 5)))
    assert ([*map(echoed, call.messages())], call.status) == ([5], Status.OK)
    assert raw.call("ListModels", framed(b"")).status == Status.OK


def test_messages_may_be_cut_at_any_byte_or_share_a_frame(raw, route):
    data = b"".join(framed(streamed(route, n)) for n in range(3))
    for cut in range(len(data)):
        raw.send(call := raw.open("PredictStream"), data[:cut])
        raw.wait(lambda call=call, cut=cut: len(call.messages()) == 3 * cut // len(data))
        raw.send(call, data[cut:], end=True)
        assert ([*map(echoed, raw.finish(call).messages())], call.status) == ([0, 1, 2], Status.OK)
    for method, message in (("Predict", step(route)), ("Resolve", pb.ResolveRequest(model="echo"))):
        call = raw.open(method)
        for byte in framed(message):
            raw.h2.send_data(call.id, b"")
            raw.h2.send_data(call.id, bytes([byte]), pad_length=byte)
        raw.send(call, b"", end=True)
        assert (raw.finish(call).status, len(call.messages())) == (Status.OK, 1)


def test_a_half_close_waits_for_the_messages_before_it(server, raw, route):
    sizes = [1, 100_000, 1, 1, 20_000, 100_000]
    messages = [streamed(route, n, size=size).SerializeToString() for n, size in enumerate(sizes)]
    data = b"".join(framed(gzip.compress(m), 1) + framed(m) for m in messages)
    with server.held():
        raw.send(call := raw.open("PredictStream", grpc_encoding="gzip"), data, end=True)
        raw.sync()
        server.wait_for_rows(1)
    assert [*map(echoed, raw.finish(call).messages())] == sorted([*range(6)] * 2)
    assert call.status == raw.finish(raw.open("PredictStream", end=True)).status == Status.OK


@pytest.mark.parametrize("method", ["Predict", "ListModels"])
def test_what_isnt_grpc_gets_an_http_error(raw, method):
    for fields, status in (
        ({"content_type": "application/json"}, "415"),
        ({"content_type": None}, "415"),
        ({":method": "GET"}, "405"),
        ({"content_type": "application/grpc+proto"}, "200"),
    ):
        assert raw.call(method, framed(b""), **fields).headers[":status"] == status


@pytest.mark.parametrize("method", ["Predict", "PredictStream"])
@pytest.mark.parametrize(
    ("data", "fields", "status", "words"),
    [
        (framed(b""), {"grpc_timeout": "1s"}, Status.INTERNAL, "grpc-timeout"),
        (framed(b""), {"grpc_timeout": "123456789S"}, Status.INTERNAL, "grpc-timeout"),
        (framed(b"a", 1), {"grpc_encoding": "snappy"}, Status.UNIMPLEMENTED, "gzip or deflate"),
        (framed(b"a", 1), {}, Status.INTERNAL, "no grpc-encoding"),
        (framed(b"a", 1), {"grpc_encoding": "identity"}, Status.INTERNAL, "no grpc-encoding"),
        (framed(b"abc", 1), {"grpc_encoding": "gzip"}, Status.INTERNAL, "decompressed"),
        (framed(b"a", 2), {}, Status.INTERNAL, "0 or 1"),
        (framed(b"abc")[:3], {}, Status.INTERNAL, "whole"),
        (framed(b"abc")[:-1], {}, Status.INTERNAL, "whole"),
        (framed(bytes(MIB))[:-1], {}, Status.INTERNAL, "whole"),
        (b"\0\xff\xff\xff\xff", {}, Status.RESOURCE_EXHAUSTED, "max-message-bytes"),
        (framed(b""), {"baggage": "a" * 20_000}, Status.RESOURCE_EXHAUSTED, "metadata"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_call_fails_alone(raw, route, method, data, fields, status, words):
    call = raw.call(method, data, **fields)
    assert (call.status, call.messages()) == (status, [])
    assert words in call.headers["grpc-message"]
    assert call.headers["grpc-accept-encoding"] == "gzip,deflate"
    check_it_serves(raw, route)


@pytest.mark.parametrize(
    ("method", "data", "fields"),
    [
        ("ListModels", framed(b"a", 1), {"grpc_encoding": "snappy"}),
        ("ListModels", framed(b"abc")[:-1], {}),
        ("ListModels", b"", {}),
        ("ListModels", framed(b""), {"te": None}),
        ("/motorpool.v1.TextService/Generate", b"", {}),
        (HEALTH + "Watch", b"", {}),
        ("ListModels", framed(b""), {"origin": b"\xff"}),
        (b"/\xff/\xfe", framed(b""), {}),
        (HEALTH + "Check", framed(b"\xff"), {}),
        (HEALTH + "Watch", framed(b"\xff"), {}),
        (REFLECTION, framed(b"\xff"), {}),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_malformed_call_fails_alone_through_the_relay(raw, route, method, data, fields):
    call = raw.call(method, data, **fields)
    assert not any(call.messages())  # grpcio sends an empty one with an error.
    assert call.reset or call.status not in (Status.OK, Status.UNAVAILABLE)  # No retry would help.
    check_it_serves(raw, route)


def test_metadata_far_over_the_limit_costs_only_its_own_connection(server, raw, route):
    with Raw(server) as other, pytest.raises(ConnectionError):
        other.call("Predict", framed(step(route)), baggage="a" * 70_000)
    check_it_serves(raw, route)


def test_metadata_that_isnt_ascii_is_no_error(raw, route):
    for method, message in (("Predict", step(route)), ("ListModels", b"")):
        assert raw.call(method, framed(message), baggage=b"\xff\xfe").status == Status.OK


def test_a_unary_call_takes_exactly_one_message(raw, route):
    one = framed(step(route))
    assert raw.call("Predict", one * 2).status == Status.UNIMPLEMENTED
    raw.send(call := raw.open("Predict"), one)
    raw.send(call, one, end=True)
    assert raw.finish(call).status == Status.UNIMPLEMENTED
    assert raw.call("Predict", b"").status == Status.UNIMPLEMENTED
    assert raw.finish(raw.open("Predict", end=True)).status == Status.UNIMPLEMENTED


def test_the_server_keeps_a_deadline_that_the_client_doesnt(server, raw, route):
    before = server.metric("responses_total", outcome="deadline_exceeded")
    with server.held():
        for timeout in ("50m", "1n"):
            call = raw.call("Predict", framed(step(route)), grpc_timeout=timeout)
            assert call.status == Status.DEADLINE_EXCEEDED
            assert "motorpool-error-bin" in call.headers
        assert server.metric("responses_total", outcome="deadline_exceeded") == before + 2
        call = raw.call("PredictStream", framed(streamed(route)), grpc_timeout="50m")
        assert call.status == Status.DEADLINE_EXCEEDED
    assert raw.call("Predict", framed(step(route)), grpc_timeout="99999999H").status == Status.OK
    watch = raw.call(HEALTH + "Watch", framed(b""), grpc_timeout="50m")
    assert watch.reset == ErrorCodes.CANCEL or watch.status == Status.DEADLINE_EXCEEDED


def test_a_call_that_has_ended_is_closed_even_if_the_client_leaves_it_open(raw):
    calls = [
        raw.open("Predict", grpc_timeout="1m"),
        raw.open("Nothing"),
        raw.open("Predict", content_type=None),
    ]
    raw.wait(lambda: all(call.reset == ErrorCodes.NO_ERROR for call in calls))


@pytest.mark.parametrize("relayed", [False, True], ids=["predict", "relayed"])
def test_a_client_that_doesnt_read_is_held_back_and_holds_up_nobody(server, raw, route, relayed):
    # A reply of reflection's quotes its request, whose first field is a string.
    asked = pb.ResolveRequest(model="a" * 2**16).SerializeToString() + b"\x3a\0"
    one = framed(asked if relayed else streamed(route, size=2**14))
    data, before_mb = memoryview(one * 1500), server.memory_mb()
    with Raw(server, reading=False) as deaf:
        call, sent = deaf.open(REFLECTION if relayed else "PredictStream"), 0
        while more := deaf.offer(call, data[sent:]):
            sent += more
            check_it_serves(raw, route)
        assert sent < (5 if relayed else 1.1) * http2.STREAM_WINDOW_BYTES
        assert server.memory_mb() < before_mb + 60
        for method, message in (("PredictStream", streamed(route)), ("ListModels", b"")):
            deaf.read(other := deaf.open(method))
            deaf.send(other, framed(message), end=True)
            assert deaf.finish(other).status == Status.OK
        deaf.read(call)
        deaf.send(call, data[sent : (count := sent // len(one) + 2) * len(one)], end=True)
        assert (deaf.finish(call).status, len(call.messages())) == (Status.OK, count)


def test_the_unread_replies_on_a_connection_are_bounded(server, route):
    with Raw(server, reading=False) as deaf:
        idle, calls = deaf.open("PredictStream"), []
        while len(calls) * 4 * MIB < MAX_QUEUE_BYTES + MAX_BYTES:
            assert not any(call.ended for call in calls)
            calls.append(call := deaf.open("Predict"))
            deaf.send(call, memoryview(framed(step(route, size=MIB))), end=True)
            deaf.wait(lambda call=call: call.headers)
        deaf.wait(lambda: all(call.reset == ErrorCodes.CANCEL for call in calls))
        deaf.read(idle)
        deaf.send(idle, framed(streamed(route, 5)), end=True)
        assert [*map(echoed, deaf.finish(idle).messages())] == [5]


def test_a_client_that_doesnt_read_its_socket_isnt_read_either(server, raw, route):
    with Raw(server) as deaf:
        deaf.socket.settimeout(0.5)
        one = framed(streamed(route, size=2**15))
        with pytest.raises(TimeoutError):  # noqa: PT012
            for _ in range(1500):
                call = deaf.open("PredictStream")
                deaf.h2.outbound_flow_control_window = MIB  # It sees no WINDOW_UPDATE.
                deaf.send(call, one, end=True)
        check_it_serves(raw, route)


@pytest.mark.parametrize("method", ["PredictStream", "Predict", "Nothing", HEALTH + "Watch"])
def test_the_connections_window_comes_back_after_resets(server, raw, route, method):
    data = framed(streamed(route)) + framed(bytes(6 * MIB))
    with server.held():
        for _ in range(2 * http2.CONNECTION_WINDOW_BYTES // len(data)):
            raw.wait(lambda: raw.h2.outbound_flow_control_window > len(data))
            raw.offer(call := raw.open(method), data)
            if call.reset is None:
                raw.h2.reset_stream(call.id)
        for _ in range(2 * http2.CONNECTION_WINDOW_BYTES // 2**16):  # With its reset in one read.
            raw.wait(lambda: raw.h2.outbound_flow_control_window > 2**16)
            raw.h2.send_data((call := raw.open(method)).id, data[: 2**16])
            raw.h2.reset_stream(call.id)
    check_it_serves(raw, route)


@pytest.mark.parametrize(
    ("method", "missing_bytes"),
    [("PredictStream", 1), ("Predict", 1), ("Predict", 0), (HEALTH + "Check", 1)],
)
def test_what_is_arriving_on_a_connection_is_bounded(server, raw, route, method, missing_bytes):
    data = memoryview(framed(bytes(MAX_BYTES - 5)))[: MAX_BYTES - missing_bytes]
    for _ in range(2):  # The room comes back.
        calls = [raw.open(method) for _ in range(3)]
        for call in calls:
            raw.send(call, data)
        raw.sync()
        assert [call.ended for call in calls] == [False, False, True]
        assert calls[2].status == Status.UNAVAILABLE
        assert "max-queue-bytes" in calls[2].headers["grpc-message"]
        check_it_serves(raw, route)
        for call in calls[:2]:
            raw.h2.reset_stream(call.id)


def test_a_cancelled_message_isnt_decompressed(server, raw, route):
    bomb, before_s = framed(zlib.compress(bytes(MAX_BYTES)), 1), server.cpu_s()
    for _ in range(500):
        call = raw.open("Predict", grpc_encoding="deflate")
        raw.h2.send_data(call.id, bomb, end_stream=True)
        raw.h2.reset_stream(call.id)
    last = framed(zlib.compress(step(route).SerializeToString()), 1)
    assert raw.call("Predict", last, grpc_encoding="deflate").status == Status.OK
    assert server.cpu_s() < before_s + 3


def test_a_connection_may_have_as_many_streams_as_it_is_told_and_no_more(server, raw, route):
    with Raw(server) as greedy:
        limit = greedy.h2.remote_settings.max_concurrent_streams
        # Written here, since `h2` counts its streams anew for each.
        block = (encoder := hpack.Encoder()).encode(headers := request_headers("Predict"))
        blocks = [block] + [encoder.encode(headers)] * limit
        frames = [HeadersFrame(2 * n + 1, b, flags=["END_HEADERS"]) for n, b in enumerate(blocks)]
        greedy.socket.sendall(b"".join(frame.serialize() for frame in frames[:-1]))
        greedy.sync()
        check_it_serves(raw, route)
        greedy.socket.sendall(frames[-1].serialize())
        goaway = b"".join(iter(lambda: greedy.socket.recv(MIB), b""))
        assert goaway[3] == 7
        assert struct.unpack_from(">II", goaway, 9) == (2 * limit - 1, ErrorCodes.PROTOCOL_ERROR)


@pytest.mark.parametrize("method", ["Predict", "PredictStream", "Resolve"])
@pytest.mark.parametrize("how", ["reset", "close"])
def test_a_call_may_go_at_any_stage(server, raw, route, method, how):
    """The last stage is that of a reply which waits for a window."""

    def leave(deaf, call):
        if how == "reset":
            deaf.h2.reset_stream(call.id)
            deaf.sync()
        else:
            deaf.socket.close()
        server.wait_for_rows(0)

    message = {
        "Predict": step(route, size=30_000),
        "PredictStream": streamed(route, size=30_000),
        "Resolve": pb.ResolveRequest(model="echo"),
    }[method]
    data, num_files = framed(message), server.num_files()
    for size, end in ((0, False), (3, False), (-1, False), (None, False), (None, True)):
        with server.held(), Raw(server, reading=False) as deaf:
            deaf.send(call := deaf.open(method, grpc_timeout="1H"), data[:size], end=end)
            deaf.sync()
            queued = {"PredictStream": size is None, "Predict": end, "Resolve": False}[method]
            server.wait_for_rows(int(queued))
            leave(deaf, call)
    with Raw(server, reading=False) as deaf:
        deaf.send(call := deaf.open(method), data, end=True)
        deaf.wait(lambda: call.headers)
        server.wait_for_rows(0)
        leave(deaf, call)
    check_it_serves(raw, route)
    until(lambda: server.num_files() <= num_files)


def test_a_large_message_is_freed_however_its_call_ends(tmp_path):
    without_collector = "import gc; gc.disable(); from motorpool.cli import main; main()"
    # With more arenas, what grpcio's threads have freed looks like a leak.
    program = ["env", "MALLOC_ARENA_MAX=1", sys.executable, "-c", without_collector]
    noise = b"\xff" * 4 * MIB
    with EchoServer(tmp_path, program=program) as server, Raw(server) as raw:
        stored, route = zlib.compress(noise, 0), raw.resolve("echo")
        for method, data in (
            ("Predict", framed(noise)),
            ("Predict", framed(noise)[:-1]),
            ("Predict", framed(noise) * 2),
            ("Predict", framed(step("guess", size=MIB))),
            ("PredictStream", framed(streamed(route, size=MIB))),
            ("PredictStream", framed(stored, 1)),
            ("PredictStream", framed(stored[:-1] + b"?", 1)),
            ("Resolve", framed(noise)),
        ):
            used_mb = []
            for _ in range(12):
                raw.call(method, memoryview(data), grpc_encoding="deflate", grpc_timeout="1H")
                used_mb.append(server.memory_mb())
            assert min(used_mb[-3:]) < max(used_mb[:3]) + 20, (method, used_mb)
