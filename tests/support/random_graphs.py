"""Seeded random graphs for one row, out of the ops that have a rule for batching."""

import math

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

SHAPES = [
    (1, 4),
    (1, 2, 3),
    (3,),
    (),
    (2, 1, 3),
    (1, 1, 4),
    (2, 3),
    (1, 2, 4, 4),
    (2, 2, 3, 2),
    (1,),
]


class RandomGraph:
    """A value is a name and a shape. Each step adds an op on some that are there already."""

    def __init__(self, seed, *, steps=10):
        self._rng = rng = np.random.default_rng(seed)
        self.opset = int(rng.choice([9, 11, 13, 18, 21]))
        self._nodes, self._weights = [], []
        self.inputs = {f"in{i}": self._pick(SHAPES) for i in range(rng.integers(1, 4))}
        self._values = list(self.inputs.items())
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        while len(self._values) < len(self.inputs) + steps:
            x = self._values[-1] if rng.random() < 0.6 else self._pick(self._values)
            if (
                (made := self._pick(makers)(*x))
                and 0 < math.prod(made[1]) <= 400
                and len(made[1]) < 6
            ):
                self._values.append((made[0], tuple(made[1])))
        self.outputs = [name for name, _ in self._values[len(self.inputs) :]]

    def model(self):
        inputs = [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
            for n, s in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self._nodes, "random", inputs, outputs, self._weights)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]
        )

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"v{len(self._nodes)}_{i}" for i in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def _constant(self, values, dtype=np.int64):
        name = f"w{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def _weight(self, *shape):
        return self._constant(self._rng.normal(scale=0.5, size=shape), np.float32)

    def _operand(self, shape):
        """Of this shape: a weight, or made from an input."""
        if self._rng.random() < 0.4:
            return self._weight(*shape)
        name, own = self._pick(self._values)
        if own == tuple(shape):
            return name
        flat = self._op("Reshape", name, self._constant([1, -1]))
        mixed = self._op("MatMul", flat, self._weight(math.prod(own), math.prod(shape)))
        return self._op("Reshape", self._op("Tanh", mixed), self._constant(shape))

    def _indices(self, shape, limit):
        """Below the limit: fixed, or chosen by a value."""
        if self._rng.random() < 0.5:
            return self._constant(self._rng.integers(limit, size=shape))
        return self._op("ArgMax", self._operand((*shape, limit)), axis=len(shape), keepdims=0)

    def _axis(self, shape):
        """Its number, and how the op is told it."""
        axis = int(self._rng.integers(len(shape)))
        return axis, axis - len(shape) * (self.opset >= 11 and self._rng.random() < 0.5)

    def _by_opset(self, kind, x, since, **settings):
        """Settings were attributes before they became inputs."""
        if self.opset < since:
            return self._op(kind, x, **settings)
        return self._op(kind, x, *map(self._constant, settings.values()))

    def make_unary(self, x, shape):
        return self._op(self._pick(["Tanh", "Sin", "Neg", "Sigmoid", "Identity"]), x), shape

    def make_binary(self, x, shape):
        other = [self._pick([size, 1]) if size > 1 else self._pick([1, 1, 3]) for size in shape]
        other = self._pick([other, other[1:], [2, *other]])
        pair = [x, self._operand(other)][:: self._pick([1, -1])]
        return self._op(self._pick(["Add", "Mul", "Max", "Sub"]), *pair), np.broadcast_shapes(
            shape, other
        )

    def make_where(self, x, shape):
        condition = self._op("Greater", self._operand(shape[-1:]), self._weight())
        return self._op("Where", condition, x, self._operand(shape)), shape

    def make_clip(self, x, shape):
        if self.opset >= 11:
            return self._op("Clip", x, self._operand(()), self._constant(2, np.float32)), shape
        return None

    def make_reshape(self, x, shape):
        sizes, left = [], math.prod(shape)
        for _ in range(self._rng.integers(4)):
            sizes.append(self._pick([n for n in range(1, left + 1) if left % n == 0]))
            left //= sizes[-1]
        return self._op("Reshape", x, self._constant([*sizes, self._pick([left, -1])])), (
            *sizes,
            left,
        )

    def make_computed_shape(self, x, shape):
        """Its size passes through floats, and is used as a value too."""
        size = self._op("Cast", self._op("Size", x), to=onnx.TensorProto.FLOAT)
        target = self._op(
            "Reshape", self._op("Cast", size, to=onnx.TensorProto.INT64), self._constant([1])
        )
        return self._op("Div", self._op("Reshape", x, target), size), (math.prod(shape),)

    def make_transpose(self, x, shape):
        order = self._rng.permutation(len(shape)).tolist()
        return shape and (self._op("Transpose", x, perm=order), [shape[axis] for axis in order])

    def make_expand(self, x, shape):
        target = [
            *self._pick([[], [2]]),
            *(size if size > 1 else self._pick([1, 3]) for size in shape),
        ]
        return target and (self._op("Expand", x, self._constant(target)), target)

    def make_reduce(self, x, shape):
        kind, keep = (
            self._pick(["ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2"]),
            self._pick([0, 1]),
        )
        axes = [axis for axis in range(len(shape)) if self._rng.random() < 0.4]
        if not axes:
            return shape and (self._op(kind, x, keepdims=keep), (1,) * len(shape) * keep)
        y = self._by_opset(kind, x, 13 if kind == "ReduceSum" else 18, axes=axes)
        self._nodes[-1].attribute.append(helper.make_attribute("keepdims", keep))
        return y, [1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes]

    def make_along_axis(self, x, shape):
        if not shape:
            return None
        _, axis = self._axis(shape)
        if self.opset >= 11 and self._rng.random() < 0.3:
            return self._op("CumSum", x, self._constant(axis)), shape
        if self.opset >= 17 and self._rng.random() < 0.3:
            scale = self._weight(*shape[axis:])
            return self._op("LayerNormalization", x, scale, axis=axis, epsilon=0.1), shape
        return self._op(self._pick(["Softmax", "LogSoftmax"]), x, axis=axis), shape

    def make_concat(self, x, shape):
        if not shape:
            return None
        axis, told = self._axis(shape)
        parts = [x, self._operand(_with(shape, axis, 2))][:: self._pick([1, -1])]
        return self._op("Concat", *parts, axis=told), _with(shape, axis, shape[axis] + 2)

    def make_part(self, x, shape):
        if not shape:
            return None
        axis, told = self._axis(shape)
        size = int(self._rng.integers(1, shape[axis] + 1))
        how = self._pick(["Slice", "Split", "TopK"])
        if how == "Split" and size < shape[axis] and self.opset >= 13:
            y, _ = self._op(
                how, x, self._constant([size, shape[axis] - size]), axis=told, outputs=2
            )
        elif how == "TopK" and self.opset >= 11:
            y, _ = self._op(how, x, self._constant([size]), axis=told, outputs=2)
        else:
            y = self._by_opset("Slice", x, 10, starts=[-size], ends=[2**31], axes=[told])
        return y, _with(shape, axis, size)

    def make_pad(self, x, shape):
        pads = self._rng.integers(2, size=(2, len(shape)))
        return shape and (
            self._by_opset("Pad", x, 11, pads=pads.ravel().tolist()),
            (shape + pads.sum(0)).tolist(),
        )

    def make_tile(self, x, shape):
        repeats = self._rng.integers(1, 3, size=len(shape))
        return shape and (self._op("Tile", x, self._constant(repeats)), (shape * repeats).tolist())

    def make_matmul(self, x, shape):
        if not shape:
            return None
        if self._rng.random() < 0.5:
            other = self._pick(
                [
                    shape[-1:],
                    (shape[-1], 3),
                    (*shape[:-2], shape[-1], 2),
                    (2, 1, 1, 1, shape[-1], 2)[-len(shape) - 1 :],
                ]
            )
            pair, shapes = (x, self._operand(other)), (shape, other)
        else:
            inner = shape[-2:][0]
            other = self._pick([(inner,), (3, inner), (*shape[:-2], 2, inner)])
            pair, shapes = (self._operand(other), x), (other, shape)
        return self._op("MatMul", *pair), np.matmul(*map(np.zeros, shapes)).shape

    def make_gemm(self, x, shape):
        if len(shape) != 2:
            return None
        turn_a, turn_b = self._pick([0, 0, 1]), self._pick([0, 1])
        rows, inner = shape[:: -1 if turn_a else 1]
        b, c = (
            self._operand((inner, 3)[:: -1 if turn_b else 1]),
            self._operand(self._pick([(3,), (rows, 3)])),
        )
        return self._op("Gemm", x, b, c, transA=turn_a, transB=turn_b), (rows, 3)

    def make_einsum(self, x, shape):
        if shape and self.opset >= 12:
            letters = "abcde"[: len(shape)]
            equation = f"{letters},{letters[0]}z->z{letters[1:]}"
            return self._op("Einsum", x, self._operand((shape[0], 2)), equation=equation), (
                2,
                *shape[1:],
            )
        return None

    def make_gather(self, x, shape):
        if not shape:
            return None
        (axis, told), wanted = self._axis(shape), self._pick([(), (2,), (1, 2)])
        table, indices = (
            self._pick([x, x, self._weight(*shape)]),
            self._indices(wanted, shape[axis]),
        )
        if self.opset < 11 and table == x and indices.startswith("v"):
            return None
        return self._op("Gather", table, indices, axis=told), (
            *shape[:axis],
            *wanted,
            *shape[axis + 1 :],
        )

    def make_elements(self, x, shape):
        if not shape or self.opset < 11:
            return None
        axis, told = self._axis(shape)
        indices = self._indices(wanted := _with(shape, axis, 1), shape[axis])
        if self._rng.random() < 0.5:
            return self._op("GatherElements", x, indices, axis=told), wanted
        return self._op("ScatterElements", x, indices, self._operand(wanted), axis=told), shape

    def make_nd(self, x, shape):
        if not shape or self.opset < 12:
            return None
        depth = int(self._rng.integers(1, len(shape) + 1))
        if self._rng.random() < 0.5:
            table = self._pick([x, x, self._weight(*shape)])
            return self._op("GatherND", table, self._indices((2, depth), min(shape))), (
                2,
                *shape[depth:],
            )
        last = self._constant([[size - 1 for size in shape[:depth]]])
        return self._op("ScatterND", x, last, self._operand((1, *shape[depth:]))), shape

    def make_one_hot(self, x, shape):
        if not shape:
            return None
        axis, told = self._axis(shape)
        best = self._op("ArgMax", self._op("Add", x, self._weight(*shape)), axis=told, keepdims=0)
        if len(shape) == 1:
            return self._op("Cast", best, to=onnx.TensorProto.FLOAT), ()
        return self._op(
            "OneHot", best, self._constant(3), self._constant([0, 1], np.float32), axis=axis
        ), _with(shape, axis, 3)

    def make_image_op(self, x, shape):
        if len(shape) != 4:
            return None
        count, channels, height, width = shape
        if (how := self._pick(["Conv", "MaxPool", "Resize"])) == "Conv":
            return self._op(how, x, self._weight(2, channels, 3, 3), pads=[1] * 4), (
                count,
                2,
                height,
                width,
            )
        if how == "Resize" and self.opset >= 13:
            larger = (count, channels, 2 * height, width + 1)
            return self._op(how, x, "", "", self._constant(larger), mode="linear"), larger
        return self._op("MaxPool", x, kernel_shape=[height, 1]), (count, channels, 1, width)

    def make_recurrent(self, x, shape):
        if len(shape) != 3:
            return None
        steps, count, size = shape
        weights = self._weight(1, 6, size), self._weight(1, 6, 2), "", ""
        every, last = self._op(
            "GRU", x, *weights, self._operand((1, count, 2)), hidden_size=2, outputs=2
        )
        return self._pick([(every, (steps, 1, count, 2)), (last, (1, count, 2))])


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def plain_session(model):
    """Without ONNX Runtime's own rewrites, which are not what is tested."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
