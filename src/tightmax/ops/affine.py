"""Affine maps with weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.constant import Constant
from tightmax.core.ellipsoids import largest_singular_value
from tightmax.core.graph import Shape
from tightmax.core.rounding import gamma, inflate, length
from tightmax.core.row_balls import RowBalls
from tightmax.core.tensors import PIECE, by_pieces
from tightmax.ops.base import LinearOp


@dataclass(frozen=True, eq=False)
class Shift(LinearOp):
    """`x + offset`, where the offset broadcasts to the shape of `x`."""

    offset: Constant

    @property
    def bias(self) -> Tensor:
        return self.offset.value

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + self.offset.value

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (weights,)

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(1) * magnitudes[0] + self.offset.slack(gamma(1))

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        return balls


@dataclass(frozen=True, eq=False)
class Scale(LinearOp):
    """`x · factor`, where the factor broadcasts to the shape of `x`."""

    factor: Constant

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * self.factor.value

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * self.factor.value.abs()

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return magnitudes[0] * self.factor.slack(gamma(1))

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        sizes = inflate(self.factor.value.abs()).expand_as(box)
        radius = inflate(balls.radius * sizes.amax(balls.axes, keepdim=True))
        return RowBalls.of(box, radius, *balls.axes)


@dataclass(frozen=True, eq=False)
class Dense(LinearOp):
    """`x @ weight`: (..., n) by (n, m), or (..., r, n) by (..., n, m) that broadcasts to `x`."""

    mixes = True

    weight: Constant

    def apply(self, *inputs: Tensor) -> Tensor:
        return _product(inputs[0], self.weight.value)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (_product(weights, self.weight.value.mT),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return _product(inputs[0], self.weight.value.abs())

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return magnitudes[0] @ self.weight.slack(gamma(max(self.weight.value.shape[-2:])))

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        weight = self.weight.value
        row, entry = largest_singular_value(weight), inflate(length(weight, -2), weight.shape[-2])
        if weight.dim() > 2:
            row, entry = row[..., None, None], entry[..., None, :]
        return balls.stretched(box, row, entry)


def _product(batch: Tensor, matrix: Tensor) -> Tensor:
    """`batch @ matrix` in a few large products, without copying the matrix for each item."""
    if matrix.dim() == 2:
        return (batch.reshape(-1, len(matrix)) @ matrix).reshape(*batch.shape[:-1], matrix.shape[1])
    return torch.einsum("b...rn,...nm->b...rm", batch, matrix)


@dataclass(frozen=True, eq=False)
class Centre(LinearOp):
    """`x` minus its mean over the last axis."""

    mixes = True

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0] - inputs[0].mean(-1, keepdim=True)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        size = inputs[0].shape[-1]
        return inputs[0] * (1 - 2 / size) + inputs[0].mean(-1, keepdim=True)

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        size = magnitudes[0].shape[-1]
        return gamma(size + 2) * (magnitudes[0] + magnitudes[0].mean(-1, keepdim=True))

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        one, mean = box.new_ones(()), balls.along(-1) * box.shape[-1] ** -0.5
        return balls.stretched(box.fmin(inflate(balls.box + mean, 4)), one, one)


@dataclass(frozen=True, eq=False)
class Conv(LinearOp):
    """Convolution without bias over one to three axes of an input of shape `source` (N, C, ...).

    The weight is (out, C / groups, ...), and `padding` adds zeros to both ends of each axis.
    """

    mixes = True

    weight: Constant
    source: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def _convolve(self, batch: Tensor, kernel: Tensor, extra: list[int] | None = None) -> Tensor:
        settings = None, self.stride, self.padding, self.dilation, extra is not None
        ends = extra or [0] * len(self.stride)
        # torch copies each image once for each place in the kernel.
        result = by_pieces(
            lambda images: torch.convolution(images, kernel, *settings, ends, self.groups),
            batch.flatten(0, 1),
            PIECE / math.prod(kernel.shape[2:]),
        )
        return result.unflatten(0, batch.shape[:2])

    def apply(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.weight.value)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        kernel = self.weight.value
        settings = self.source[2:], kernel.shape[2:], self.stride, self.padding, self.dilation
        unreached = [
            (size + 2 * padding - dilation * (width - 1) - 1) % stride
            for size, width, stride, padding, dilation in zip(*settings, strict=True)
        ]
        return (self._convolve(weights, kernel, unreached),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.weight.value.abs())

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        kernel = self.weight.value
        terms = max(kernel.shape[:2]) * kernel[0, 0].numel()
        return self._convolve(magnitudes[0][None], self.weight.slack(gamma(terms)))[0]
