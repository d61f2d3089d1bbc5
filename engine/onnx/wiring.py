"""For a policy in several ONNX files: what feeds each input, and what each port is called.

A port's full name is FILE/PORT, without the file's suffix. It goes by PORT alone where that is
unambiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx
from msgspec.structs import replace

from ...adapters.bundle.manifest import Input, Manifest
from ...core.errors import PolicyError, listed, nearest
from .conventions import find_roles, find_state
from .flow import Flow
from .graph import dims, real_inputs
from .trainers import find_trainer


@dataclass(frozen=True)
class End:
    """An input or an output of one of the files."""

    file: int
    name: str
    is_output: bool
    full_name: str = field(compare=False)
    type: onnx.TypeProto = field(compare=False)

    @property
    def shape(self) -> list[int | None] | None:
        """None for a size, or a whole shape, that the file leaves open."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        sizes = dims(onnx.ValueInfoProto(type=self.type))
        return [size if isinstance(size, int) else None for size in sizes]

    @property
    def element(self) -> str:
        return onnx.TensorProto.DataType.Name(self.type.tensor_type.elem_type).lower()

    @property
    def kind(self) -> tuple[str, tuple[int, ...]]:
        """Equal for two ports that take the same value for one row."""
        return self.element, tuple(size or 1 for size in self.shape or ())

    def __str__(self) -> str:
        sizes = ", ".join(str(size or "any") for size in self.shape or ())
        return f"{self.full_name!r} {self.element}[{sizes}]"


