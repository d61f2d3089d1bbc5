"""The rewrites for each device give what the plain graph gives. Here they all run on the CPU."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from motorpool.engine import load_policy
from motorpool.engine.onnx import lowering
from motorpool.engine.onnx.buckets import Buckets
from motorpool.engine.onnx.devices import CPU, Device
from motorpool.engine.onnx.preparation import WINOGRAD
from motorpool.engine.onnx.session import Session

from ..support import graphs, kinds, lowered


@pytest.mark.parametrize("name", lowered.CASES)
def test_an_op_that_a_gpu_lacks_is_written_as_others(tmp_path, name):
    path, op = lowered.write(tmp_path, name), name.partition(",")[0]
    device = Device(name="cuda" if op == "ConvTranspose" else "webgpu", providers={}, tolerance=0)
    model = ir.to_proto(lowering.lowered(onnx.load(path), device))
    assert [opset.version for opset in model.opset_import] == [lowering.OPSET]
    ops = {node.op_type for node in model.graph.node}
    assert "Pad" in ops if op == "Conv" else op not in ops

    row = np.random.default_rng(0).normal(size=[1, *lowered.CASES[name][0]]).astype(np.float32)
    got, expected = (
        Session(source, CPU).run({"obs": row}, ["actions"])["actions"]
        for source in (model.SerializeToString(), path)
    )
    np.testing.assert_allclose(got, expected, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize("size", [(16, 24), (13, 9)])
def test_a_marked_resnet_runs_by_winograds_method_on_the_cpu(tmp_path, size, monkeypatch):
    text = f"""(float{[1, 8, *size]} obs) => (float[1, M] actions) {{
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (obs, k1, b)  r = Relu(a)
        c = Conv <pads = [1, 1, 1, 1]> (r, k2, b)
        d = Conv <pads = [2, 2, 2, 2], dilations = [2, 2]> (c, k2, b)
        skip = Conv <strides = [2, 2]> (obs, k3, b)  y = Add(d, skip)  actions = Flatten(y) }}"""
    weights = {"k1": (128, 8, 3, 3), "k2": (128, 128, 3, 3), "k3": (128, 8, 1, 1), "b": (128,)}
    plain = load_policy(path := graphs.write(tmp_path / "a.onnx", text, **weights), device="cpu")
    onnx.helper.set_model_props(model := onnx.load(path), {WINOGRAD: "true"})
    onnx.save(model, path)

    sent, start = [], Session.__init__
    monkeypatch.setattr(
        Session, "__init__", lambda s, m, *a, **k: sent.append(m) or start(s, m, *a, **k)
    )
    marked = load_policy(path, device="cpu")
    assert marked.spec.findings["batched"], marked.spec.findings["batching"]
    assert "Conv" not in {node.op_type for node in onnx.load_from_string(sent[-1]).graph.node}
    got, expected = (p.answer([kinds.first_step(p, 3)])[0].actions[""] for p in (marked, plain))
    np.testing.assert_allclose(got, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("max_rows", [1, 2, 3, 64, 100, 128, 129, 1585, 4096])
def test_buckets_are_few_and_hold_every_size(max_rows):
    buckets = Buckets.up_to(max_rows)
    sizes = [buckets.size(num_rows) for num_rows in range(1, max_rows + 1)]
    assert len(set(sizes)) <= 8
    assert (sizes[0], sizes[-1]) == (1, max_rows)
    assert all(num_rows <= size < 4 * num_rows for num_rows, size in enumerate(sizes, 1))
