"""Takes an exported graph to one that can be served: batched, if that can be proven on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...adapters.bundle.manifest import Manifest
from ...adapters.pipeline import Signature
from ...core.errors import PolicyError
from ...core.specs import Array, TensorSpec, describe
from .conventions import Roles
from .devices import CPU, pass_threads
from .exports import read_export
from .fixed_batch import for_one_row
from .graph import Graph, Port, dims, real_inputs, with_outputs
from .infinity import find_bounded
from .proof import Probes, UnprovenError, before_choices
from .sampling import samplers, seed_samplers
from .session import Session, brief, explaining
from .vmap import NoRuleError, vmap
from .weights import ExternalWeights

WINOGRAD = "motorpool.winograd"
"""A key of a model's metadata. With it, the CPU runs its convolutions by Winograd's method."""
_NOT_NARROWED = (
    ". If its first axis is a batch, export the policy at a batch of 1: narrowed to one entry, "
    "this graph doesn't give what the file gives"
)


@dataclass(frozen=True)
class Prepared:
    model: onnx.ModelProto
    """Its large tensors are external, in `weights`."""
    weights: ExternalWeights
    probes: Probes
    ports: list[Port]
    roles: Roles
    signature: Signature
    reproducible: bool
    difference: float | None
    """How far batched rows are from single runs, as a share of the output. None if unbatched."""
    refusal: str | None
    """Why it isn't batched."""

    @property
    def inputs(self) -> list[Port]:
        """The ports that aren't state."""
        return [port for port in self.ports if port.name not in self.roles.state]

    @property
    def state(self) -> list[Port]:
        return [port for port in self.ports if port.name in self.roles.state]

    @property
    def chunk_shapes(self) -> dict[str, tuple[int, ...]]:
        """What each action's output is reshaped to: [rows, frames, ...]."""
        return {
            key: (-1, self.signature.chunk, *(size or 1 for size in spec.shape))
            for key, spec in self.signature.outputs.items()
        }

    @property
    def findings(self) -> dict[str, Any]:
        proof = "rows equal single runs bit for bit"
        if self.difference:
            proof = (
                f"rows are within {self.difference:.1g} of single runs, "
                "as a share of the output's size"
            )
        return {
            "batched": self.refusal is None,
            "batching": self.refusal or proof,
            "action_outputs": [*self.roles.actions.values()],
            "state": self.roles.state,
            "notes": self.roles.notes,
        }


def prepare(graph: Graph, manifest: Manifest, *, for_cpu: bool) -> tuple[Prepared, Session]:
    """The graph to serve, and the CPU session that it was checked on.

    `for_cpu` allows the rewrites that are tuned for a CPU. Raises PolicyError if the graph can't be
    served even row by row.
    """
    with explaining(f"ONNX Runtime can't load {graph.path}"):
        return _Preparation(graph, manifest, for_cpu).finish()


