# pyright: basic, reportMissingImports=false
"""Writes a torch module as an ONNX file that takes any batch size."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

BATCH = 2
"""The batch size of example inputs. The exporter would take a batch of 1 as fixed."""


def write_graph(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str],
    path: Path,
    *,
    varying: Mapping[str, int] | None = None,
    marks: Sequence[str] = (),
) -> None:
    """`module.forward` takes the inputs in order. `varying` has, by input, a dynamic axis besides
    the batch. `marks` become keys of the model's metadata.
    """
    axes = [
        {0: torch.export.Dim.DYNAMIC} if len(example) == BATCH else {}
        for example in inputs.values()
    ]
    for name, axis in (varying or {}).items():
        axes[[*inputs].index(name)][axis] = torch.export.Dim.DYNAMIC
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    print(f"exporting {path.name}")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=outputs,
            dynamic_shapes=(tuple(axes),),
            opset_version=23,
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update(dict.fromkeys(marks, "true"))
    program.save(path, external_data=True)
