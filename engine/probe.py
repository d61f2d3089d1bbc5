"""Finds out, by calling it, whether a Python model remembers, samples, or mixes its rows."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..core.errors import BrokenReplyError
from ..core.host.factories import explain
from ..core.replies import non_finite_rows
from ..core.rows import concatenate, take
from ..core.specs import Array, Tensors
from .forward import RemembersError
from .generators import Generators
from .patterns import has_pattern
from .probe_rows import candidates, same_row

_T = TypeVar("_T")

_BUDGET_S = 0.25
"""The time for each stage of the probe. Past it, a stage makes only its essential calls."""
_REPEAT_TOLERANCE = 1e-5
"""As a share of the output's size. A GPU's sums, or a JIT's second compilation, round otherwise."""
_BATCH_TOLERANCE, _HALF_BATCH_TOLERANCE = 1e-3, 3e-2
"""Another batch size means other kernels, which may work in TF32, or in half precision."""
_PASSES = 5
_LONGEST_QUEUE = 256
_MIN_REPEATS = 256
_CROWD_ROWS, _CROWD_BYTES = 4096, 16 << 20


@dataclass(frozen=True)
class Verdict:
    samples: bool
    refusal: str | None
    """Why it isn't batched."""
    difference: float = 0.0
    """How far batched rows are from single calls, as a share of the output's size."""
    final: bool = True
    """False if the model accepted only one distinct row, so it is probed again on the next."""


