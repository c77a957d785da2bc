"""Affine functions of the scores, and the lines that bound exp."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, round_down, round_up


@dataclass(frozen=True)
class Plane:
    """`slope·x + offset`, with `slope` (..., M, K) and `offset` (..., M)."""

    slope: Tensor
    offset: Tensor

    @classmethod
    def constant(cls, offset: Tensor, keys: int) -> Plane:
        return cls(offset.new_zeros(*offset.shape, keys), offset)

    def __call__(self, x: Tensor) -> Tensor:
        return dot(self.slope, x) + self.offset

    def __neg__(self) -> Plane:
        return Plane(-self.slope, -self.offset)

    def where(self, chosen: Tensor, other: Plane) -> Plane:
        """This plane in the rows `chosen` (..., M), and `other` in the rest."""
        return Plane(
            torch.where(chosen[..., None], self.slope, other.slope),
            torch.where(chosen, self.offset, other.offset),
        )

    def higher(self, other: Plane, x: Tensor) -> Plane:
        """Row by row, the plane that is higher at `x`."""
        return self.where(self(x) >= other(x), other)


class Relaxation(Protocol):
    """What a method has precomputed from the ranges of the scores."""

    def lower(self, weights: Tensor) -> Plane:
        """A plane below `weights·softmax(x)` within the ranges. `weights` is (..., M, K)."""


def dot(rows: Tensor, vector: Tensor) -> Tensor:
    """(..., M, K) times (..., K), giving (..., M)."""
    # This way round is four times faster on a CPU than `rows @ vector`.
    return (vector.unsqueeze(-2) @ rows.mT).squeeze(-2)


def largest(weights: Tensor) -> Tensor:
    """The largest magnitude in each row: the scale of its rounding errors."""
    return weights.detach().abs().amax(-1) + TINY


def sum_error(keys: int) -> float:
    """Error in the logarithm of a sum of exponentials that was shifted by its largest term.

    The sum is at least 1 and is off by under `3K + 4·LIBRARY_ULPS` units, and its logarithm is at
    most `log K`.
    """
    return gamma(2 * keys + LIBRARY_ULPS * (2 + keys.bit_length()))


def exp_range(exponent: Interval) -> Interval:
    """Outward range of exp."""
    return Interval(
        round_down(exponent.lower.exp(), LIBRARY_ULPS).clamp_min(0),
        round_up(exponent.upper.exp(), LIBRARY_ULPS),
    )


def chord_slope(exponent: Interval) -> Tensor:
    """Slope of the chord of exp, which at zero width is the tangent's."""
    width = exponent.upper - exponent.lower
    wide = width > 1e-8
    safe = torch.where(wide, width, 1.0)
    return exponent.upper.exp() * torch.where(wide, -torch.expm1(-safe) / safe, 1 - width / 2)


def exp_intercept(exponent: Interval, slope: Tensor) -> Tensor:
    """An intercept with `eᶻ ≤ slope·z + intercept` on the range, for any `slope ≥ 0`.

    exp is convex, so it is enough that the line clears both ends.
    """

    def clearance(z: Tensor) -> Tensor:
        height, line = z.exp(), slope * z
        return height - line + gamma(LIBRARY_ULPS + 2) * (height + line.abs())

    return torch.maximum(clearance(exponent.lower), clearance(exponent.upper)) + TINY
