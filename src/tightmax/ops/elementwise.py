"""What operators that act on each entry alone have in common: lines below and above a curve."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.budget import Budget
from tightmax.core.constant import Constant
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import TINY, gamma, term_size
from tightmax.core.tensors import total
from tightmax.ops.affine import Scale
from tightmax.ops.nonlinear import (
    Linearisation,
    NonlinearOp,
    Planes,
    Ranges,
    Relaxation,
    Relaxed,
)


@dataclass(frozen=True, eq=False)
class Fan:
    """Lines `slope·x + intercept` on one side of a curve: one, or three on a leading axis.

    Any blend of them is on that side too. Position 0 is the first, ½ the second and 1 the third.
    """

    slope: Tensor
    intercept: Tensor

    def at(self, position: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.slope) == 1:
            return self.slope[0], self.intercept[0]
        share = (2 * position - 1).abs()
        rising = position >= 0.5
        # At the kink, the gradient is that of the half which `rising` picks.
        share = torch.where(position == 0.5, 2 * position - 1, share)
        slope, intercept = (
            torch.lerp(lines[1], torch.where(rising, lines[2], lines[0]), share)
            for lines in (self.slope, self.intercept)
        )
        return slope, intercept

    def widened(self, box: Interval, direction: int, steps: int) -> Fan:
        """Moved outward by the rounding of a blend, a product and a sum of `steps` terms."""
        sizes = (self.intercept.abs() + term_size(self.slope, box.magnitude)).amax(0)
        return Fan(self.slope, self.intercept + direction * (gamma(steps + 8) * sizes + TINY))


class Lines(Relaxation):
    """A line below and a line above, for each entry.

    The ranges may have a leading axis of boxes. The batch of weights then runs over them fastest.
    """

    @abstractmethod
    def pick(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, Tensor]:
        """Slope and intercept of the line below where `weights ≥ 0`, and above elsewhere."""

    @property
    @abstractmethod
    def band(self) -> tuple[Tensor, Interval]:
        """One slope, and the range of `f(x) − slope·x`."""

    @property
    @abstractmethod
    def default(self) -> Tensor:
        """The position that is tightest at the middle of the range."""

    def gap(self, box: Interval) -> Tensor:
        """The distance between the band's lines, or 0 where it is no more than rounding."""
        band = self.band[1]
        height = (band.upper - band.lower).detach()
        return torch.where(height > 1e-9 * box.magnitude + 2.0**-100, height, 0.0)

    def start(self, weights: Tensor) -> Tensor:
        return self.default.expand(self._by_box(weights).shape).reshape(weights.shape)

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        grouped = self._by_box(weights)
        slope, intercept = self.pick(grouped, None if position is None else self._by_box(position))
        offset = total((grouped * intercept).reshape(weights.shape))
        return Planes(((grouped * slope).reshape(weights.shape),), offset)

    def _by_box(self, batch: Tensor) -> Tensor:
        return batch.reshape(-1, *self.default.shape)


@dataclass(frozen=True, eq=False)
class FanLines(Lines):
    """Fans whose middle lines are parallel."""

    below: Fan
    above: Fan

    @property
    def default(self) -> Tensor:
        return torch.full_like(self.below.slope[0], 0.5)

    @property
    def band(self) -> tuple[Tensor, Interval]:
        return self.below.slope[1], Interval(self.below.intercept[1], self.above.intercept[1])

    def pick(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, Tensor]:
        if position is None:
            slope, gap = self.band
            return slope, torch.where(weights >= 0, gap.lower, gap.upper)
        below, above, positive = self.below.at(position), self.above.at(position), weights >= 0
        return torch.where(positive, below[0], above[0]), torch.where(positive, below[1], above[1])


class Elementwise(NonlinearOp):
    @abstractmethod
    def lines(self, box: Interval, terms: int) -> Lines:
        """Lines that stay sound when a sum of `terms` of their intercepts is rounded."""

    @abstractmethod
    def slopes(self, box: Interval) -> Interval:
        """Range of the derivative."""

    def split_point(self, box: Interval) -> Tensor:
        return box.midpoint

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        (x,) = inputs
        lines = self.lines(x.box, x.centre.numel())
        slope, gap = lines.band
        middle = gap.midpoint
        linearisation = Linearisation.of(
            inputs, slope * x.centre + middle, (Scale(Constant(slope)),), gap.reach(middle)
        )
        return Relaxed(self.interval(x.box), linearisation, lines)
