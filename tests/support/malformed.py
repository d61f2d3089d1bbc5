"""Seeded requests that are each wrong in some way."""

import random

import numpy as np

from motorpool.protos import policy_pb2 as pb

from .wire import row

_EXTREMES = (-1, -(2**63), 2**63 - 1, 2**48, 2**31, 99)


def _int64(*values):
    return np.array(values, "<i8").tobytes()


def malformed_requests(route, episode, count):
    """A good request for step 4, with three history rows; and serialized corruptions of it."""
    good = row(route, episode, 4, [1, 2, 3])
    good.played = _int64(3)
    good.history.counts, good.history.steps, good.history.played = (
        _int64(3),
        _int64(1, 2, 3),
        _int64(0, 1, 2),
    )
    good.history.observations.add(
        name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=[3, 3], data=bytes(36)
    )
    rng = random.Random(0)
    return good, (_corrupted(good, rng) for _ in range(count))


def _corrupted(good, rng):
    request = pb.PredictRequest.FromString(good.SerializeToString())
    way = rng.choice((_column, _column, _value, _value, _tensor, _tensor, _tensor, _route, None))
    if way is None:
        data = request.SerializeToString()
        return rng.choice((rng.randbytes(rng.randint(0, 200)), data[: rng.randrange(len(data))]))
    way(request, rng)
    return request.SerializeToString()


def _route(request, rng):
    request.route_id = rng.choice(
        ("", request.route_id[:-1], "\n" * 9000, "é" * rng.randint(1, 50))
    )


def _column(request, rng):
    """A column of the wrong length."""
    owner, names = rng.choice(
        (
            (request, ("episode_ids", "steps", "seeds", "played")),
            (request.history, ("counts", "steps", "played")),
        )
    )
    name = rng.choice(names)
    right = len(getattr(owner, name)) or 8
    setattr(
        owner,
        name,
        rng.randbytes(rng.choice([n for n in (1, 7, 8, 15, 16, 24, 32, 4096) if n != right])),
    )


def _value(request, rng):
    """A column with an impossible entry."""
    owner, name = rng.choice(
        (
            (request, "steps"),
            (request, "played"),
            *((request.history, n) for n in ("counts", "steps", "played")),
        )
    )
    values = np.frombuffer(getattr(owner, name), "<i8").copy()
    values[rng.randrange(len(values))] = rng.choice(_EXTREMES)
    setattr(owner, name, values.tobytes())


def _tensor(request, rng):
    tensors = rng.choice((request.observations, request.history.observations))
    tensor, size = tensors[0], len(tensors[0].data)
    match rng.randrange(8):
        case 0:
            tensor.name = rng.choice(("y", "x/", "\0", "x" * 100_000))
        case 1:
            tensor.dtype = rng.choice(
                (0, pb.DATA_TYPE_BYTES, pb.DATA_TYPE_INT8, pb.DATA_TYPE_FLOAT16, 99, -1)
            )
        case 2:
            tensor.shape[:] = [
                rng.choice((0, 2, 2**32 - 1)) for _ in range(rng.choice((0, 1, 2, 5, 100)))
            ]
        case 3:
            tensor.data = rng.randbytes(rng.choice((0, size - 1, size + 4, 2 * size)))
        case 4:
            tensor.data = b"\xff" * size  # NaN
        case 5:
            del tensors[0]
        case 6:
            tensors.append(tensor)
        case _:
            tensor.dtype, tensor.shape[:] = pb.DATA_TYPE_BYTES, tensor.shape[:1]
            tensor.items.extend([b"text"] * tensor.shape[0])
