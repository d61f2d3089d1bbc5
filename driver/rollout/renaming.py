"""Shows an env's observations to a policy under other keys, and with a fixed instruction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import InvalidInputError, nearest
from ...core.model import Result, RuntimeModel
from ...core.nesting import renamed
from ...core.rows import Prediction, PredictRequest
from ...core.specs import BYTES, Array, Spaces, TensorSpec

_PROMPT = "prompt"


class Renaming:
    def __init__(self, names: Mapping[str, str], prompt: str | None) -> None:
        """`names` has the policy's key for each of the env's that differs, "prompt" included."""
        self.names, self.prompt = names, prompt

    def spaces(self, spaces: Spaces) -> Spaces:
        specs = dict(spaces.observations or {})
        if self.prompt is not None:
            specs[_PROMPT] = TensorSpec((), BYTES)
        if unknown := self.names.keys() - specs.keys():
            key = min(unknown)
            raise InvalidInputError(f"--rename: the env has no key {key!r}: {nearest(key, specs)}")
        return replace(spaces, observations=spaces.observations and renamed(specs, self.names))

    def request(self, request: PredictRequest) -> PredictRequest:
        observations, history = dict(request.observations), request.history
        if self.prompt is not None:
            observations[_PROMPT] = np.full(
                len(request), self.prompt.encode(errors="replace"), BYTES
            )
        if history is not None:
            history = replace(history, observations=renamed(history.observations, self.names))
        return replace(request, observations=renamed(observations, self.names), history=history)

    def wrap(self, model: RuntimeModel) -> RuntimeModel:
        """Presents a model that was opened with `spaces` under the env's keys."""
        return _Renamed(model, self) if self.names or self.prompt is not None else model


class _Renamed(RuntimeModel):
    def __init__(self, model: RuntimeModel, renaming: Renaming) -> None:
        self._model, self._rename, self.spec = model, renaming.request, model.spec
        self.fuses_predicts, self.wants_history = model.fuses_predicts, model.wants_history
        if (read := model.spec.observations) is None:
            return
        if unread := set(renaming.names.values()) - read.keys():
            key = min(unread)
            raise InvalidInputError(f"--rename: the policy reads no {key!r}: {nearest(key, read)}")
        read = renamed(read, {theirs: ours for ours, theirs in renaming.names.items()})
        if renaming.prompt is not None and read.pop(_PROMPT, None) is None:
            raise InvalidInputError(
                "the policy reads no 'prompt': name its key, as in --rename prompt=task"
            )
        self.spec = replace(model.spec, observations=read)

    async def predict(self, request: PredictRequest) -> Prediction:
        return await self._model.predict(self._rename(request))

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        return await self._model.predict_group([*map(self._rename, requests)])

    async def reset_adapter(self, episodes: Array) -> None:
        await self._model.reset_adapter(episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        await self._model.release_adapter(timeout_s)
