"""A policy: episode state, adapters and a forward pass, behind the RuntimeModel contract."""

import contextlib
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ..adapters.observations.inputs import Gathered
from ..adapters.pipeline import Pipeline
from ..core.checks import all_finite, check_request, float32_faults, has_repeats, nan_faults
from ..core.episodes import Banks, EpisodeTable, RowsRefusedError
from ..core.errors import InvalidInputError, MotorpoolError
from ..core.ids import new_episode_ids
from ..core.model import Result, RuntimeModel, as_error, unwrap
from ..core.replies import non_finite_rows, with_broken_rows
from ..core.rows import Prediction, PredictRequest, RowFault, Timing, marked, merge, share, stitch
from ..core.specs import Array, ModelSpec, Tensors
from .forward import Forward, Outputs, RemembersError
from .runner import Runner

MAX_PASS_BYTES = 2**28
"""Of model inputs in one pass. A few small JPEGs can decode to far more than came on the wire."""


class Policy(RuntimeModel):
    fuses_predicts = True
    keeps_requests = False
    checks_values = True

    def __init__(self, forward: Forward, pipeline: Pipeline | None, spec: ModelSpec) -> None:
        """With no pipeline, observations go to the model unchanged, and its outputs are actions."""
        self.spec = spec
        self.wants_history = pipeline is not None and pipeline.wants_history
        self.tolerance, self._forward = forward.tolerance, forward
        self._pipeline, self._findings = pipeline, forward.findings
        self._runner = Runner(max_inline_s=forward.max_inline_s)
        self._max_pass_rows = max(1, MAX_PASS_BYTES // (pipeline.row_bytes if pipeline else 1))
        self._episodes = None
        if spec.stateful:
            furthest = spec.horizon if spec.recurrent else spec.chunk or 1
            self._episodes = EpisodeTable(
                max_advance=furthest,
                history_rows=spec.history_rows if self.wants_history else 0,
                on_free=forward.forget,
            )

    @property
    def num_episodes(self) -> int:
        """How many episodes it holds state for."""
        return 0 if self._episodes is None else len(self._episodes)

    async def predict(self, request: PredictRequest) -> Prediction:
        (result,) = await self.predict_group([request])
        return unwrap(result)

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        num_rows = sum([request.steps.size for request in requests])
        inline = num_rows <= self._runner.inline_rows and self._may_inline(requests)
        return await self._runner.run(lambda: self.answer(requests), num_rows, inline=inline)

    async def reset_adapter(self, episodes: Array) -> None:
        if (table := self._episodes) is not None:
            self._runner.soon(lambda: table.drop(episodes))

    async def release_adapter(self, timeout_s: float) -> None:
        if self._episodes is not None:
            self._runner.soon(self._episodes.clear)

    def answer(self, requests: Sequence[PredictRequest]) -> list[Result]:
        """`predict_group`, in this thread. Not for use while the policy is serving."""
        results: dict[int, Result] = {}
        alike: dict[Hashable, dict[int, PredictRequest]] = {}
        for index, request in enumerate(requests):
            try:
                request = check_request(request, self.spec)
            except InvalidInputError as error:
                results[index] = error
                continue
            if self._pipeline is None:
                bare = PredictRequest(request.episodes, request.steps, request.observations)
                alike.setdefault(_layout(request.observations), {})[index] = bare
            else:
                alike.setdefault(None, {})[index] = self._pipeline.complete(request)
        for group in alike.values():
            results.update(zip(group, self._answer_together([*group.values()]), strict=True))
        if (found := self._forward.findings) is not self._findings:
            self._findings, findings = found, {**self.spec.findings, **found}
            reproducible = self._forward.reproducible
            self.spec = replace(self.spec, reproducible=reproducible, findings=findings)
        return [results[index] for index in range(len(requests))]

    def warm_up(self, batch_sizes: Sequence[int]) -> None:
        """Runs throwaway episodes, so that the first client doesn't pay for lazy set-up."""
        if self.spec.observations is None:
            return
        rng = np.random.default_rng(0)
        for num_rows in batch_sizes:
            observations = {
                key: rng.random([num_rows, *(size or 1024 for size in spec.shape)]).astype(
                    spec.dtype
                )
                for key, spec in self.spec.observations.items()
                if not spec.optional
            }
            steps = np.zeros(num_rows, np.int64)
            request = PredictRequest(new_episode_ids(num_rows), steps, observations)
            self.answer([request])
            self.forget(request.episodes)

    def forget(self, episodes: Array) -> None:
        """`reset_adapter`, in this thread. Not for use while the policy is serving."""
        if self._episodes is not None:
            self._episodes.drop(episodes)

    def _may_inline(self, requests: Sequence[PredictRequest]) -> bool:
        """Earlier passes say nothing of what a large image will take, as any size may come."""
        pipeline = self._pipeline
        return not (pipeline and pipeline.has_cameras) or all(
            map(pipeline.has_small_images, requests)
        )

    def _answer_together(self, requests: list[PredictRequest]) -> Sequence[Result]:
        batch = merge(requests)
        if len(requests) > 1 and self._episodes is not None and has_repeats(batch.episodes):
            # An episode's steps, or a step and its repeat, must follow one another.
            half = len(requests) // 2
            return [
                *self._answer_together(requests[:half]),
                *self._answer_together(requests[half:]),
            ]
        try:
            prediction = self._isolating_faults(batch)
        except MotorpoolError as error:
            return [error] * len(requests)
        if len(requests) == 1:
            return [prediction]
        starts = accumulate(map(len, requests), initial=0)
        return [share(prediction, start, stop) for start, stop in pairwise(starts)]

    def _isolating_faults(self, batch: PredictRequest) -> Prediction:
        """Runs a batch so that only the rows which cause a failure share in it."""
        faults: Sequence[RowFault] = []
        try:
            if len(batch) <= self._max_pass_rows:
                return self._step(batch)
        except RowsRefusedError as refused:
            faults = refused.faults
        except RemembersError:
            raise
        except Exception as error:
            if len(batch) == 1:
                return Prediction({}, [RowFault(0, as_error(error))])
        first_half = np.arange(len(batch)) < len(batch) // 2
        shares = [~marked(len(batch), faults)] if faults else [first_half, ~first_half]
        parts = [(rows, self._isolating_faults(batch.take(rows))) for rows in shares if rows.any()]
        return stitch(parts, faults)

    def _step(self, batch: PredictRequest) -> Prediction:
        """One pass. State is committed only for the rows whose outputs are sound."""
        finite = all_finite(batch)
        if not finite and (faults := nan_faults(batch)):
            raise RowsRefusedError(faults)
        if self._pipeline is None and (faults := float32_faults(batch.observations)):
            raise RowsRefusedError(faults)
        if self._episodes is None:
            return self._pass(batch, None, finite=finite)
        banks = self._episodes.admit(batch)
        try:
            prediction = self._pass(batch, banks, finite=finite)
        except BaseException:
            self._episodes.settle(batch, banks, failed=np.ones(len(batch), bool))
            raise
        failed = marked(len(batch), prediction.faults) if prediction.faults else None
        self._episodes.settle(batch, banks, failed)
        return prediction

    def _pass(self, batch: PredictRequest, banks: Banks | None, *, finite: bool) -> Prediction:
        start = self._clock()
        gathered = self._pipeline and self._pipeline.gather(batch, banks)
        if self._pipeline and gathered and self._pipeline.has_cameras:
            with self._letting_others_adapt():
                self._pipeline.prepare_images(gathered)
        inputs = batch.observations
        if self._pipeline and gathered:
            inputs = self._pipeline.inputs(gathered, finite=finite)

        forward_start = self._clock()
        actions, faults, usage = self._infer(inputs, banks, gathered)
        forward_s = self._clock() - forward_start

        # Checked before the adapters, since clipping or an argmax would hide it.
        if (broken := non_finite_rows(actions)) is not None:
            actions = {key: np.nan_to_num(v, posinf=0, neginf=0) for key, v in actions.items()}
        overflowed = None
        if self._pipeline and gathered:
            outputs, actions = actions, self._pipeline.actions(actions, gathered)
            overflowed = None if actions is outputs else non_finite_rows(actions)
        adapt_s = self._clock() - start - forward_s

        batch_rows = len(batch) if self._forward.batched else 1
        timing = Timing(0.0, adapt_s, forward_s, batch_rows)
        prediction = Prediction(actions, faults, timing, usage)
        for rows, what in ((broken, "model's output"), (overflowed, "action")):
            if rows is not None:
                prediction = with_broken_rows(prediction, rows, f"the {what} holds NaN or infinity")
        return prediction

    def _infer(self, inputs: Tensors, banks: Banks | None, batch: Gathered | None) -> Outputs:
        return self._forward.run(inputs, banks)

    def _clock(self) -> float:
        return time.perf_counter()

    def _letting_others_adapt(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds work that needs no episode's state, for a policy whose calls overlap."""
        return contextlib.nullcontext()


def _layout(observations: Tensors) -> Hashable:
    return frozenset((key, values.dtype, values.shape[1:]) for key, values in observations.items())
