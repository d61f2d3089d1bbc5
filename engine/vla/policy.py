"""A policy on the KV core. The server doesn't merge its requests: the core batches them."""

from collections.abc import AsyncGenerator, Callable, Sequence

from ...adapters.observations.inputs import Gathered
from ...adapters.pipeline import Pipeline
from ...core.episodes import Banks
from ...core.specs import ModelSpec, Tensors
from ...core.text import Message, OptionScores, Piece, Sampling, TextModel
from ..forward import Outputs
from ..kv.decoder import MAX_ROWS
from ..overlapping import OverlappingPolicy
from ..text.model import LanguageModel
from .forward import KvForward


class KvPolicy(OverlappingPolicy):
    """Its calls overlap in the forward pass too."""

    fuses_predicts = False
    max_in_flight = MAX_ROWS

    def __init__(
        self, forward: KvForward, pipeline: Pipeline, spec: ModelSpec, model: LanguageModel
    ) -> None:
        super().__init__(forward, pipeline, spec)
        self.model, self._run_rows, self._preview = model, forward.run, pipeline.preview

    def _infer(self, inputs: Tensors, banks: Banks | None, batch: Gathered | None) -> Outputs:
        assert batch is not None
        with self._letting_others_adapt():
            return self._run_rows(inputs, banks, lambda row, some: self._preview(some, batch, row))


class TokenPolicy(KvPolicy, TextModel):
    """Its model has logits, so it answers text requests too, from the same pool."""

    def observe_tokenizer(self, on_hit: Callable[[], None], on_miss: Callable[[], None]) -> None:
        self.model.observe_tokenizer(on_hit, on_miss)

    def generate(self, messages: Sequence[Message], sampling: Sampling) -> AsyncGenerator[Piece]:
        return self.model.generate(messages, sampling)

    async def score(
        self, messages: Sequence[Message], options: Sequence[str], *, conditional: bool
    ) -> OptionScores:
        return await self.model.score(messages, options, conditional=conditional)
