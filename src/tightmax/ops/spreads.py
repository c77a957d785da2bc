"""Errors with a shape. The forward pass gives them symbols, or else keeps their lengths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.ellipsoids import row_lengths
from tightmax.core.rounding import inflate, length
from tightmax.core.row_balls import RowBalls
from tightmax.core.tensors import total
from tightmax.ops.base import LinearOp
from tightmax.ops.tangents import identity_for


@dataclass(frozen=True, eq=False)
class Spread:
    """An error `Σ_s u_s·generators[s]`, with a vector `u` of its own in each row of the last axis.

    `u` is in the unit ball of the norm whose dual is `dual`: 1 for a cube, 2 for a round ball, and
    infinity for an ℓ1 ball.
    """

    generators: Tensor
    dual: float

    @classmethod
    def of_ellipsoids(cls, factors: Tensor) -> Spread:
        return cls(factors.movedim(-1, 0), 2)

    @property
    def slots(self) -> int:
        return len(self.generators)

    @property
    def radius(self) -> Tensor:
        return inflate(length(self.generators, 0, self.dual), self.slots)

    @property
    def balls(self) -> RowBalls:
        return RowBalls.of(self.radius, row_lengths(self.generators[None], self.dual, -1))

    def radius_along(self, weights: Tensor) -> Tensor:
        products = torch.einsum("b...n,s...n->b...s", weights, self.generators)
        return total(length(products, -1, self.dual))


@dataclass(frozen=True, eq=False)
class DiagonalSpread:
    """`row_map(radii∘u)`, with `u` as in `Spread`. Its generators are made only on demand."""

    radii: Tensor
    dual: float
    row_map: LinearOp | None = None

    @property
    def slots(self) -> int:
        return self.radii.shape[-1]

    @property
    def generators(self) -> Tensor:
        units = identity_for(self.radii).reshape(self.slots, *[1] * (self.radii.dim() - 1), -1)
        return self.row_map.apply(units * self.radii) if self.row_map else units * self.radii

    @property
    def radius(self) -> Tensor:
        found = self.row_map.absolute(self.radii[None])[0] if self.row_map else self.radii
        return inflate(found, self.slots)

    @property
    def balls(self) -> RowBalls:
        is_round = self.dual > 1 and self.row_map is None
        return RowBalls.of(self.radius, self.radius.amax(-1, keepdim=True) if is_round else None)

    def radius_along(self, weights: Tensor) -> Tensor:
        weights = self.row_map.transpose(weights)[0] if self.row_map else weights
        return total(length(weights * self.radii, -1, self.dual))


type AnySpread = Spread | DiagonalSpread
