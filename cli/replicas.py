"""Policy servers as Ray actors, for the length of one rollout."""

import contextlib
import itertools
import secrets
from collections.abc import Generator
from typing import Any

import ray
import ray.util

from ..core.errors import InvalidInputError, MotorpoolError, UnreachableError
from ..engine import DeviceChoice, load_policy

_PLACING_S = 300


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
    remote: Any = ray.remote(_Replica)
    # Node affinity is judged by one node's view, in which a node that has just joined is missing.
    # Asking for a sliver of the node's own resource waits until it is seen.
    actors = [
        remote.options(num_cpus=0, num_gpus=gpus, resources={f"node:{host}": 0.001}).remote()
        for host, gpus in _places(device, count)
    ]
    token = secrets.token_urlsafe(32)
    try:
        placed = [actor.__ray_ready__.remote() for actor in actors]
        if ray.wait(placed, num_returns=count, timeout=_PLACING_S)[1]:
            raise UnreachableError(
                f"the Ray cluster had no room for the replicas in {_PLACING_S} s"
            )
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


def _places(device: DeviceChoice, count: int) -> list[tuple[str, int]]:
    """A node's address for each replica, and its GPUs. Ray may spread them all onto one node."""
    nodes = [
        (node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()
        if node["Alive"]
    ]
    if device.startswith("cpu") or not (most := max(gpus for _, gpus in nodes)):
        return [(host, 0) for host, _ in itertools.islice(itertools.cycle(nodes), count)]
    places = [(host, 1) for gpu in range(most) for host, gpus in nodes if gpu < gpus]
    if count > len(places):
        raise InvalidInputError(f"each replica takes a GPU, and the cluster has {len(places)}")
    return places[:count]
