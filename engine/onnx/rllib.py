"""Frees RLlib's exports from the size of the sample batch that they were traced with.

They declare an open batch axis, but those with an LSTM or with `free_log_std` run at no other size.
"""

import numpy as np
from onnx import helper, numpy_helper

from .flow import Flow
from .graph import copy

_ONE_STEP = "motorpool_one_step"


def at_any_batch_size(flow: Flow) -> Flow:
    """The flow itself, if its graph needs no mending."""
    folds, tiles = _folds(flow), _tiles(flow)
    if not folds and not tiles:
        return flow
    model = copy(flow.model)
    graph = model.graph
    if folds:
        graph.initializer.append(numpy_helper.from_array(np.array([0, 1, -1]), _ONE_STEP))
    for index, node in reversed([*enumerate(graph.node)]):
        if folds.intersection(node.output):
            node.input[1] = _ONE_STEP
        elif node.op_type == "Concat" and (tile := tiles.get(node.input[-1])) is not None:
            means, shape, wide = node.input[0], f"{tile}_shape", f"{tile}_wide"
            node.input[-1] = wide
            graph.node.insert(index, helper.make_node("Expand", [tile, shape], [wide]))
            graph.node.insert(index, helper.make_node("Shape", [means], [shape]))
    return Flow(model)


def _folds(flow: Flow) -> set[str]:
    """The Reshapes that fold rows into [sequences, steps, features] for an LSTM with state."""
    found: set[str] = set()
    for node in flow.recurrent_nodes:
        (folded,) = flow.origins(node.input[0], through=("Transpose",))
        stateful = any(map(flow.inputs_of, node.input[5:7]))
        if stateful and flow.last_ops(folded, through=()) == {"Reshape"}:
            found.add(folded)
    return found


def _tiles(flow: Flow) -> dict[str, str]:
    """For each copy of the learnt deviations for a whole batch, the one row that it repeats."""
    return {
        node.output[0]: node.input[0]
        for node in flow.graph.node
        if node.op_type == "Tile" and "_append_free_log_std" in node.name
    }
