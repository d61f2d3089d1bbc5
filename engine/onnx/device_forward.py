"""The forward pass of an ONNX graph on a GPU, which is served only if it agrees with the CPU."""

import functools

from ...adapters.bundle.manifest import Manifest
from ...adapters.pipeline import Pipeline
from ...core.episodes import Banks
from ...core.errors import PolicyError
from ...core.specs import Tensors
from ..forward import Forward, Outputs, state_faults
from ..options import LOSSY_OPTIONS
from . import cuda
from .device_pass import DevicePass
from .device_state import RESIDUE
from .devices import CPU, Device
from .graph import Graph
from .infinity import in_float16
from .placement import Placement
from .preparation import prepare
from .session import explaining
from .staging import DevicePixels

_CANT_CAPTURE = "cannot use the graph capture feature"
"""ONNX Runtime's refusal of a graph with control flow, or with nodes on the CPU."""


class DeviceForward(Forward):
    """It also serves +fp16 on the CPU, which shows what half precision would cost."""

    max_inline_s = 0.0  # Another model, or a capture, may have the GPU for any time.

    def __init__(
        self, graph: Graph, manifest: Manifest, device: Device, options: frozenset[str]
    ) -> None:
        """Raises PolicyError if the device can't run it, or disagrees with the CPU."""
        prepared = prepare(graph, manifest, for_cpu=False)[0]
        if not prepared.reproducible and device is not CPU:
            raise PolicyError(
                f"{graph.path} samples in a way that can't be seeded, so {device} can't be "
                "compared with the CPU. --device cpu serves it"
            )
        self.signature, self.reproducible = prepared.signature, prepared.reproducible
        if "fp16" in options:
            self.signature = in_float16(self.signature)
        self.batched, self.tolerance = prepared.refusal is None, device.tolerance
        applies = {
            "graphs": device is not CPU and self.batched and not graph.is_heavy,
            "images": device.name == cuda.NAME,  # WebGPU has no 8-bit tensors.
            "pinned": device.name == cuda.NAME,
            # TensorRT needs each input's largest size, but state pools grow.
            "tensorrt": not prepared.state,
        }
        self.options = frozenset(option for option in options if applies.get(option, True))
        self._device, self._ports, self._shapes = device, prepared.inputs, prepared.chunk_shapes
        self._actions = prepared.roles.actions
        self._pixels: dict[str, DevicePixels] = {}

        load = functools.partial(DevicePass, graph, prepared, device)
        wanted = "".join(f" +{option}" for option in sorted(self.options))
        with explaining(f"{graph.path} doesn't run on {device}{wanted}"):
            try:
                self._pass = load(self.options)
            except Exception as error:
                if _CANT_CAPTURE not in str(error):
                    raise
                self.options -= {"graphs"}
                self._pass = load(self.options)
            # A lossy option is judged by the bundle's pairs, which were recorded on the CPU.
            differences = [] if self.options & LOSSY_OPTIONS else [self._pass.compare()]
        recaptures = "graphs" in self.options and prepared.state
        self._load_again = functools.partial(load, self.options) if recaptures else None
        placed = Placement(device, [self._pass.session], differences)
        self.findings = placed.findings() | prepared.findings

    def adopt(self, pipeline: Pipeline) -> None:
        for port in self._ports if "images" in self.options else ():
            if port.batch_axis == 0 and (table := pipeline.leave_as_pixels(port.name)) is not None:
                self._pixels[port.name] = DevicePixels(table, port, self._device)
        if not self._pixels:
            self.options -= {"images"}

    def run(self, inputs: Tensors, banks: Banks | None) -> Outputs:
        if banks is not None and self._pass.pools.lack(banks.capacity):
            self._grow(banks.capacity)
        values = self._pass.run(inputs, banks, self._pixels)
        chunks = {
            key: values[name].reshape(self._shapes[key]) for key, name in self._actions.items()
        }
        return Outputs(chunks, state_faults(values[RESIDUE] != 0 if RESIDUE in values else None))

    def _grow(self, num_banks: int) -> None:
        """Enlarges the state pools. After a failure, the old ones are as they were."""
        if self._load_again is None:
            self._pass.pools = self._pass.pools.larger(num_banks)
            return
        larger = self._load_again(num_banks)  # The captured graphs hold the old pools' addresses.
        if not self.options & LOSSY_OPTIONS:
            larger.compare()
        larger.pools.overwrite(self._pass.pools.download())
        self._pass = larger
