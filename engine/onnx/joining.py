"""Joins a policy's ONNX files, such as an encoder and its policy, into one graph."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter

from ...adapters.bundle.manifest import Manifest
from ...core.errors import PolicyError
from .devices import CPU
from .graph import Graph, dims, real_inputs
from .proof import difference
from .sampling import samplers
from .session import Session, brief
from .wiring import End, Wiring

_MIN_IR_VERSION = 4
"""Before this one, weights had to be listed among the inputs."""


def join(graphs: Sequence[Graph], manifest: Manifest) -> tuple[Graph, Manifest]:
    """One graph that runs these in order, and the manifest for it. Raises PolicyError.

    It renames the values in their models, which are of no use afterwards.
    """
    wiring = Wiring([graph.model for graph in graphs], manifest)
    joined = Graph(
        graphs[0].path.with_name(" + ".join(graph.path.name for graph in graphs)),
        _joined(_at_one_opset(graphs), wiring),
        tuple(name for graph in graphs for name in graph.files),
        sum(graph.num_bytes for graph in graphs),
        {location: copy for graph in graphs for location, copy in graph.copies.items()},
        is_joined=True,
    )
    return joined, wiring.manifest()


def _joined(models: Sequence[onnx.ModelProto], wiring: Wiring) -> onnx.ModelProto:
    joined = onnx.ModelProto(
        ir_version=max(_MIN_IR_VERSION, *(model.ir_version for model in models)),
        producer_name=models[-1].producer_name,
    )
    graph, values = joined.graph, dict(wiring.names)
    graph.name = "joined"
    inputs: dict[str, onnx.TypeProto] = {}
    for file, model in enumerate(models):
        for end in (end for end in wiring.inputs if end.file == file):
            sources = wiring.links.get(end, [end])
            own_type = _own_share(end, sources)
            if end in sources:
                inputs.setdefault(values[end], own_type)
            read = [values[source] for source in sources]
            values[end] = read[0] if len(read) == 1 else f"{end.full_name}#linked"
            if len(read) > 1:
                graph.node.append(onnx.helper.make_node("Concat", read, [values[end]], axis=-1))
        _append(graph, model.graph, file, wiring, values)
    graph.input.extend(onnx.ValueInfoProto(name=name, type=kind) for name, kind in inputs.items())
    # The last file's outputs come first, since some exporters say which is the action by its place.
    shown = sorted((end for end in wiring.names if end.is_output), key=lambda end: -end.file)
    graph.output.extend(onnx.ValueInfoProto(name=values[end], type=end.type) for end in shown)
    versions = sorted(item for model in models for item in _opsets(model).items())
    joined.opset_import.extend(onnx.helper.make_opsetid(*item) for item in dict(versions).items())
    metadata = {entry.key: entry.value for model in models for entry in model.metadata_props}
    onnx.helper.set_model_props(joined, metadata)
    return joined


def _append(
    graph: onnx.GraphProto, part: onnx.GraphProto, file: int, wiring: Wiring, values: dict[End, str]
) -> None:
    """Adds one file's nodes and weights. `values` names its inputs, and gains its outputs."""
    names = {end.name: values[end] for end in wiring.inputs if end.file == file}
    passed_on: list[onnx.NodeProto] = []
    for end in (end for end in wiring.outputs if end.file == file):
        value = values.setdefault(end, f"{end.full_name}#output")
        if (read := names.setdefault(end.name, value)) != value:
            passed_on.append(onnx.helper.make_node("Identity", [read], [value]))
    _rename(part, lambda name: name and names.get(name, f"{name}#{file}"))
    graph.node.extend([*part.node, *passed_on])
    graph.initializer.extend(part.initializer)
    graph.sparse_initializer.extend(part.sparse_initializer)


def _rename(graph: onnx.GraphProto, renamed: Callable[[str], str]) -> None:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        item.name = renamed(item.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        # Names must be unique, and a node may have that of a value which the files share.
        node.name = node.name and f"{node.name}>{node.output[0]}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renamed)


def _own_share(end: End, sources: Sequence[End]) -> onnx.TypeProto:
    """The type of the part of an input that no link fills. Raises PolicyError."""
    others, shape = [source for source in sources if source != end], end.shape
    widths = [(source.shape or [None])[-1] for source in others]
    width, own = (shape or [None])[-1], len(sources) - len(others)
    left = None if width is None or None in widths else width - sum(filter(None, widths))
    fits = all(s.element == end.element and _same_but_last(s.shape, shape) for s in others)
    if not fits or own > 1 or (left is not None and (left < 1 if own else left != 0)):
        hint = f". Put {end.full_name!r} itself in its list, to stand for the rest"
        raise PolicyError(
            f"the input {end} can't be made of {' and '.join(map(str, sources))}"
            + hint * (fits and not own and (left or 0) > 0)
        )
    share = onnx.TypeProto()
    share.CopyFrom(end.type)
    if others and shape:
        share.tensor_type.shape.dim[-1].Clear()
        if left:
            share.tensor_type.shape.dim[-1].dim_value = left
    return share


def _same_but_last(first: list[int | None] | None, second: list[int | None] | None) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first[:-1], second[:-1], strict=False)
    return len(first) == len(second) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


def _at_one_opset(graphs: Sequence[Graph]) -> list[onnx.ModelProto]:
    """A graph has one version of each set of ops, and an op's meaning can change between two."""
    newest = dict(sorted(item for graph in graphs for item in _opsets(graph.model).items()))
    for graph in graphs:
        opsets = _opsets(graph.model)
        for domain in {node.domain for node in graph.model.graph.node} & opsets.keys() - {""}:
            if opsets[domain] != newest[domain]:
                raise _unconvertible(
                    graph.path, f"{domain} {newest[domain]}", "it has no converter"
                )
    return [
        graph.model if _opsets(graph.model).get("") in (None, newest.get(""))
        else _converted(graph, newest[""])
        for graph in graphs
    ]  # fmt: skip


def _converted(graph: Graph, opset: int) -> onnx.ModelProto:
    try:
        model = onnx.version_converter.convert_version(graph.model, opset)
        agrees = _agrees(graph, model)
    except Exception as error:
        raise _unconvertible(graph.path, str(opset), brief(error)) from None
    if not agrees:
        raise _unconvertible(graph.path, str(opset), "its results would change")
    return model


def _agrees(graph: Graph, converted: onnx.ModelProto) -> bool:
    """Whether a random row gives the same results. True where no row can be compared.

    The proof of batching starts from the joined graph, so it would miss a converter's mistake.
    """
    if samplers(graph.model.graph):
        return True
    rng, outputs = np.random.default_rng(0), [value.name for value in graph.model.graph.output]
    row = {}
    for value in real_inputs(graph.model.graph):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [size if isinstance(size, int) else 1 for size in dims(value)]
        row[value.name] = rng.random(shape).astype(dtype)
    before, after = (
        Session(model.SerializeToString(), CPU, weight_files=graph.weight_files)
        for model in (graph.model, converted)
    )
    try:
        expected = before.run(row, outputs)
    except Exception:  # A size that is left open may have to be more than 1.
        return True
    got = after.run(row, outputs)
    return all(difference(got[name], expected[name]) <= CPU.tolerance for name in outputs)


def _unconvertible(path: Path, opset: str, why: str) -> PolicyError:
    return PolicyError(
        f"{path.name} can't be converted to opset {opset}, which another of the files has: {why}. "
        "Export them all at one opset"
    )
