"""Diffusion and flow matching: one graph encodes the conditions, and another takes each step.

encoder  any inputs -> any outputs, which stay on the device
step     those, `sample` [B, frames, size], `step` int64[1], perhaps `noise` -> `next`
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx

from ..adapters.bundle import manifest
from ..adapters.bundle.folder import Bundle
from ..adapters.pipeline import Signature
from ..core.episodes import Banks
from ..core.errors import PolicyError
from ..core.rows import take
from ..core.specs import UNNAMED, Array, Tensors, TensorSpec
from .forward import Forward, Outputs
from .onnx.buckets import Buckets
from .onnx.choosing import choose_device
from .onnx.devices import CPU, Device, pass_threads
from .onnx.graph import Graph, copy, real_inputs
from .onnx.placement import Placement, check_agreement, load
from .onnx.session import Session, explaining
from .options import DeviceChoice

NOISE = "noise"
"""The input with the first sample, followed by each step's own noise if steps take any."""
_ALL_NOISE = "motorpool_all_noise"
_CPU_ROWS, _GPU_ROWS = 16, 64


@dataclass(frozen=True)
class DenoiserGraphs:
    declared: manifest.Denoiser
    encoder: Graph
    step: Graph

    @classmethod
    def read(cls, bundle: Bundle) -> Self | None:
        if (declared := bundle.manifest.denoiser) is None:
            return None
        paths = bundle.folder / declared.encoder, *bundle.model_paths
        return cls(declared, *(Graph.read(path, bundle.stamps) for path in paths))

    @property
    def files(self) -> list[str]:
        return [*self.encoder.files, *self.step.files]


