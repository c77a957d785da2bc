"""The rectifier. The readers write Clip, Min, Max and max pooling with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import gamma, inflate
from tightmax.ops.elementwise import Elementwise, Lines


@dataclass(frozen=True, eq=False)
class Triangle(Lines):
    """`a·x ≤ relu(x) ≤ chord·x + height` on `[l, u]`, for any `a` in [0, 1] (Ehlers, 2017).

    The position is `a`. Where the sign of `x` is known, both lines are the function itself.
    """

    chord: Tensor
    height: Tensor
    rounding: Tensor  # of `weights·a`
    unstable: Tensor
    steep: Tensor  # 1 where the range is mostly positive, else 0

    @property
    def default(self) -> Tensor:
        return self.steep

    @property
    def band(self) -> tuple[Tensor, Interval]:
        return self.chord, Interval(torch.zeros_like(self.height), self.height)

    def pick(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, Tensor]:
        below = self.steep if position is None else torch.where(self.unstable, position, self.steep)
        positive = weights >= 0
        slope = torch.where(positive, below, self.chord)
        return slope, torch.where(positive, -self.rounding, self.height)


@dataclass(frozen=True, eq=False)
class Relu(Elementwise):
    """`max(x, 0)`."""

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def interval(self, *inputs: Interval) -> Interval:
        return Interval(inputs[0].lower.relu(), inputs[0].upper.relu())

    def slopes(self, box: Interval) -> Interval:
        return Interval((box.lower >= 0).to(box.lower), (~(box.upper < 0)).to(box.lower))

    def split_point(self, box: Interval) -> Tensor:
        return torch.where((box.lower < 0) & (box.upper > 0), 0.0, box.midpoint)

    def lines(self, box: Interval, terms: int) -> Triangle:
        under, over = (-box.lower).relu(), box.upper.relu()
        unstable = ~((under == 0) | (over == 0))
        steep = (over > under).to(over.dtype)
        chord = torch.where(unstable, over / torch.where(unstable, over + under, 1.0), steep)
        # The line clears both ends whatever rounding did to its slope.
        rounding = gamma(2) * (over + under) * unstable
        height = inflate(torch.maximum(chord * under, (1 - chord) * over) + 2 * rounding, terms)
        return Triangle(chord, height, rounding, unstable, steep)
