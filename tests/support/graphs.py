"""Small ONNX models with seeded weights, shaped as real exporters shape theirs."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser


def write(path, text, *, opset=17, seed=0, **weights):
    """A weight is an array, or the shape of a random one."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]>\ngraph {text}')
    rng = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.normal(scale=0.5, size=value).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def mlp(path, inputs=4, outputs=2, *, seed=0, last="Identity"):
    text = f"""(float[1, {inputs}] obs) => (float[1, {outputs}] actions) {{
        a = MatMul(obs, w1)  b = Tanh(a)  c = MatMul(b, w2)  actions = {last}(c) }}"""
    return write(path, text, seed=seed, w1=(inputs, 16), w2=(16, outputs))


def lstm(path, inputs=4, outputs=2, *, seed=0):
    """As torch's dynamo exporter leaves it, with batch 1 baked into a Reshape."""
    text = f"""(float[1, {inputs}] obs, float[1, 1, 8] h_in, float[1, 1, 8] c_in)
        => (float[1, {outputs}] actions, float[1, 1, 8] h_out, float[1, 1, 8] c_out) {{
        x = Unsqueeze(obs, zero)
        y, h_out, c_out = LSTM <hidden_size = 8> (x, w, r, b, "", h_in, c_in)
        t = Transpose <perm = [0, 2, 1, 3]> (y)
        s = Reshape(t, shape)  z = Squeeze(s, zero)  actions = MatMul(z, head) }}"""
    constants = {"zero": np.array([0]), "shape": np.array([1, 1, 8])}
    weights = {"w": (1, 32, inputs), "r": (1, 32, 8), "b": (1, 64), "head": (8, outputs)}
    return write(path, text, seed=seed, **constants, **weights)


def echo(path, *shape, dtype="float"):
    """Its action is its input, which shows what the adapters made."""
    dims = ", ".join(map(str, (1, *shape)))
    text = f"({dtype}[{dims}] obs) => ({dtype}[{dims}] actions) {{ actions = Identity(obs) }}"
    return write(path, text)


def original(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


class Alone:
    """One episode on plain ONNX Runtime at batch 1: the slow twin of everything served."""

    def __init__(self, session, action="actions", state=None):
        names = {value.name: value for value in session.get_inputs()}
        if state is None:
            state = {name: name.replace("_in", "_out") for name in names if name.endswith("_in")}
        self._session, self._action, self._state = session, action, state
        self._shapes = {
            name: [size if isinstance(size, int) else 1 for size in value.shape]
            for name, value in names.items()
        }
        self._carried = {name: np.zeros(self._shapes[name], np.float32) for name in state}

    def act(self, observation):
        if not isinstance(observation, dict):
            observation = {next(iter(self._shapes)): observation}
        feeds = {
            k: np.array(v, np.float32).reshape(self._shapes[k]) for k, v in observation.items()
        }
        outputs = [self._action, *self._state.values()]
        action, *state = self._session.run(outputs, feeds | self._carried)
        self._carried = dict(zip(self._state, state, strict=True))
        return action[0] if action.shape[:1] == (1,) else action
