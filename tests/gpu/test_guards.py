"""What the CPU would refuse, the device refuses too; and a device that is wrong isn't served."""

import json

import numpy as np
import onnxruntime
import pytest

from motorpool.core import PolicyError, PredictRequest, new_episode_ids
from motorpool.engine import load_policy
from motorpool.engine.onnx import device_pass, lowering
from motorpool.engine.onnx.choosing import choose_device
from motorpool.engine.pairs import Pairs

from ..support import graphs, kinds
from ..support.processes import Server, motorpool
from ..support.released import write_bundle
from .conftest import DEVICE

LOOKUPS = {
    "Gather": "actions = Gather(table, id)",
    "GatherND": "at = Unsqueeze(id, last)  actions = GatherND(table, at)",
    "GatherElements": "at = Unsqueeze(id, last)  actions = GatherElements(table, at)",
}


def failed_rows(policy, rows, episodes=None, step=0):
    episodes = new_episode_ids(len(rows)) if episodes is None else episodes
    (reply,) = policy.answer([PredictRequest(episodes, np.full(len(rows), step), {"": rows})])
    return [fault.row for fault in reply.faults], reply.actions[""]


@pytest.mark.parametrize("options", ["", "+graphs"])
@pytest.mark.parametrize("op", LOOKUPS)
def test_an_index_out_of_range_fails_its_row_as_on_the_cpu(tmp_path, op, options):
    text = f"(int64[1] id) => (float[1, M] actions) {{ {LOOKUPS[op]} }}"
    path = graphs.write(tmp_path / "a.onnx", text, table=(5, 3), last=np.array([-1]))
    ids = np.array([0, 5, 4, -5, -6, 2**32, 2])
    (failed, got), (refused, expected) = (
        failed_rows(load_policy(path, device=device), ids) for device in (DEVICE + options, "cpu")
    )
    assert failed == refused == [1, 4, 5]
    np.testing.assert_array_equal(np.delete(got, failed, 0), np.delete(expected, failed, 0))


def test_a_lookup_that_cant_be_guarded_is_refused(tmp_path):
    text = """(int64[1] id, bool go) => (float[1, 3] actions) { actions = If(go) <
        then_branch = a () => (float[1, 3] x) { x = Gather(table, id) },
        else_branch = b () => (float[1, 3] y) { y = Gather(table, id) }> }"""
    with pytest.raises(PolicyError, match="inside a loop or a branch"):
        load_policy(graphs.write(tmp_path / "a.onnx", text, table=(5, 3)), device=DEVICE)


def test_a_sampler_that_cant_be_compared_is_refused(tmp_path):
    text = """(float[1, 4] obs) => (int32[1, 2] actions) {
        actions = Multinomial <sample_size = 2> (obs) }"""
    with pytest.raises(PolicyError, match="can't be compared with the CPU"):
        load_policy(graphs.write(tmp_path / "a.onnx", text), device=DEVICE)


@pytest.mark.parametrize("options", ["", "+graphs"])
def test_state_that_overflows_fails_its_row_and_is_not_kept(tmp_path, options):
    text = """(float[1, 2] obs, float[1, 2] h_in) => (float[1, 2] actions, float[1, 2] h_out) {
        square = Mul(obs, obs)  h_out = Add(h_in, square)  actions = Neg(h_in) }"""
    policy = load_policy(graphs.write(tmp_path / "a.onnx", text), device=DEVICE + options)
    episodes, ones = new_episode_ids(3), np.ones((3, 2), np.float32)
    assert failed_rows(policy, ones, episodes)[0] == []
    assert failed_rows(policy, ones * [[1], [1e30], [1]], episodes, 1)[0] == [1]
    np.testing.assert_array_equal(failed_rows(policy, ones, episodes, 1)[1][:, 0], -ones)


