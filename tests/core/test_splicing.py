"""Large messages are written and read around protobuf, whose own code is their slow twin."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from motorpool.core import PredictRequest, new_episode_ids
from motorpool.core.ids import EPISODE_ID
from motorpool.core.rows import History
from motorpool.core.specs import BYTES
from motorpool.core.wire import codec, splicing
from motorpool.core.wire.fields import field
from motorpool.protos import policy_pb2 as pb


def random_tensors(rng, rows, largest):
    tensors = {}
    for name in rng.sample(["", "a", "wrist", "é"], rng.randint(0, 3)):
        size = rng.choice([0, 1, 127, 128, largest])
        if rng.random() < 0.3:
            tensors[name] = np.array([rng.randbytes(size) for _ in range(rows)], BYTES)
        else:
            dtype = np.dtype(rng.choice(["u1", "f4", "i8"]))
            values = np.frombuffer(rng.randbytes(rows * size * dtype.itemsize), dtype)
            tensors[name] = values.reshape(rows, size)[:, :: rng.choice([1, -1])]
    return tensors


def random_request(rng, largest):
    steps = np.arange(rows := rng.randint(1, 3))
    history = History(np.ones_like(steps), steps, random_tensors(rng, rows, largest), steps)
    return PredictRequest(
        np.frombuffer(rng.randbytes(16 * rows), EPISODE_ID),
        steps,
        random_tensors(rng, rows, largest),
        seeds=rng.choice([None, steps.astype(np.uint64)]),
        history=rng.choice([None, history]),
    )


def by_protobuf(requests):
    message = pb.PredictStreamRequest(timeout_ms=300)
    for request in requests:
        codec.encode_request("route", request, message.requests.add())
    return message


def filled(message, contents):
    for request, own in zip(message.requests, contents, strict=True):
        tensors = [*request.observations, *request.history.observations]
        for tensor, (data, items) in zip(tensors, [*own.observations, *own.history], strict=True):
            tensor.data = bytes(data)
            tensor.items.extend(map(bytes, items))
    return message


def test_protobuf_reads_what_is_spliced_and_the_arrays_come_back():
    rng, spliced = random.Random(0), 0
    for _ in range(100):
        requests = [random_request(rng, 70_000) for _ in range(rng.randint(1, 3))]
        data = b"".join(codec.encode_stream_message("route", requests, 300, None))
        assert pb.PredictStreamRequest.FromString(data) == by_protobuf(requests)
        message, contents = codec.parse_stream_message(data)
        spliced += contents is not None
        decoded = [
            codec.decode_request(request, None, contents and contents[index])
            for index, request in enumerate(message.requests)
        ]
        assert by_protobuf(decoded) == by_protobuf(requests)
        for values in (v for r in decoded for v in r.observations.values() if v.dtype != BYTES):
            assert values.flags.aligned
            assert not values.flags.writeable
    assert spliced > 30


ODD_FIELDS = [
    b"\x78\x01",  # Unknown fields of each wire type.
    b"\x79" + bytes(8),
    b"\x7d" + bytes(4),
    b"\xfa\x01\x01x",
    b"\x7b\x08\x01\x7c",
    b"\x20\x05",  # A known number with another wire type.
    b"\xa2\x00\x00",  # A tag, and a length, with more bytes than they need.
    b"\x22\x80\x80\x80\x80\x00",
    b"\x22\x80\x80\x80\x80\x80\x00",
    b"\x22\x80\x80\x80\x80\x10",
    b"\x78" + b"\xff" * 9 + b"\x7f",
    b"\x78" + b"\xff" * 10 + b"\x01",
    b"\x00\x00",
    b"\x0a\x01\xff",  # Not UTF-8.
    b"\x7c",
]


def scrambled(message, rng):
    """Its fields in any order, some of them twice, with odd ones among them."""
    parts = [rng.choice(ODD_FIELDS)] if rng.random() < 0.1 else []
    for descriptor, value in message.ListFields():
        for _ in range(rng.choice([1, 1, 1, 1, 2])):
            if descriptor.message_type is not None:
                for inner in [value] if descriptor.name == "history" else value:
                    parts.append(b"".join(field(descriptor.number, [scrambled(inner, rng)])))
            else:
                own = rng.randbytes(3) if descriptor.name == "data" else value
                parts.append(type(message)(**{descriptor.name: own}).SerializeToString())
    rng.shuffle(parts)
    return b"".join(parts)


def test_any_bytes_are_cut_as_protobuf_parses_them_or_left_to_it(monkeypatch):
    monkeypatch.setattr(splicing, "BYTES_PER_FIELD", 1)
    rng, num_cut, num_malformed = random.Random(0), 0, 0
    for _ in range(1000):
        message = by_protobuf([random_request(rng, 3) for _ in range(rng.randint(1, 2))])
        whole = scrambled(message, rng)
        at = rng.randrange(len(whole))
        for data in (whole, whole[:at], whole[:at] + rng.randbytes(1) + whole[at + 1 :]):
            cut = splicing.cut(data)
            try:
                expected = pb.PredictStreamRequest.FromString(data)
            except DecodeError:
                num_malformed += 1
                assert cut is None
            else:
                num_cut += cut is not None
                assert cut is None or filled(*cut) == expected
    assert min(num_cut, num_malformed) > 800


@pytest.mark.parametrize("unary", [False, True])
def test_a_camera_is_read_where_it_lies_in_the_message(unary):
    pixels = np.random.default_rng(0).integers(256, size=(1, 480, 640, 3), dtype=np.uint8)
    message = by_protobuf([PredictRequest(new_episode_ids(1), np.arange(1), {"top": pixels})])
    if unary:
        request, contents = codec.parse_request(data := message.requests[0].SerializeToString())
    else:
        parsed, (contents,) = codec.parse_stream_message(data := message.SerializeToString())
        request = parsed.requests[0]
    seen = codec.decode_request(request, None, contents).observations["top"]
    np.testing.assert_array_equal(seen, pixels)
    assert np.shares_memory(seen, np.frombuffer(data, np.uint8))


def test_a_flood_of_small_fields_is_left_to_protobuf():
    assert splicing.cut(b"\x78\x01" * splicing.MIN_BYTES) is None
