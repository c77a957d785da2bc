"""Operators that only move, copy or add values. Axes count from 0 and are never negative."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.graph import Shape
from tightmax.core.rounding import gamma, inflate
from tightmax.core.row_balls import RowBalls, length_of_runs
from tightmax.ops.base import LinearOp


class _Rearrangement(LinearOp):
    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls | None:
        """Unless entries are copied, any that come from one old row lie in its ball."""
        if not box.dim() or self.rounding(balls.box) is not None:
            return None
        rows = torch.arange(balls.radius.numel()).to(box).reshape(balls.radius.shape) + 1
        radii, source = (self.apply(t.expand_as(balls.box)[None])[0] for t in (balls.radius, rows))
        axes = [
            a for a in range(-box.dim(), 0) if box.shape[a] > 1 and not source.diff(dim=a).any()
        ]
        if axes:
            return RowBalls.of(box, radii.amax(axes, keepdim=True), *axes)
        return RowBalls.of(box, length_of_runs(radii, source))


@dataclass(frozen=True, eq=False)
class Reshape(_Rearrangement):
    """The same values in row-major order, in another shape."""

    source: Shape
    shape: Shape

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(len(inputs[0]), *self.shape)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (weights.reshape(len(weights), *self.source),)


@dataclass(frozen=True, eq=False)
class Permute(LinearOp):
    """Output axis `i` is input axis `order[i]`."""

    order: tuple[int, ...]

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0].permute(0, *(axis + 1 for axis in self.order))

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (weights.permute(0, *(self.order.index(i) + 1 for i in range(len(self.order)))),)

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        axes = tuple(self.order.index(axis % box.dim()) - box.dim() for axis in balls.axes)
        return RowBalls(box, self.apply(balls.radius[None])[0], axes)


def _spread(values: Tensor, axis: int, index: Tensor, size: int) -> Tensor:
    shape = list(values.shape)
    shape[axis + 1] = size
    return values.new_zeros(shape).index_add(axis + 1, index, values)


@dataclass(frozen=True, eq=False)
class Gather(_Rearrangement):
    """Entries `index` (one axis, repeats allowed) of an input axis of length `size`."""

    axis: int
    index: Tensor
    size: int

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0].index_select(self.axis + 1, self.index)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (_spread(weights, self.axis, self.index, self.size),)

    def rounding(self, *magnitudes: Tensor) -> Tensor | None:
        repeats = int(self.index.bincount().max())
        return gamma(repeats) * self.apply(magnitudes[0][None])[0] if repeats > 1 else None


@dataclass(frozen=True, eq=False)
class Scatter(_Rearrangement):
    """The input placed at distinct entries `index` of an axis of `size` zeros."""

    axis: int
    index: Tensor
    size: int

    def apply(self, *inputs: Tensor) -> Tensor:
        return _spread(inputs[0], self.axis, self.index, self.size)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (weights.index_select(self.axis + 1, self.index),)


@dataclass(frozen=True, eq=False)
class Sum(LinearOp):
    """Sum over an axis of length `size`, which stays with length 1."""

    mixes = True

    axis: int
    size: int

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sum(self.axis + 1, keepdim=True)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        shape = list(weights.shape)
        shape[self.axis + 1] = self.size
        return (weights.expand(shape),)

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(self.size) * magnitudes[0].sum(self.axis, keepdim=True)

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        terms = self.size**0.5 if self.axis - box.dim() in balls.axes else 1
        radius = inflate(terms * balls.radius.sum(self.axis, keepdim=True), self.size)
        return RowBalls.of(box, radius, *balls.axes)


@dataclass(frozen=True, eq=False)
class Add(LinearOp):
    """Sum of two perturbed tensors of one shape."""

    def apply(self, *inputs: Tensor) -> Tensor:
        return sum(inputs[1:], inputs[0])

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return weights, weights

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(1) * (magnitudes[0] + magnitudes[1])

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        return balls
