"""Trains the demo's policy: a linear controller for HalfCheetah-v5, in a few minutes on one core.

The method is Augmented Random Search (Mania, Guy and Recht, 2018). The export fixes the batch at 1,
as most real ones do, so the demo also shows the server rewriting a graph.
"""

from pathlib import Path

import gymnasium
import numpy as np
import onnx
from onnx import numpy_helper, parser

ITERATIONS = 200
DIRECTIONS = 16
BEST_DIRECTIONS = 6
EXPLORATION = 0.03
LEARNING_RATE = 0.02
STEPS = 1000


def play(
    envs: list[gymnasium.Env], weights: np.ndarray, mean: np.ndarray, std: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """One episode in each env, under its own weights: the returns, and every observation seen."""
    seen = np.empty((STEPS + 1, len(envs), len(mean)))
    seen[0] = [env.reset(seed=seed)[0] for env in envs]
    returns = np.zeros(len(envs))
    for step in range(STEPS):
        actions = np.einsum("eo,eoa->ea", (seen[step] - mean) / std, weights).clip(-1, 1)
        for lane, env in enumerate(envs):
            seen[step + 1, lane], reward, *_ = env.step(actions[lane])
            returns[lane] += reward
    return returns, seen.reshape(-1, len(mean))


def train() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights, and the mean and deviation that normalise their input."""
    rng = np.random.default_rng(0)
    envs = [gymnasium.make("HalfCheetah-v5").unwrapped for _ in range(2 * DIRECTIONS)]
    weights, mean, std, square = np.zeros((17, 6)), np.zeros(17), np.ones(17), np.zeros(17)
    for iteration in range(1, ITERATIONS + 1):
        directions = rng.normal(size=(DIRECTIONS, *weights.shape))
        candidates = weights + EXPLORATION * np.concatenate([directions, -directions])
        returns, seen = play(envs, candidates, mean, std, seed=1000 + iteration)

        pairs = returns.reshape(2, DIRECTIONS)
        best = pairs.max(axis=0).argsort()[-BEST_DIRECTIONS:]
        gains = (pairs[0, best] - pairs[1, best]) / pairs[:, best].std()
        weights += LEARNING_RATE * np.tensordot(gains, directions[best], 1) / BEST_DIRECTIONS

        mean += (seen.mean(axis=0) - mean) / iteration
        square += (np.square(seen).mean(axis=0) - square) / iteration
        std = np.sqrt(square - mean**2)
        print(f"iteration {iteration}: mean return {returns.mean():.0f}", flush=True)
    return weights, mean, std


def export(weights: np.ndarray, mean: np.ndarray, std: np.ndarray, path: Path) -> None:
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        cheetah (float[1, 17] obs) => (float[1, 6] actions) {
            centred = Sub(obs, mean)
            normalised = Div(centred, std)
            actions = MatMul(normalised, weights)
        }
    """)
    for name, values in {"mean": mean, "std": std, "weights": weights}.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)


if __name__ == "__main__":
    export(*train(), Path(__file__).with_name("cheetah.onnx"))
