"""Takes an exported graph to one that can be served: batched, if that can be proven on the CPU."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...adapters.manifest import Manifest
from ...adapters.plan import Signature
from ...core.errors import PolicyError
from ...core.specs import Array, TensorSpec, describe
from .conventions import Roles, default_inputs, ends_in_tanh, find_roles
from .devices import CPU, pass_threads
from .graph import Graph, Port, with_outputs
from .infinity import find_bounded
from .ports import find_ports, layouts
from .proof import Probes, UnprovenError
from .rebatch import rewrites
from .sampling import samplers, seed_samplers
from .session import Session, brief, explaining

WINOGRAD = "motorpool.winograd"
"""A key of a model's metadata. With it, the CPU runs its convolutions by Winograd's method."""
_MAX_REWRITES = 6


@dataclass(frozen=True)
class Prepared:
    model: onnx.ModelProto
    probes: Probes
    ports: list[Port]
    roles: Roles
    signature: Signature
    reproducible: bool
    difference: float | None
    """Of batched rows from single runs, as a share of the output's size. None if not batched."""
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
    """The graph to serve, and the session that proved it, which is on the CPU.

    Only `for_cpu` does it take the rewrites that are tuned for one. Raises PolicyError if it can't
    be served even row by row.
    """
    with explaining(f"ONNX Runtime can't load {graph.path}"):
        return _Preparation(graph, manifest, for_cpu).finish()


class _Preparation:
    def __init__(self, graph: Graph, manifest: Manifest, for_cpu: bool) -> None:
        self._graph, self._for_cpu = graph, for_cpu
        self._threads = threads = pass_threads() if graph.is_heavy else 1
        self._roles = roles = find_roles(graph.model.graph, manifest)
        self._ports = find_ports(graph.model.graph, roles.state, manifest)
        self._conventions = default_inputs([p for p in self._ports if p.name not in roles.state])

        seeded = seed_samplers(with_outputs(graph.model, roles.outputs), self._run_once)
        self._model = seeded.model
        self._ports += seeded.ports
        self._conventions |= seeded.declarations
        # The file itself is the reference, unless it samples and so could never be compared with.
        original = (
            self._load(self._model) if seeded.ports else Session(graph.path, CPU, threads=threads)
        )
        count = 5 if graph.is_heavy else 21
        self._probes = Probes(original, self._ports, roles.outputs, count=count)

    def finish(self) -> tuple[Prepared, Session]:
        signature = self._signature()
        difference = refusal = None
        try:
            model, session, ports, difference = self._batched()
        except UnprovenError as error:
            model, ports, refusal = self._model, self._ports, str(error)
            session = self._load(model)
        prepared = Prepared(
            model,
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
        if lacking := [port.name for port in self._ports if port.batch_axis is None]:
            raise UnprovenError(f"the input {lacking[0]!r} has no batch axis")
        self._probes.check_telling([*self._roles.actions.values()])

        failures: list[str] = []  # An exception's frames would keep the policy in a cycle.
        for ports in layouts(self._ports, self._roles.state):
            state_axes = {port.name: port.batch_axis or 0 for port in ports}
            axes = dict.fromkeys(self._roles.outputs, 0)
            axes |= {output: state_axes[name] for name, output in self._roles.state.items()}
            for model in itertools.islice(rewrites(self._model, ports), _MAX_REWRITES):
                try:
                    model, tolerance = self._tuned(model)
                    session = self._load(model)
                    return (
                        model,
                        session,
                        ports,
                        self._probes.prove(session, ports, axes, tolerance),
                    )
                except UnprovenError as failure:
                    failures.append(str(failure))
                except Exception as error:
                    failures.append(f"rewritten, it doesn't load: {brief(error)}")
        raise UnprovenError(failures[0])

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
            squashed = ends_in_tanh(self._model.graph, name)
            outputs[key] = TensorSpec(shape, example[name].dtype, squashed=squashed)
        return Signature(
            {port.name: TensorSpec(port.row_shape, port.dtype) for port in inputs},
            outputs,
            chunk,
            state_bytes=sum(2 * example[name].nbytes for name in roles.state.values()),
            conventions=self._conventions,
            bounded=find_bounded(self._model.graph, inputs),
        )

    def _tuned(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, float]:
        """For the CPU, if it runs there; and how far its results may then be from the file's."""
        if not (self._for_cpu and any(entry.key == WINOGRAD for entry in model.metadata_props)):
            return model, CPU.tolerance
        from . import winograd  # onnx-ir is slow to import.

        return winograd.rewritten(model), winograd.TOLERANCE

    def _load(self, model: onnx.ModelProto) -> Session:
        folder = self._graph.path.parent
        return Session(model.SerializeToString(), CPU, threads=self._threads, folder=folder)

    def _run_once(self, model: onnx.ModelProto) -> dict[str, Array]:
        zeros = {port.name: np.zeros(port.shape, port.dtype) for port in self._ports}
        return self._load(model).run(zeros, [value.name for value in model.graph.output])
