"""Policy servers as Ray actors, for the length of one rollout."""

import contextlib
import secrets
from collections.abc import Generator
from typing import Any

import ray
import ray.util

from ..core.errors import InvalidInputError, MotorpoolError
from ..engine import DeviceChoice, load_policy


class _Replica:
    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()

    async def start(self, policy: str, device: DeviceChoice, token: str) -> str | MotorpoolError:
        from ..service.security import Address, Security
        from ..service.server import Settings, running

        try:
            listen = Address(ray.util.get_node_ip_address(), 0)
            settings = Settings(listen=listen, security=Security(tokens=frozenset([token])))
            models = {"policy": load_policy(policy, device=device)}
            return (await self._stack.enter_async_context(running(models, settings))).addresses[
                "grpc"
            ]
        except MotorpoolError as error:
            return error


@contextlib.contextmanager
def serving(policy: str, device: DeviceChoice, count: int) -> Generator[tuple[str, str]]:
    """Gives the replicas' addresses, and the token that only this run knows."""
    gpus = 0 if device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    if count > gpus > 0:
        raise InvalidInputError(
            f"each replica takes a GPU, and the cluster has {gpus}, not {count}"
        )
    remote: Any = ray.remote(_Replica)
    placed = remote.options(num_cpus=0, num_gpus=int(gpus > 0), scheduling_strategy="SPREAD")
    actors, token = [placed.remote() for _ in range(count)], secrets.token_urlsafe(32)
    try:
        started: list[Any] = ray.get(
            [actor.start.remote(policy, device, token) for actor in actors]
        )
        for address in started:
            if isinstance(address, MotorpoolError):
                raise address
        yield ",".join(started), token
    finally:
        for actor in actors:
            ray.kill(actor)
