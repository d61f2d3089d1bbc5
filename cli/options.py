"""Options that several commands share."""

import ast
import contextlib
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from ..core.errors import InvalidInputError
from ..core.wire.tokens import TOKEN_VARIABLE, read_tokens
from ..driver.rollout import Task
from ..driver.transport.endpoint import Endpoint


@Parameter(name="*", group="Reaching a server")
@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    token_file: Path | None = None
    """A file with the bearer token. By default it comes from the environment."""
    tls_ca: Path | None = None
    """Use TLS, and trust this certificate. A grpcs:// address trusts the system's."""
    timeout_s: float = 60.0
    """How long one call may take."""

    def endpoint(self, url: str, *, variable: str = TOKEN_VARIABLE) -> Endpoint:
        options = asdict(self)
        token = next(iter(read_tokens(options.pop("token_file"), variable)), None)
        return Endpoint.parse(url, token=token, **options)


@Parameter(name="*", group="Reaching a server")
@dataclass(frozen=True, kw_only=True)
class PredictOptions(ServerOptions):
    reconnect_s: float = 10.0
    """How long to wait for a server that has gone away."""
    compress: Literal["jpeg", "png"] | None = None
    """Send the observations that the policy declares as images as files."""
    transport: Literal["auto", "grpc"] = "auto"
    """With auto, predicts to a server on this machine take its Unix socket."""


@Parameter(name="*", group="Envs")
@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    env_arg: tuple[str, ...] = ()
    """KEY=VALUE, a keyword for the env. VALUE is a Python literal, true or false, or else text."""
    task: tuple[str, ...] = ()
    """KEY=VALUE, a keyword that makes one task of several."""
    imports: Annotated[tuple[str, ...], Parameter(name="--import")] = ()
    """A module that registers the env's id."""
    vector: bool = False
    """The env is natively vectorised: make an id with make_vec, and use one worker by default."""

    def tasks(self, envs: Sequence[str]) -> list[Task]:
        common = dict(map(_keyword, self.env_arg))
        return [
            Task(
                env,
                common | dict([_keyword(task)] if task else []),
                name=task if len(envs) == 1 else f"{env} {task or ''}".strip(),
                imports=self.imports,
                vector=self.vector,
            )
            for env in envs
            for task in self.task or [None]
        ]


def default_alias(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".-")[:64] or "policy"


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise InvalidInputError(f"expected KEY=VALUE, got {text!r}")
    # As text, "false" would be true.
    spelt = {"true": True, "false": False, "none": None, "null": None}
    with contextlib.suppress(ValueError, SyntaxError):
        return key, spelt[value.lower()] if value.lower() in spelt else ast.literal_eval(value)
    return key, value
