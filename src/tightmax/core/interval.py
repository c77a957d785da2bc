"""Elementwise ranges."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import NORMAL, TINY, inflate, round_down, round_up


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
        """Upper bound on the size of any value: the scale of its rounding errors."""
        return torch.maximum(-self.lower, self.upper) + TINY

    def reach(self, centre: Tensor) -> Tensor:
        """Upper bound on the distance from `centre` to any value."""
        return inflate(torch.maximum(self.upper - centre, centre - self.lower))

    def minus(self, centre: Tensor) -> Interval:
        return Interval(round_down(self.lower - centre), round_up(self.upper - centre))

    def meet(self, other: Interval) -> Interval:
        """Intersection of two valid ranges. A NaN says nothing, so the other range stands."""
        return Interval(torch.fmax(self.lower, other.lower), torch.fmin(self.upper, other.upper))

    def without_subnormals(self) -> Interval:
        """With each subnormal end moved outward. Ends that were rounded outward have none."""
        return Interval(-_raised(-self.lower), _raised(self.upper))


def _raised(end: Tensor) -> Tensor:
    # Only its bits tell a subnormal number from zero in a thread that flushes it.
    bits = end.detach().view(torch.int64)
    is_subnormal = (end.abs() < NORMAL) & (bits << 1 != 0)
    return torch.where(is_subnormal, NORMAL * (bits > 0).to(end.dtype), end)
