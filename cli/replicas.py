"""Policy servers as Ray actors, for the length of one rollout."""

import contextlib
import itertools
import secrets
from collections.abc import Generator
from typing import Any

import ray
import ray.util
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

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
    remote: Any = ray.remote(_Replica)
    actors = [
        remote.options(
            num_cpus=0,
            num_gpus=gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
        ).remote()
        for node, gpus in _places(device, count)
    ]
    token = secrets.token_urlsafe(32)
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


def _places(device: DeviceChoice, count: int) -> list[tuple[str, int]]:
    """A node for each replica, and its GPUs. Ray's own spreading may put all on one node."""
    nodes = {
        node["NodeID"]: int(node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    }
    if device == "cpu" or not any(nodes.values()):
        return [(node, 0) for node in itertools.islice(itertools.cycle(nodes), count)]
    places = [
        (node, 1) for gpu in range(max(nodes.values())) for node in nodes if gpu < nodes[node]
    ]
    if count > len(places):
        raise InvalidInputError(f"each replica takes a GPU, and the cluster has {len(places)}")
    return places[:count]
