"""Makes a task's envs."""

import functools
import hashlib
import inspect
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from ...core.errors import InvalidInputError
from ...core.host.factories import explain, import_factory
from .envs import Envs
from .settings import Task
from .single import SingleEnvs
from .vector import VectorEnvs

log = logging.getLogger(__name__)

_MAKING_S = 2.0


def make_envs(task: Task, lanes: int, *, flexible: bool, render: bool = False) -> Envs:
    """If `flexible`, there are fewer lanes where envs are slow, and so likely large, to make."""
    try:
        make = _maker(task, lanes, render)
        envs = [make()]
        if hasattr(getattr(envs[0], "unwrapped", envs[0]), "single_action_space"):
            return VectorEnvs(envs[0], make)
        _quieten_mujoco()
        deadline = time.monotonic() + _MAKING_S
        while len(envs) < lanes and not (flexible and time.monotonic() > deadline):
            envs.append(make())
        return SingleEnvs(envs, make)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "gymnasium"
        hint = ". Install it, or motorpool's `sim` extra" * missing
        hint += ". --import names a module that registers it" * (
            "NotFound" in type(error).__name__ and not isinstance(error, ImportError | OSError)
        )
        raise InvalidInputError(
            f"{task.describe()['env']} can't be made: {explain(error)}{hint}"
        ) from error


def code_hash(task: Task) -> str | None:
    """Of the file that defines a factory. A registered id has its version in its name."""
    factory = _factory(task) if isinstance(task.env, str) else task.env
    try:
        source = inspect.getsource(sys.modules[getattr(factory, "func", factory).__module__])
    except (AttributeError, KeyError, OSError, TypeError):
        return None
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _quieten_mujoco() -> None:
    """MuJoCo prints a model's warnings again for each env. This logs each only once."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is not None and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_warn_once)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    # Warnings about the model itself were printed when the first env was made.
    log.log(logging.DEBUG if "deprecated" in message else logging.WARNING, "MuJoCo: %s", message)


def _maker(task: Task, lanes: int, render: bool) -> Callable[[], Any]:
    for module in task.imports:
        import_factory(module, task.folder)
    factory = _factory(task) if isinstance(task.env, str) else task.env
    offered: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
    if factory is not None:
        taken = inspect.signature(factory).parameters
        offered = {key: v for key, v in (offered | {"num_envs": lanes}).items() if key in taken}
        return functools.partial(factory, **offered | dict(task.kwargs))

    import gymnasium

    if task.vector:
        return functools.partial(
            gymnasium.make_vec, str(task.env), **offered | {"num_envs": lanes, **task.kwargs}
        )
    return functools.partial(
        gymnasium.make, str(task.env), **offered | {"disable_env_checker": True, **task.kwargs}
    )


def _factory(task: Task) -> Callable[..., Any] | None:
    """None for an id, which Gymnasium also lets have the form module:Id-v0."""
    module, colon, name = str(task.env).partition(":")
    if not colon:
        return None
    if all(word.isidentifier() for word in name.split(".")):
        return import_factory(str(task.env), task.folder)
    import_factory(module, task.folder)
    return None
