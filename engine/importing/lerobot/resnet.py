# pyright: basic, reportMissingImports=false
"""A ResNet's 3x3 convolutions by Winograd's method, which takes a quarter of the multiplications.

ONNX Runtime's own convolution already runs at the CPU's peak, so only doing less can be faster.
After the first stage, a feature map is [rows, pixels, channels], its pixels in the order in which
4x4 tiles come out. A convolution gathers the pixels that it needs, and the rest is matrix products.
"""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

_TILE = 4
_POINTS = (0, 1, -1, 0.5, -2)
"""Where the polynomials are evaluated, besides infinity."""


class _Grid:
    """The order of a feature map's pixels. Tiles may overhang the map, and are never read there."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.corners = np.mgrid[:height:_TILE, :width:_TILE].reshape(2, 1, -1)
        self.pixels = (_square(_TILE) + self.corners).reshape(2, -1)

    def find(self, places: np.ndarray) -> torch.Tensor:
        """The index of each [2, ...] row and column. Off the map, it is one past the last."""
        (y, x), tiles = places, self.corners.shape[-1]
        tile = y // _TILE * -(-self.width // _TILE) + x // _TILE
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        index = (y % _TILE * _TILE + x % _TILE) * tiles + tile
        return torch.tensor(np.where(inside, index, self.pixels.shape[1]))


def _square(side: int) -> np.ndarray:
    return np.mgrid[:side, :side].reshape(2, -1, 1)


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_2d(matrix: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.kron(matrix, matrix))


class _Convolution(torch.nn.Module):
    """With its frozen batch norm folded in."""

    def __init__(self, convolution: Any, norm: Any, grid: _Grid) -> None:
        super().__init__()
        (side, _), (stride, _) = convolution.kernel_size, convolution.stride
        scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        kernel = (convolution.weight.double().permute(2, 3, 1, 0) * scale).flatten(0, 1)
        self.bias = torch.nn.Buffer((norm.bias - norm.running_mean * scale).float())
        self.grid = _Grid(-(-grid.height // stride), -(-grid.width // stride))
        dilation, _ = convolution.dilation
        self.tiled = (side, stride, dilation) == (3, 1, 1)
        if self.tiled:
            reads = grid.find(_square(_TILE + 2) - 1 + grid.corners)
            kernel = torch.tensordot(_in_2d(_evaluation(3)), kernel, 1)
            self.into = torch.nn.Buffer(_in_2d(np.linalg.inv(_evaluation(_TILE + 2)).T).float())
            self.back = torch.nn.Buffer(_in_2d(_evaluation(_TILE).T).float())
        else:
            offsets = (_square(side) - side // 2) * dilation
            reads = grid.find(offsets + stride * self.grid.pixels[:, None]).T
            kernel = kernel.flatten(0, 1)
        self.reads = torch.nn.Buffer(reads.flatten())
        # One matrix for each point, since ONNX Runtime packs only 2D weights ahead of time.
        self.kernels = torch.nn.ParameterList(
            k.float() for k in (kernel if self.tiled else [kernel])
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        read, pixels = (
            functional.pad(x, (0, 0, 0, 1)).index_select(1, self.reads),
            self.grid.pixels.shape[1],
        )
        inputs, outputs = self.kernels[0].shape
        if not self.tiled:
            return read.reshape(-1, pixels, inputs) @ self.kernels[0] + self.bias
        points, tiles = len(self.kernels), pixels // _TILE**2
        values = self.into @ read.reshape(-1, points, tiles * inputs)
        at_points = values.reshape(-1, points * tiles, inputs).split(tiles, dim=1)
        products = torch.cat([v @ k for v, k in zip(at_points, self.kernels, strict=True)], dim=1)
        tiled = self.back @ products.reshape(-1, points, tiles * outputs)
        return tiled.reshape(-1, pixels, outputs) + self.bias


class _Block(torch.nn.Module):
    def __init__(self, block: Any, grid: _Grid) -> None:
        super().__init__()
        self.skip = (
            _Convolution(block.downsample[0], block.downsample[1], grid)
            if block.downsample
            else torch.nn.Identity()
        )
        self.layers = torch.nn.ModuleList()
        for number in filter(lambda n: hasattr(block, f"conv{n}"), (1, 2, 3)):
            pair = getattr(block, f"conv{number}"), getattr(block, f"bn{number}")
            self.layers.append(layer := _Convolution(*pair, grid))
            grid = layer.grid
        self.grid = grid

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(y.relu())
        return (y + self.skip(x)).relu()


class TiledResNet(torch.nn.Module):
    """From [rows, 3, height, width] of one size, [rows, cells, channels] in reading order."""

    def __init__(self, backbone: Any, height: int, width: int) -> None:
        super().__init__()
        # With so few channels, the transforms would cost more than they save.
        early = ("conv1", "bn1", "relu", "maxpool", "layer1")
        self.stem = torch.nn.Sequential(*(getattr(backbone, name) for name in early))
        grid = _Grid(*self.stem(torch.zeros(1, 3, height, width)).shape[2:])
        y, x = np.minimum(grid.pixels, [[grid.height - 1], [grid.width - 1]])
        self.tiling, self.blocks = (
            torch.nn.Buffer(torch.tensor(y * grid.width + x)),
            torch.nn.Sequential(),
        )
        for stage in (backbone.layer2, backbone.layer3, backbone.layer4):
            for block in stage:
                self.blocks.append(tiled := _Block(block, grid))
                grid = tiled.grid
        self.size = grid.height, grid.width
        self.reading = torch.nn.Buffer(grid.find(np.indices(self.size)).flatten())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.stem(images).flatten(2).transpose(1, 2).index_select(1, self.tiling)
        return self.blocks(x).index_select(1, self.reading)
