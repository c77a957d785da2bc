"""Lines for a curve that bends one way only: its chord, and a tangent at any point."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.ops.elementwise import Lines

# From points to the slopes and intercepts of tangents there, moved outward by their rounding.
Tangents = Callable[[Tensor, Interval, Tensor, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class ChordAndTangents(Lines):
    """`f(t) + f'(t)·(x − t) ≤ f(x) ≤ chord` on `box` where `side` is 1 (convex), reversed at −1.

    Position 0 touches at the lower end, 1 at the upper end, and ½ at `middle`, where the tangent is
    parallel to the chord.
    """

    tangents: Tangents
    summands: int
    box: Interval
    middle: Tensor
    side: Tensor
    chord: Tensor
    intercepts: Interval  # of the two lines with the chord's slope

    @property
    def default(self) -> Tensor:
        return torch.full_like(self.chord, 0.5)

    @property
    def band(self) -> tuple[Tensor, Interval]:
        return self.chord, self.intercepts

    def pick(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, Tensor]:
        level = torch.where(weights >= 0, self.intercepts.lower, self.intercepts.upper)
        if position is None:
            return self.chord, level
        lower, upper = self.box.lower, self.box.upper
        span = torch.where(position >= 0.5, upper - self.middle, self.middle - lower)
        point = torch.addcmul(self.middle, 2 * position - 1, span)
        if point.dtype == torch.float64:
            point = point.clamp(lower, upper)
        slope, intercept = self.tangents(point, self.box, self.side, self.summands)
        touches = (weights >= 0) == (self.side > 0)
        return torch.where(touches, slope, self.chord), torch.where(touches, intercept, level)
