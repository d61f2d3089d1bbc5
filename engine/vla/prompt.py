"""A policy's declared prompt: what it reads, and the segments that one row's inputs make."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from ...adapters.bundle import manifest
from ...adapters.bundle.manifest import Input, Manifest, Part
from ...core.errors import InvalidInputError, PolicyError, TooLargeError, listed
from ...core.specs import BYTES, Array, Tensors, TensorSpec
from ..kv import Deferred, Embeddings, Segment, Segments, Text
from ..kv.weights import PROJECTIONS, Weights
from ..text.model import LanguageModel
from .codes import make_code

_STEP = "context_step"
_FLOAT32 = np.dtype(np.float32)
_KEYS = {
    "text": {"each_step"},
    "from": {"ends_with", "keep_first", "keep_last"},
    "image": {"each_step"},
    "state": {"each_step", "size", "projection", "bins", "numbers", "range", "separator"},
}
"""Each kind of segment, and what it takes besides `scale` and `bidirectional`."""

_Piece: TypeAlias = str | Segment | Deferred


@dataclass(frozen=True)
class _Field:
    """One `[[prompt]]` table, which is filled in anew for each row."""

    declared: manifest.Segment
    input: str | None
    fill: Callable[[Array], _Piece]
    """Makes the text or segment from one step's value of the input. It mustn't refer to the Prompt:
    that cycle would keep an unloaded model's weights and pool in memory.
    """


class Prompt:
    def __init__(self, declared: Manifest, model: LanguageModel, weights: Weights) -> None:
        """Raises PolicyError, naming the key, for a prompt that this model can't take."""
        self._model, self._weights, self._context = model, weights, declared.context
        self.inputs: dict[str, TensorSpec] = {}
        """What the adapters must give for one row."""
        self._fields = [self._field(s, f"prompt[{i}]") for i, s in enumerate(declared.prompt)]
        if not self.inputs:
            raise PolicyError("prompt: it must read an observation, by from, image or state")
        self._repeated = _repeated(declared)
        self._windowed = {field.input for field in self._fields[self._repeated] if field.input}

        inputs = dict(declared.inputs)
        if self._context is not None:
            # Past steps are kept as input history, so history rows and repeats work as usual.
            steps = self._context.max_steps
            for name in self._windowed:
                if (table := inputs.get(name, Input())).given("history", "stride", "start"):
                    raise PolicyError(f"inputs.{name}: [context] gives it its history")
                inputs[name] = replace(table, history=steps)
                self.inputs[name] = TensorSpec((steps, *self.inputs[name].shape), _FLOAT32)
            inputs[_STEP] = Input(parts=(Part(step=True),))
            self.inputs[_STEP] = TensorSpec((), np.dtype(np.int64))
        self.manifest = replace(declared, inputs=inputs)
        """With the inputs that the context needs."""

    def segments(self, inputs: Tensors) -> Segments:
        """For one row's inputs, which have no axis of rows."""
        fields, repeated = self._fields, self._repeated
        order = [(field, 0) for field in fields[: repeated.start]]
        order += [(field, age) for age in self._ages(inputs) for field in fields[repeated]]
        order += [(field, 0) for field in fields[repeated.stop :]]
        segments: list[Segment | Deferred] = []
        for bidirectional, run in itertools.groupby(order, lambda o: o[0].declared.bidirectional):
            made = [*self._made([*run], inputs)]
            if bidirectional and made:
                segments.append(self._embedded(made, bidirectional=True))
            else:
                segments += _joined(made)
        return Segments(*segments)

    def _ages(self, inputs: Tensors) -> range:
        """How many steps ago each step of the context was, oldest first."""
        if self._context is None:
            return range(0)
        step, most = int(inputs[_STEP]), self._context.max_steps
        if self._context.when_full == "error" and step >= most:
            raise TooLargeError(f"the policy's context holds {most} steps, and this is step {step}")
        oldest = step % most if self._context.when_full == "restart" else min(step, most - 1)
        return range(oldest, -1, -1)

    def _made(self, run: list[tuple[_Field, int]], inputs: Tensors) -> Iterator[Segment | Deferred]:
        for scale, alike in itertools.groupby(run, lambda o: o[0].declared.scale):
            pieces = [field.fill(self._value(field, age, inputs)) for field, age in alike]
            for made in filter(len, self._model.tokenized(pieces)):
                yield made if scale == 1 else self._embedded([made], scale=scale)

    def _value(self, field: _Field, age: int, inputs: Tensors) -> Array:
        if field.input is None:
            return np.empty(0)
        return (
            inputs[field.input][-1 - age] if field.input in self._windowed else inputs[field.input]
        )

    def _embedded(
        self, parts: Sequence[Segment | Deferred], *, scale: float = 1, bidirectional: bool = False
    ) -> Deferred:
        def rows(part: Segment | Deferred) -> Array:
            made = part.make() if isinstance(part, Deferred) else part
            if isinstance(made, Embeddings):
                return made.rows
            return self._model.core.decoder.embed(np.asarray(made.tokens))

        def make() -> Embeddings:
            joined = np.concatenate([*map(rows, parts)], dtype=np.float32)
            return Embeddings(joined * np.float32(scale), bidirectional)

        return Deferred(sum(map(len, parts)), make)

    def _field(self, segment: manifest.Segment, where: str) -> _Field:
        given = set(segment.given())
        if len(kinds := given & _KEYS.keys()) != 1:
            raise PolicyError(
                f"{where}: a segment has one of {listed(_KEYS)}; this has {listed(sorted(kinds))}"
            )
        (kind,) = kinds
        if stray := given - {kind, "scale", "bidirectional"} - _KEYS[kind]:
            raise PolicyError(f"{where}: {min(stray)} doesn't apply together with {kind}")
        if not np.isfinite(segment.scale):
            raise PolicyError(f"{where}.scale: expected a finite number")
        if segment.source is not None:
            name, spec, fill = segment.source, TensorSpec((), BYTES), self._instruction(segment)
        elif segment.image is not None:
            name, (spec, fill) = segment.image, self._image(where)
        elif segment.state is not None:
            name, (spec, fill) = segment.state, self._state(segment, where)
        else:
            return _Field(segment, None, lambda _: str(segment.text))
        if str(known := self.inputs.setdefault(name, spec)) != str(spec):
            raise PolicyError(
                f"{where}: {name!r} is {spec} here, but {known} in an earlier segment"
            )
        return _Field(segment, name, fill)

    def _instruction(self, segment: manifest.Segment) -> Callable[[Array], _Piece]:
        model = self._model

        def fill(value: Array) -> _Piece:
            model.check_size([data := value.item()])
            try:
                text = data.decode()
            except UnicodeDecodeError:
                raise InvalidInputError(f"observation {segment.source!r} isn't UTF-8") from None
            model.template.check_text(text)
            text = text.removesuffix(segment.ends_with) + segment.ends_with
            if not segment.given("keep_first", "keep_last"):
                return text
            tokens = model.tokenizer.encode(text)
            return Text(tokens[: segment.keep_first][-(segment.keep_last or 0) :])

        return fill

    def _image(self, where: str) -> tuple[TensorSpec, Callable[[Array], _Piece]]:
        if (tower := self._model.vision) is None:
            raise PolicyError(f"{where}: the model has no vision tower")
        reuse = self._model.reuse

        def fill(pixels: Array) -> Deferred:
            return Deferred(
                tower.shape.num_cells, lambda: Embeddings(tower.encode(pixels, reuse=reuse))
            )

        return TensorSpec((3, tower.shape.image_size, tower.shape.image_size), _FLOAT32), fill

    def _state(
        self, segment: manifest.Segment, where: str
    ) -> tuple[TensorSpec, Callable[[Array], _Piece]]:
        if segment.size is None:
            raise PolicyError(f"{where}: `size` is missing: how many values the state has")
        spec, shape = TensorSpec((segment.size,), _FLOAT32), self._model.core.decoder.architecture
        if segment.projection is None:
            code = make_code(segment, segment.size, self._model.tokenizer, shape.vocab_size, where)
            return spec, code.write
        if stray := segment.given("bins", "numbers", "range", "separator"):
            raise PolicyError(f"{where}: {stray[0]} doesn't apply together with projection")
        name, hidden = PROJECTIONS + segment.projection, shape.hidden_size
        wanted = {f"{name}.weight": (hidden, segment.size), f"{name}.bias": (hidden,)}
        self._weights.check(wanted)
        weight, bias = (self._weights[tensor].astype(np.float64) for tensor in wanted)
        return spec, lambda state: Embeddings(((weight * state).sum(axis=1) + bias)[None])


def _repeated(declared: Manifest) -> slice:
    """The segments that come once for each step of the context."""
    places = [index for index, segment in enumerate(declared.prompt) if segment.each_step]
    if (declared.context is None) == any(s.each_step and s.text is None for s in declared.prompt):
        raise PolicyError("[context] goes together with each_step = true on an image or a state")
    if not places:
        return slice(0, 0)
    if declared.context is None or places[-1] - places[0] != len(places) - 1:
        raise PolicyError("prompt: segments with each_step must follow one another, with [context]")
    if any(declared.prompt[place].bidirectional for place in places):
        raise PolicyError("prompt: past steps can be kept only under causal attention")
    return slice(places[0], places[-1] + 1)


def _joined(segments: list[Segment | Deferred]) -> Iterator[Segment | Deferred]:
    """Each segment costs a pass, so neighbours of one kind are made one."""
    for kind, run in itertools.groupby(segments, type):
        alike = [*run]
        if kind is Text:
            yield Text(np.concatenate([s.tokens for s in alike if isinstance(s, Text)]))
        elif kind is Embeddings:
            yield Embeddings(np.concatenate([s.rows for s in alike if isinstance(s, Embeddings)]))
        else:
            yield from alike
