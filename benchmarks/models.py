"""The files that a row runs on: each model, a copy that is rebatched by hand, and the answers."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from scipy.spatial.transform import Rotation

from tests.support import released

from .answers import CYCLE
from .forward import STATE, alone, session
from .sides import Model

LANES = 4096
ROBOTS, EPISODE_STEPS = 256, 100
"""Of the models that have answers for whole episodes."""

_Step = dict[str, np.ndarray]

_scratch = tempfile.TemporaryDirectory()
_FOLDER = Path(_scratch.name)
_CAMERAS = """
<ir_version: 8, opset_import: ["": 17]>
cameras (uint8[N, 480, 640, 3] top, uint8[N, 480, 640, 3] left, uint8[N, 480, 640, 3] right)
    => (float[N, 12] actions) <int64[4] spots = {0, 307201, 614402, 921599}> {
    a = Flatten(top)
    b = Flatten(left)
    c = Flatten(right)
    x = Gather<axis = 1>(a, spots)
    y = Gather<axis = 1>(b, spots)
    z = Gather<axis = 1>(c, spots)
    pixels = Concat<axis = 1>(x, y, z)
    actions = Cast<to = 1>(pixels)
}
"""


def go1() -> Model:
    return _with_answers(_rebatched("playground_go1"), LANES)


def go1_on_a_vector() -> Path:
    """As an export from one bare observation is: [48] to [12], by MatMul and Add."""
    graph = (model := onnx.load(released.model("playground_go1"))).graph
    for value in (*graph.input, *graph.output):
        del value.type.tensor_type.shape.dim[0]
    nodes = []
    for node in graph.node:
        if node.op_type == "Gemm":
            (x, weights, bias), product = node.input, f"{node.output[0]}_product"
            nodes.append(onnx.helper.make_node("MatMul", [x, weights], [product]))
            nodes.append(onnx.helper.make_node("Add", [product, bias], node.output))
        else:
            nodes.append(onnx.helper.make_node(node.op_type, node.input, node.output))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    onnx.save(model, path := _FOLDER / "vector.onnx")
    return path


def g1_lstm() -> Model:
    return _with_answers(_rebatched("unitree_g1_lstm"), LANES)


def g1_lstm_episodes() -> Model:
    return _with_answers(_rebatched("unitree_g1_lstm"), ROBOTS, EPISODE_STEPS)


@functools.cache
def isaaclab_g1_episodes() -> Model:
    """The bundle. Its answers come from the bare file, with the bundle's adapters written out."""
    file = released.model("isaaclab_g1_velocity")
    robot, reference = json.loads(file.with_name("robot.json").read_text()), session(str(file))
    order, pose = robot["joint_ids"], np.array(robot["default_joint_pos"])

    def play(episode: Iterable[_Step]) -> Iterator[np.ndarray]:
        history, action = [], np.zeros(len(order))
        for seen in episode:
            base = Rotation.from_quat(seen["base/quaternion"], scalar_first=True)
            terms = (
                0.2 * seen["base/angular_velocity"],
                base.apply([0, 0, -1], inverse=True),
                seen["command"],
                seen["joints/position"][order] - pose,
                0.05 * seen["joints/velocity"][order],
                action,
            )
            history = [*history[1:], terms] if history else [terms] * 5
            row = [values for term in zip(*history, strict=True) for values in term]
            (action,) = alone(reference, [{"obs": np.concatenate(row, dtype=np.float32)}])
            yield (pose + 0.25 * action)[np.argsort(order)]

    sizes = {"base/angular_velocity": 3, "base/quaternion": 4, "command": 3}
    sizes |= {"joints/position": len(order), "joints/velocity": len(order)}
    rng = np.random.default_rng(0)
    seen = {k: rng.standard_normal((CYCLE, ROBOTS, n), np.float32) for k, n in sizes.items()}
    seen["base/quaternion"] /= np.linalg.norm(seen["base/quaternion"], axis=-1, keepdims=True)
    model = Model(
        released=str(released.isaaclab_g1_bundle(_FOLDER / "isaaclab_g1")), given=str(file)
    )
    return _played(model, seen, play, EPISODE_STEPS)


def cheetah() -> Model:
    return _rebatched("sb3_sac_halfcheetah")


def cameras() -> Model:
    """Its action is a few pixels from all over each image."""
    onnx.save(onnx.parser.parse_model(_CAMERAS), path := _FOLDER / "cameras.onnx")
    return _with_answers(Model(released=str(path), given=str(path)), 1)


def as_released(model: Model) -> Model:
    return dataclasses.replace(model, given=model.released)


def _rebatched(name: str) -> Model:
    model = onnx.load(released.model(name))
    for value in (*model.graph.input, *model.graph.output):
        is_state = value.name.replace("_out", "_in") in STATE
        value.type.tensor_type.shape.dim[1 if is_state else 0].dim_param = "batch"
    del model.graph.value_info[:]
    onnx.save(model, path := _FOLDER / f"{name}.onnx")
    return Model(released=str(released.model(name)), given=str(path))


@functools.cache
def _with_answers(model: Model, lanes: int, steps: int = CYCLE) -> Model:
    rng, reference, observations = np.random.default_rng(0), session(model.released), {}
    for port in reference.get_inputs():
        shape = (CYCLE, lanes, *port.shape[1:])
        if port.type == "tensor(uint8)":
            observations[port.name] = rng.integers(256, size=shape, dtype=np.uint8)
        elif port.name not in STATE:
            observations[port.name] = rng.standard_normal(shape, np.float32)
    return _played(model, observations, functools.partial(alone, reference), steps)


def _played(
    model: Model,
    observations: dict[str, np.ndarray],
    play: Callable[[Iterable[_Step]], Iterator[np.ndarray]],
    steps: int,
) -> Model:
    """Plays each lane of the [CYCLE, lanes, ...] observations alone, and stores the answers."""

    def episode(lane: int) -> Iterator[_Step]:
        return (
            {k: v[step % CYCLE, lane] for k, v in observations.items()} for step in range(steps)
        )

    lanes = next(iter(observations.values())).shape[1]
    actions = np.stack([list(play(episode(lane))) for lane in range(lanes)], axis=1)
    with tempfile.NamedTemporaryFile(suffix=".npz", dir=_FOLDER, delete=False) as file:
        np.savez(file, actions=actions, **observations)
    return dataclasses.replace(model, answers=file.name)
