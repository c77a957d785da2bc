"""Softmax relaxed as one function of K scores, with no lines for its parts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, round_down, round_up
from tightmax.ops.softmax.interval import log_probability_range
from tightmax.ops.softmax.planes import Plane, chord_slope, dot, sum_error
from tightmax.ops.softmax.ranges import ABSENT, ScoreRanges, select
from tightmax.ops.softmax.segments import Segments
from tightmax.ops.softmax.vertex import Vertex

# A row whose segments would be longer than this takes the `vertex` bound.
MAX_SEGMENT = 20.0


@dataclass(frozen=True)
class Joint:
    """For any slope `a`, an offset `b ≤ min c·softmax(z) − a·z`, by Lagrangian duality.

    Put `r = 1/Σeᶻ`. As `r Σeᶻ = 1`, for any ν the minimum at that `r` is at least

        g(r, ν) = ν + Σ_k min over [l_k, u_k] of ((c_k − ν) r e^{z_k} − a_k z_k).

    `g` is concave in `r`, so on a segment of `r`'s range it is least at an end, provided one ν
    serves both ends. `b` is the least over the segments. O(K) per weight row and segment.

    `z = x − mean·x + shift` has the same softmax as `x`. If centred ranges are given it is the
    `Expansion`; if not, `mean` is 0. One-stage relaxation is the idea of GaLileo (Zhang et al.,
    AAAI 2024); this construction is our own.
    """

    segments: Segments
    mean: Tensor  # (..., K), as are the rest unless noted
    shift: Tensor  # (..., 1)
    size: Tensor  # scale of the rounding errors in turning z into x
    centre: Tensor  # the z at which the plane is made tight
    p0: Tensor  # softmax there
    stretch: Tensor  # for each key, the slope of exp's chord over that of its tangent
    swing: Tensor  # how far each probability can move
    point: Tensor  # the x at which the plane is compared with the constant
    fallback: Vertex

    @classmethod
    def of(cls, ranges: ScoreRanges, segments: int = 6) -> Joint:
        """Time and tightness both grow with `segments`. The default suits a verifier."""
        if ranges.centred is None:
            used, mean = ranges.sloped, torch.zeros_like(ranges.point)
            shift = -ranges.scores.upper.detach().amax(-1, keepdim=True) * used.any(-1, True)
            box, centre = ranges.finite_box.minus(-shift), ranges.point + shift
            size = ranges.finite_box.magnitude.detach() + shift.abs()
            total = _log_total(select(used, box, ABSENT))
        else:
            expansion = ranges.expansion
            used, mean, shift = expansion.active, expansion.weights, expansion.shift
            box, centre, size = expansion.logs, expansion.base, expansion.size
            most = round_up(expansion.total.log(), LIBRARY_ULPS)
            total = _log_total(box).meet(Interval(torch.zeros_like(most), most))
        used = used & (total.upper - total.lower <= MAX_SEGMENT * segments)
        box, total = select(used, box, 0.0), select(used.any(-1, keepdim=True), total, 0.0)
        logs = select(used, log_probability_range(ranges), 0.0)
        centre = centre.clamp(box.lower, box.upper)
        near = box.minus(centre)
        return cls(
            segments=Segments.cut(box, used, total, logs, segments),
            mean=mean * used,
            shift=shift,
            size=size * used,
            centre=centre,
            p0=torch.where(used, centre, ABSENT).softmax(-1) * used,
            stretch=chord_slope(Interval(near.lower, near.upper.clamp_max(MAX_SEGMENT))),
            swing=(logs.upper.exp() - logs.lower.exp()).detach(),
            point=ranges.point,
            fallback=Vertex.of(ranges),
        )

    def lower(self, weights: Tensor, slope: Tensor | None = None, bisections: int = 5) -> Plane:
        """The plane with `slope` (..., M, K), or the `vertex` constant where that is higher.

        Any slope is sound. With centred ranges it applies to `t`, so the plane's own slope is
        `slope − w·Σslope`.
        """
        present = self.segments.present[..., 0, :]
        slope = self.first_slope(weights) if slope is None else slope * present
        multiplier = self._multiplier(weights, slope, bisections)
        values, trends, _ = self.segments.dual(weights, slope, multiplier)
        error = self.segments.error(weights, slope, multiplier)
        offset = (_lower_end(values, trends) - error).amin(-1)

        total = slope.sum(-1)
        error = gamma(2 * weights.shape[-1]) * (dot(slope.abs(), self.size) + offset.abs())
        plane = Plane(
            slope - total[..., None] * self.mean[..., None, :],
            offset + total * self.shift - error.detach(),
        )
        constant = self.fallback.lower(weights)
        return plane.where((plane(self.point) > constant.offset) & (present.amax(-1) > 0), constant)

    def first_slope(self, weights: Tensor) -> Tensor:
        """The gradient at the centre, with exp's chord for the keys on which the sum is concave."""
        p0 = self.p0[..., None, :]
        chords = p0 * self.stretch[..., None, :]
        rates = torch.where(weights > dot(weights, self.p0)[..., None], p0, chords)
        total = rates.sum(-1, keepdim=True)
        level = (weights * rates).sum(-1, keepdim=True) / torch.where(total > 0, total, 1.0)
        return (weights - level) * rates / chords.sum(-1, keepdim=True).clamp_min(1)

    def spread(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """`weights·p0`, and about how far the sum can move from it. Both are (..., M, 1)."""
        level = dot(weights, self.p0)[..., None]
        distance = (weights - level).abs() * self.segments.present[..., 0, :]
        return level, dot(distance, self.swing)[..., None].minimum(distance.amax(-1, keepdim=True))

    @torch.no_grad()
    def _multiplier(self, weights: Tensor, slope: Tensor, bisections: int) -> Tensor:
        """For each segment, a ν that makes the lower of its two ends about as high as it can be."""
        level, spread = self.spread(weights)
        # Where nothing binds, the best ν is the weighted sum less the sum of the slopes.
        level = level - slope.sum(-1, keepdim=True)
        angle = torch.zeros_like(level + self.segments.start)
        best, best_value = level + angle, angle - torch.inf
        for step in range(bisections):
            multiplier = level + spread / 2 * angle.sinh()
            values, trends, _ = self.segments.dual(weights, slope, multiplier)
            value = values.amin(0)
            best, best_value = (
                torch.where(value > best_value, multiplier, best),
                value.fmax(best_value),
            )
            angle += torch.where(values[0] < values[1], trends[0], trends[1]).sign() * 1.5 / 2**step
        return best


def _lower_end(values: Tensor, trends: Tensor) -> Tensor:
    """The lower of the two ends, with the gradient that it has when ν follows its optimum.

    Where the ends pull ν in opposite ways they tie there, and the gradient is that of the mixture
    which does not depend on ν.
    """
    if not values.requires_grad:
        return values.amin(0)
    opposed = trends[0] * trends[1] < 0
    share = trends[0] / torch.where(opposed, trends[0] - trends[1], 1.0)
    mixed = torch.where(opposed, torch.lerp(values[0], values[1], share), values.amin(0))
    return values.detach().amin(0) + (mixed - mixed.detach())


def _log_total(box: Interval) -> Interval:
    """Range of logsumexp on a finite box: (..., 1)."""
    error = sum_error(box.lower.shape[-1])
    return Interval(
        round_down(box.lower.logsumexp(-1, keepdim=True)) - error,
        round_up(box.upper.logsumexp(-1, keepdim=True)) + error,
    )
