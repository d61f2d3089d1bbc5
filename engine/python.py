"""A batched Python callable, such as a PyTorch or JAX model, as a forward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..adapters.manifest import Manifest
from ..adapters.plan import Signature
from ..core.episodes import Cells, CellStore
from ..core.errors import BrokenReplyError, PolicyError, listed
from ..core.replies import non_finite_rows
from ..core.specs import UNNAMED, Array, Tensors, TensorSpec, describe
from .device_lock import DEVICE_LOCK
from .forward import ACTION_NAMES, CHUNK_OUTPUT, Forward, Outputs, state_faults


class PythonForward(Forward):
    """Calls `model(inputs)`: a dict of [rows, ...] arrays, or one array if that is what came.

    It returns an array of actions, or a dict of outputs by name.
    """

    batched = True
    max_inline_s = 0.0  # Its time can't be foreseen: JAX recompiles for each new batch size.
    reproducible = True

    def __init__(self, model: Callable[[Any], Any], manifest: Manifest) -> None:
        self._model = model
        self._manifest = manifest
        self._inputs: dict[str, TensorSpec] = {}
        self._state: dict[str, tuple[str, CellStore]] = {}
        for name, declared in manifest.inputs.items():
            if declared.shape is None:
                raise PolicyError(f"inputs.{name}: a Python model needs `shape`, that of one row")
            shape, dtype = tuple(declared.shape), np.dtype(declared.dtype or "float32")
            if declared.state is None:
                self._inputs[name] = TensorSpec(shape, dtype)
            else:
                self._state[name] = declared.state, CellStore(shape, dtype)
        self.findings = {
            "batched": True,
            "state": {name: output for name, (output, _) in self._state.items()},
        }

    def find_signature(self) -> Signature:
        """Calls the model once, on zeros."""
        zeros = {
            name: np.zeros([1, *(size or 1 for size in spec.shape)], spec.dtype)
            for name, spec in self._inputs.items()
        }
        try:
            # Cell 1 is the spare of slot 0, which no episode has.
            outputs = self.run(zeros, Cells(np.array([0]), np.array([1]), capacity=2)).chunks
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

    def run(self, inputs: Tensors, cells: Cells | None) -> Outputs:
        num_rows = len(next(iter(inputs.values())))
        # Copies, so that the model may work in place, and a failed batch can be run again.
        given = {name: values.copy() for name, values in inputs.items()}
        if cells is not None:
            given |= {name: store.read(cells) for name, (_, store) in self._state.items()}
        try:
            with DEVICE_LOCK.shared():  # It may use the GPU, through PyTorch or JAX.
                returned = self._model(given[UNNAMED] if given.keys() == {UNNAMED} else given)
        except SystemExit as request:  # It would end the server, and every other model with it.
            raise RuntimeError(f"the model called sys.exit({request.code!r})") from request
        named = returned if isinstance(returned, Mapping) else {UNNAMED: returned}
        outputs = {str(name): _checked(values, num_rows) for name, values in named.items()}

        state = {output: _pick(outputs, output) for output, _ in self._state.values()}
        if cells is not None:
            for output, store in self._state.values():
                store.write(cells, state[output])
        return Outputs(self._actions(outputs, state), state_faults(non_finite_rows(state)))

    def _actions(self, outputs: Tensors, state: Tensors) -> Tensors:
        declared = self._manifest.action
        named = [declared.output] if declared.output else [n for n in ACTION_NAMES if n in outputs]
        names = named[:1] or [name for name in outputs if name not in state]
        chunked = names == [CHUNK_OUTPUT] if declared.chunk is None else declared.chunk
        actions = {name if len(names) > 1 else UNNAMED: _pick(outputs, name) for name in names}
        if not actions or (chunked and any(values.ndim < 2 for values in actions.values())):
            raise BrokenReplyError("the model gave no actions, or a chunk with no axis of frames")
        return actions if chunked else {key: values[:, None] for key, values in actions.items()}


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
