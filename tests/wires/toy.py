"""A tiny simulator, and the clients that drive it. It runs in the published packages' environments.

python toy.py FUNCTION ARGUMENT...
"""

import asyncio
import json
import sys

import numpy as np

STEPS = 10


class Sim:
    """Each observation depends on the actions so far, so that one wrong action spoils the rest."""

    def __init__(self, seed):
        self.rng, self.state, self.actions = np.random.default_rng(seed), np.zeros(4), []

    def observe(self):
        return self.state + self.rng.normal(size=4), self.rng.integers(
            256, size=(8, 8, 3), dtype=np.uint8
        )

    def apply(self, action):
        self.state = np.tanh(self.state + np.tile(action, 2))
        self.actions.append(action.tolist())


def episode(seed, act):
    sim = Sim(seed)
    for _ in range(STEPS):
        sim.apply(act(*sim.observe()))
    return sim.actions


def openpi(url, horizon):
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = ActionChunkBroker(WebsocketClientPolicy(url, api_key="secret"), int(horizon))

    def act(state, image):
        keys = {"observation/state": state, "observation/image": image, "prompt": "go"}
        return policy.infer(keys)["actions"]

    return [policy.reset() or episode(seed, act) for seed in range(2)]


def openpi_server(port):
    """Its chunk's frames are the first values of the state, times 1, 2 and 3."""
    from openpi_server import WebsocketPolicyServer

    class Policy:
        def infer(self, observation):
            assert observation["prompt"] == "swing up"
            return {"actions": observation["observation/state"][:1] * np.float32([[1], [2], [3]])}

    WebsocketPolicyServer(Policy(), "127.0.0.1", int(port)).serve_forever()


def as_vla_eval(state, image):
    return {"images": {"front": image}, "state": state, "task_description": "go"}


def vla_eval(url):
    from vla_eval.connection import Connection

    async def play():
        async with Connection(url) as connection:
            for seed, sim in enumerate(sims := [Sim(0), Sim(1)]):
                await connection.start_episode({"task": {"episode_idx": seed}})
                for _ in range(STEPS):
                    sim.apply((await connection.act(as_vla_eval(*sim.observe())))["actions"])
                await connection.end_episode({})
        return [sim.actions for sim in sims]

    return asyncio.run(play())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