class _Preparation:
    def __init__(self, graph: Graph, manifest: Manifest, for_cpu: bool) -> None:
        self._graph, self._for_cpu = graph, for_cpu
        self._threads = pass_threads() if graph.is_heavy else 1
        self._weights = ExternalWeights(graph.weight_files)
        self._export = export = read_export(graph, manifest, self._load)
        self._roles = roles = export.roles
        self._ports, self._conventions = [*export.ports], dict(export.defaults)

        outline = self._weights.take_out(export.model)
        seeded = seed_samplers(with_outputs(outline, roles.outputs), self._run_once)
        self._model = seeded.model
        self._ports += seeded.ports
        self._conventions |= seeded.declarations
        if one := self._for_one_row(manifest):
            self._model, self._ports = one
        scores = before_choices(self._model.graph)
        if scores:
            self._model = with_outputs(self._model, [*roles.outputs, *scores])
        # The file itself is the reference wherever it takes and gives the same values.
        changed = seeded.ports or one or scores or export.model is not graph.model
        original = self._load(self._model) if changed else self._load_as_saved()
        count = 5 if graph.is_heavy else 21
        self._probes = Probes(original, self._ports, [*roles.outputs, *scores], count=count)

    def _for_one_row(self, manifest: Manifest) -> tuple[onnx.ModelProto, list[Port]] | None:
        """For a file that is fixed at a batch of N, unless policy.toml takes all N as one row."""
        declared = {name: tuple(v.shape) for name, v in manifest.inputs.items() if v.shape}
        whole = any(declared.get(port.name) == port.row_shape for port in self._ports)
        one = None
        if not whole:
            state = self._roles.state
            one = for_one_row(self._model, self._ports, state, self._weights, self._load)
        for port in one[1] if one else self._ports:
            if declared.get(port.name, port.row_shape) != port.row_shape:
                raise PolicyError(
                    f"inputs.{port.name}.shape: one row of this input is {list(port.row_shape)}"
                    + _NOT_NARROWED * (not one)
                )
        return one

    def finish(self) -> tuple[Prepared, Session]:
        signature = self._signature()
        difference = refusal = None
        try:
            model, session, ports, difference = self._batched()
        except UnprovenError as error:
            model, ports, refusal = self._model, self._ports, str(error)
            session = self._load_to_serve(model)
        prepared = Prepared(
            model,
            self._weights,
            self._probes,
            ports,
            self._roles,
            signature,
            reproducible=not samplers(self._model.graph),
            difference=difference,
            refusal=refusal,
        )
        return prepared, session

    def _batched(self) -> tuple[onnx.ModelProto, Session, list[Port], float]:
        if unseeded := samplers(self._model.graph):
            raise UnprovenError(
                f"its {unseeded[0].op_type} can't be seeded, so no two runs compare"
            )
        ports = [port.batched() for port in self._ports]
        try:
            model = vmap(self._model, {p.name: p.row_shape for p in ports}, self._trace)
            model, tolerance = self._tuned(model)
            session = self._load_to_serve(model)
        except NoRuleError as error:
            raise UnprovenError(str(error)) from None
        except Exception as error:
            raise UnprovenError(f"batched, it doesn't load: {brief(error)}") from None
        return model, session, ports, self._probes.prove(session, ports, tolerance)

    def _signature(self) -> Signature:
        roles, example = self._roles, self._probes.example
        for port in self._ports:
            new = example[roles.state[port.name]] if port.name in roles.state else None
            if new is not None and (new.shape, new.dtype) != (port.shape, port.dtype):
                raise PolicyError(
                    f"the output {roles.state[port.name]!r} is {describe(new.dtype, new.shape)}, "
                    f"so it can't be the state {port.name!r}, {describe(port.dtype, port.shape)}"
                )
        inputs = [port for port in self._ports if port.name not in roles.state]
        has_batch_axis = any(port.batch_axis is not None for port in inputs)
        outputs, chunk = {}, 1
        for key, name in roles.actions.items():
            shape = example[name].shape
            shape = shape[1:] if has_batch_axis and shape[:1] == (1,) else shape
            if roles.chunked:
                if not shape:
                    raise PolicyError(
                        f"the output {name!r} has no axis of frames, so isn't a chunk"
                    )
                chunk, shape = shape[0], shape[1:]
            outputs[key] = self._export.action_spec(name, TensorSpec(shape, example[name].dtype))
        return Signature(
            {port.name: self._export.input_spec(port) for port in inputs},
            outputs,
            chunk,
            state_bytes=sum(2 * example[name].nbytes for name in roles.state.values()),
            conventions=self._conventions,
            bounded=find_bounded(self._model.graph, self._weights, inputs),
        )

    def _tuned(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, float]:
        """The model with any CPU rewrites, and how far its results may then be from the file's."""
        if not (self._for_cpu and any(entry.key == WINOGRAD for entry in model.metadata_props)):
            return model, CPU.tolerance
        from . import winograd

        return winograd.rewritten(model, self._weights), winograd.TOLERANCE

    def _load(self, model: onnx.ModelProto, **options: Any) -> Session:
        saved, files = model.SerializeToString(), self._weights.files
        return Session(saved, CPU, threads=self._threads, weight_files=files, **options)

    def _load_to_serve(self, model: onnx.ModelProto) -> Session:
        """On the CPU the session copies in-memory weights, so that the originals can be freed."""
        return self._load(model, copy_files=self._for_cpu and not self._graph.copies)

    def _load_as_saved(self) -> Session:
        model, files = self._graph.as_saved()
        return Session(model, CPU, threads=self._threads, weight_files=files)

    def _trace(self, model: onnx.ModelProto) -> dict[str, Array]:
        names = [value.name for value in model.graph.output]
        return self._load(model, once=True).run(self._probes.valid_row, names)

    def _run_once(self, model: onnx.ModelProto) -> dict[str, Array]:
        """Runs the model on zeros, for its noise inputs too."""
        zeros = {port.name: np.zeros(port.shape, port.dtype) for port in self._ports}
        for value in real_inputs(model.graph):
            if value.name not in zeros:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                zeros[value.name] = np.zeros([*map(int, dims(value))], dtype)
        return self._load(model, once=True).run(zeros, [value.name for value in model.graph.output])
