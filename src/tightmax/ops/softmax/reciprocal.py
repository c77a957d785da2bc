"""Planes for `p_j = 1/S_j`, where `S_j = 1 + Σ_{k≠j} e^{d_k}` and `d_k = x_k − x_j`.

`lin` and `er` both use these, and differ in where the tangents touch.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.ops.softmax.outputs import MAX_EXPONENT, Draft, own_key
from tightmax.ops.softmax.planes import Plane, chord_slope, exp_intercept
from tightmax.ops.softmax.ranges import ScoreRanges, select


@dataclass(frozen=True)
class Reciprocal:
    own: Tensor  # (J, K): 1 at k = j
    rivals: Tensor  # (..., J, K): the terms of the sum
    gaps: Interval  # (..., J, K): range of d, and 0 where there is no term
    valid: Tensor  # (..., J)

    @classmethod
    def of(cls, ranges: ScoreRanges, outputs: Tensor) -> Reciprocal:
        own, gaps = own_key(ranges, outputs), ranges.gaps(outputs)
        rivals = ranges.sloped[..., None, :] & (own == 0)
        valid = ((gaps.upper <= MAX_EXPONENT) | ~rivals).all(-1) & ranges.sloped[..., outputs]
        rivals = rivals & valid[..., None]
        return cls(own, rivals, select(rivals, gaps, 0.0), valid)

    @cached_property
    def chords(self) -> tuple[Tensor, Tensor]:
        """Slope and intercept of the line above each `e^{d_k}`."""
        slope = chord_slope(self.gaps)
        return slope * self.rivals, exp_intercept(self.gaps, slope) * self.rivals

    def total(self, terms: Tensor) -> Tensor:
        return 1 + (terms * self.rivals).sum(-1)

    def below(self, touch: Tensor) -> Draft:
        """`1/S ≥ 2v − v²S` with `v = 1/touch`, and then a chord for each term of `S`."""
        height = 1 / touch
        return self._draft(2 * height, height * height, *self.chords)

    def above(self, least: Tensor, most: Tensor, touch: Tensor) -> Draft:
        """`1/S ≤ most + least − most·least·S`, and then tangents at `d = touch`."""
        slope = touch.exp() * self.rivals
        return self._draft(most + least, most * least, slope, slope * (1 - touch))

    def _draft(self, constant: Tensor, factor: Tensor, slope: Tensor, intercept: Tensor) -> Draft:
        """`constant − factor·(1 + Σ (slope·d + intercept))` as a plane in `x`."""
        slope = factor[..., None] * slope
        total = slope.sum(-1, keepdim=True)
        plane = Plane(self.own * total - slope, constant - factor * self.total(intercept))
        return Draft(plane, 2 * total[..., 0], self.valid)
