"""The logarithm of softmax over the last axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.budget import Budget
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma
from tightmax.ops.nonlinear import (
    Linearisation,
    NonlinearOp,
    Ranges,
    Relaxed,
)
from tightmax.ops.softmax.interval import log_probability_range
from tightmax.ops.softmax.operator import score_ranges
from tightmax.ops.softmax.ranges import HUGE, ScoreRanges
from tightmax.ops.spreads import Spread
from tightmax.ops.tangents import RankOne


@dataclass(frozen=True, eq=False)
class LogSoftmax(NonlinearOp):
    """`x − log Σeˣ`.

    For weights `w` near the centre's softmax, `z = x − w·x + Σ w log w` has the same log-softmax,
    and `1 ≤ Σeᶻ ≤ Z` (see `Expansion`). So the output is `z` less one number in `[0, log Z]`.
    """

    mixes = True

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(-1)

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks.sum(-1, keepdim=True)

    def interval(self, *inputs: Interval) -> Interval:
        found = log_probability_range(ScoreRanges(inputs[0]))
        bounded = (inputs[0].magnitude <= HUGE).all(-1, keepdim=True)
        return Interval(
            torch.where(bounded, found.lower, -torch.inf), torch.where(bounded, found.upper, 0.0)
        )

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        (x,) = inputs
        box = self.interval(x.box)
        ranges = score_ranges(x)
        assert ranges.centred is not None
        weights, keys = ranges.expansion.weights, ranges.keys
        noise = gamma(4 * keys + 8 * LIBRARY_ULPS)
        size = x.magnitude.amax(-1, keepdim=True) + keys
        at_centre = x.centre.log_softmax(-1)
        # log Σeᶻ, by the chords of exp and by the largest exponents.
        widest = (at_centre + ranges.centred.upper).logsumexp(-1, keepdim=True).relu()
        expanded = ranges.expansion.active.any(-1, keepdim=True)
        excess = torch.where(expanded, torch.fmin(ranges.expansion.total.log(), widest), widest)
        tangent = RankOne.centring(weights)
        spread = Spread((excess / 2).expand_as(weights)[None], 1)
        error = (noise * size * (1 + size)).expand_as(weights) + TINY
        linearisation = Linearisation.of(
            inputs, at_centre - excess / 2, (tangent,), error, (spread,)
        )
        return Relaxed(box, linearisation, linearisation)
