"""Runs a plan to its end: rounds of workers, until each episode is scored or given up."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ...core.errors import InvalidInputError, MotorpoolError
from ...core.host import loops
from ...core.model import RuntimeModel
from ...core.specs import Array
from ..results.folder import video_name
from ..results.scores import count_cause
from ..transport.endpoint import Endpoint
from .attempts import Attempts
from .hooks import RunHooks, StepHooks
from .launchers import InProcess, Launcher, Processes
from .messages import Assignment, Report, WorkerLostError
from .policies import Local, PolicySource, Served
from .recorders import TrajectoryRecorder, VideoRecorder
from .rounds import Round, deal
from .scorebook import Scorebook
from .settings import VIDEO_CHOICE, Settings, Task, name_of
from .worker import RELEASE_TIMEOUT_S

EnvLike: TypeAlias = str | Callable[..., Any] | Task
PolicyLike: TypeAlias = RuntimeModel | Callable[[], RuntimeModel] | str | Endpoint | PolicySource

_DEFAULT_VIDEOS = {"first": 1, "failures": 10}


def evaluate(
    envs: EnvLike | Sequence[EnvLike],
    policy: PolicyLike,
    settings: Settings | None = None,
    *,
    hooks: Sequence[RunHooks | StepHooks] = (),
    launcher: Launcher | None = None,
) -> dict[str, Any]:
    """Rolls a policy out, and returns what summary.json holds.

    The policy is a server's address, a picklable function that makes a RuntimeModel in each
    worker, or a RuntimeModel, which runs with the envs in this process and is released at the end.
    Episodes that errors left unscored are counted in the summary; they raise nothing.
    """
    return loops.run(evaluate_async(envs, policy, settings, hooks=hooks, launcher=launcher))


async def evaluate_async(
    envs: EnvLike | Sequence[EnvLike],
    policy: PolicyLike,
    settings: Settings | None = None,
    *,
    hooks: Sequence[RunHooks | StepHooks] = (),
    launcher: Launcher | None = None,
) -> dict[str, Any]:
    """As `evaluate`, on the running event loop. Cancelling it leaves a valid folder."""
    settings = settings or Settings()
    several = isinstance(envs, Sequence) and not isinstance(envs, str)
    given: Any = envs if several else [envs]
    tasks = [env if isinstance(env, Task) else Task(env) for env in given]
    if isinstance(policy, RuntimeModel) and (settings.workers or launcher):
        raise InvalidInputError("workers can't share a model: pass a function that makes one")
    if settings.workers == 0 or isinstance(policy, RuntimeModel):
        launcher = InProcess()
    source = _source(policy)
    compress = source.endpoint.compress if isinstance(source, Served) else None
    with contextlib.closing(Scorebook(tasks, source.name, settings, compress)) as scorebook:
        try:
            return await _Evaluation(
                tasks, source, settings, hooks, launcher or Processes(), scorebook
            ).run()
        finally:
            if isinstance(policy, RuntimeModel):
                await policy.release_adapter(RELEASE_TIMEOUT_S)


def _source(policy: PolicyLike) -> PolicySource:
    if isinstance(policy, PolicySource):
        return policy
    if isinstance(policy, Path) or (isinstance(policy, str) and Path(policy).exists()):
        raise InvalidInputError(
            f"to run {policy} in each worker, pass functools.partial(load_policy, path)"
        )
    if isinstance(policy, str):
        return Served(policy, Endpoint.parse(policy))
    if isinstance(policy, Endpoint):
        return Served(
            f"grpc://{','.join(policy.addresses)}/{policy.model or ''}".rstrip("/"), policy
        )
    if isinstance(policy, RuntimeModel):
        return Local(name_of(type(policy)), lambda: policy, owned=False)
    return Local(name_of(policy), policy)


class _Evaluation:
    def __init__(
        self,
        tasks: list[Task],
        policy: PolicySource,
        settings: Settings,
        hooks: Sequence[RunHooks | StepHooks],
        launcher: Launcher,
        scorebook: Scorebook,
    ) -> None:
        self._settings, self._launcher, self._scorebook = settings, launcher, scorebook
        self._hooks = [hook for hook in hooks if isinstance(hook, RunHooks)]
        step_hooks = [hook for hook in hooks if isinstance(hook, StepHooks)]
        step_hooks += [TrajectoryRecorder()] * settings.trajectories
        self._assignment = Assignment(
            tasks=tasks, policy=policy, settings=settings, hooks=step_hooks
        )
        self._attempts = Attempts(retries=settings.retries)
        self._errors = Counter[str]()
        self._layout: dict[str, int] = {}

    async def run(self) -> dict[str, Any]:
        scored, summary = self._scorebook.scores.scored, {}
        self._videos()  # A bad choice should fail now, not after the run.
        for hooks in self._hooks:
            hooks.on_run_start(len(scored), int(scored.sum()))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.max_run_s):
                    await self._play_all()
                    await self._record_videos()
        finally:
            if self._scorebook.begun:
                summary = self._scorebook.finish(
                    self._errors, self._attempts.setbacks, self._layout
                )
                for hooks in self._hooks:
                    hooks.on_run_end(summary)
        if not summary:
            raise MotorpoolError("max-run-s passed before any worker was ready")
        return summary

    async def _play_all(self) -> None:
        scored, fruitless, cause = self._scorebook.scores.scored, 0, ""
        # Even a finished run gets a first round, in which its policy is checked.
        while not self._assignment.again or (
            len(self._remaining()) and fruitless <= self._settings.retries
        ):
            before, episodes = scored.sum(), self._remaining()
            trusted = np.setdiff1d(episodes, self._attempts.suspects(), assume_unique=True)
            alone = not len(trusted)
            round_ = await self._play(
                replace(self._assignment, alone=alone), episodes if alone else trusted
            )
            for loss in round_.losses:
                blame = "shared" if isinstance(loss.error, WorkerLostError) else "infrastructure"
                cause = str(loss.error)
                for index in loss.in_flight:
                    self._attempts.charge(index, blame, cause)
            fruitless = 0 if scored.sum() > before else fruitless + 1
            self._assignment = replace(self._assignment, again=True)
        for index in np.flatnonzero(~scored).tolist():
            count_cause(self._errors, self._attempts.cause(index) or cause)

    def _remaining(self) -> Array:
        remaining = ~self._scorebook.scores.scored
        remaining[self._attempts.given_up()] = False
        return np.flatnonzero(remaining)

    async def _play(self, assignment: Assignment, episodes: Array) -> Round:
        elapsed_before = self._scorebook.effort.elapsed_s

        def receive(report: Report) -> None:
            self._score(report)
            self._scorebook.effort.add(report.effort)
            if report.effort.steps and round_.started_at is not None:
                self._scorebook.effort.elapsed_s = (
                    elapsed_before + time.perf_counter() - round_.started_at
                )

        round_, assignments = (
            Round(self._scorebook.check, receive),
            deal(assignment, episodes, self._launcher),
        )
        try:
            await round_.play(assignments, self._launcher)
        finally:
            if len(episodes) and not self._layout:
                self._layout = {"lanes": round_.lanes, "workers": len(assignments)}
        return round_

    def _score(self, report: Report) -> None:
        header = self._scorebook.header
        header["seeded"] &= not report.unseeded
        on_gpu = header["policy"]["device"] not in ("cpu", None)
        exact = header["seeded"] and header["reproducible"] and not on_gpu
        scores = self._scorebook.scores
        works = bool(report.setbacks) and int(scores.scored.sum()) > len(scores.errored)
        judged = (
            self._attempts.judge(setback, reproducible=exact, env_works=works)
            for setback in report.setbacks
        )
        results = [*report.results, *filter(None, judged)]
        self._scorebook.add(results, report.files)
        for result in results:
            self._attempts.settle(result.number)
        for hooks in self._hooks:
            hooks.on_progress(report.effort.steps)
            for result in results:
                hooks.on_episode(result)

    def _videos(self) -> Array:
        scores, choice = self._scorebook.scores, VIDEO_CHOICE.fullmatch(self._settings.video or "")
        if choice is None:
            return np.zeros(0, np.int64)
        if (kind := choice["kind"]) is not None:
            among = scores.failures() if kind == "failures" else np.flatnonzero(scores.scored)
            return among[: int(choice["count"] or _DEFAULT_VIDEOS[kind])]
        indices = sorted({int(index) for index in choice[0].split(",")})
        if indices[-1] >= len(scores.scored):
            raise InvalidInputError(
                f"video: the episodes are 0 to {len(scores.scored) - 1}, not {indices[-1]}"
            )
        return np.array(indices)[scores.scored[indices]]

    async def _record_videos(self) -> None:
        """Replays episodes from their seeds, and notes whether each came out as it was scored."""
        scorebook, folder = self._scorebook, self._scorebook.folder
        if folder is None:
            return
        wanted = [
            i
            for i in self._videos().tolist()
            if not (folder.path / video_name(i)).exists()
            or str(i) not in scorebook.header["videos"]
        ]

        def receive(report: Report) -> None:
            for result in (*report.results, *(setback.result for setback in report.setbacks)):
                index, scores = result.number, scorebook.scores
                for name, data in report.files.get(index, {}).items():
                    folder.write(name, data)
                    same = (result.steps, result.total_reward) == (
                        scores.steps[index],
                        scores.returns[index],
                    )
                    scorebook.header["videos"][str(index)] = {
                        "index": index,
                        "file": name,
                        "matches": bool(same),
                    }

        if wanted:
            for hooks in self._hooks:
                hooks.on_replay(wanted)
            unpaced = replace(self._settings, rate_hz=None, max_episode_s=None)
            assignment = replace(
                self._assignment, alone=True, render=True, settings=unpaced, hooks=[VideoRecorder()]
            )
            round_ = Round(scorebook.check, receive)
            await round_.play(deal(assignment, np.array(wanted), self._launcher), self._launcher)
            if round_.losses:
                raise MotorpoolError(
                    f"the results are saved, but a video failed: {round_.losses[0].error}"
                )
