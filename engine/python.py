"""A batched Python callable, such as a PyTorch or JAX model, as a forward pass."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..adapters.bundle.manifest import Manifest
from ..adapters.pipeline import Signature
from ..core.episodes import Banks, StateStore
from ..core.errors import BrokenReplyError, PolicyError, listed
from ..core.replies import non_finite_rows
from ..core.rows import concatenate, take
from ..core.specs import UNNAMED, Array, Tensors, TensorSpec, describe
from .device_lock import DEVICE_LOCK
from .forward import ACTION_NAMES, CHUNK_OUTPUT, Forward, Outputs, RemembersError, state_faults
from .probe import Probe, Verdict
from .probe_rows import same_row

log = logging.getLogger(__name__)

_REAL_ROWS = 4
"""How many of a request's rows a probe uses."""
_REMEMBERS = """\
{name} remembers between calls: {evidence}. Calls hold rows of any episodes, so all would share \
that memory. Have the server keep it: take the memory as an input, return its next value, and \
declare it in a bundle's policy.toml, as in
    inputs.hidden = {{ shape = [64], state = "next_hidden" }}
If a module keeps it in buffers, assign those from the inputs before each call and return them \
after it, as docs/policies.md does for a TorchScript LSTM. In place of a queue of actions, return \
the whole chunk as `action_chunk`; in place of past observations, declare `history`"""
_SAMPLES = (
    "It samples, and an episode's seed doesn't fix its noise. For that, it can take the noise as "
    "an input that a bundle fills from a `noise` part."
)


