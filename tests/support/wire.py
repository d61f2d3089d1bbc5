"""Clients written from the protocol alone, with none of motorpool's own."""

import json
import urllib.error
import urllib.request

import numpy as np
import uuid6

from motorpool.protos import policy_pb2 as pb


def new_id():
    return uuid6.uuid7().bytes


def row(route_id, episode, step, observation):
    values = np.asarray(observation, "<f8")
    tensor = pb.Tensor(dtype=pb.DATA_TYPE_FLOAT64, shape=[1, len(values)], data=values.tobytes())
    steps = step.to_bytes(8, "little")
    return pb.PredictRequest(
        route_id=route_id, episode_ids=episode, steps=steps, observations=[tensor]
    )


def action(response):
    assert not response.faults, response.faults
    return np.frombuffer(response.actions[0].data, "<f4")


def error_of(rpc_error):
    return pb.Error.FromString(dict(tuple(rpc_error.trailing_metadata()))["motorpool-error-bin"])


def http(server, path, body=None, *, context=None, **headers):
    """The status, the JSON body and the headers."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    url = f"{'https' if context else 'http'}://{server.http}{path}"
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers), context=context)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply), reply.headers
