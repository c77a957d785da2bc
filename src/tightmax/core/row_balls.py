"""An error that has no symbols, but still knows its length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import inflate, length


@dataclass(frozen=True, eq=False)
class RowBalls:
    """Every `e` with `|e| ≤ box` whose rows along `axis` (negative) are no longer than `radius`.

    A dense layer of width `n` widens a box about `√n` times, and a ball only by its spectral norm.
    `radius` has length 1 on `axis`.
    """

    box: Tensor
    radius: Tensor
    axis: int

    @classmethod
    def of(cls, box: Tensor, radius: Tensor | None = None, axis: int = -1) -> RowBalls:
        """With each of the two bounds cut by the other."""
        own = inflate(length(box, axis).unsqueeze(axis), box.shape[axis])
        radius = own if radius is None else torch.fmin(own, radius)
        return cls(torch.fmin(box, radius), radius, axis)

    def along(self, axis: int) -> Tensor:
        return self.radius if axis == self.axis else RowBalls.of(self.box, None, axis).radius

    def plus(self, other: RowBalls | None) -> RowBalls:
        if other is None:
            return self
        axis = max(self.axis, other.axis)
        radius = inflate(self.along(axis) + other.along(axis))
        return RowBalls.of(inflate(self.box + other.box), radius, axis)

    def stretched(self, box: Tensor, row: Tensor, entry: Tensor | None = None) -> RowBalls:
        """The image, within `box`, under a map with these gains from a row's length."""
        if entry is not None:
            box = torch.fmin(box, inflate(self.radius * entry))
        return RowBalls.of(box, inflate(self.radius * row), self.axis)


def length_of_runs(radii: Tensor, source: Tensor, axis: int = -1) -> Tensor:
    """Of rows in which each run of one `source` number is no longer than its entry of `radii`."""
    starts = source.diff(dim=axis, prepend=source.narrow(axis, 0, 1) - 1) != 0
    return inflate(length(torch.where(starts, radii, 0.0), axis), radii.shape[axis]).unsqueeze(axis)