class Denoiser:
    def __init__(self, graphs: DenoiserGraphs, device: Device) -> None:
        self._declared, taken = graphs.declared, _specs(graphs.step)
        self.inputs = _specs(graphs.encoder)
        self._conditions = dict.fromkeys(value.name for value in graphs.encoder.model.graph.output)
        self._steps_take_noise = NOISE in taken
        sample = taken["sample"].shape if "sample" in taken else ()
        if (
            taken.keys() - {NOISE} != {"sample", "step", *self._conditions}
            or len(sample) != 2
            or not (sample[1] and (sample[0] or 0) > self._declared.first_frame)
        ):
            raise PolicyError(
                f"denoiser: {graphs.step.path.name} must take the encoder's outputs, a step, and a "
                "sample of [batch, frames, size] that reaches first_frame"
            )
        self.shape = (sample[0] or 0) - self._declared.first_frame, sample[1]
        draws = 1 + self._declared.steps * self._steps_take_noise
        self.noise = TensorSpec((draws, *sample), np.dtype(np.float32))
        self._device, self._graphs = device, graphs
        self.max_rows = _CPU_ROWS if device is CPU else _GPU_ROWS
        nodes = [*graphs.encoder.model.graph.node, *graphs.step.model.graph.node]
        self.buckets = Buckets.for_cudnn(device, self.max_rows, nodes)
        step = _taking_all_noise(graphs.step) if self._steps_take_noise else graphs.step
        self._encoder, self._step = _load(graphs.encoder, device), _load(step, device)
        self._step_numbers = [device.upload(np.array([n])) for n in range(self._declared.steps)]

    def sample(
        self, inputs: Mapping[str, Any], noise: Array, steps: Sequence[int] | None = None
    ) -> Array:
        """Denoises to [rows, *shape], from the encoder's inputs and [rows, *self.noise.shape].

        By default it takes every step. The steps are queued on the device without waiting, so all
        their inputs are uploaded before the first.
        """
        draws = np.ascontiguousarray(noise.swapaxes(0, 1))
        feeds = self._encoder.run(inputs, [], self._conditions) | {"sample": draws[0]}
        if self._steps_take_noise:
            feeds[_ALL_NOISE] = self._device.upload(draws[1:])
        *earlier, last = (
            self._step_numbers if steps is None else (self._step_numbers[n] for n in steps)
        )
        for step in earlier:
            outputs = self._step.run(feeds | {"step": step}, [], {"next": None}, wait=False)
            feeds["sample"] = outputs["next"]
        sample = self._step.run(feeds | {"step": last}, ["next"])["next"]
        return sample[:, self._declared.first_frame :].copy()

    def compare_with_cpu(self) -> Placement:
        """Compares the first, a middle and the last step. Raises PolicyError if they disagree."""
        if self._device is CPU:
            return Placement(CPU)
        rng, count = np.random.default_rng(0), self._declared.steps
        inputs = {name: _probe(spec, rng) for name, spec in self.inputs.items()}
        probe = inputs, _probe(self.noise, rng), sorted({0, count // 2, count - 1})
        with explaining(f"{self._graphs.step.path} doesn't run on {self._device}"):
            got, expected = self.sample(*probe), Denoiser(self._graphs, CPU).sample(*probe)
        difference = check_agreement(
            self._device, f"the sample of the denoiser {self._graphs.step.path}", got, expected
        )
        return Placement(self._device, [self._encoder, self._step], [difference])


class DenoisingForward(Forward):
    """For a denoiser whose encoder reads the adapters' inputs, as Diffusion Policy's does."""

    batched = reproducible = True
    max_inline_s = 0.0

    def __init__(self, graphs: DenoiserGraphs, choice: DeviceChoice) -> None:
        device = choose_device(choice)
        self._denoiser = denoiser = Denoiser(graphs, device)
        self.tolerance = device.tolerance
        self.signature = Signature(
            denoiser.inputs | {NOISE: denoiser.noise},
            {UNNAMED: TensorSpec(denoiser.shape[1:], np.dtype(np.float32))},
            denoiser.shape[0],
        )
        self.findings = denoiser.compare_with_cpu().findings() | {"batched": True}

    def run(self, inputs: Tensors, banks: Banks | None) -> Outputs:
        chunks, denoiser = list[Array](), self._denoiser
        for start in range(0, len(inputs[NOISE]), denoiser.max_rows):
            some = take(inputs, slice(start, start + denoiser.max_rows))
            padded = {name: denoiser.buckets.pad(values) for name, values in some.items()}
            noise = padded.pop(NOISE)
            chunks.append(denoiser.sample(padded, noise)[: len(some[NOISE])])
        return Outputs({UNNAMED: np.concatenate(chunks)})


def _probe(spec: TensorSpec, rng: np.random.Generator) -> Array:
    """Two rows of test input. Integers are 1, which is valid as an id and as a length."""
    shape = [2, *(size or 16 for size in spec.shape)]
    return (rng.normal(size=shape) if spec.dtype.kind == "f" else np.ones(shape)).astype(spec.dtype)


def _specs(graph: Graph) -> dict[str, TensorSpec]:
    """Each input, less its first axis."""
    types = {value.name: value.type.tensor_type for value in real_inputs(graph.model.graph)}
    return {
        name: TensorSpec(
            tuple(dim.dim_value or None for dim in kind.shape.dim[1:]),
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
        )
        for name, kind in types.items()
    }


def _load(graph: Graph, device: Device) -> Session:
    untrusted = [value.name for value in real_inputs(graph.model.graph) if value.name != "step"]
    with explaining(f"ONNX Runtime can't load {graph.path}"):
        return load(
            graph.model,
            device,
            untrusted=untrusted,
            threads=pass_threads(),
            weight_files=graph.weight_files,
        )


def _taking_all_noise(step: Graph) -> Graph:
    """The step graph, changed to take all noise as [steps, B, frames, size] and pick its own."""
    model = copy(step.model)
    for value in model.graph.input:
        if value.name == NOISE:
            value.name = _ALL_NOISE
            value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension())
    no_axes = onnx.numpy_helper.from_array(np.zeros(0, np.int64))
    for node in (
        onnx.helper.make_node("Gather", [_ALL_NOISE, "motorpool_step"], [NOISE]),
        onnx.helper.make_node("Reshape", ["step", "motorpool_no_axes"], ["motorpool_step"]),
        onnx.helper.make_node("Constant", [], ["motorpool_no_axes"], value=no_axes),
    ):
        model.graph.node.insert(0, node)
    return replace(step, model=model)
