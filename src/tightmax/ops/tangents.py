"""Linear maps that linearisations are made of. No graph holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.ellipsoids import largest_singular_value
from tightmax.core.rounding import gamma, inflate, length
from tightmax.core.row_balls import RowBalls
from tightmax.ops.base import LinearOp


def identity_for(rows: Tensor) -> Tensor:
    return torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)


@dataclass(frozen=True, eq=False)
class RowMatrices(LinearOp):
    """Each row (..., n) times a matrix (..., m, n) of its own."""

    mixes = True

    matrix: Tensor

    def apply(self, *inputs: Tensor) -> Tensor:
        return torch.einsum("b...n,...mn->b...m", inputs[0], self.matrix)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (RowMatrices(self.matrix.mT).apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return RowMatrices(self.matrix.abs()).apply(*inputs)

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(max(self.matrix.shape[-2:])) * self.absolute(magnitudes[0][None])[0]

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        gains = inflate(length(self.matrix), self.matrix.shape[-1])
        return RowBalls.of(torch.fmin(box, inflate(balls.along(-1) * gains)))


@dataclass(frozen=True, eq=False)
class LeftProduct(LinearOp):
    """`matrix @ x`, for (..., m, k) and (..., k, n)."""

    mixes = True

    matrix: Tensor

    @property
    def left_factor(self) -> Tensor:
        return self.matrix

    def apply(self, *inputs: Tensor) -> Tensor:
        return torch.einsum("b...kn,...mk->b...mn", inputs[0], self.matrix)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (LeftProduct(self.matrix.mT).apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        return LeftProduct(self.matrix.abs()).apply(*inputs)

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        inner = self.matrix.shape[-1]
        if -2 in balls.axes:
            gain = largest_singular_value(self.matrix)[..., None, None]
            return balls.stretched(box, gain, inflate(length(self.matrix), inner)[..., None], -2)
        # Each new row is a weighted sum of old ones.
        heads = [axis for axis in balls.axes if axis < -2]
        weights = self.matrix.abs().amax(heads, keepdim=True) if heads else self.matrix.abs()
        return RowBalls.of(box, inflate(weights @ balls.radius, inner), *balls.axes)


@dataclass(frozen=True, eq=False)
class RankOne(LinearOp):
    """`scale∘x + left·(right·x)` in each row: a matrix that is never stored.

    The three broadcast to the rows. `gain` bounds its spectral norm, if a tight one is known.
    """

    mixes = True

    scale: Tensor
    left: Tensor
    right: Tensor
    gain: Tensor | None = None

    @classmethod
    def centring(cls, weights: Tensor) -> RankOne:
        """`x − weights·x`."""
        one = torch.ones_like(weights)
        return cls(one, -one, weights)

    def apply(self, *inputs: Tensor) -> Tensor:
        shares = torch.einsum("b...n,...n->b...", inputs[0], self.right)
        return torch.addcmul(inputs[0] * self.scale, shares[..., None], self.left)

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (RankOne(self.scale, self.right, self.left).apply(weights),)

    def absolute(self, *inputs: Tensor) -> Tensor:
        own = self.left * self.right  # its share of the diagonal, which may cancel the scale
        diagonal = (self.scale + own).abs() - own.abs()
        return RankOne(diagonal, self.left.abs(), self.right.abs()).apply(*inputs).abs()

    def term_sizes(self, magnitudes: Tensor) -> Tensor:
        return 2 * RankOne(self.scale.abs(), self.left.abs(), self.right.abs()).apply(magnitudes)

    def rounding(self, *magnitudes: Tensor) -> Tensor:
        return gamma(self.right.shape[-1] + 4) * self.term_sizes(magnitudes[0][None])[0]

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        outer, steps = length(self.right)[..., None], 4 * self.right.shape[-1]
        row = self.scale.abs().amax(-1, keepdim=True) + length(self.left)[..., None] * outer
        entry = self.scale.abs() + inflate(self.left.abs()) * outer
        row = row if self.gain is None else self.gain
        return balls.stretched(box, inflate(row, steps), inflate(entry, steps))


@dataclass(frozen=True, eq=False)
class Chain(LinearOp):
    """`second(first(x))`, for two maps of each row. `gain` bounds its spectral norm."""

    mixes = True

    first: LinearOp
    second: LinearOp
    gain: Tensor

    def apply(self, *inputs: Tensor) -> Tensor:
        return self.second.apply(self.first.apply(*inputs))

    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        return self.first.transpose(*self.second.transpose(weights))

    def absolute(self, *inputs: Tensor) -> Tensor:
        return self.second.absolute(self.first.absolute(*inputs))

    def term_sizes(self, magnitudes: Tensor) -> Tensor:
        return self.second.term_sizes(self.first.term_sizes(magnitudes))

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls:
        return balls.stretched(box, self.gain, self.gain)
