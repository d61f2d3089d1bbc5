"""Is B better than A? Pairs the two runs' episodes by seed, to cancel the luck of the starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...core.errors import InvalidInputError
from ...core.specs import Array
from .folder import Run, read_run
from .intervals import Interval, mean_interval, paired_rate_interval
from .scores import Scores


@dataclass(frozen=True)
class Difference:
    """B minus A, over the paired episodes."""

    pairs: int
    a: float
    b: float
    interval: Interval | None
    verdict: Literal["better", "worse", "no clear difference", "no difference"]
    """The first two say how B stands to A. "no difference" is where every pair is equal."""


@dataclass(frozen=True)
class Differences:
    pairs: int
    returns: Difference | None
    """Over the pairs that no error cut short: with negative rewards, a crash would score best."""
    success: Difference | None
    error_free: Difference | None
    """The share of episodes that no error ended. None if that is all of them."""


@dataclass(frozen=True)
class Comparison:
    overall: Differences
    by_task: dict[str, Differences]
    only_in_a: list[int]
    """The indices of the episodes that have no partner."""
    only_in_b: list[int]
    caveats: list[str]


def compare(folder_a: str | Path, folder_b: str | Path) -> Comparison:
    run_a, run_b = read_run(folder_a), read_run(folder_b)
    a, b = run_a.scores(), run_b.scores()
    in_a, in_b = _pairs(run_a, a, run_b, b)
    if not len(in_a):
        raise InvalidInputError(
            f"{folder_a} and {folder_b} have no episode with the same task and seed. "
            "Roll both out with the same tasks, in the same order, and the same --seed"
        )
    tasks = in_a % len(a.tasks)
    by_task = {
        a.tasks[task]: _differences(a, in_a[tasks == task], b, in_b[tasks == task])
        for task in np.unique(tasks).tolist()
    }
    return Comparison(
        _differences(a, in_a, b, in_b),
        by_task,
        np.setdiff1d(np.flatnonzero(a.scored), in_a).tolist(),
        np.setdiff1d(np.flatnonzero(b.scored), in_b).tolist(),
        _caveats(run_a, a, run_b, b),
    )


def _pairs(run_a: Run, a: Scores, run_b: Run, b: Scores) -> tuple[Array, Array]:
    in_a = np.flatnonzero(a.scored)
    in_b = in_a + (run_a.header["plan"]["seed"] - run_b.header["plan"]["seed"])
    inside = (in_b >= 0) & (in_b < len(b.scored))
    in_a, in_b = in_a[inside], in_b[inside]
    paired = b.scored[in_b]
    if len(a.tasks) > 1 or len(b.tasks) > 1:
        same_task = np.array(a.tasks)[:, None] == np.array(b.tasks)
        paired &= same_task[in_a % len(a.tasks), in_b % len(b.tasks)]
    return in_a[paired], in_b[paired]


def _differences(a: Scores, in_a: Array, b: Scores, in_b: Array) -> Differences:
    whole_a, whole_b = ~np.isin(in_a, list(a.errored)), ~np.isin(in_b, list(b.errored))
    whole, judged = whole_a & whole_b, a.with_success()[in_a] & b.with_success()[in_b]
    before, after = a.returns[in_a[whole]], b.returns[in_b[whole]]
    return Differences(
        len(in_a),
        _difference(before, after, mean_interval(after - before)) if whole.any() else None,
        _rates(a.succeeded[in_a[judged]], b.succeeded[in_b[judged]]) if judged.any() else None,
        None if whole.all() else _rates(whole_a, whole_b),
    )


def _rates(before: Array, after: Array) -> Difference:
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    return _difference(before, after, paired_rate_interval(gained, lost, len(before)))


def _difference(before: Array, after: Array, interval: Interval | None) -> Difference:
    low, high = interval or (0, 0)
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    if (before == after).all():
        verdict = "no difference"
    return Difference(len(before), float(before.mean()), float(after.mean()), interval, verdict)


def _caveats(run_a: Run, a: Scores, run_b: Run, b: Scores) -> list[str]:
    plan_a, plan_b = run_a.header["plan"], run_b.header["plan"]
    caveats = [
        f"The runs differ in {key}: {_shown(value)} in A, {_shown(plan_b.get(key))} in B."
        for key, value in plan_a.items()
        if key != "seed" and value != plan_b.get(key)
    ]
    for name, run, scores in (("A", run_a, a), ("B", run_b, b)):
        if not scores.scored.all():
            caveats.append(f"{name} is unfinished, so its short episodes may be over-represented.")
        if timed_out := scores.capped["time"]:
            caveats.append(
                f"The time cap cut {timed_out:,} of {name}'s episodes, as the load decided."
            )
        if not run.header["seeded"]:
            caveats.append(f"{name}'s env isn't fixed by each episode's seed, so pairs share less.")
    return caveats


def _shown(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return ", ".join(
        f"{task['env']} {task['kwargs'] or ''}".strip() + " with --vector" * task["vector"]
        for task in value
    )
