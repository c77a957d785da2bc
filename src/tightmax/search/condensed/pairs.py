"""Narrowing the other units of a condensed problem when one of them is split."""

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import FLOOR, TINY, gamma
from tightmax.search.condensed.problem import Condensed
from tightmax.search.condensed.semidefinite import Lifted

# Values of λ, in units of the ratio of the two radii.
RATIOS = (-1.6, -1.0, -0.6, -0.3, 0.3, 0.6, 1.0, 1.6)
# Past this many units times inputs the tables cost more than they save.
MAX_WORK = 2**18


class Pairs:
    """`|y_j + λ·y_i| ≤ R` for arguments less their centres, so a range of `y_i` bounds `y_j`.

    The radii `R` of a unit `i` are found when it is first split.
    """

    def __init__(self, problem: Condensed) -> None:
        small = problem.units * (problem.on_input.shape[1] + 2 * problem.units) <= MAX_WORK
        self.lifted = Lifted.of(problem) if small else None
        self.tables: dict[int, Tensor] = {}

    def implied(self, ranges: Interval, unit: Tensor) -> Interval:
        """Ranges (D, U), met with what that of `unit` (D, 1) implies."""
        if self.lifted is None:
            return ranges
        centre = self.lifted.centre
        distinct, place = unit[:, 0].unique(return_inverse=True)
        ratio, radius = torch.stack([self._table(i) for i in distinct.tolist()], 1)[:, place]
        own = torch.stack([ranges.lower, ranges.upper]).gather(2, unit.expand(2, -1, -1))
        moved = ratio * (own - centre[unit])[..., None]
        radius = radius + gamma(8) * (moved.abs().amax(0) + radius + centre.abs())
        lower, upper = (-radius - moved.amax(0)).amax(1), (radius - moved.amin(0)).amin(1)
        return ranges.meet(Interval(centre + lower, centre + upper))

    def _table(self, unit: int) -> Tensor:
        """λ and R: (2, ratios, U)."""
        if unit not in self.tables:
            assert self.lifted is not None
            matrix = self.lifted.matrix
            radii = self.lifted.radius(matrix) + TINY
            ratio = matrix.new_tensor(RATIOS)[:, None] * (radii / radii[unit] + FLOOR)
            radius = self.lifted.radius(torch.addcmul(matrix, ratio[..., None], matrix[unit]))
            rounding = gamma(2 * matrix.shape[1]) * (radii + ratio.abs() * radii[unit]) + TINY
            self.tables[unit] = torch.stack([ratio, radius + rounding])
        return self.tables[unit]
