"""What an operator must state. Shapes in these docstrings leave out the leading batch axis."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY, inflate
from tightmax.core.row_balls import RowBalls


class Op(ABC):
    """A frozen dataclass of static settings and weights."""

    # Whether an entry of the output can depend on several entries of one input.
    mixes: ClassVar[bool] = False
    heft: ClassVar[int] = 1

    @abstractmethod
    def evaluate(self, *inputs: Tensor) -> Tensor:
        """The value, on inputs that carry one extra leading batch axis."""

    @abstractmethod
    def interval(self, *inputs: Interval) -> Interval:
        """Encloses the true value over boxes, rounding included. No batch axis."""

    @abstractmethod
    def influence(self, position: int, marks: Tensor) -> Tensor:
        """Positive wherever the output depends on a marked entry of that input. Batched.

        The result may have length 1 on an axis along which it is constant.
        """


class LinearOp(Op):
    """An affine map `W·x + b`. `apply`, `transpose` and `absolute` work on batches.

    With several inputs, the map is the sum of what it does to each one alone.
    """

    @property
    def bias(self) -> Tensor | None:
        return None

    @property
    def left_factor(self) -> Tensor | None:
        """`M`, if the map is `M @ x` over the last two axes."""
        return None

    @abstractmethod
    def apply(self, *inputs: Tensor) -> Tensor:
        """`W·x`, without the bias."""

    @abstractmethod
    def transpose(self, weights: Tensor) -> tuple[Tensor, ...]:
        """`Wᵀ·weights`, one tensor per input."""

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return self.apply(*inputs)

    def absolute(self, *inputs: Tensor) -> Tensor:
        """`|W|·x`. The default serves maps whose entries are all 0 or 1."""
        return self.apply(*inputs)

    def term_sizes(self, magnitudes: Tensor) -> Tensor:
        """The sum of the sizes of the terms behind each entry, before any of them cancel."""
        return self.absolute(magnitudes)

    def on_balls(self, balls: RowBalls, box: Tensor) -> RowBalls | None:
        """Around the image of `balls`, given its `box`. None if nothing more is known. No batch."""
        return None

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return self.absolute(marks)

    def rounding(self, *magnitudes: Tensor) -> Tensor | None:
        """An `e`, shaped like the output, that bounds all error for inputs with `|x| ≤ magnitudes`.

        `evaluate` and `apply` miss the true map by at most `e`, and `transpose(λ)·x` misses
        `λ·W·x` by at most `|λ|·e`. None means that the map is exact and only moves values.
        """
        return None

    def interval(self, *inputs: Interval) -> Interval:
        error = self.rounding(*(box.magnitude for box in inputs))
        if error is None:
            lower, upper = self.evaluate(*(torch.stack([box.lower, box.upper]) for box in inputs))
            return Interval(lower, upper)
        centres = [box.midpoint for box in inputs]
        radii = [box.reach(centre) for box, centre in zip(inputs, centres, strict=True)]
        centre = self.evaluate(*(centre[None] for centre in centres))[0]
        radius = self.absolute(*(radius[None] for radius in radii))[0]
        # One `error` each for the centre, the radius and inexact weights.
        return Interval.around(centre, inflate(radius + 3 * error + TINY))