@pytest.mark.parametrize("name", ["mlp", "row by row", "stored denoiser", "language"])
def test_a_device_with_one_wrong_kernel_stops_the_load(name, monkeypatch):
    def slightly_wrong(editor, node):
        settings = {key: attribute.value for key, attribute in node.attributes.items()}
        right = editor.op(node.op_type, *node.inputs, **settings)
        return [editor.op("Mul", right, editor.constant(1.02, np.float32))]

    monkeypatch.setattr(lowering, "_ON_ANY_GPU", dict.fromkeys(["MatMul", "Gemm"], slightly_wrong))
    monkeypatch.setattr(Pairs, "verify", lambda *_: 0.0)
    with pytest.raises(PolicyError, match=f"{DEVICE} .* disagrees with the CPU") as refusal:
        load_policy(kinds.source(name), device=DEVICE)
    assert str(kinds.source(name)) in str(refusal.value)


def test_a_captured_graph_that_ignores_its_inputs_stops_the_load(monkeypatch):
    monkeypatch.setattr(device_pass, "_MAX_ROWS", 32)  # So that no probes run in two parts.
    monkeypatch.setattr(onnxruntime.OrtValue, "update_inplace", lambda *_: None)
    with pytest.raises(PolicyError, match="disagrees with the CPU"):
        load_policy(kinds.source("mlp"), device=f"{DEVICE}+graphs")


def test_pairs_may_be_off_by_the_devices_tolerance_and_no_more(tmp_path, device):
    bundle = write_bundle(tmp_path, graphs.echo(tmp_path / "policy.onnx", 2).name)
    seen = np.array([[50, 0]], np.float32)

    def record(error):
        np.savez(bundle / "pairs.npz", observation=seen, action=seen + np.float32([0, error]))

    record(40 * device.tolerance)
    assert load_policy(bundle, device=DEVICE).spec.findings["pairs"]["count"] == 1
    with pytest.raises(PolicyError, match="doesn't reproduce"):
        load_policy(bundle, device="cpu")
    record(60 * device.tolerance)
    with pytest.raises(PolicyError, match="doesn't reproduce"):
        load_policy(bundle, device=DEVICE)


def test_inspect_and_the_log_name_a_node_that_stays_on_the_cpu(tmp_path, device):
    text = """(float[1, 2, 2] obs) => (float[1] actions) {
        x = Neg(obs)  [volume] y = Det(x)  actions = Neg(y) }"""
    path = graphs.write(tmp_path / "a.onnx", text)
    shown = motorpool("inspect", path, "--device", DEVICE)
    assert "left on the CPU  Det 'volume'" in shown
    assert device.card in shown
    with Server(path, kinds.source("language"), "--device", DEVICE) as server:
        events = [json.loads(line) for line in server.log]  # Nothing else writes there.
    assert [event["nodes"] for event in events if "nodes" in event] == [["Det 'volume'"]]


def test_a_graph_that_cant_be_captured_runs_without_that_option(tmp_path):
    text = "(float[1, 2, 2] obs) => (float[1] actions) { x = Det(obs)  actions = Neg(x) }"
    policy = load_policy(graphs.write(tmp_path / "a.onnx", text), device=f"{DEVICE}+graphs+overlap")
    assert policy.spec.findings["options"] == ["overlap"]


@pytest.mark.parametrize("hidden", ["Identity", "Not"])
def test_no_probe_has_a_mask_that_hides_everything(tmp_path, hidden):
    text = f"""(float[1, 3] obs, bool[1, 3] padding) => (float[1, 3] actions) {{
        hidden = {hidden}(padding)  scores = Where(hidden, never, obs)
        actions = Softmax(scores) }}"""
    path = graphs.write(tmp_path / "a.onnx", text, never=np.float32(-np.inf))
    assert load_policy(path, device=DEVICE).spec.findings["batched"]


def test_auto_never_takes_a_software_adapter(device):
    assert device.is_software == (choose_device("auto").name == "cpu")


def test_half_precision_is_refused_where_there_is_none(device):
    if device.has_float16:
        pytest.skip(f"{device} has 16-bit floats")
    with pytest.raises(PolicyError, match="has no 16-bit floats"):
        load_policy(kinds.source("language"), device=f"{DEVICE}+fp16")
