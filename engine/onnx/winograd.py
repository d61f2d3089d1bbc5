"""A ResNet's 3x3 convolutions by Winograd's method, which takes a quarter of the multiplications.

This is for the CPU alone. ONNX Runtime's convolution already runs at its peak there, so only doing
less can be faster. A GPU would spend its time launching the hundreds of small products.

After the first stage, a feature map is [rows, pixels, channels], its pixels in the order in which
4x4 tiles come out. A convolution gathers the pixels that it needs, and the rest is matrix products.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...core.specs import Array
from .editing import Editor, known_sizes, restore_weights, skeleton
from .weights import ExternalWeights

TOLERANCE = 1e-4
"""Its transforms round more than a plain convolution does."""

_TILE = 4
_POINTS = (0, 1, -1, 0.5, -2)
"""Where the polynomials are evaluated, besides infinity."""
_MIN_CHANNELS = 128
"""With fewer, the transforms would cost more than they save."""


class _Grid:
    """The order of a feature map's pixels. Tiles may overhang the map, and are never read there."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.corners = np.mgrid[:height:_TILE, :width:_TILE].reshape(2, 1, -1)
        self.pixels = (_square(_TILE) + self.corners).reshape(2, -1)

    def find(self, places: Array) -> Array:
        """The index of each [2, ...] row and column. Off the map, it is one past the last."""
        (y, x), tiles = places, self.corners.shape[-1]
        tile = y // _TILE * -(-self.width // _TILE) + x // _TILE
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        index = (y % _TILE * _TILE + x % _TILE) * tiles + tile
        return np.where(inside, index, self.pixels.shape[1])


@dataclass(frozen=True)
class _Tiled:
    value: ir.Value
    grid: _Grid


@dataclass(frozen=True)
class _Convolution:
    """A square one, padded so that at a stride of 1 it keeps the map's size."""

    kernel: ir.Value
    bias: ir.Value
    side: int
    stride: int
    dilation: int

    @classmethod
    def of(cls, node: ir.Node) -> "_Convolution | None":
        x, kernel, bias, *_ = (*node.inputs, None, None)
        if node.op_type != "Conv" or not (kernel and kernel.const_value is not None and bias):
            return None
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        _, _, *sides = kernel.const_value.shape.numpy()
        strides, dilations = given.get("strides", [1, 1]), given.get("dilations", [1, 1])
        plain = (
            len(known_sizes(x, slice(1, None)) or ()) == 3
            and all(len(set(pair)) == 1 for pair in (sides, strides, dilations))
            and [*given.get("pads", [0] * 4)] == [(sides[0] - 1) / 2 * dilations[0]] * 4
            and (given.get("group", 1), given.get("auto_pad", "NOTSET")) == (1, "NOTSET")
        )
        return cls(kernel, bias, sides[0], strides[0], dilations[0]) if plain else None


def rewritten(model: onnx.ModelProto, weights: ExternalWeights) -> onnx.ModelProto:
    """The graph with Winograd convolutions. The caller must check it against the original.

    The new kernels are added to `weights`.
    """
    edited = skeleton(model)
    restore_weights(edited, model)
    rewriter = _Rewriter(edited.graph, weights)
    for node in [*edited.graph]:
        rewriter.follow(node)
    rewriter.finish()
    edited.graph.sort()
    RemoveUnusedNodesPass()(edited)
    return ir.to_proto(edited)


