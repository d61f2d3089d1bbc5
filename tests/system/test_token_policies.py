"""Token-action policies, through a real server and the commands."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np

from motorpool.cli.output import printable
from motorpool.core.text import Message, Sampling
from motorpool.driver import connect, connect_text
from motorpool.engine import load_policy

from ..support.local import connection, play
from ..support.processes import Server, motorpool
from ..support.runs import outcomes
from ..support.token_policies import (
    BINS,
    CAMERA,
    INSTRUCTION,
    NUMBERS,
    STEPS,
    bundle,
    observations,
    png,
)


def test_one_served_model_acts_and_chats_at_once_from_one_pool(tmp_path):
    folder = bundle(tmp_path, INSTRUCTION, CAMERA, NUMBERS, vision=True)
    (tmp_path / "a.png").write_bytes(png(9))
    seen = [{"task": "stack", "camera": png(step)} for step in range(12)]
    chat, sampling = [Message("user", "What is this?", [png(9)])], Sampling(max_tokens=60)
    with (
        Server(folder) as server,
        connect(server.address) as policy,
        connect_text(server.address) as model,
    ):

        def act():
            with policy.episode() as episode:
                return np.array([episode.act(observation) for observation in seen])

        def talk():
            return "".join(piece.text for piece in model.generate(chat, sampling))

        with ThreadPoolExecutor(6) as pool:
            together = [
                future.result() for future in [pool.submit(work) for work in [act, talk] * 3]
            ]
        assert server.metric("tokens_total", kind="cached") > 0
    folder = bundle(tmp_path, INSTRUCTION, CAMERA, NUMBERS, vision=True, decoder="reuse = false")
    np.testing.assert_array_equal(together[::2], [play(load_policy(folder), seen)] * 3)
    alone = motorpool(
        "generate", folder, "What is this?", "--image", tmp_path / "a.png", "--max-tokens", 60
    )
    assert [printable(text) + "\n" for text in together[1::2]] == [alone] * 3
    assert alone != motorpool("generate", folder, "What is this?", "--max-tokens", 60)


def test_a_token_policy_is_sealed_with_pairs_that_hold_text(tmp_path):
    folder, seen = bundle(tmp_path, INSTRUCTION, STEPS.format("slide"), BINS), observations(3, "é")
    arrays = {f"observation/{key}": np.array([row[key] for row in seen]) for key in seen[0]}
    np.savez(tmp_path / "ours.npz", action=play(load_policy(folder), seen), **arrays)
    motorpool("record", folder, "--pairs", tmp_path / "ours.npz")
    assert re.search(r"pairs +3 replayed", motorpool("inspect", folder))


def test_a_rollout_gives_the_instruction_and_renames_the_envs_keys(tmp_path):
    one = "[tokens]\nframes = 3\nsize = 1\nbins = [240, 200]"
    folder = bundle(tmp_path / "policy", INSTRUCTION, STEPS.format("slide"), one)
    command = ("rollout", "Pendulum-v1", "--policy", folder, "--horizon", 2, "--max-steps", 7)
    command += ("--episodes", 1, "--rename", "=arm", "--out", tmp_path / "run")
    assert "no observation 'task'" in motorpool(*command, "--prompt", "swing", code=1)
    motorpool(*command, "--prompt", "swing", "--rename", "prompt=task")
    assert "was swing" in motorpool(*command, "--prompt", "hang", "--rename", "prompt=task", code=1)

    async def plain_return():
        env, total = gymnasium.make("Pendulum-v1"), 0.0
        arm, _ = env.reset(seed=0)
        async with connection(load_policy(folder), horizon=2).episode() as episode:
            for _ in range(7):
                arm, reward, *_ = env.step(await episode.act({"task": "swing", "arm": arm}))
                total += float(reward)
        return total

    assert outcomes(tmp_path / "run")[0]["return"] == asyncio.run(plain_return())
