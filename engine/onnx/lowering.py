"""Rewrites a graph into ops that a GPU's provider has kernels for.

ONNX Runtime runs any other op on the CPU, which costs two copies and a wait in mid-pass.
"""

import contextlib

import onnx
import onnx.version_converter
import onnx_ir as ir

from . import expansions, webgpu
from .devices import Device
from .editing import Editor, restore_weights, skeleton
from .expansions import Rule

OPSET, _IR_VERSION = 21, 10
"""CUDA and WebGPU have the most kernels at this opset. Opset 22 gave MaxPool, Elu, Sin and others
new versions only to add bfloat16, and those have no kernels. Nor do some old versions, as of Clip.
"""

_ON_ANY_GPU: dict[str, Rule] = {
    "GroupNormalization": expansions.group_norm,  # ONNX Runtime would make 25 nodes of it.
}
_ON_CUDA: dict[str, Rule] = {
    # Its kernel caches a cuDNN plan for only one shape.
    "ConvTranspose": expansions.conv_transpose_as_conv,
}
_ON_WEBGPU: dict[str, Rule] = {
    "Attention": expansions.attention,  # It has no kernel.
    "Conv": expansions.conv_by_fours,  # Its kernel is wrong where it reads channels in threes.
    "GatherND": expansions.gather_rows,  # Its kernel takes no table of integers.
    # From 32 positions its kernel is wrong on some adapters, SwiftShader among them.
    "MultiHeadAttention": expansions.multi_head_attention,
    "Resize": expansions.resize_by_matrices,  # Its kernel doesn't antialias.
    # WebGPU lets these be off by 5e-4, and by any amount beyond ±π.
    "Sin": expansions.wave_by_polynomial,
    "Cos": expansions.wave_by_polynomial,
    "Split": expansions.split_as_slices,
}
_NEWER_THAN_OPSET: dict[str, Rule] = {
    "Attention": expansions.attention,
    "RMSNormalization": expansions.rms_norm,
}


def lowered(model: onnx.ModelProto, device: Device) -> ir.Model:
    """The graph for this device. The caller must check it against the CPU's results."""
    edited = skeleton(model)
    rules = _ON_ANY_GPU | (_ON_WEBGPU if device.name == webgpu.NAME else _ON_CUDA)
    if _has_renumbered_op(edited):  # Otherwise the newer ops' own kernels are faster.
        rules |= _NEWER_THAN_OPSET
    for number, node in enumerate([*edited.graph.all_nodes()]):
        if node.op_type in rules and node.graph is not None:
            editor = Editor(node.graph, f"lowered{number}")
            if (outputs := rules[node.op_type](editor, node)) is not None:
                editor.replace(node, outputs)
    edited.graph.sort()
    # It stays at its own opset if it has an op that this one lacks.
    with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
        edited = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(edited), OPSET))
    edited.ir_version = max(edited.ir_version, _IR_VERSION)
    restore_weights(edited, model)
    return edited


def _has_renumbered_op(model: ir.Model) -> bool:
    opset = model.opset_imports.get("", OPSET)
    kinds = {node.op_type for node in model.graph.all_nodes() if node.domain == ""}
    return any(
        onnx.defs.has(kind, opset) and onnx.defs.get_schema(kind, opset).since_version == OPSET + 1
        for kind in kinds
    )
