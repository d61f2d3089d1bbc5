"""docs/protocol.md against a real server, with its commands and examples read from the page."""

import base64
import json
import re
import subprocess
import uuid

import grpc
import numpy as np
import pytest

from motorpool.core.wire import codec
from motorpool.driver import connect
from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub

from ..support import graphs
from ..support.processes import ROOT, Server
from ..support.wire import action, error_of, new_id, row
from .programs import require

PAGE = (ROOT / "docs/protocol.md").read_text()
PRINTED_ADDRESS = "127.0.0.1:7733"
LOST, INVALID = pb.ERROR_KIND_EPISODE_LOST, pb.ERROR_KIND_INVALID_INPUT

HISTORY = """
[[inputs.obs.parts]]
from = "x"
size = 1
history = 3
[[inputs.obs.parts]]
previous_action = true
history = 3
"""


def table(heading):
    """The cells of the first table under a heading, without its header or any backticks."""
    lines = re.search(rf"## {heading}\n.*?\|---\|\n(.*?)\n\n", PAGE, re.DOTALL)[1].splitlines()
    return [[cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in lines]


def chunked(folder, inputs, settings):
    text = f"""(float[1, {inputs}] obs) => (float[1, 6, 1] actions) {{
        flat = MatMul(obs, w)  actions = Reshape(flat, shape) }}"""
    graphs.write(folder / "policy.onnx", text, w=(inputs, 6), shape=np.array([1, 6, 1]))
    manifest = f'model = "policy.onnx"\nhorizon = 4\naction.chunk = true\n{settings}'
    (folder / "policy.toml").write_text(manifest)
    return folder


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    previous = (
        '[[inputs.obs.parts]]\nfrom = "x"\nsize = 1\n[[inputs.obs.parts]]\nprevious_action = true'
    )
    bundles = [
        chunked(folder / "history", 6, HISTORY),
        chunked(folder / "previous", 2, previous),
        chunked(folder / "ensemble", 1, "ensemble = 0.5"),
    ]
    limit = ("--max-message-bytes", 2**20)
    with Server(models / "lstm.onnx", models / "mlp.onnx", *bundles, *limit) as running:
        yield running


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(served.address) as channel:
        yield PolicyServiceStub(channel)


class Episode:
    def __init__(self, stub, model, **options):
        self.stub, self.id = stub, new_id()
        self.route = stub.Resolve(pb.ResolveRequest(model=model, **options))

    def predict(self, step, observation=(1, 2, 3, 4), *, played=0, past=()):
        request = row(self.route.route_id, self.id, step, observation)
        request.played = column([played])
        request.history.counts, request.history.steps = column([len(past)]), column(past)
        codec.encode_tensors({"x": np.float32(past)[:, None]}, request.history.observations)
        return self.stub.Predict(request)

    def faults(self, *arguments, **options):
        return [fault.error.kind for fault in self.predict(*arguments, **options).faults]


def column(values):
    return np.array(values, "<i8").tobytes()


def test_the_grpcurl_lines_work_as_printed():
    require("grpcurl")
    blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    assert all(PRINTED_ADDRESS in block for block in blocks)
    with Server(*re.search(r"`motorpool serve (.*?)`", PAGE)[1].split()) as server:
        # The address is the one change, since the default port may be in use.
        listing, episode = (
            subprocess.check_output(
                ["sh", "-ec", block.replace(PRINTED_ADDRESS, server.address)], text=True
            )
            for block in blocks
        )
        assert server.metric("routes") == 0
        with connect(server.address) as policy, policy.episode() as twin:
            expected = twin.act(np.array([1.0, 2.0]))
    assert [model["alias"] for model in json.loads(listing)["models"]] == ["mock"]
    reply, _ = json.JSONDecoder().raw_decode(episode)
    assert base64.b64decode(reply["actions"][0]["data"]) == expected.tobytes()


def test_the_byte_examples_decode_to_their_values():
    (_, values, data), (_, steps, packed), (_, episode, raw) = table("Bytes")
    tensor = pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[2, 2], data=bytes.fromhex(data))
    request = codec.decode_request(
        pb.PredictRequest(
            episode_ids=bytes.fromhex(raw), steps=bytes.fromhex(packed), observations=[tensor]
        )
    )
    assert request.observations[""].tolist() == json.loads(values.removeprefix("float32"))
    assert request.steps.tolist() == json.loads(steps)
    assert request.episodes.tolist() == [uuid.UUID(episode).bytes]
    assert base64.b64encode(bytes.fromhex(raw)).decode() in PAGE


def test_actions_have_a_frames_axis_and_the_models_type(stub):
    doubles = pb.TensorSpecs(tensors=[pb.TensorSpec(dtype=pb.DATA_TYPE_FLOAT64, shape=[2])])
    (actions,) = Episode(stub, "lstm", actions=doubles).predict(0).actions
    assert (actions.dtype, actions.shape) == (pb.DATA_TYPE_FLOAT32, [1, 1, 2])


