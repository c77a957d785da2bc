"""An error that has no symbols, but still knows its length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.rounding import TINY, inflate


@dataclass(frozen=True, eq=False)
class RowBalls:
    """Every `e` with `|e| ≤ box` whose rows are no longer than `radius`.

    A dense layer of width `n` widens a box about `√n` times, and a ball only by its spectral norm.
    A row runs over all of `axes` (negative), as a token's does over heads and their entries.
    `radius` has length 1 on those.
    """

    box: Tensor
    radius: Tensor
    axes: tuple[int, ...]

    @classmethod
    def of(cls, box: Tensor, radius: Tensor | None = None, *axes: int) -> RowBalls:
        """With each of the two bounds cut by the other. The default is the last axis."""
        own = _length(box, axes or (-1,))
        radius = own if radius is None else torch.fmin(own, radius)
        return cls(torch.fmin(box, radius), radius, axes or (-1,))

    def along(self, *axes: int) -> Tensor:
        """The radius of other rows."""
        others = tuple(axis for axis in axes if axis not in self.axes)
        return RowBalls.of(self.box, _length(self.radius, others), *axes).radius

    def plus(self, other: RowBalls | None) -> RowBalls:
        if other is None:
            return self
        axes = max(self.axes, other.axes, key=lambda axes: (max(axes), len(axes)))
        radius = inflate(self.along(*axes) + other.along(*axes))
        return RowBalls.of(inflate(self.box + other.box), radius, *axes)

    def without(self, entries: Tensor) -> RowBalls:
        return RowBalls.of(self.box.where(~entries, 0.0), self.radius, *self.axes)

    @property
    def is_sparse(self) -> Tensor:
        """The rows whose box is far smaller than their ball."""
        entries = self.box.numel() / self.radius.numel()
        return self.box.sum(self.axes, keepdim=True) <= 0.5 * entries**0.5 * self.radius

    def stretched(self, box: Tensor, gain: Tensor, entry: Tensor, axis: int = -1) -> RowBalls:
        """The image, within `box`, under maps that each act on one line along `axis`.

        A line of length 1 becomes one no longer than `gain`, with entries of at most `entry`.
        """
        axes = self.axes if axis in self.axes else (axis,)
        box = torch.fmin(box, inflate(self.along(axis) * entry))
        largest = gain.expand_as(box).amax(axes, keepdim=True)
        return RowBalls.of(box, inflate(self.along(*axes) * largest), *axes)


def _length(box: Tensor, axes: tuple[int, ...]) -> Tensor:
    if not axes:
        return box
    return inflate(torch.linalg.vector_norm(box, 2, axes, keepdim=True) + TINY, box.numel())


def length_of_runs(radii: Tensor, source: Tensor) -> Tensor:
    """Of rows in which each run of one `source` number is no longer than its entry of `radii`."""
    starts = source.diff(prepend=source[..., :1] - 1) != 0
    return _length(torch.where(starts, radii, 0.0), (-1,))