class _Rewriter(Editor):
    def __init__(self, graph: ir.Graph, weights: ExternalWeights) -> None:
        super().__init__(graph, "winograd")
        self._weights = weights
        self._twins: dict[ir.Value | None, _Tiled] = {}
        """The tiled form of each feature map that has one."""
        self._matrices: dict[tuple[ir.Value, bool], list[ir.Value]] = {}
        """Cached by kernel, since several cameras share a backbone."""

    def follow(self, node: ir.Node) -> None:
        """Computes the node's output in tiles if it can. Otherwise it untiles the node's inputs."""
        twins, convolution = (
            [self._twins.get(value) for value in node.inputs],
            _Convolution.of(node),
        )
        channels = known_sizes(node.outputs[0], slice(1, 2)) or [0]
        # Tiling begins with a stage, which is where a convolution has a stride.
        if convolution and (twins[0] or (convolution.stride > 1 and channels[0] >= _MIN_CHANNELS)):
            tiled = self._convolve(twins[0] or self._tile(node.inputs[0]), convolution)
            self._twins[node.outputs[0]] = tiled
        elif node.op_type in ("Add", "Relu") and twins[0] and all(twins):
            value = self.op(node.op_type, *(twin.value for twin in twins if twin))
            self._twins[node.outputs[0]] = _Tiled(value, twins[0].grid)
        else:
            for index, twin in enumerate(twins):
                if twin is not None:
                    node.replace_input_with(index, self._untile(twin))

    def finish(self) -> None:
        """The graph's outputs are plain maps too."""
        for index, output in enumerate([*self.graph.outputs]):
            if (twin := self._twins.get(output)) is not None:
                plain = self.graph.outputs[index] = self._untile(twin)
                plain.name, output.name = output.name, plain.name

    def _tile(self, x: ir.Value | None) -> _Tiled:
        assert x is not None
        grid = _Grid(*known_sizes(x, slice(2, None)) or ())
        row, column = np.minimum(grid.pixels, [[grid.height - 1], [grid.width - 1]])
        pixels = self.op("Transpose", self.reshape(x, 0, 0, -1), perm=[0, 2, 1])
        self._twins[x] = _Tiled(self._pick(pixels, row * grid.width + column), grid)
        return self._twins[x]

    def _untile(self, x: _Tiled) -> ir.Value:
        size = x.grid.height, x.grid.width
        pixels = self._pick(x.value, x.grid.find(np.indices(size)))
        return self.reshape(self.op("Transpose", pixels, perm=[0, 2, 1]), 0, 0, *size)

    def _convolve(self, x: _Tiled, convolution: _Convolution) -> _Tiled:
        side, stride, dilation = convolution.side, convolution.stride, convolution.dilation
        grid = _Grid(-(-x.grid.height // stride), -(-x.grid.width // stride))
        pixels, by_tiles = grid.pixels.shape[1], (side, stride, dilation) == (3, 1, 1)
        matrices = self._kernel_matrices(convolution.kernel, by_tiles=by_tiles)
        inputs, outputs = known_sizes(matrices[0], slice(None)) or [0, 0]
        padded = self.op("Pad", x.value, self.constant([0, 0, 0, 0, 1, 0]))
        if by_tiles:
            read = self._pick(padded, x.grid.find(_square(_TILE + 2) - 1 + x.grid.corners))
            points, tiles = len(matrices), pixels // _TILE**2
            into = self.constant(_in_2d(np.linalg.inv(_evaluation(_TILE + 2)).T), np.float32)
            values = self.op("MatMul", into, self.reshape(read, -1, points, tiles * inputs))
            values = self.reshape(values, -1, points * tiles, inputs)
            at_points = self.split(values, [tiles] * points, axis=1)
            products = (self.op("MatMul", *pair) for pair in zip(at_points, matrices, strict=True))
            joined = self.reshape(self.op("Concat", *products, axis=1), -1, points, tiles * outputs)
            back = self.constant(_in_2d(_evaluation(_TILE).T), np.float32)
            y = self.reshape(self.op("MatMul", back, joined), -1, pixels, outputs)
        else:
            offsets = (_square(side) - side // 2) * dilation
            read = self._pick(padded, x.grid.find(offsets + stride * grid.pixels[:, None]).T)
            y = self.op("MatMul", self.reshape(read, -1, pixels, inputs), matrices[0])
        return _Tiled(self.op("Add", y, convolution.bias), grid)

    def _kernel_matrices(self, kernel: ir.Value, *, by_tiles: bool) -> list[ir.Value]:
        """The kernel as matrices: with `by_tiles`, one for each evaluation point, since ONNX
        Runtime prepacks only 2D weights.
        """
        if (key := (kernel, by_tiles)) not in self._matrices:
            assert kernel.const_value is not None
            weights = self._weights.values(ir.serde.serialize_tensor(kernel.const_value))
            outputs, inputs, *_ = weights.shape
            taps = weights.transpose(2, 3, 1, 0).reshape(-1, inputs, outputs)
            if by_tiles:
                matrices = np.tensordot(_in_2d(_evaluation(3)).astype(np.float32), taps, 1)
            else:
                matrices = taps.reshape(1, -1, outputs)
            self._matrices[key] = [self._weight(matrix) for matrix in matrices]
        return self._matrices[key]

    def _weight(self, matrix: Array) -> ir.Value:
        raw = matrix.astype("<f4", copy=False).tobytes()
        tensor = self._weights.add(self._name(), onnx.TensorProto.FLOAT, matrix.shape, raw)
        return self.initializer(ir.serde.deserialize_tensor(tensor))

    def _pick(self, x: ir.Value, pixels: Array) -> ir.Value:
        return self.op("Gather", x, self.constant(pixels.ravel()), axis=1)


def _square(side: int) -> Array:
    return np.mgrid[:side, :side].reshape(2, -1, 1)


def _evaluation(terms: int) -> Array:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_2d(matrix: Array) -> Array:
    return np.kron(matrix, matrix)
