"""Takes an exported graph to a session that serves it: batched if that can be proven."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...adapters.manifest import Manifest
from ...adapters.plan import Signature
from ...core.errors import MotorpoolError, PolicyError
from ...core.specs import Array, TensorSpec, describe
from ..loading import HEAVY_BYTES
from .conventions import Roles, default_inputs, ends_in_tanh, find_roles
from .devices import CPU, Device, Session
from .graph import Graph, Port, with_outputs
from .ports import find_ports, layouts
from .proof import Probes, UnprovenError, brief
from .rebatch import rewrites
from .sampling import samplers, seed_samplers

_MAX_REWRITES = 6


@dataclass(frozen=True)
class Prepared:
    model: onnx.ModelProto
    session: Session
    prove: Callable[[Any], float] | None
    """Proves another session of a batched model as this one was."""
    ports: list[Port]
    roles: Roles
    signature: Signature
    reproducible: bool
    difference: float | None
    """Of batched rows from single runs, as a share of the output's size. None if not batched."""
    refusal: str | None
    """Why it isn't batched."""
    row_s: float
    """About how long one more row takes."""


def prepare(graph: Graph, manifest: Manifest, device: Device, *, threads: int) -> Prepared:
    """Raises PolicyError if the graph can't be served even row by row."""
    try:
        return _Preparation(graph, manifest, device, threads).finish()
    except MotorpoolError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise PolicyError(f"ONNX Runtime can't load {graph.path}: {brief(error)}") from error


class _Preparation:
    def __init__(self, graph: Graph, manifest: Manifest, device: Device, threads: int) -> None:
        self._graph, self._device, self._threads = graph, device, threads
        self._roles = roles = find_roles(graph.model.graph, manifest)
        self._ports = find_ports(graph.model.graph, roles.state, manifest)
        self._conventions = default_inputs([p for p in self._ports if p.name not in roles.state])

        seeded = seed_samplers(with_outputs(graph.model, roles.outputs), self._run_once)
        self._model = seeded.model
        self._ports += seeded.ports
        self._conventions |= seeded.declarations
        # The file itself is the reference, unless it samples and so could never be compared with.
        original = (
            self._load(self._model, CPU)
            if seeded.ports
            else Session(graph.path, CPU, threads=threads)
        )
        count = 21 if graph.num_bytes < HEAVY_BYTES else 5
        self._probes = Probes(original, self._ports, roles.outputs, count=count)

    def finish(self) -> Prepared:
        signature = self._signature()
        difference = refusal = prove = None
        try:
            model, session, ports, prove, difference = self._batched()
        except UnprovenError as error:
            model, ports, refusal = self._model, self._ports, str(error)
            session = self._load(model, self._device)
        return Prepared(
            model,
            session,
            prove,
            ports,
            self._roles,
            signature,
            reproducible=not samplers(self._model.graph),
            difference=difference,
            refusal=refusal,
            row_s=self._time_a_row(session, ports, batched=refusal is None),
        )

    def _batched(
        self,
    ) -> tuple[onnx.ModelProto, Session, list[Port], Callable[[Any], float], float]:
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
            prove = functools.partial(
                self._probes.prove, ports=ports, axes=axes, tolerance=self._device.tolerance
            )
            for model in itertools.islice(rewrites(self._model, ports), _MAX_REWRITES):
                try:
                    session = self._load(model, self._device)
                    return model, session, ports, prove, prove(session)
                except UnprovenError as failure:
                    failures.append(str(failure))
                except PolicyError:
                    raise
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
        )

    def _time_a_row(self, session: Session, ports: list[Port], *, batched: bool) -> float:
        best_s = np.inf
        for num_rows in (1, 1, 32, 32) if batched else (1, 1):
            inputs = self._probes.batch(ports, range(num_rows))
            start = time.perf_counter()
            session.run(inputs, self._roles.outputs)
            best_s = min(best_s, (time.perf_counter() - start) / num_rows)
            if best_s > 0.001:
                break  # Slow enough that a closer figure would change nothing.
        return best_s

    def _load(self, model: onnx.ModelProto, device: Device) -> Session:
        folder = self._graph.path.parent
        return Session(model.SerializeToString(), device, threads=self._threads, folder=folder)

    def _run_once(self, model: onnx.ModelProto) -> dict[str, Array]:
        zeros = {port.name: np.zeros(port.shape, port.dtype) for port in self._ports}
        return self._load(model, CPU).run(zeros, [value.name for value in model.graph.output])
