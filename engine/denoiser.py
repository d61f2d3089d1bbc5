"""Diffusion and flow matching: one graph encodes the conditions, and another takes each step.

encoder  any inputs -> any outputs, which stay on the device
step     those, `sample` [B, frames, size], `step` int64[1], perhaps `noise` -> `next`
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx

from ..adapters import manifest
from ..adapters.bundle import Bundle
from ..adapters.plan import Signature
from ..core.episodes import Cells
from ..core.errors import PolicyError
from ..core.rows import take
from ..core.specs import UNNAMED, Array, Tensors, TensorSpec
from .forward import Forward, Outputs
from .loading import DeviceChoice
from .onnx.devices import CPU, Device, Session, choose_device, pass_threads
from .onnx.graph import Graph, real_inputs
from .onnx.proof import brief

NOISE = "noise"
"""The input with the first sample, followed by each step's own noise if steps take any."""
_CPU_ROWS = 16


@dataclass(frozen=True)
class DenoiserGraphs:
    declared: manifest.Denoiser
    encoder: Graph
    step: Graph

    @classmethod
    def read(cls, bundle: Bundle) -> Self | None:
        if (declared := bundle.manifest.denoiser) is None:
            return None
        return cls(
            declared, *map(Graph.read, (bundle.folder / declared.encoder, bundle.model_path))
        )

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
        self._encoder, self._step = (
            _load(graph, device) for graph in (graphs.encoder, graphs.step)
        )

    def sample(self, inputs: Mapping[str, Any], noise: Array) -> Array:
        """[rows, *shape], from the encoder's inputs and [rows, *self.noise.shape]."""
        draws = np.ascontiguousarray(noise.swapaxes(0, 1))
        feeds = self._encoder.run(inputs, [], self._conditions) | {"sample": draws[0]}
        for step in range(self._declared.steps):
            feeds["step"] = np.array([step])
            if self._steps_take_noise:
                feeds[NOISE] = draws[1 + step]
            feeds["sample"] = self._step.run(feeds, [], {"next": None})["next"]
        return feeds["sample"].numpy()[:, self._declared.first_frame :].copy()


class DenoisingForward(Forward):
    """For a denoiser whose encoder reads the adapters' inputs, as Diffusion Policy's does."""

    batched = reproducible = True
    max_inline_s = 0.0

    def __init__(self, graphs: DenoiserGraphs, choice: DeviceChoice) -> None:
        device = choose_device(choice)
        self._denoiser = denoiser = Denoiser(graphs, device)
        self.tolerance = device.tolerance
        self._slice_rows = _CPU_ROWS if device is CPU else 2**31
        self.signature = Signature(
            denoiser.inputs | {NOISE: denoiser.noise},
            {UNNAMED: TensorSpec(denoiser.shape[1:], np.dtype(np.float32))},
            denoiser.shape[0],
        )
        self.findings = {"device": device.name, "threads": pass_threads(), "batched": True}

    def run(self, inputs: Tensors, cells: Cells | None) -> Outputs:
        chunks: list[Array] = []
        for start in range(0, len(inputs[NOISE]), self._slice_rows):
            some = take(inputs, slice(start, start + self._slice_rows))
            noise = some.pop(NOISE)
            chunks.append(self._denoiser.sample(some, noise))
        return Outputs({UNNAMED: np.concatenate(chunks)})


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
    model = graph.model.SerializeToString()
    try:
        return Session(model, device, threads=pass_threads(), folder=graph.path.parent)
    except PolicyError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise PolicyError(f"ONNX Runtime can't load {graph.path}: {brief(error)}") from error