def test_only_a_stateful_policy_checks_steps(stub):
    assert not Episode(stub, "mlp").faults(7)
    episode = Episode(stub, "lstm")
    steps = [(1, [LOST]), (0, []), (1, []), (1, []), (3, [LOST]), (0, [LOST]), (2, [])]
    assert [(step, episode.faults(step)) for step, _ in steps] == steps
    for _ in range(2):
        stub.Reset(pb.ResetRequest(route_id=episode.route.route_id, episode_ids=episode.id))
    assert episode.faults(3) == [LOST]


def test_without_history_a_predict_may_skip_a_chunk_and_must_name_a_kept_frame(stub):
    episode = Episode(stub, "previous")
    assert not episode.route.wants_history
    assert not episode.faults(0, [0])
    assert episode.faults(7, [0], played=6) == [LOST]
    assert not episode.faults(6, [0], played=5)
    assert not episode.faults(7, [0])
    assert not episode.faults(8, [0], played=1)
    assert episode.faults(9, [0], played=2) == [INVALID]


@pytest.mark.parametrize("which", [1, 2], ids=["all", "last two"])
def test_the_history_example_gives_the_python_clients_action(served, stub, which):
    fields = {cells[0]: json.loads(cells[which]) for cells in table("History rows")}
    episode = Episode(stub, "history")
    assert episode.route.wants_history
    assert episode.route.spec.history_rows == 2
    first = action(episode.predict(0, [0]))

    request = pb.PredictRequest(route_id=episode.route.route_id, episode_ids=episode.id + new_id())
    for prefix, message in (("", request), ("history.", request.history)):
        steps = fields[f"{prefix}steps"]
        message.steps, message.played = column(steps), column(fields[f"{prefix}played"])
        codec.encode_tensors({"x": np.float32(steps)[:, None]}, message.observations)
    request.history.counts = column(fields["history.counts"])
    second, repeated = (action(stub.Predict(request)) for _ in range(2))

    with connect(served.address, model="history") as policy, policy.episode() as twin:
        expected = np.concatenate([twin.act({"x": np.float32([step])}) for step in range(8)])
    assert np.concatenate([first[:4], second[:4]]).tobytes() == expected.tobytes()
    assert repeated.tobytes() == second.tobytes()


@pytest.mark.parametrize(("step", "past"), [(4, []), (4, [3]), (4, [1, 3]), (7, [5, 6])])
def test_too_little_history_loses_the_row(stub, step, past):
    episode = Episode(stub, "history")
    episode.predict(0, [0])
    assert episode.faults(step, [step], played=3, past=past) == [LOST]


@pytest.mark.parametrize("lead", [0, 1])
def test_the_ensembling_rule_gives_the_python_clients_actions(served, stub, lead):
    episode = Episode(stub, "ensemble", horizon=2, prefetch=lead)
    chunks, played = [], []
    for step in range(10):
        if step % 2 == 0:
            at = max(0, step - lead)
            chunks.append((at, action(episode.predict(at, [at + 1]))))
        frames = [float(chunk[step - at]) for at, chunk in chunks if step - at < len(chunk)]
        weights = np.exp(-episode.route.spec.ensemble * np.arange(len(frames)))
        played.append(np.average(frames, weights=weights))

    options = {"model": "ensemble", "horizon": 2, "prefetch": lead}
    with connect(served.address, **options) as policy, policy.episode() as twin:
        expected = np.concatenate([twin.act(np.float32([step + 1])) for step in range(10)])
    assert np.float32(played).tobytes() == expected.tobytes()


def test_a_repeat_advances_once_and_replaces_the_step(stub):
    repeating, plain = Episode(stub, "lstm"), Episode(stub, "lstm")
    for step in range(3):
        expected = action(plain.predict(step)).tobytes()
        assert repeating.faults(step, [np.nan] * 4) == [INVALID]
        assert action(repeating.predict(step, [9, 9, 9, 9])).tobytes() != expected
        assert action(repeating.predict(step)).tobytes() == expected
        assert action(repeating.predict(step)).tobytes() == expected


def test_what_ends_a_stream_has_a_trailer(served):
    def failure(data):
        with grpc.insecure_channel(served.address) as channel:
            stream = channel.stream_stream("/motorpool.v1.PolicyService/PredictStream")
            with pytest.raises(grpc.RpcError) as caught:
                list(stream(iter([data])))
        return caught.value

    crowded = pb.PredictStreamRequest(requests=[pb.PredictRequest()] * 4097)
    assert error_of(failure(b"\xff")).kind == INVALID
    assert error_of(failure(crowded.SerializeToString())).kind == pb.ERROR_KIND_TOO_LARGE
    oversized = failure(bytes(2**20 + 1))
    assert oversized.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert error_of(oversized).kind == pb.ERROR_KIND_TOO_LARGE


def test_every_kind_of_error_has_its_advice():
    advice = PAGE.partition("| `ERROR_KIND_` |")[2]
    kinds = [name.removeprefix("ERROR_KIND_") for name, code in pb.ErrorKind.items() if code]
    assert sorted(re.findall(r"`([A-Z_]+)`", advice)) == sorted(kinds)
