"""The exponential-reciprocal bounds of Wei et al. (AISTATS 2023), and their tangent planes."""

from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, gamma, round_down, round_up
from tightmax.ops.softmax.curves import log_chord, reciprocal_of_sum
from tightmax.ops.softmax.interval import log_probability_range, probability_range
from tightmax.ops.softmax.outputs import OutputPlanes
from tightmax.ops.softmax.ranges import ScoreRanges
from tightmax.ops.softmax.reciprocal import Reciprocal


def lower_curve(ranges: ScoreRanges, x: Tensor, outputs: Tensor | None = None) -> Tensor:
    """`1 / (1 + Σ_{k≠j} chord(x_k − x_j))`, which is convex. O(K) per output."""
    outputs = ranges.indices if outputs is None else outputs
    others = outputs[:, None] != ranges.indices
    risen, left = x - ranges.scores.lower, ranges.scores.upper - x
    chords = log_chord(
        ranges.gaps(outputs),
        (risen[..., None, :] + left[..., outputs, None]) * others,
        (left[..., None, :] + risen[..., outputs, None]) * others,
    )
    return reciprocal_of_sum(chords, x.new_zeros(1, 1))[..., 0]


def upper_curve(ranges: ScoreRanges, x: Tensor) -> Tensor:
    """`p̄_j + p̲_j − p̄_j p̲_j (1 + Σ_{k≠j} e^{x_k − x_j})`, which is concave. O(K)."""
    logs = log_probability_range(ranges)
    here = log_probability_range(ScoreRanges(Interval(x, x), ranges.keep)).upper
    ratio = round_down(logs.lower - here).clamp_max(0).exp()
    most = logs.upper.exp()
    return round_up(most * (1 - ratio) + logs.lower.exp() + gamma(4 * LIBRARY_ULPS) * most)


def er_planes(ranges: ScoreRanges, outputs: Tensor | None = None) -> OutputPlanes:
    """The tangents of both curves at `ranges.point`. O(K) per output."""
    outputs = ranges.indices if outputs is None else outputs
    form, point = Reciprocal.of(ranges, outputs), ranges.point
    touch = (point[..., None, :] - point[..., outputs, None]).clamp(
        form.gaps.lower, form.gaps.upper
    )
    slope, intercept = form.chords
    below = form.below(form.total(slope * touch + intercept).clamp_min(1))
    ends = probability_range(ranges)
    above = form.above(ends.lower[..., outputs], ends.upper[..., outputs], touch)
    return OutputPlanes.settle(ranges, outputs, below, above)
