"""Elementwise ranges."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import inflate, round_down, round_up


@dataclass(frozen=True)
class Interval:
    """Every true value lies in `[lower, upper]`. Both are float64 tensors of one shape."""

    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor) -> Interval:
        radius = radius + 0 * centre.detach()  # a centre that overflowed says nothing
        return cls(round_down(centre - radius), round_up(centre + radius))

    @property
    def midpoint(self) -> Tensor:
        return self.lower / 2 + self.upper / 2

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.lower, self.upper)

    def reach(self, centre: Tensor) -> Tensor:
        """Upper bound on the distance from `centre` to any value."""
        return inflate(torch.maximum(self.upper - centre, centre - self.lower))

    def minus(self, centre: Tensor) -> Interval:
        return Interval(round_down(self.lower - centre), round_up(self.upper - centre))

    def meet(self, other: Interval) -> Interval:
        """Intersection of two valid ranges. A NaN says nothing, so the other range stands."""
        return Interval(torch.fmax(self.lower, other.lower), torch.fmin(self.upper, other.upper))
