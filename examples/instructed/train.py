# /// script
# requires-python = ">=3.11"
# dependencies = ["metaworld==3.1.2", "torch==2.13.0", "transformers==5.27.1"]
# ///
"""Clone three of Meta-World's scripted experts into one token-action policy, with DAgger.

Every instruction is played from every task's starts, so the state doesn't tell which expert gave
a label. Writes the checkpoint and `pairs.npz` beside this file, for `motorpool record` to seal.
"""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from arm import FIRST_TRAINING_SEED, FRAME, Arm
from learner import CONTEXT_STEPS, NUM_FRAMES, Learner
from metaworld.policies import SawyerPickPlaceV3Policy, SawyerPushV3Policy, SawyerReachV3Policy
from tasks import INSTRUCTIONS
from torch import Tensor

NUM_ROUNDS = 5
WAVES_PER_ROUND = 4
LANES_PER_PAIRING = 3  # Of a task's starts with an instruction.
MAX_STEPS = 80  # The experts need about 60. A stuck learner would only repeat itself.
ACTION_NOISE = 0.2
UPDATES_PER_ROUND = 1200
BATCH_SIZE = 96
LEARNING_RATE = 3e-3

PUCK_HEIGHT = 0.02
STEPS_BETWEEN_PAIRS = 10
MIN_MARGIN = (
    0.01  # Between logits. A nearer tie in a pair might go the other way on another device.
)


def push(observation: np.ndarray) -> np.ndarray:
    """Keep to the table, where push-v3's goals are. The expert would lift the puck to any other."""
    return SawyerPushV3Policy().get_action(np.append(observation[:-1], PUCK_HEIGHT))


EXPERTS = [SawyerReachV3Policy().get_action, push, SawyerPickPlaceV3Policy().get_action]
"""In the order of INSTRUCTIONS."""


class Lane(NamedTuple):
    env: Arm
    told: int


class Episode(NamedTuple):
    told: int
    states: list[np.ndarray]
    labels: list[np.ndarray]
    """For each state, the chunk that the instruction's expert would play."""


def frames_of(states: list) -> Tensor:
    return torch.tensor(np.array(states)[..., FRAME], dtype=torch.float32)


def explore(lanes: list[Lane], learner: Learner | None, seeds: Iterator[int]) -> list[Episode]:
    """Let the learner (or else the experts) drive an episode in each lane, in step, with noise."""
    episodes = [Episode(told, [], []) for _, told in lanes]
    running = {i: env.reset(seed=next(seeds))[0] for i, (env, _) in enumerate(lanes)}
    for step in range(MAX_STEPS):
        for i, state in running.items():
            env, told = lanes[i]
            episodes[i].states.append(state)
            episodes[i].labels.append(env.rehearse(EXPERTS[told], state, NUM_FRAMES))
        if step % NUM_FRAMES == 0:
            chunks = {i: episodes[i].labels[-1] for i in running}
            if learner is not None:
                told = torch.tensor([lanes[i].told for i in running])
                predicted, _ = learner.act(told, frames_of([episodes[i].states for i in running]))
                chunks = dict(zip(running, predicted.numpy(), strict=True))
        for i in list(running):
            env, action = lanes[i].env, chunks[i][step % NUM_FRAMES]
            action = action + env.np_random.normal(0, ACTION_NOISE, action.shape)
            running[i], _, succeeded, *_ = env.step(action.clip(-1, 1))
            if succeeded:
                del running[i]
        if not running:
            break
    return episodes


def fit(learner: Learner, episodes: list[Episode]) -> float:
    """Train on all the labels so far. Return the mean loss of the last 100 updates."""
    ages, windows = torch.arange(CONTEXT_STEPS).flip(0), []
    for episode in episodes:
        steps = torch.arange(len(episode.states))[:, None] - ages
        windows.append(frames_of(episode.states)[steps.clamp(min=0)])
    frames = torch.cat(windows)
    told = torch.tensor([episode.told for episode in episodes for _ in episode.states])
    chunks = torch.tensor(np.concatenate([episode.labels for episode in episodes]))

    optimiser = torch.optim.AdamW(learner.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, UPDATES_PER_ROUND, pct_start=0.1
    )
    losses = []
    for update in range(UPDATES_PER_ROUND):
        rows, num_steps = torch.randint(len(told), (BATCH_SIZE,)), 1 + update % CONTEXT_STEPS
        loss = learner.loss(told[rows], frames[rows, -num_steps:], chunks[rows])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learner.parameters(), 1)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return float(np.mean(losses[-100:]))


def pairs_for(learner: Learner, episodes: list[Episode], told: int) -> Iterator[dict]:
    """One instruction's pairs: an episode, thinned, that outlasts the context with no near tie."""
    for episode in episodes:
        states = episode.states[::STEPS_BETWEEN_PAIRS][: CONTEXT_STEPS + 2]
        if episode.told != told or len(states) <= CONTEXT_STEPS:
            continue
        prefixes = [frames_of([states[: step + 1]]) for step in range(len(states))]
        answers = [learner.act(torch.tensor([told]), frames) for frames in prefixes]
        if all(margin >= MIN_MARGIN for _, margin in answers):
            for step, (chunks, _) in enumerate(answers):
                yield {
                    "step": step,
                    "observation/instruction": list(INSTRUCTIONS.values())[told],
                    "observation/state": states[step],
                    "action": chunks[0].numpy(),
                }
            return
    raise RuntimeError(f"every episode of instruction {told} has a near tie; lower MIN_MARGIN")


def main() -> None:
    warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The experts are clipped.
    torch.set_num_threads(1)  # Sums, and so the weights, would vary with the number of cores.
    torch.manual_seed(0)
    instructions = range(len(INSTRUCTIONS))
    pairings = [*itertools.product(INSTRUCTIONS, instructions)] * LANES_PER_PAIRING
    lanes = [Lane(Arm(task), told) for task, told in pairings]
    learner, episodes, seeds = Learner(), [], itertools.count(FIRST_TRAINING_SEED)
    for round_index in range(NUM_ROUNDS):
        for _ in range(WAVES_PER_ROUND):
            episodes += explore(lanes, learner if round_index else None, seeds)
        print(f"{len(episodes)} episodes, loss {fit(learner, episodes):.3f}", flush=True)

    folder = Path(__file__).parent
    learner.save(folder)
    pairs = [pair for told in instructions for pair in pairs_for(learner, episodes, told)]
    np.savez(folder / "pairs.npz", **{key: [pair[key] for pair in pairs] for key in pairs[0]})


if __name__ == "__main__":
    main()