class Wiring:
    def __init__(self, models: Sequence[onnx.ModelProto], manifest: Manifest) -> None:
        """Raises PolicyError where neither names nor the manifest settle it."""
        self._manifest, self._last = manifest, len(models) - 1
        self.inputs: list[End] = []
        self.outputs: list[End] = []
        self._state: dict[End, End] = {}
        for file, (model, path) in enumerate(zip(models, manifest.models, strict=True)):
            self._add(file, model, path.removesuffix(".onnx"))

        self.links = self._declared_links()
        """For each input that earlier files feed, what is concatenated to make it."""
        for end in self.inputs:
            if end not in self.links and (source := self._namesake(end)):
                self.links[end] = [source]
        self._check_all_used()
        free = [end for end in self.inputs if end in self.links.get(end, [end])]
        self.names = {end: self._input_name(end, free) for end in free}
        """The name of each port of the joined graph. Inputs that share one are the same input."""
        taken = {*self.names.values()}
        self.names |= {e: self._output_name(e, taken) for e in self.outputs if self._shows(e)}
        for name, declared in manifest.inputs.items():
            if declared.state is not None:
                _find(declared.state, self.outputs, f"inputs.{name}.state")

    def manifest(self) -> Manifest:
        """The bundle's, for the joined graph: with state declared, since names may have changed."""
        inputs = dict(self._manifest.inputs)
        for end, output in self._state.items():
            name = self.names.get(end)
            if name is None or (name, self.names[output]) == (end.name, output.name):
                continue
            if not (declared := inputs.get(name, Input())).given("parts", "state"):
                inputs[name] = replace(declared, state=self.names[output])
        return replace(self._manifest, inputs=inputs)

    def _add(self, file: int, model: onnx.ModelProto, stem: str) -> None:
        graph = model.graph
        inputs, outputs = (
            {v.name: End(file, v.name, is_output, f"{stem}/{v.name}", v.type) for v in values}
            for is_output, values in ((False, real_inputs(graph)), (True, graph.output))
        )
        self.inputs += inputs.values()
        self.outputs += outputs.values()
        flow, alone = Flow(model), Manifest(model=stem)
        if file == self._last and not self._named_outputs():
            # The last file's action must be identifiable from it alone. Some conventions go by
            # input names, which in the joined graph may be another file's.
            find_roles(flow, find_trainer(flow), replace(alone, action=self._manifest.action))
        state = find_state(flow, alone)
        self._state |= {inputs[name]: outputs[output] for name, output in state.items()}

    def _declared_links(self) -> dict[End, list[End]]:
        links: dict[End, list[End]] = {}
        for key, value in self._manifest.links.items():
            end = _find(key, [end for end in self.inputs if end.file], "links")
            known = [e for e in [*self.inputs, *self.outputs] if e.file < end.file or e == end]
            names = [value] if isinstance(value, str) else value
            links[end] = [_find(name, known, f"links.{key}") for name in names]
        return links

    def _namesake(self, end: End) -> End | None:
        """The output of an earlier file that feeds this input for having its name."""
        alike = [e for e in self.outputs if e.file < end.file and e.name == end.name]
        if not alike or end.full_name in self._manifest.inputs:
            return None
        if len(alike) > 1 or end in self._state or end.name in self._manifest.inputs:
            raise PolicyError(
                f"the input {end} has the name of the output {alike[-1]}, but may be meant for "
                f'something else. To feed it so, add\n[links]\n"{end.full_name}" = '
                f'"{alike[-1].full_name}"\nand declare nothing for it. Otherwise declare it under '
                f'[inputs."{end.full_name}"]'
            )
        return alike[0]

    def _check_all_used(self) -> None:
        used = {end.file for sources in self.links.values() for end in sources if end.is_output}
        for file in sorted({*range(self._last)} - used):
            outputs = [end for end in self.outputs if end.file == file]
            inputs = [end for end in self.inputs if end.file > file and end not in self.links]
            raise PolicyError(
                f"nothing reads what {self._manifest.models[file]} gives "
                f"({', '.join(map(str, outputs))}). The files after it take "
                f"{', '.join(map(str, inputs)) or 'nothing more'}. List the files in the order "
                'that they run, and say which output feeds which input:\n[links]\n"FILE/INPUT" = '
                '"FILE/OUTPUT"    # or a list of several, which are concatenated'
            )

    def _input_name(self, end: End, free: list[End]) -> str:
        alike, declared = [e for e in free if e.name == end.name], self._manifest.inputs
        is_shared = not any(
            e.kind != end.kind or e in self._state or e in self.links for e in alike
        )
        if any(e.full_name in declared for e in alike):
            return end.full_name
        if len(alike) == 1:
            return end.name
        if end.name in declared and (declared[end.name].state or not is_shared):
            raise PolicyError(
                f"inputs.{end.name}: several files have such an input, and each needs its own. "
                f"Declare them as {listed(e.full_name for e in alike)}"
            )
        return end.name if is_shared else end.full_name

    def _output_name(self, end: End, taken: set[str]) -> str:
        """An earlier file's output gets its full name, so that it isn't mistaken for the action."""
        named = self._named_outputs()
        is_own = end.name in named and sum(e.name == end.name for e in self.outputs) == 1
        is_free = end.name not in taken and end.full_name not in named
        return end.name if (is_own or end.file == self._last) and is_free else end.full_name

    def _shows(self, end: End) -> bool:
        """Whether the joined graph has this output. An earlier file's is kept only if it is named,
        or may be state.
        """
        if end.file == self._last or end in self._state.values():
            return True
        if not self._named_outputs().isdisjoint([end.name, end.full_name]):
            return True
        is_read = any(end in sources for sources in self.links.values())
        kinds = [e.kind for e in self.inputs if e.file == end.file]
        return not is_read and len(kinds) > 1 and end.kind in kinds

    def _named_outputs(self) -> set[str]:
        state = (declared.state for declared in self._manifest.inputs.values())
        return {*self._manifest.action.outputs, *filter(None, state)}


def _find(name: str, ends: Sequence[End], where: str) -> End:
    found = [end for end in ends if name in (end.name, end.full_name)]
    if not found:
        known = nearest(name, [end.full_name for end in ends])
        raise PolicyError(f"{where}: {name!r} is no port that can be used there: {known}")
    if len({end.full_name for end in found}) > 1:
        raise PolicyError(
            f"{where}: {name!r} may be any of {listed(end.full_name for end in found)}. Say which"
        )
    return found[-1]  # A file may pass an input on as an output of the same name.
