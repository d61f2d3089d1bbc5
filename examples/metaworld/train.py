# /// script
# requires-python = ">=3.11"
# dependencies = ["metaworld==3.1.2", "onnx>=1.18", "scikit-learn>=1.5", "threadpoolctl>=3.1"]
# ///
"""Clone Meta-World's scripted pick-place expert into a small chunked policy, with DAgger.

Writes `policy.onnx` and `statistics.json` beside this file. The input `obs` [1, 30] is the frames
at steps t-4, t-2 and t, each normalised by the statistics. The output `action_chunk` [1, 12, 4] is
the actions for steps t to t+11, which the caller clips to [-1, 1].
"""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from arm import FIRST_TRAINING_SEED, FRAME, Arm, make
from metaworld.policies import SawyerPickPlaceV3Policy
from onnx import TensorProto, helper, numpy_helper
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

LAGS = (4, 2, 0)
CHUNK_SHAPE = (12, 4)
HORIZON = 8

NUM_ROUNDS = 5
EPISODES_PER_ROUND = 40
MAX_STEPS = 100  # The expert needs about 55. A stuck learner would only repeat itself.
LABEL_STRIDE = 3
ACTION_NOISE = 0.2

EXPERT = SawyerPickPlaceV3Policy()


def explore(
    env: Arm, learner: Pipeline | None, *, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Let the learner (or else the expert) drive, with noise. Yield flat (history, label) pairs."""
    observation, _ = env.reset(seed=seed)
    rng = env.np_random
    lead = rng.choice([0, 2, 4])  # A prefetched chunk is this many steps old when it starts.
    histories, frames = [], []
    for step in range(MAX_STEPS):
        frames.append(observation[FRAME])
        histories.append(np.concatenate([frames[max(0, step - lag)] for lag in LAGS]))
        if step == 0 or step % LABEL_STRIDE == seed % LABEL_STRIDE:
            yield (
                histories[step],
                env.rehearse(EXPERT.get_action, observation, CHUNK_SHAPE[0]).ravel(),
            )
        if learner is None:
            action = EXPERT.get_action(observation)
        else:
            predicted_at = max(0, step - step % HORIZON - lead)
            chunk = learner.predict([histories[predicted_at]]).reshape(CHUNK_SHAPE)
            action = chunk[step - predicted_at]
        action = action.clip(-1, 1) + rng.normal(0, ACTION_NOISE, action.shape)
        observation, _, succeeded, *_ = env.step(action.clip(-1, 1))
        if succeeded:
            return


def featurise(histories: np.ndarray) -> np.ndarray:
    """Restate raw histories as the offsets and velocities that matter. Must stay linear."""
    frames = np.reshape(histories, (len(histories), len(LAGS), len(FRAME)))
    now = frames[:, -1]
    hand, _, puck, goal = np.split(now, [3, 4, 7], axis=1)
    motion = np.diff(frames[..., :7], axis=1).reshape(len(frames), -1)
    return np.hstack([now, puck - hand, goal - hand, motion]).astype(np.float32)


def fit(histories: np.ndarray, chunks: np.ndarray, *, num_epochs: int) -> Pipeline:
    """Train a new learner that maps raw histories to flat chunks."""
    mlp = MLPRegressor(hidden_layer_sizes=(128, 128, 128), batch_size=128, random_state=0)
    mlp.set_params(max_iter=num_epochs, n_iter_no_change=num_epochs, alpha=0.01)
    learner = make_pipeline(FunctionTransformer(featurise), StandardScaler(), mlp)
    return learner.fit(histories, chunks)


def export(learner: Pipeline, *, mean: np.ndarray, std: np.ndarray) -> onnx.ModelProto:
    """Write the learner as a graph whose input frames are normalised by `mean` and `std`."""
    scaler, mlp = learner[-2], learner[-1]
    # Undoing the normalisation, featurising and scaling are all affine, so they make one layer.
    weight = featurise(np.diag(np.tile(std, len(LAGS)))) / scaler.scale_
    bias = learner[:-1].transform([np.tile(mean, len(LAGS))])[0]
    layers = [(weight, bias), *zip(mlp.coefs_, mlp.intercepts_, strict=True)]

    nodes, constants, x = [], {"shape": np.array([1, *CHUNK_SHAPE], np.int64)}, "obs"
    for i, (weight, bias) in enumerate(layers):
        constants |= {f"weight{i}": weight.astype(np.float32), f"bias{i}": bias.astype(np.float32)}
        nodes.append(helper.make_node("Gemm", [x, f"weight{i}", f"bias{i}"], [f"linear{i}"]))
        if 0 < i < len(layers) - 1:
            nodes.append(helper.make_node("Relu", [f"linear{i}"], [f"hidden{i}"]))
        x = nodes[-1].output[0]
    nodes.append(helper.make_node("Reshape", [x, "shape"], ["action_chunk"]))
    graph = helper.make_graph(
        nodes,
        "pick_place",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, len(LAGS) * len(FRAME)])],
        [helper.make_tensor_value_info("action_chunk", TensorProto.FLOAT, [1, *CHUNK_SHAPE])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The expert is clipped.
    warnings.filterwarnings("ignore", "Stochastic Optimizer")  # The epochs are a fixed budget.
    env, learner, examples = make(), None, []
    seeds = FIRST_TRAINING_SEED + np.arange(NUM_ROUNDS * EPISODES_PER_ROUND).reshape(NUM_ROUNDS, -1)
    for round_seeds in seeds.tolist():
        for seed in round_seeds:
            examples.extend(explore(env, learner, seed=seed))
        histories, chunks = map(np.array, zip(*examples, strict=True))
        learner = fit(histories, chunks, num_epochs=150)
        print(f"{len(examples)} examples, loss {learner[-1].loss_:.4f}", flush=True)

    frames = histories[:, -len(FRAME) :]
    mean, std = frames.mean(axis=0), frames.std(axis=0)
    statistics = {"state": {"mean": mean.tolist(), "std": std.tolist()}}
    folder = Path(__file__).parent
    onnx.save(export(learner, mean=mean, std=std), folder / "policy.onnx")
    (folder / "statistics.json").write_text(json.dumps(statistics, indent=2) + "\n")


if __name__ == "__main__":
    with threadpool_limits(1):  # Sums, and so the weights, would vary with the number of cores.
        main()
