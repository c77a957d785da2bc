"""The log-sum-exp bounds of Wei et al. (AISTATS 2023), and their tangent planes."""

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, round_up
from tightmax.ops.softmax.curves import log_chord, reciprocal_of_sum
from tightmax.ops.softmax.interval import log_probability_range
from tightmax.ops.softmax.outputs import MAX_EXPONENT, Draft, OutputPlanes, own_key
from tightmax.ops.softmax.planes import Plane, chord_slope, exp_intercept
from tightmax.ops.softmax.ranges import ScoreRanges, centre_weights, jensen_shift, select


def lower_curve(ranges: ScoreRanges, x: Tensor) -> Tensor:
    """`e^{x_j} / Σ_k chord(x_k)`, which is convex. O(K)."""
    box = ranges.scores
    top = box.upper.detach().amax(-1, keepdim=True)
    return reciprocal_of_sum(log_chord(box.minus(top), x - box.lower, box.upper - x), x - top)


def lower_star_curve(ranges: ScoreRanges, x: Tensor) -> Tensor:
    """`e^{x_j − x_*} / (1 + Σ_{k≠*} chord(x_k − x_*))`, with `*` the largest midpoint. Convex."""
    star, gaps = _star(ranges)
    others = star != ranges.indices
    risen, left = x - ranges.scores.lower, ranges.scores.upper - x

    def at_star(values: Tensor) -> Tensor:
        return torch.where(others, 0.0, values).sum(-1, keepdim=True)

    chords = log_chord(gaps, (risen + at_star(left)) * others, (left + at_star(risen)) * others)
    return reciprocal_of_sum(chords, x - at_star(x))


def upper_curve(ranges: ScoreRanges, x: Tensor) -> Tensor:
    """The chord of exp on `[log p̲_j, log p̄_j]` at `x_j − logsumexp(x)`, which is concave."""
    logs = log_probability_range(ranges)
    here = log_probability_range(ScoreRanges(Interval(x, x), ranges.keep)).upper
    here = here.clamp(logs.lower, logs.upper)
    chord = log_chord(logs, here - logs.lower, logs.upper - here)
    return round_up(chord.clamp_max(0).exp(), LIBRARY_ULPS)


def lse_planes(ranges: ScoreRanges, outputs: Tensor | None = None) -> OutputPlanes:
    """Tangents at `ranges.point`; each output takes the higher lower bound. O(K) per output."""
    outputs = ranges.indices if outputs is None else outputs
    point = ranges.point
    above = _tangent_above(ranges, outputs)

    top = ranges.scores.upper.detach().amax(-1, keepdim=True)
    plain = _tangent_below(ranges, outputs, ranges.scores.minus(top), point - top)
    slope, offset = plain.plane.slope, plain.plane.offset
    plain = Draft(Plane(slope, offset - slope.sum(-1) * top), plain.gross, plain.valid)

    star, gaps = _star(ranges)
    starred = _tangent_below(ranges, outputs, gaps, point - point.gather(-1, star))
    slope, offset = starred.plane.slope, starred.plane.offset
    slope = slope - own_key(ranges, star) * slope.sum(-1, keepdim=True)
    starred = Draft(Plane(slope, offset), 2 * starred.gross, starred.valid)

    first, second = (OutputPlanes.settle(ranges, outputs, b, above) for b in (plain, starred))
    return first.tighter(second, point)


def _star(ranges: ScoreRanges) -> tuple[Tensor, Interval]:
    """The index (..., 1) of the largest midpoint, and the range (..., K) of `x − x_*`."""
    star = ranges.scores.midpoint.argmax(-1, keepdim=True)
    gaps = ranges.gaps(star)
    return star, Interval(gaps.lower[..., 0, :], gaps.upper[..., 0, :])


def _tangent_below(ranges: ScoreRanges, outputs: Tensor, span: Interval, touch: Tensor) -> Draft:
    """A plane in `y`, the scores less a common shift, which lie in `span`.

    With `C(y) = Σ chord(y_k)`, for any `y⁰` and `C⁰ > 0`:
    `e^{y_j}/C ≥ (e^{y⁰_j}/C⁰)(2 + y_j − y⁰_j − C/C⁰)`.
    """
    valid = ((span.upper <= MAX_EXPONENT) | ~ranges.sloped).all(-1, keepdim=True)
    used = ranges.sloped & valid
    span = select(used, span, 0.0)
    touch = touch.clamp(span.lower, span.upper)
    slope = chord_slope(span) * used
    intercept = (exp_intercept(span, slope) * used).sum(-1, keepdim=True)
    total = ((slope * touch).sum(-1, keepdim=True) + intercept).clamp_min(1e-50)
    height, share = touch[..., outputs].exp() / total, slope / total
    plane = Plane(
        height[..., None] * (own_key(ranges, outputs) - share[..., None, :]),
        height * (2 - touch[..., outputs] - intercept / total),
    )
    return Draft(plane, height * (1 + share.sum(-1, keepdim=True)), valid)


def _tangent_above(ranges: ScoreRanges, outputs: Tensor) -> Draft:
    """The chord in `log p_j`, with logsumexp replaced by its tangent."""
    logs = select(ranges.sloped, log_probability_range(ranges), 0.0)
    logs = Interval(logs.lower[..., outputs], logs.upper[..., outputs])
    weights = centre_weights(ranges.point, ranges.sloped)
    shift = jensen_shift(weights, ranges.finite_box.magnitude.detach())
    slope = chord_slope(logs)
    plane = Plane(
        slope[..., None] * (own_key(ranges, outputs) - weights[..., None, :]),
        slope * shift + exp_intercept(logs, slope),
    )
    return Draft(plane, 2 * slope, ranges.sloped[..., outputs])
