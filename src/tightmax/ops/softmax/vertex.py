"""The exact minimum of a weighted sum of probabilities on a box."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import gamma, round_up
from tightmax.ops.softmax.planes import Plane, dot, exp_range, largest
from tightmax.ops.softmax.ranges import ScoreRanges

# A term this far above every floor takes all the mass to within K·e^−CAP, which is less than
# the rounding allowance, so it need not go higher.
CAP = 45.0


@dataclass(frozen=True)
class Vertex:
    """`min c·softmax(x)` (Rezazadeh and Davoodi, 2026): a constant bound, exact on a box.

    Sort `c`. For some `m`, the `m` scores with the smallest `c` sit at their upper ends and the
    others at their lower ends. The centred ranges, if given, are a second box; the better wins.
    """

    floor: Tensor  # (..., boxes, K): least value of each shifted exponential; the largest is 1
    room: Tensor  # how far each can rise
    occupied: Tensor  # (..., 1): 0 in a wholly masked row, else 1

    @classmethod
    def of(cls, ranges: ScoreRanges) -> Vertex:
        lower, upper = ranges.scores.lower[..., None, :], ranges.scores.upper[..., None, :]
        if ranges.centred is not None:
            logs = ranges.expansion.logs
            bounded = ranges.expansion.active.any(-1, keepdim=True)[..., None]
            lower = torch.cat([lower, torch.where(bounded, logs.lower[..., None, :], lower)], -2)
            upper = torch.cat([upper, torch.where(bounded, logs.upper[..., None, :], upper)], -2)
        shifted = Interval(lower, upper).minus(lower.detach().amax(-1, keepdim=True))
        terms = exp_range(Interval(shifted.lower, shifted.upper.clamp_max(CAP)))
        occupied = ranges.kept.any(-1, keepdim=True).to(lower.dtype)
        return cls(terms.lower, round_up(terms.upper - terms.lower), occupied)

    def minimum(self, weights: Tensor) -> Tensor:
        """The bound itself, (..., M)."""
        batch = torch.broadcast_shapes(weights.shape[:-2], self.occupied.shape[:-1])
        ordered, order = (t.expand(*batch, -1, -1) for t in weights.sort(-1))
        bounds = []
        for floor, room in zip(self.floor.unbind(-2), self.room.unbind(-2), strict=True):
            raised = room[..., None, :].expand_as(order).gather(-1, order)
            above = (ordered * raised).cumsum(-1) + dot(weights, floor)[..., None]
            below = raised.cumsum(-1) + floor.sum(-1)[..., None, None]
            bounds.append((above / below).amin(-1))
        error = gamma(2 * weights.shape[-1] + 4) * largest(weights)
        return (torch.stack(bounds).amax(0) - error) * self.occupied

    def lower(self, weights: Tensor) -> Plane:
        return Plane.constant(self.minimum(weights), weights.shape[-1])
