"""The linear bounds of Wei et al. (AISTATS 2023), after Shi et al."""

import torch
from torch import Tensor

from tightmax.core.rounding import LIBRARY_ULPS, TINY, round_down, round_up
from tightmax.ops.softmax.outputs import OutputPlanes
from tightmax.ops.softmax.ranges import ScoreRanges
from tightmax.ops.softmax.reciprocal import Reciprocal


def lin_planes(ranges: ScoreRanges, outputs: Tensor | None = None) -> OutputPlanes:
    """Lines for exp and for the reciprocal in `1/(1 + Σ_{k≠j} e^{d_k})`, with `d_k = x_k − x_j`.

    exp's tangent is at `min(log of the chord's slope, d̲_k + 1)`. With `[q̲, q̄]` the range of the
    relaxed sum, the reciprocal's is at `max(sqrt(q̲ q̄), q̄/2)`. O(K) per output.
    """
    outputs = ranges.indices if outputs is None else outputs
    form = Reciprocal.of(ranges, outputs)
    gaps, steps = form.gaps, ranges.keys + LIBRARY_ULPS
    touch = torch.minimum(form.chords[0].clamp_min(TINY).log(), gaps.lower + 1)
    touch = touch.clamp_min(gaps.lower)
    relaxed = touch.exp() * (1 + (gaps.lower - touch)).clamp_min(0)
    least = round_down(form.total(relaxed), steps)
    most = round_up(form.total(gaps.upper.exp()), steps)
    below = form.below(torch.maximum((least * most).sqrt(), most / 2))
    return OutputPlanes.settle(ranges, outputs, below, form.above(1 / most, 1 / least, touch))
