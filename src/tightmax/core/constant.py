"""Weights, with the error of any arithmetic that folded them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import FLOOR


@dataclass(frozen=True, eq=False)
class Constant:
    """A real tensor within `error` of the finite float64 tensor `value`.

    A stored weight is exact (`error` is None). A folded one, such as `gain / sqrt(variance + eps)`,
    is not, and proofs pay for the difference. `error` broadcasts to `value`.
    """

    value: Tensor
    error: Tensor | None = None

    @classmethod
    def within(cls, bounds: Interval) -> Constant:
        centre = bounds.midpoint
        return cls(centre, bounds.reach(centre))

    @property
    def bounds(self) -> Interval:
        if self.error is None:
            return Interval(self.value, self.value).without_subnormals()
        return Interval.around(self.value, self.error)

    def slack(self, relative: float) -> Tensor:
        """Bound on the error per unit of input, when used in arithmetic of this relative error."""
        slack = (relative * self.value.abs()).add_(FLOOR)
        return slack if self.error is None else torch.add(slack, self.error, alpha=1 + relative)
