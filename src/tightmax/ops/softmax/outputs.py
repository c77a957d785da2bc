"""Relaxations that bound each output apart, and apply the weights afterwards."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.planes import Plane, dot
from tightmax.ops.softmax.ranges import ScoreRanges

# An output whose planes need exp of more than this takes its interval instead.
MAX_EXPONENT = 200.0


@dataclass(frozen=True)
class Draft:
    """Planes for J outputs that hold in exact arithmetic, in the rows marked `valid` (..., J).

    `gross` (..., J) is the sum of the magnitudes of the terms that were added up to make a row's
    slopes. Each term of its offset is such a term times a score or two, or is at most 4.
    """

    plane: Plane
    gross: Tensor
    valid: Tensor

    def settle(self, ranges: ScoreRanges, outputs: Tensor, constant: Tensor) -> Plane:
        """Lower planes that hold despite rounding, here and in any later weighted sum of them."""
        size = 4 * ranges.finite_box.magnitude.amax(-1, keepdim=True) + 2 * math.log(ranges.keys)
        rounding = gamma(4 * ranges.keys + 4 * LIBRARY_ULPS)
        error = rounding * (4 + self.gross * (size + 8)).detach()
        usable = self.valid & ranges.sloped[..., outputs] & (error < 1)
        fallback = Plane.constant(constant - rounding * constant.abs(), ranges.keys)
        return Plane(self.plane.slope, self.plane.offset - error).where(usable, fallback)

    def __neg__(self) -> Draft:
        return Draft(-self.plane, self.gross, self.valid)


@dataclass(frozen=True)
class OutputPlanes:
    """`below(x) ≤ softmax(x) ≤ above(x)`, a row for each output."""

    below: Plane
    above: Plane

    @classmethod
    def settle(
        cls, ranges: ScoreRanges, outputs: Tensor, below: Draft, above: Draft
    ) -> OutputPlanes:
        constant = probability_range(ranges)
        return cls(
            below.settle(ranges, outputs, constant.lower[..., outputs]),
            -(-above).settle(ranges, outputs, -constant.upper[..., outputs]),
        )

    def lower(self, weights: Tensor) -> Plane:
        """Positive weights take the planes below, and negative ones the planes above."""
        gain = weights.relu()
        loss = weights - gain
        return Plane(
            gain @ self.below.slope + loss @ self.above.slope,
            dot(gain, self.below.offset) + dot(loss, self.above.offset) - TINY,
        )

    def tighter(self, other: OutputPlanes, x: Tensor) -> OutputPlanes:
        """Output by output and side by side, the plane that is nearer to softmax at `x`."""
        return OutputPlanes(
            self.below.higher(other.below, x), -(-self.above).higher(-other.above, x)
        )


def own_key(ranges: ScoreRanges, outputs: Tensor) -> Tensor:
    """The rows `outputs` of the identity matrix."""
    return torch.eq(outputs[..., None], ranges.indices).to(ranges.box.lower.dtype)
