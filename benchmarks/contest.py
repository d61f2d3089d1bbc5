"""Sides that take turns at one load, each at the best of its settings, and their table."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .harness import Figure, spread
from .running import Running, Side, SideError, Turn
from .sides import Load


@dataclass
class Options:
    """From the command line."""

    quick: bool = False
    peers: bool = True


OPTIONS = Options()


@dataclass(frozen=True)
class Metric:
    unit: str
    of: Callable[[Turn], float]
    lower_is_better: bool = False

    def score(self, value: float) -> float:
        return -value if self.lower_is_better else value


RATE = Metric("rows/s", lambda turn: turn.rows_per_s)
P50 = Metric("µs at p50", lambda turn: turn.p50_s * 1e6, lower_is_better=True)
P99 = Metric("µs at p99", lambda turn: turn.p99_s * 1e6, lower_is_better=True)
SERVER_CPU = Metric(
    "µs of server CPU a request", lambda turn: turn.request_cpu_s * 1e6, lower_is_better=True
)

_COLUMNS: dict[str, tuple[str, str, float]] = {
    "p50 µs": ("p50_s", "{:,.0f}", 1e6),
    "p99 µs": ("p99_s", "{:,.0f}", 1e6),
    "server CPU": ("server_cores", "{:.0%}", 1),
    "server µs/request": ("request_cpu_s", "{:,.0f}", 1e6),
    "server MB": ("server_mb", "{:.0f}", 1),
    "client CPU": ("client_cores", "{:.0%}", 1),
}


@dataclass
class Entry:
    side: Side
    load: Load
    running: Running | None = None
    tried: list[str] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    failure: str | None = None

    def run(self, load: Load | None = None) -> Turn:
        return self.running.run(load or self.load)


@dataclass(frozen=True)
class Results:
    title: str
    metric: Metric
    entries: list[Entry]

    @property
    def holds(self) -> bool:
        """A peer's failure is only reported."""
        return all(entry.side.is_peer or not entry.failure for entry in self.entries)

    def compare(
        self,
        ours: Sequence[Side],
        references: Sequence[Side],
        *,
        metric: Metric | None = None,
        at_least: float | None = None,
        at_most: float | None = None,
        judged: Side | None = None,
    ) -> Iterator[Figure]:
        """Each of ours against the best reference, as the median of the turns' ratios.

        The target is for all of ours, or only for `judged`.
        """
        metric = metric or self.metric
        values = {e.side.name: [*map(metric.of, e.turns)] for e in self.entries if not e.failure}
        rivals = [side.name for side in references if side.name in values]
        if not rivals:
            return
        best = max(rivals, key=lambda name: metric.score(statistics.median(values[name])))
        which = f"{best} (the best of {len(rivals)})" if len(references) > 1 else best
        for name in (side.name for side in ours if side.name in values):
            ratios = [a / b for a, b in zip(values[name], values[best], strict=True)]
            target = (at_least, at_most) if judged is None or judged.name == name else ()
            yield Figure(
                f"{self.title}: {name}, of {which}",
                statistics.median(ratios),
                "{:.0%}",
                f"{spread(values[name])} against {spread(values[best])} {metric.unit}",
                *target,
            )

    def __str__(self) -> str:
        table, notes = [["", f"{self.metric.unit} (range)", *_COLUMNS]], []
        for entry in self.entries:
            name = entry.side.name
            if entry.failure:
                notes.append(f"{name} has NO FIGURE: {entry.failure}")
            else:
                headline = spread([*map(self.metric.of, entry.turns)])
                table.append([name, headline, *(_cell(entry, *c) for c in _COLUMNS.values())])
            if entry.tried:
                chosen = f" ran with {_shown(entry.running.settings)}, and" if entry.running else ""
                notes.append(f"{name}{chosen} tried {'; '.join(entry.tried)}")
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([n.ljust(first), *map(str.rjust, row, widths)]) for n, *row in table]
        return "\n    ".join([f"\n== {self.title}", *lines, *notes])


def contest(
    title: str,
    sides: Sequence[Side],
    load: Load,
    metric: Metric = RATE,
    *,
    turns: int = 5,
    audition: Metric | None = None,
    take_turn: Callable[[Entry], Turn] = Entry.run,
) -> Results:
    """Settings are chosen by `audition`, or else `metric`. A side that fails says why."""
    entries = [
        Entry(side, _timed(side.load or load))
        for side in sides
        if OPTIONS.peers or not side.is_peer
    ]
    with contextlib.ExitStack() as stack:
        for entry in entries:
            stack.callback(lambda e=entry: e.running and e.running.close())
            _choose_settings(entry, audition or metric)
        for _ in range(1 if OPTIONS.quick else turns):
            for entry in (entry for entry in entries if not entry.failure):
                try:
                    entry.turns.append(take_turn(entry))
                except SideError as error:
                    entry.failure = str(error)
                    entry.running.close()
    return Results(title, metric, entries)


def _timed(load: Load) -> Load:
    return dataclasses.replace(load, duration_s=load.duration_s / 2) if OPTIONS.quick else load


def _choose_settings(entry: Entry, metric: Metric) -> None:
    """Tries each briefly, and leaves the best running."""
    choices, best = entry.side.settings, -float("inf")
    brief = dataclasses.replace(entry.load, duration_s=0.5)
    for settings in choices:
        with contextlib.ExitStack() as loser:
            try:
                running, score = loser.enter_context(Running(entry.side, settings, entry.load)), 0.0
                if len(choices) > 1:
                    score = metric.score(value := metric.of(running.run(brief)))
                    entry.tried.append(f"{_shown(settings)}: {value:,.0f} {metric.unit}")
            except SideError as error:
                entry.tried.append(f"{_shown(settings)}: {error}")
                continue
            if score > best:
                loser.pop_all()
                if entry.running is not None:
                    loser.push(entry.running)
                entry.running, best = running, score
    if entry.running is None:
        entry.failure = "it failed at every setting"


def _shown(settings: dict[str, Any]) -> str:
    return " ".join(k if v is True else f"{k}={v}" for k, v in settings.items()) or "its defaults"


def _cell(entry: Entry, name: str, shown: str, scale: float) -> str:
    values = [getattr(turn, name) for turn in entry.turns]
    return "" if None in values else shown.format(statistics.median(values) * scale)
