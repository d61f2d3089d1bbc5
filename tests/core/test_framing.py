"""The framing that is ours, against a plain reference and under garbage."""

import contextlib
import gzip
import random
import socket
import tracemalloc
import zlib
from itertools import pairwise
from urllib.parse import unquote

import hpack
import pytest
from hyperframe.frame import DataFrame, HeadersFrame, PingFrame, RstStreamFrame, SettingsFrame
from hypothesis import given
from hypothesis import strategies as st

from motorpool.core import InvalidInputError, TooLargeError
from motorpool.core.wire import framing
from motorpool.core.wire.framing import Compressed, FramingError, MessageReader
from motorpool.protos import policy_pb2 as pb

from ..support.echo import EchoServer, echoed, step, streamed
from ..support.raw import Raw, framed, request_headers

MAX_BYTES = 2**17
COMPRESS = {b"gzip": gzip.compress, b"deflate": zlib.compress}


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, new = (
            rng.randint(0, len(data)),
            rng.choice([b"", b"\0", b"\1", b"\xff", rng.randbytes(1)]),
        )
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = new
    return bytes(data)


def pieces(rng, data):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 1, 3, 40])))
    return [data[start:stop] for start, stop in pairwise([0, *cuts, len(data)])]


def plainly(data):
    """Each message with its flag, and then the error's type, or whether bytes are left over."""
    found = []
    while len(data) >= 5:
        flag, size = data[0], int.from_bytes(data[1:5])
        if flag > 1 or size > MAX_BYTES:
            return found, FramingError if flag > 1 else TooLargeError
        if len(data) < 5 + size:
            break
        found.append((flag, data[5 : 5 + size]))
        data = data[5 + size :]
    return found, bool(data)


def by_the_reader(rng, chunks):
    reader, found = MessageReader(max_bytes=MAX_BYTES), []
    try:
        for chunk in [*chunks, None]:
            if chunk is not None and not reader.expected_bytes and rng.random() < 0.2:
                reader.hold(chunk)
                continue
            while (message := reader.read(chunk or b"")) is not None:
                found.append((1, message.data) if isinstance(message, Compressed) else (0, message))
                chunk = b""
    except (FramingError, TooLargeError) as error:
        return found, type(error)
    return found, bool(reader)


def test_the_reader_agrees_with_a_plain_one_under_any_chunking_and_garbage():
    sizes, ends = [0, 1, 5, 300, 2**16 - 1, 2**16, MAX_BYTES, MAX_BYTES + 1], set()
    for rng in map(random.Random, range(1500)):
        chosen = rng.choices(sizes, [4, 4, 4, 4, 1, 1, 1, 0.3], k=rng.randint(0, 5))
        messages = [framed(rng.randbytes(size), rng.randint(0, 1)) for size in chosen]
        messages = [mutated(rng, m[:7]) + m[7:] if rng.random() < 0.1 else m for m in messages]
        expected = plainly(data := b"".join(messages))
        for chunks in (pieces(rng, data), [p for m in messages for p in pieces(rng, m)]):
            assert by_the_reader(rng, chunks) == expected
        ends.add(expected[1])
    assert ends == {False, True, FramingError, TooLargeError}


@given(st.floats(-1, 1e8 - 1))
def test_a_timeout_is_rounded_up_and_never_zero(timeout_s):
    got_s = framing.parse_timeout(framing.format_timeout(timeout_s))
    assert got_s > 0
    assert timeout_s - 1e-9 <= got_s <= max(timeout_s, 0) + (0.0011 if timeout_s < 99_999 else 1)


@given(st.text("0123456789HMSmunsh-+._ \n٣", max_size=10))
def test_only_the_specifications_timeouts_parse(text):
    units_s = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
    for unit in ("", *units_s):
        digits, last = (value := text + unit)[:-1], value[-1:]
        if last in units_s and digits.isascii() and digits.isdigit() and len(digits) <= 8:
            assert framing.parse_timeout(value.encode()) == int(digits) * units_s[last]
        else:
            with pytest.raises(FramingError):
                framing.parse_timeout(value.encode())


