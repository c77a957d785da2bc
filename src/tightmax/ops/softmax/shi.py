"""The stepwise bounds of Shi et al. (ICLR 2020)."""

import torch
from torch import Tensor

from tightmax.core.rounding import round_down, round_up
from tightmax.ops.softmax.outputs import MAX_EXPONENT, Draft, OutputPlanes, own_key
from tightmax.ops.softmax.planes import Plane, chord_slope, exp_intercept, exp_range
from tightmax.ops.softmax.ranges import ScoreRanges, select


def shi_planes(ranges: ScoreRanges, outputs: Tensor | None = None) -> OutputPlanes:
    """Lines for each step of `p_j = e_j·r`, where `e = exp(x)` and `r = 1/Σe`. O(K) per output.

    exp has its chord above and its tangent at `min(midpoint, l + 0.99)` below. The reciprocal has
    its chord above and its midpoint tangent below. The product has McCormick's planes,
    `r̲ e_j + e̲_j (r − r̲) ≤ p_j ≤ r̄ e_j + e̲_j (r − r̄)`, on the exact ranges of `e_j` and `r`.
    """
    outputs = ranges.indices if outputs is None else outputs
    top = ranges.scores.upper.detach().amax(-1, keepdim=True)
    valid = ranges.scores.lower.amax(-1, keepdim=True) - top >= -MAX_EXPONENT
    used = ranges.sloped & valid
    span, top = select(used, ranges.scores.minus(top), 0.0), top * used.any(-1, keepdim=True)

    chord = chord_slope(span) * used
    chords = chord, exp_intercept(span, chord) * used - chord * top
    touch = torch.minimum(span.midpoint, span.lower + 0.99)
    tangent = touch.exp() * used
    tangents = tangent, tangent * (1 - touch - top)

    terms = select(used | ~used.any(-1, keepdim=True), exp_range(span), 0.0)
    sums = terms.lower.sum(-1, keepdim=True), terms.upper.sum(-1, keepdim=True)
    least, most = round_down(1 / sums[1], ranges.keys), round_up(1 / sums[0], ranges.keys)
    middle, floor = 2 / (sums[0] + sums[1]), terms.lower[..., outputs]

    def product(
        end: Tensor,
        own: tuple[Tensor, Tensor],
        constant: Tensor,
        factor: Tensor,
        summed: tuple[Tensor, Tensor],
    ) -> Draft:
        """`end·own_j + e̲_j (constant − factor·Σ summed)`, for lines `own` and `summed`."""
        direct, shared = end * own[0][..., outputs], floor * factor
        slope = direct[..., None] * own_key(ranges, outputs)
        slope = slope - shared[..., None] * summed[0][..., None, :]
        offset = end * own[1][..., outputs] + floor * constant
        offset = offset - shared * summed[1].sum(-1, keepdim=True)
        return Draft(Plane(slope, offset), direct + shared * summed[0].sum(-1, keepdim=True), valid)

    below = product(least, tangents, 2 * middle - least, middle * middle, chords)
    above = product(most, chords, least, most * least, tangents)
    return OutputPlanes.settle(ranges, outputs, below, above)
