"""The range of each probability, and the constant bound that follows from it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, round_down, round_up
from tightmax.ops.softmax.planes import Plane, dot, exp_range, largest, sum_error
from tightmax.ops.softmax.ranges import ABSENT, ScoreRanges, select


def probability_range(ranges: ScoreRanges) -> Interval:
    """Range of each output of softmax, (..., K), within [0, 1].

    On a box, `p̲_j = 1/(1 + Σ_{k≠j} e^{u_k − l_j})`, and `p̄_j` swaps `l` and `u`. That is exact.
    Differences and centred ranges tighten it where they are given.
    """
    found = _from_odds(_log_odds(ranges))
    if ranges.centred is not None:
        found = found.meet(_from_expansion(ranges))
    return select(ranges.kept, found, 0.0)


def log_probability_range(ranges: ScoreRanges) -> Interval:
    """Range of each output of log-softmax. It is finite, and below −HUGE for masked keys."""
    odds = _log_odds(ranges)
    return Interval(
        round_down(logsigmoid(odds.lower), 2 * LIBRARY_ULPS),
        round_up(logsigmoid(odds.upper), 2 * LIBRARY_ULPS).clamp_max(0),
    )


def _log_odds(ranges: ScoreRanges) -> Interval:
    """Range of `log(p_j / (1 − p_j))`."""
    odds = _box_log_odds(ranges.scores)
    if ranges.differences is None:
        return odds
    indices = ranges.indices
    others = select(indices[:, None] != indices, ranges.gaps(indices), ABSENT)
    return odds.meet(_widen(-others.upper.logsumexp(-1), -others.lower.logsumexp(-1)))


def _box_log_odds(box: Interval) -> Interval:
    return _widen(_lead(box.lower, box.upper), _lead(box.upper, box.lower))


def _lead(own: Tensor, rivals: Tensor) -> Tensor:
    """`own_j − log Σ_{k≠j} e^{rivals_k}`. The top rival has its own sum, so nothing cancels."""
    top, index = rivals.max(-1, keepdim=True)
    is_top = torch.arange(own.shape[-1], device=own.device) == index
    rest = torch.where(is_top, 2 * ABSENT, rivals)
    second = rest.detach().amax(-1, keepdim=True)
    terms = (rest - top).exp()
    behind = own - top - (terms.sum(-1, keepdim=True) - terms).log1p()
    ahead = own - second - (rest - second).exp().sum(-1, keepdim=True).log()
    return torch.where(is_top, ahead, behind)


def _widen(lower: Tensor, upper: Tensor) -> Interval:
    error = sum_error(lower.shape[-1])
    return Interval(round_down(lower) - error, round_up(upper) + error)


def _from_odds(odds: Interval) -> Interval:
    return Interval(
        round_down(odds.lower.sigmoid(), LIBRARY_ULPS).clamp_min(0),
        round_up(odds.upper.sigmoid(), LIBRARY_ULPS).clamp_max(1),
    )


def _from_expansion(ranges: ScoreRanges) -> Interval:
    """The centred ranges as a box, and `p = eᶻ / Σeᶻ` with the sum between 1 and its bound."""
    expansion = ranges.expansion
    logs = expansion.logs
    terms = exp_range(Interval(logs.lower.clamp_max(300), logs.upper.clamp_max(0)))
    found = _from_odds(_box_log_odds(logs)).meet(
        Interval(terms.lower / expansion.total, terms.upper)
    )
    lower = round_down(found.lower, ranges.keys).clamp_min(0)
    return Interval(lower * expansion.active, torch.where(expansion.active, found.upper, 1.0))


@dataclass(frozen=True)
class ProbabilityBox:
    """`weights·p ≥ weights⁺·p̲ − weights⁻·p̄`: each probability at its own worst end."""

    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, ranges: ScoreRanges) -> ProbabilityBox:
        found = probability_range(ranges)
        return cls(found.lower, found.upper)

    def lower(self, weights: Tensor) -> Plane:
        keys = weights.shape[-1]
        gain = weights.relu()
        value = dot(gain, self.least) + dot(weights - gain, self.most)
        error = gamma(keys) * largest(weights) * (1 + self.most.sum(-1, keepdim=True))
        return Plane.constant(value - error, keys)
