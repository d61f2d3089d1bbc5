"""motorpool rollout"""

import contextlib
import functools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..core.errors import InvalidInputError, TooLargeError
from ..core.wire.tokens import read_tokens
from ..driver.rollout import Settings, evaluate
from ..driver.rollout.launchers import Launcher
from ..driver.rollout.policies import Local, PolicySource, Served
from ..driver.transport.endpoint import is_url
from ..engine import DeviceChoice, load_policy
from ..engine.loading import is_light
from .options import EnvOptions, PredictOptions
from .progress import Display

_Cluster = Parameter(group="On a cluster")
_SETTINGS, _ENVS, _SERVER = Settings(), EnvOptions(), PredictOptions()
_OPENPI_SCHEMES = ("ws://", "wss://")


def rollout(
    *envs: str,
    policy: str,
    settings: Annotated[Settings, Parameter(name="*")] = _SETTINGS,
    device: DeviceChoice = "auto",
    env_options: EnvOptions = _ENVS,
    server: PredictOptions = _SERVER,
    nested: bool = False,
    ray: Annotated[str | None, _Cluster] = None,
    replicas: Annotated[int | None, _Cluster] = None,
) -> None:
    """Evaluate a policy in Gymnasium envs. It exits with 1 if errors left episodes unscored.

    Parameters
    ----------
    envs
        A Gymnasium id or module:factory. Several are several tasks.
    policy
        An .onnx file, a bundle's folder, module:factory, mock, grpc://HOST:PORT[/ALIAS], or an
        openpi server's ws://HOST:PORT.
    device
        Where to run a local policy: auto, cpu, cuda or webgpu.
    nested
        Send an openpi server the key a/b as a map within a map.
    ray
        Run the workers as actors on the Ray cluster at this address.
    replicas
        Serve the policy from this many replicas on that cluster, one a GPU where it has any.
    """
    if not envs:
        raise InvalidInputError("name an env, such as HalfCheetah-v5")
    if replicas is not None and (ray is None or is_url(policy) or replicas < 1):
        raise InvalidInputError(
            "--replicas is 1 or more, with --ray and a policy that isn't served yet"
        )
    if nested and not policy.startswith(_OPENPI_SCHEMES):
        raise InvalidInputError("--nested is for a ws:// policy")
    tasks, launcher = env_options.tasks(envs), None if ray is None else _cluster(ray)
    with contextlib.ExitStack() as stack:
        source: PolicySource
        if policy.startswith(_OPENPI_SCHEMES):
            source = _hosted(policy, server, nested=nested)
        elif is_url(policy):
            source = Served(policy, server.endpoint(policy))
        elif replicas is not None:
            from .replicas import serving

            address, token = stack.enter_context(serving(_portable(policy), device, replicas))
            source = Served(policy, replace(server.endpoint(address), token=token))
        else:
            source = Local(policy, functools.partial(load_policy, _portable(policy), device=device))
            if settings.workers is None and launcher is None and not is_light(policy, device):
                settings = replace(settings, workers=1)  # Each worker would load its own copy.
        display = stack.enter_context(contextlib.closing(Display(settings.out)))
        try:
            summary = evaluate(tasks, source, settings, hooks=[display], launcher=launcher)
        except TooLargeError as error:
            raise TooLargeError(f"{error}. Fewer --lanes may fit") from None
    if not summary["complete"]:
        sys.exit(1)


def _hosted(url: str, server: PredictOptions, *, nested: bool) -> PolicySource:
    try:
        from ..driver.transport.openpi import Hosted, OpenpiEndpoint
    except ModuleNotFoundError:
        raise InvalidInputError("ws:// needs motorpool's `openpi` extra") from None
    if "@" in url or server.compress or (server.tls_ca and url.startswith("ws:")):
        raise InvalidInputError(
            "for an openpi server, the key goes in --token-file or OPENPI_API_KEY, "
            "--tls-ca needs wss://, and there is no --compress"
        )
    endpoint = OpenpiEndpoint(
        url=url,
        # Never MOTORPOOL_TOKEN, which is no other server's to see.
        api_key=next(iter(read_tokens(server.token_file, "OPENPI_API_KEY")), None),
        tls_ca=server.tls_ca,
        timeout_s=server.timeout_s,
        reconnect_s=server.reconnect_s,
        nested=nested,
    )
    return Hosted(url, endpoint)


def _portable(policy: str) -> str:
    """A path that means the same in a worker with another working folder."""
    return str(Path(policy).absolute()) if policy != "mock" and Path(policy).exists() else policy


def _cluster(address: str) -> Launcher:
    try:
        from ..driver.rollout.cluster import RayCluster
    except ModuleNotFoundError:
        raise InvalidInputError("--ray needs Ray: install motorpool's `ray` extra") from None
    return RayCluster(address)