@pytest.mark.parametrize("encoding", COMPRESS)
def test_decompressing_gives_the_message_or_a_typed_error(encoding):
    for rng in map(random.Random, range(500)):
        data = COMPRESS[encoding](message := rng.randbytes(rng.randint(0, 9)) * rng.randint(0, 99))
        limit = len(message)
        assert framing.decompress(Compressed(data), encoding, max_bytes=limit) == message
        with contextlib.suppress(FramingError, TooLargeError):
            assert (
                framing.decompress(Compressed(mutated(rng, data)), encoding, max_bytes=limit)
                == message
            )
        for broken in (data[: rng.randrange(len(data))], data + b"\0"):
            with pytest.raises(FramingError):
                framing.decompress(Compressed(broken), encoding, max_bytes=limit)


@pytest.mark.parametrize("encoding", COMPRESS)
def test_decompressing_stops_at_the_limit(encoding):
    bomb = Compressed(COMPRESS[encoding](bytes(2**24)))
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError):
            framing.decompress(bomb, encoding, max_bytes=1000)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@given(st.text(), st.sampled_from([1, 999]))
def test_any_errors_trailers_are_printable_and_fit_in_8_kib(text, times):
    trailers = framing.trailers(InvalidInputError(text * times))
    assert all(0x20 <= byte <= 0x7E for _, value in trailers for byte in value)
    assert sum(len(name) + len(value) + 32 for name, value in trailers) < 8000
    assert unquote(dict(trailers)[b"grpc-message"]) in text * times


def conversation(rng, route):
    """A connection's bytes, with damage to its messages, its headers, its frames or its bytes."""

    def maybe(data):
        return mutated(rng, data) if rng.random() < 0.15 else data

    bodies = {
        "Predict": [step(route)],
        "PredictStream": [streamed(route, timeout_ms=9)] * 4,
        "Resolve": [pb.ResolveRequest(model="echo")],
        "Reset": [pb.ResetRequest(route_id=route, episode_ids=bytes(16))],
        "/grpc.health.v1.Health/Watch": [pb.ListModelsRequest()],
    }
    encoder, frames = hpack.Encoder(), []
    for number in range(1, 12, 2):
        method = rng.choice([*bodies, "PredictStream"])
        headers = request_headers(method, grpc_timeout="50m", grpc_encoding="gzip")
        name, value = headers[index := rng.randrange(len(headers))]
        headers[index] = name, maybe(value.encode())
        frames.append(HeadersFrame(number, encoder.encode(headers), flags=["END_HEADERS"]))
        messages = [maybe(message.SerializeToString()) for message in bodies[method]]
        data = b"".join(
            rng.choice([framed(m), framed(m), framed(gzip.compress(m), 1)]) for m in messages
        )
        frames += [DataFrame(number, piece) for piece in pieces(rng, maybe(data))]
        end = DataFrame(number, flags=["END_STREAM"])
        frames += rng.choice(
            [[end], [end], [], [RstStreamFrame(number, 8)], [end, RstStreamFrame(number, 8)]]
        )
    if rng.random() < 0.2:
        frames.insert(rng.randrange(len(frames)), rng.choice(frames))
    data = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(
        f.serialize() for f in [SettingsFrame(), *frames]
    )
    return mutated(rng, data) if rng.random() < 0.4 else data


def test_a_server_outlives_mutated_connections(tmp_path, request):
    ping = PingFrame(opaque_data=b"the end.").serialize()
    with EchoServer(tmp_path, "mock") as server, Raw(server) as raw:
        route, lingering = raw.resolve("mock"), []
        for rng in map(random.Random, range(5000 if request.config.getoption("long") else 200)):
            lingering.append(peer := socket.create_connection(raw.socket.getpeername(), 0.02))
            with contextlib.suppress(OSError):
                for piece in pieces(rng, conversation(rng, route) + ping):
                    peer.sendall(piece)
                while (data := peer.recv(2**16)) and b"the end." not in data:
                    pass
            if len(lingering) > 20:  # So that calls are at every stage when theirs closes.
                lingering.pop(rng.randrange(len(lingering))).close()
        for peer in lingering:
            peer.close()
        call = raw.call("PredictStream", framed(streamed(raw.resolve("echo"), 5)))
        assert [*map(echoed, call.messages())] == [5]
        assert server.metric("responses_total", outcome="ok") > 100
        server.check_unharmed()
