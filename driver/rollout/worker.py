"""A worker: plays its share of the episodes, task by task, on its own envs and model."""

import abc
import asyncio
import importlib.metadata
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...core.errors import MotorpoolError
from ...core.host.machine import usable_cpus
from ...core.model import RuntimeModel
from ...core.nesting import parse_renames
from ...core.specs import Array
from ..spaces import to_spaces
from .envs import Envs
from .group import Group
from .journal import Journal, TimedModel
from .making import code_hash, make_envs
from .messages import Assignment, Opened, Report
from .recorders import prepare_to_render
from .renaming import Renaming

RELEASE_TIMEOUT_S = 2.0
_LIBRARIES = ("numpy", "gymnasium", "mujoco", "onnxruntime", "torch", "jax")


class Handle(abc.ABC):
    """A worker, wherever it runs. Its methods raise MotorpoolError."""

    @abc.abstractmethod
    async def prepare(self) -> Opened:
        """Makes the first task's envs, and opens its model. No episode starts yet."""

    @abc.abstractmethod
    async def run(self, send: Callable[[Report], None]) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None:
        """Leaves nothing running, whatever state the worker was in."""


class Worker(Handle):
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._groups: Sequence[Envs] = []
        self._model: RuntimeModel | None = None
        self._unprobed: tuple[RuntimeModel, Opened] | None = None
        self._tasks = [
            task for task in range(len(assignment.tasks)) if len(self._episodes(task))
        ] or [0]

    async def prepare(self) -> Opened:
        if self._assignment.render:
            prepare_to_render()
        if self._assignment.number == 0 and not self._assignment.again:
            # Every task is opened once now, so that one which can't run fails at the start.
            for task in range(len(self._assignment.tasks)):
                if task != self._tasks[0]:
                    await self._open(task, lanes=1)
        return await self._open(self._tasks[0], self._assignment.lanes)

    async def run(self, send: Callable[[Report], None]) -> None:
        journal = Journal(lambda report: send(self._with_verdict(report)))
        try:
            for task in self._tasks:
                if task != self._tasks[0]:
                    journal.report.moving_on = True
                    journal.flush()
                    journal.report.opened = await self._open(task, self._assignment.lanes)
                    journal.flush()
                await self._play(task, journal)
        finally:
            journal.flush()

    async def close(self) -> None:
        await self._close_task(last=True)

    def _with_verdict(self, report: Report) -> Report:
        """Adds the probe's verdict to the first report with steps in it, for a Python policy that
        is probed on its first rows.
        """
        if self._unprobed is not None and (report.effort.steps or report.results):
            (model, opened), self._unprobed = self._unprobed, None
            spec = self._assignment.policy.latest_spec(model)
            report.opened = replace(opened, reproducible=spec.reproducible)
        return report

    def _episodes(self, task: int) -> Array:
        return self._assignment.episodes[
            self._assignment.episodes % len(self._assignment.tasks) == task
        ]

    async def _open(self, task: int, lanes: int) -> Opened:
        assignment = self._assignment
        await self._close_task(last=False)
        lanes = max(1, min(lanes, len(self._episodes(task))))
        envs = make_envs(
            assignment.tasks[task], lanes, flexible=assignment.flexible, render=assignment.render
        )
        self._groups = [envs]
        spaces = to_spaces(envs.observation_space, envs.action_space)
        renaming = Renaming(parse_renames(assignment.settings.rename), assignment.settings.prompt)
        self._model = model = await assignment.policy.open(
            renaming.spaces(spaces),
            assignment.settings.playback,
            worker=assignment.number,
            patient=assignment.again,
        )
        self._model = renaming.wrap(self._model)
        spec = self._model.spec
        # With two groups, one's envs step while the other's actions are computed. That gains
        # nothing where the model needs a core that a worker is using, and doubles the messages.
        competes = spec.findings.get("device") == "cpu" and assignment.policy.on_this_machine
        if not (assignment.alone or (competes and assignment.workers >= usable_cpus())):
            self._groups = envs.halves()
        opened = Opened(
            lanes=1 if assignment.alone else sum(group.size for group in self._groups),
            policy={
                "version": spec.version,
                "horizon": spec.horizon,
                "ensemble": spec.ensemble,
                **{key: spec.findings.get(key) for key in ("source", "device", "threads")},
                "notes": spec.findings.get("notes", []),
            },
            task=assignment.tasks[task].describe()["name"],
            env_code=code_hash(assignment.tasks[task]),
            seeded=envs.seeded,
            reproducible=spec.reproducible or spec.awaits_probe,
            versions=_versions(),
        )
        self._unprobed = (model, opened) if spec.awaits_probe else None
        return opened

    async def _play(self, task: int, journal: Journal) -> None:
        assert self._model is not None
        model = TimedModel(self._model, journal, num_groups=len(self._groups))
        name, queue = (
            self._assignment.tasks[task].describe()["name"],
            map(int, self._episodes(task)),
        )
        try:
            async with asyncio.TaskGroup() as running:
                for envs in self._groups:
                    running.create_task(
                        Group(envs, model, self._assignment, name, queue, journal).run()
                    )
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _close_task(self, *, last: bool) -> None:
        groups, self._groups, model, self._model = self._groups, [], self._model, None
        if model is not None:
            await self._assignment.policy.close(model, RELEASE_TIMEOUT_S, last=last)
        for envs in groups:
            envs.close()


def portable(error: Exception) -> MotorpoolError:
    """An error that can cross to another process. One from a user's hook keeps its traceback."""
    if isinstance(error, MotorpoolError):
        return error
    return MotorpoolError("a worker failed:\n" + "".join(traceback.format_exception(error)))


def _versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "motorpool": importlib.metadata.version("motorpool"),
        "python": platform.python_version(),
        **{name: str(version) for name, version in loaded.items() if version},
    }