class PythonForward(Forward):
    """Calls `model(inputs)`: a dict of [rows, ...] arrays, or one array if that is what came.

    It returns an array of actions, or a dict of outputs by name. Nothing is assumed of it until it
    has been probed: at load if its inputs are declared, and otherwise on the first rows that come.
    """

    batched = reproducible = False
    max_inline_s = 0.0  # Its time can't be foreseen: JAX recompiles for each new batch size.

    def __init__(self, model: Callable[[Any], Any], manifest: Manifest) -> None:
        self._model, self._name = model, manifest.model
        self._manifest = manifest
        self._inputs: dict[str, TensorSpec] = {}
        self._state: dict[str, tuple[str, StateStore]] = {}
        for name, declared in manifest.inputs.items():
            if declared.shape is None:
                raise PolicyError(f"inputs.{name}: a Python model needs `shape`, that of one row")
            shape, dtype = tuple(declared.shape), np.dtype(declared.dtype or "float32")
            if declared.state is None:
                self._inputs[name] = TensorSpec(shape, dtype)
            else:
                self._state[name] = declared.state, StateStore(shape, dtype)
        self._state_outputs = [output for output, _ in self._state.values()]
        self._settled = False
        # Set while the probe has found only one row that the model accepts.
        self._only_row: Tensors | None = None
        self._refusal: str | None = None
        self.findings = {
            "probed": False,
            "state": {name: output for name, (output, _) in self._state.items()},
        }

    def find_signature(self) -> Signature:
        """Calls the model on zeros, and probes it. Raises PolicyError."""
        zeros = {
            name: np.zeros([1, *(size or 1 for size in spec.shape)], spec.dtype)
            for name, spec in self._inputs.items()
        }
        # Bank 1 is the spare of slot 0, which no episode has.
        zeros = self._with_state(zeros, Banks(np.array([0]), np.array([1]), capacity=2))
        try:
            answer = self._call(zeros)
            outputs = self._chunks(answer)
            self._probe(zeros, answer, [])
        except RemembersError as error:
            raise PolicyError(str(error)) from None
        except Exception as error:
            raise PolicyError(
                f"the model failed on zeros of the declared shapes: {error!r}"
            ) from error
        self.signature = Signature(
            self._inputs,
            {key: TensorSpec(values.shape[2:], values.dtype) for key, values in outputs.items()},
            chunk=next(iter(outputs.values())).shape[1],
            state_bytes=sum(store.episode_bytes for _, store in self._state.values()),
        )
        return self.signature

    def run(self, inputs: Tensors, banks: Banks | None) -> Outputs:
        if banks is not None:
            inputs = self._with_state(inputs, banks)
        if not self._settled:
            self._probe_request(inputs)
        if self.batched:
            outputs = self._call(inputs)
        else:
            outputs = concatenate([self._call(row) for row in _rows(inputs)])
        state = {output: outputs[output] for output in self._state_outputs}
        if banks is not None:
            for output, store in self._state.values():
                store.write(banks, state[output])
        return Outputs(self._chunks(outputs), state_faults(non_finite_rows(state)))

    def _with_state(self, inputs: Tensors, banks: Banks) -> Tensors:
        return {**inputs, **{name: store.read(banks) for name, (_, store) in self._state.items()}}

    def _call(self, inputs: Tensors) -> Tensors:
        """The outputs that are actions or state."""
        num_rows = len(next(iter(inputs.values())))
        # Copies, so that the model may work in place, and a failed batch can be run again.
        given = {name: values.copy() for name, values in inputs.items()}
        try:
            with DEVICE_LOCK.shared():  # It may use the GPU, through PyTorch or JAX.
                returned = self._model(given[UNNAMED] if given.keys() == {UNNAMED} else given)
        except SystemExit as request:  # It would end the server, and every other model with it.
            raise RuntimeError(f"the model called sys.exit({request.code!r})") from request
        if isinstance(returned, tuple):
            raise BrokenReplyError(
                "expected an array of actions or a dict of arrays, but the model gave a tuple. "
                "Return only its actions"
            )
        named = returned if isinstance(returned, Mapping) else {UNNAMED: returned}
        outputs = {str(name): _checked(values, num_rows) for name, values in named.items()}
        wanted = (*self._state_outputs, *self._action_names(outputs))
        return {name: _pick(outputs, name) for name in wanted}

    def _action_names(self, outputs: Tensors) -> list[str]:
        if declared := self._manifest.action.outputs:
            return declared
        named = [name for name in ACTION_NAMES if name in outputs]
        return named[:1] or [name for name in outputs if name not in self._state_outputs]

    def _chunks(self, outputs: Tensors) -> Tensors:
        names, declared = self._action_names(outputs), self._manifest.action.chunk
        chunked = names == [CHUNK_OUTPUT] if declared is None else declared
        actions = {name if len(names) > 1 else UNNAMED: outputs[name] for name in names}
        if not actions or (chunked and any(values.ndim < 2 for values in actions.values())):
            raise BrokenReplyError("the model gave no actions, or a chunk with no axis of frames")
        return actions if chunked else {key: values[:, None] for key, values in actions.items()}

    def _probe_request(self, inputs: Tensors) -> None:
        """If the model fails on the first row, this raises, and is left for another row."""
        if self._refusal is not None:
            raise RemembersError(self._refusal)
        rows = _rows(take(inputs, slice(_REAL_ROWS)))
        if (known := self._only_row) is not None:
            if all(same_row(row, known) for row in rows):
                return
            rows.insert(0, known)
        answer = self._call(rows[0])
        if known is None and non_finite_rows(answer) is not None:  # NaN can't be compared.
            raise BrokenReplyError("the model's output holds NaN or infinity")
        try:
            # A request's arrays are the client's again once it is answered.
            self._probe({key: values.copy() for key, values in rows[0].items()}, answer, rows[1:])
        except RemembersError as error:
            log.error("%s", error)
            raise
        if known is None and not self.batched:
            log.warning("%s is served row by row: %s", self._name, self.findings["batching"])
        if known is None and not self.reproducible:
            log.warning("%s: %s", self._name, _SAMPLES)

    def _probe(self, row: Tensors, answer: Tensors, others: list[Tensors]) -> None:
        try:
            verdict = Probe(self._call, self._model, row, answer).judge(others)
        except RemembersError as evidence:
            self._refusal = _REMEMBERS.format(name=self._name, evidence=evidence)
            raise RemembersError(self._refusal) from None
        self._settled, self._only_row = verdict.final, None if verdict.final else row
        self.batched, self.reproducible = verdict.refusal is None, not verdict.samples
        self.findings = {"state": self.findings["state"], **_findings(verdict)}


def _findings(verdict: Verdict) -> dict[str, Any]:
    agreement = "the probe's rows equal single calls bit for bit"
    if verdict.samples:
        agreement = "with its noise repeated, the probe's rows don't depend on each other"
    elif verdict.difference:
        agreement = (
            f"the probe's rows are within {verdict.difference:.1g} of single calls, "
            "as a share of the output's size"
        )
    return {
        "probed": True,
        "batched": verdict.refusal is None,
        "batching": verdict.refusal or agreement,
        "notes": [_SAMPLES] if verdict.samples else [],
    }


def _rows(inputs: Tensors) -> list[Tensors]:
    return [take(inputs, slice(row, row + 1)) for row in range(len(next(iter(inputs.values()))))]


def _checked(output: Any, num_rows: int) -> Array:
    values = np.array(np.asarray(output))  # A copy, since the model may reuse its buffer.
    if values.shape[:1] != (num_rows,) or values.dtype.kind not in "biuf":
        raise BrokenReplyError(
            f"expected numbers with a leading axis of {num_rows}, one entry a row, "
            f"but the model gave {describe(values.dtype, values.shape)}"
        )
    return values


def _pick(outputs: Tensors, name: str) -> Array:
    if name not in outputs:
        raise BrokenReplyError(f"expected an output {name!r}, but the model gave {listed(outputs)}")
    return outputs[name]