class Probe:
    def __init__(
        self, call: Callable[[Tensors], Tensors], model: object, row: Tensors, answer: Tensors
    ) -> None:
        """`call` runs `model`, from [rows, ...] inputs to [rows, ...] outputs. It has just given
        this answer to this row, so whatever its first call sets up is in place.
        """
        self._run, self._generators = call, Generators(model)
        self._rows, self._answers = [row], [answer]
        self._num_calls = self._num_draws = 0

    def judge(self, others: Sequence[Tensors]) -> Verdict:
        """`others` are more real rows, if there are any.

        Raises RemembersError, or whatever the model raises for a row that it has answered before.
        """
        first = self._rows[0]
        self._collect(others)
        if self._num_draws or len(self._rows) == 1:
            again = self._call(first)
            if self._num_draws:  # The first answer was drawn before the generators were saved.
                self._answers[0] = again
        varying = self._find_varying_row()
        if varying is not None:
            self._check_is_noise(*varying)
        # A model that samples draws at every call. A rarer draw was another thread's.
        samples = varying is not None or self._num_draws > self._num_calls / 2
        if len(self._rows) == 1:
            return Verdict(samples, "it has taken only one row so far", final=False)
        try:
            batch = [*self._rows, first]
            together = self._call_batch(batch)
            if varying is not None:
                return Verdict(True, "its noise can't be repeated, so no two calls compare")
            return self._compare(batch, together, samples=samples)
        except RemembersError:
            raise
        except Exception as error:
            return Verdict(samples, f"it fails on several rows: {explain(error)}")

    def _call(self, inputs: Tensors) -> Tensors:
        """Every call draws the same noise, if that comes from a generator that was found."""
        self._generators.rewind()  # Another thread may have drawn since the last call.
        try:
            with np.errstate(all="ignore"):  # Warnings about made-up rows would only mislead.
                outputs = self._run(inputs)
        finally:
            drawn = self._generators.rewind()
        self._num_calls += 1
        self._num_draws += drawn
        return outputs

    def _collect(self, others: Sequence[Tensors]) -> None:
        """Gathers distinct rows that the model takes, and its answer to each alone."""
        deadline = time.monotonic() + _BUDGET_S
        for forms in candidates(self._rows[0], others):
            for row in forms:
                with contextlib.suppress(Exception):  # A made-up row may be out of its range.
                    if not any(same_row(row, known) for known in self._rows):
                        self._answers.append(self._call(row))
                        self._rows.append(row)
                        break
            # Answers that are all the same, as an argmax's may be, would show nothing.
            if time.monotonic() > deadline and _gap(self._answers[-1], self._answers[0]):
                return

    def _find_varying_row(self) -> tuple[int, int] | None:
        """A row that gets another answer when it comes again, and the row that then preceded it."""
        count, rng = len(self._rows), np.random.default_rng(0)
        order = [0, *itertools.chain(*(rng.permutation(count).tolist() for _ in range(_PASSES)))]
        for before, index in _in_budget(itertools.pairwise([count - 1, *order]), at_least=1):
            if _gap(self._call(self._rows[index]), self._answers[index]) > _REPEAT_TOLERANCE:
                return index, before
        return None

    def _check_is_noise(self, index: int, before: int) -> None:
        """Asks for one row many times, after a cycle of others. Raises RemembersError."""
        rows, count = self._rows, len(self._rows)
        row = rows[index]
        preludes = [[rows[i % count]] for i in (index - 1, before, index + 1, index + count // 2)]
        cycle = [steps for prelude in preludes for steps in (prelude, [])]
        answers: list[Tensors] = []
        for _ in _in_budget(range(8), at_least=4, budget_s=2):
            for prelude in cycle:
                for other in prelude:
                    self._call(other)
                answers.append(self._call(row))

        changes = any(_gap(answer, answers[0]) > _REPEAT_TOLERANCE for answer in answers)
        flat = [np.concatenate([v.ravel() for v in answer.values()]) for answer in answers]
        if changes and (
            len({len(values) for values in flat}) > 1
            or has_pattern(
                np.nan_to_num(np.array(flat, np.float64), posinf=0, neginf=0), period=len(cycle)
            )
        ):
            raise RemembersError("its answer to an observation depends on the calls before")
        # A discrete action hides most of a pattern, so it gets a second test.
        is_choice = not changes or len({values.tobytes() for values in flat}) < len(flat)
        if is_choice and not self._comes_back(row):
            raise RemembersError("its answer to an observation changed, and then stayed so")

    def _comes_back(self, row: Tensors) -> bool:
        """Whether repeating one row brings back an earlier answer. Noise does, and memory
        converges.
        """
        seen = [self._call(row)]
        for _ in _in_budget(range(2000), at_least=_MIN_REPEATS, budget_s=1):
            if _gap(answer := self._call(row), seen[-1]) > _REPEAT_TOLERANCE:
                if any(_gap(answer, earlier) <= _REPEAT_TOLERANCE for earlier in seen):
                    return True
                seen.append(answer)
        return len(seen) > _MIN_REPEATS / 2  # So many answers that none came twice.

    def _call_batch(self, batch: Sequence[Tensors]) -> Tensors:
        inputs = concatenate(batch)
        try:
            return self._call(inputs)
        except BrokenReplyError:
            # A model that queues actions answers with the old batch size until its queue is empty.
            for _ in _in_budget(range(_LONGEST_QUEUE)):
                with contextlib.suppress(BrokenReplyError):
                    self._call(inputs)
                    raise RemembersError("it answers from a queue that one call fills") from None
            raise

    def _compare(self, batch: Sequence[Tensors], together: Tensors, *, samples: bool) -> Verdict:
        mixing = Verdict(samples, "a row's action depends on the other rows of its call")
        difference = 0.0
        if not samples:  # Alone, a row would draw other noise.
            difference = _gap(together, concatenate([*self._answers, self._answers[0]]))
            half = all(map(_is_half_precision, together.values()))
            tolerance = _HALF_BATCH_TOLERANCE if half else _BATCH_TOLERANCE
            if difference > tolerance or self._gap_in_crowds(batch, together) > tolerance:
                return mixing
            if not difference:
                return Verdict(False, None)
        # Rounding depends on a batch's size, but not on what its other rows hold.
        for index in _in_budget(range(1, len(batch)), at_least=1):
            among_copies = self._call(concatenate([batch[index]] * len(batch)))
            if _gap(_row(among_copies, index), _row(together, index)) > _REPEAT_TOLERANCE:
                return mixing
        return Verdict(samples, None, difference)

    def _gap_in_crowds(self, batch: Sequence[Tensors], together: Tensors) -> float:
        """Some models mix rows only in a large batch, as by clipping its norm."""
        crowd, gap = concatenate(batch), 0.0
        size = sum(values.nbytes for values in crowd.values())
        most = min(_CROWD_ROWS // len(batch), _CROWD_BYTES // max(size, 1))
        # Doubling keeps the last call near the budget. A model may refuse so many rows.
        with contextlib.suppress(Exception):
            for _ in _in_budget(range(most.bit_length() - 1)):
                crowd = concatenate([crowd, crowd])
                gap = max(gap, _gap(take(self._call(crowd), slice(len(batch))), together))
        return gap


def _in_budget(
    items: Iterable[_T], *, at_least: int = 0, budget_s: float = _BUDGET_S
) -> Iterator[_T]:
    deadline = time.monotonic() + budget_s
    for number, item in enumerate(items):
        if number >= at_least and time.monotonic() > deadline:
            return
        yield item


def _row(outputs: Tensors, index: int) -> Tensors:
    return take(outputs, slice(index, index + 1))


def _gap(got: Tensors, expected: Tensors) -> float:
    """The largest difference, as a share of its output's size. Whole numbers must be equal."""
    if {k: v.shape for k, v in got.items()} != {k: v.shape for k, v in expected.items()}:
        return np.inf
    largest = 0.0
    for key, values in expected.items():
        if np.array_equal(got[key], values, equal_nan=True):
            continue
        both = np.array([got[key], values], np.float64)
        # A made-up row may be outside the model's range, and so give NaN or infinity both times.
        both[:, np.isnan(both).all(axis=0) | (np.isinf(both[0]) & (both[0] == both[1]))] = 0
        if values.dtype.kind != "f" or non_finite_rows({key: both}) is not None:
            return np.inf
        largest = max(largest, float(np.abs(both[0] - both[1]).max() / np.abs(both).max()))
    return largest


def _is_half_precision(values: Array) -> bool:
    """Whether they were widened from float16 or bfloat16, which leaves the last 13 bits zero."""
    return not (values.astype(np.float32).view(np.uint32) & 0x1FFF).any()
