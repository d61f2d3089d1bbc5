"""Results in plain words, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from .compare import Comparison, Difference, Differences


def number(value: float, *, sign: str = "") -> str:
    return f"{value:{sign},.1f}" if abs(value) >= 100 else f"{value:{sign}.4g}"


def mean_return(scores: Mapping[str, Any]) -> str:
    if scores["mean_return"] is None:
        return "none yet"
    interval = scores["return_interval"]
    span = f" (95% interval {number(interval[0])} to {number(interval[1])})" if interval else ""
    return number(scores["mean_return"]) + span


def success_rate(scores: Mapping[str, Any]) -> str:
    if scores["success_rate"] is None:
        return "not reported by the env"
    low, high = scores["success_interval"]
    return f"{scores['success_rate']:.1%} (95% interval {low:.1%} to {high:.1%})"


def describe_comparison(comparison: Comparison) -> list[str]:
    lines = [*comparison.caveats, f"{comparison.overall.pairs:,} episodes paired by seed."]
    lines += _describe(comparison.overall)
    if len(comparison.by_task) > 1:
        for task, differences in comparison.by_task.items():
            lines += [f"{task}:", *(f"  {line}" for line in _describe(differences))]
    for name, alone in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        if alone:
            lines.append(f"{len(alone):,} of {name}'s episodes had no partner: {ranges(alone)}.")
    return lines


def ranges(indices: Sequence[int]) -> str:
    """Sorted numbers, with runs shortened, as in 0-4, 9."""
    runs = ([i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _describe(differences: Differences) -> list[str]:
    lines: list[str] = []
    for what, difference, scale, unit in (
        ("Episodes without an error", differences.error_free, 100, "%"),
        ("Success rate", differences.success, 100, "%"),
        ("Return", differences.returns, 1, ""),
    ):
        if difference is not None:
            some = f", over {difference.pairs:,} of the pairs" * (
                difference.pairs < differences.pairs
            )
            lines.append(_sentence(what + some, difference, scale, unit))
    return lines


def _sentence(what: str, difference: Difference, scale: int, unit: str) -> str:
    a, b = (f"{number(value * scale)}{unit}" for value in (difference.a, difference.b))
    if difference.verdict == "no difference":
        return f"{what}: no difference. Every pair is the same, with a mean of {a}."
    verdict = difference.verdict
    verdict = f"B is {verdict} than A" if verdict in ("better", "worse") else verdict
    change = number((difference.b - difference.a) * scale, sign="+") + " points" * bool(unit)
    span = "one pair gives no interval"
    if difference.interval is not None:
        low, high = (number(end * scale, sign="+") for end in difference.interval)
        span = f"95% interval {low} to {high}"
    return f"{what}: {verdict}. A {a}, B {b}, a change of {change} ({span})."
