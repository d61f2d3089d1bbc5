"""A rollout's progress bar, on standard error, and its summary, on standard output."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..driver.results import EpisodeResult, wording
from ..driver.results.folder import REPORT
from ..driver.rollout import RunHooks
from .output import show, table

_LOG_EVERY_S = 10.0


class Display(RunHooks):
    """Where standard error isn't a terminal, it gets a plain line now and then instead of a bar."""

    def __init__(self, out: Path | None) -> None:
        self._out = out
        self._console = Console(stderr=True, markup=False, highlight=False)
        columns = (TextColumn("episodes"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting")
        self._planned = self._done = self._steps = 0
        self._logged_at = time.monotonic()

    def on_run_start(self, planned: int, done: int) -> None:
        self._planned, self._done = planned, done
        if done:
            self._console.print(f"resuming: {done:,} of {planned:,} episodes are in {self._out}")
        self._bar.update(self._task, total=planned, completed=done)
        self._bar.start()

    def on_progress(self, steps: int) -> None:
        self._steps += steps
        self._bar.update(self._task, completed=self._done, description=f"{self._steps:,} steps")
        if self._bar.disable and time.monotonic() > self._logged_at + _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            self._console.print(
                f"{self._done:,} of {self._planned:,} episodes, {self._steps:,} steps"
            )

    def on_episode(self, result: EpisodeResult) -> None:
        self._done += 1

    def on_replay(self, episodes: list[int]) -> None:
        self._bar.update(self._task, completed=self._done, description="recording videos")

    def on_run_end(self, summary: Mapping[str, Any]) -> None:
        self.close()
        spent, tasks = summary["time"], summary["tasks"]
        shares = ", ".join(
            f"{key} {spent[f'{key}_s']:.2f}" for key in ("env", "queue", "wire", "model")
        )
        setbacks = [f"{count:,} times: {cause}" for cause, count in summary["setbacks"].items()]
        rows = [
            ("episodes", f"{summary['episodes']:,} ({summary['steps']:,} steps)"),
            ("mean return", wording.mean_return(summary)),
            ("success rate", wording.success_rate(summary)),
            *((name, _task(task)) for name, task in tasks.items() if len(tasks) > 1),
            (
                "speed",
                f"{summary['steps_per_s']:,.0f} steps/s, "
                f"in batches of {summary['mean_batch_rows']:.0f}",
            ),
            ("seconds", f"{spent['elapsed_s']:.2f} in all; summed over workers, {shares}"),
            ("interrupted", setbacks),
            *(("note", note) for note in summary["notes"]),
            ("report", self._out and self._out / REPORT),
        ]
        show(table(rows))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _task(scores: Mapping[str, Any]) -> list[str]:
    success = [f"success {wording.success_rate(scores)}"] * (scores["success_rate"] is not None)
    return [*success, f"return {wording.mean_return(scores)}"]
