"""Softmax over the last axis, bounded by the methods of `tightmax.ops.softmax`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.batching import anywhere
from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import TINY, gamma, inflate
from tightmax.core.tensors import total
from tightmax.ops.curves import Exp
from tightmax.ops.nonlinear import (
    Linearisation,
    NonlinearOp,
    Planes,
    Ranges,
    Relaxation,
    Relaxed,
    Terms,
    reach,
    unit_rows,
)
from tightmax.ops.softmax import methods, planes
from tightmax.ops.softmax.centred import Centred
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.ops.softmax.ranges import ScoreRanges, centre_weights
from tightmax.ops.spreads import DiagonalSpread
from tightmax.ops.tangents import Chain, RankOne, RowMatrices, identity_for

# The default adds a constant bound once some centred score has a range this wide.
WIDE = 1.5
# Ranges of all pairwise differences are found for rows up to this long.
MAX_PAIRED_KEYS = 32


def score_ranges(x: Ranges, keep: Tensor | None = None, paired: bool = False) -> ScoreRanges:
    """The ranges of the centred scores and, if `paired`, of their differences."""
    centred = x.radius_of(RankOne.centring(centre_weights(x.centre, keep)))
    differences = None
    if paired and x.centre.shape[-1] <= MAX_PAIRED_KEYS:
        eye = identity_for(x.centre)
        pairs = [(eye - unit).expand(*x.centre.shape, -1) for unit in eye]
        radius = torch.stack([x.radius_of(RowMatrices(pair)) for pair in pairs], -2)
        gaps = x.centre[..., None, :] - x.centre[..., None]
        differences = Interval.around(gaps, inflate(radius + gamma(1) * gaps.abs()))
    return ScoreRanges(x.box, keep, differences, x.centre, Interval(-centred, centred))


def _rowwise(batch: Tensor) -> Tensor:
    """From (batch, ..., K) to the layout of `tightmax.ops.softmax`, (..., batch, K)."""
    return batch.movedim(0, -2)


def _summed(plane: planes.Plane) -> Planes:
    offsets = plane.offset.movedim(-1, 0)
    offset = total(offsets - gamma(offsets[0].numel()) * offsets.detach().abs())
    return Planes((plane.slope.movedim(-2, 0),), offset)


@dataclass(frozen=True, eq=False)
class MethodPlanes(Relaxation):
    """The planes of one method, as they come."""

    method: planes.Relaxation

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        return _summed(self.method.lower(_rowwise(weights)))


@dataclass(frozen=True, eq=False)
class CentredPlanes(Relaxation):
    """The centred planes, whose tangent points are the position.

    With a `rival` method, each row is a blend of the two planes, and a last entry of the position
    is the rival's share. By default a row takes the plane that is higher at `point`.
    """

    centred: Centred
    rival: planes.Relaxation | None
    uses_rival: Tensor  # false in the regions of a batch that would have none
    point: Tensor
    magnitude: Tensor

    @property
    def scratch(self) -> int:
        return 24 * self.point.numel()

    def start(self, weights: Tensor) -> Tensor:
        method = self.centred
        touch = ((method.base - method.start) / method.width).nan_to_num(0.5).clamp(0, 1)
        touch = touch.expand(weights.shape)
        if self.rival is None:
            return touch
        rows = _rowwise(weights)
        behind = self._is_behind(method.lower(rows), self.rival.lower(rows))
        return torch.cat([touch, behind.movedim(-1, 0)[..., None]], -1)

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        rows, keys = _rowwise(weights), weights.shape[-1]
        own = self.centred.lower(rows, None if position is None else _rowwise(position[..., :keys]))
        if self.rival is None:
            return _summed(own)
        other = self.rival.lower(rows)
        if position is None:
            return _summed(other.where(self._is_behind(own, other), own))
        share = _rowwise(position)[..., keys] * self.uses_rival
        slope = share[..., None] * other.slope + (1 - share[..., None]) * own.slope
        offset = share * self._blendable(other) + (1 - share) * self._blendable(own)
        return _summed(planes.Plane(slope, offset))

    def openings(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, int] | None:
        if position is None:
            return None
        method = self.centred
        weight, _, _ = self._lines(weights, position)
        return weight.abs() * method.chord * method.width.square().clamp_max(8) / 8, 1

    def terms(self, weights: Tensor, position: Tensor | None, chosen: Tensor) -> Terms:
        assert position is not None
        method = self.centred
        weight, slope, offset = self._lines(weights, position)
        gain = -offset + slope * method.shift
        gain = gain - 2 * planes.largest(weights[0])[..., None] * method.rounding
        picks = unit_rows(chosen, method.p0)
        form = picks - picks.sum(-1, keepdim=True) * method.p0
        parts = method.shift.expand_as(weight), weight, -slope, gain
        shift, weight, slope, gain = (part.flatten()[chosen] for part in parts)
        return Terms(Exp(), (form,), shift, weight, slope, gain, 1)

    def _lines(self, weights: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weight of each `q_j` in one objective, and its line, less the rival's share."""
        keys, rows = weights.shape[-1], _rowwise(weights)
        ceiling, slope, offset = self.centred.lines(rows, _rowwise(position[..., :keys]))
        share = self.centred.present * (1 - position[0, ..., keys:].sum(-1, keepdim=True))
        return share * (weights[0] - ceiling), share * slope[..., 0, :], share * offset[..., 0, :]

    def _is_behind(self, own: planes.Plane, other: planes.Plane) -> Tensor:
        return ~(own(self.point) >= other(self.point)) & self.uses_rival

    def _blendable(self, plane: planes.Plane) -> Tensor:
        """The offset, lowered by the rounding of a blend."""
        sizes = planes.dot(plane.slope.abs(), self.magnitude) + plane.offset.abs()
        return plane.offset - gamma(4) * sizes.detach()


@dataclass(frozen=True, eq=False)
class Softmax(NonlinearOp):
    """`eˣ/Σeˣ` over the last axis. Keys that `keep` leaves out get 0, even if that is all."""

    mixes = True
    heft = 2

    keep: Tensor | None = None

    def evaluate(self, *inputs: Tensor) -> Tensor:
        if self.keep is None:
            return inputs[0].softmax(-1)
        hidden = ~self.keep & self.keep.any(-1, keepdim=True)
        return inputs[0].masked_fill(hidden, -torch.inf).softmax(-1) * self.keep

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks.sum(-1, keepdim=True)

    def interval(self, *inputs: Interval) -> Interval:
        return probability_range(ScoreRanges(inputs[0], self.keep))

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        (x,) = inputs
        name = None if options.softmax is None else methods.parse_method(options.softmax)
        # Those methods hold some thirty matrices for each row.
        if name not in (None, SoftmaxMethod.CENTRED) and budget.allows(
            Use.MATRICES, 4 * x.centre.numel() * x.centre.shape[-1]
        ):
            ranges = score_ranges(x, self.keep, paired=True)
            method = methods.relax(SoftmaxMethod(name), ranges)
            return Relaxed(probability_range(ranges), _between(x, method), MethodPlanes(method))
        ranges = score_ranges(x, self.keep)
        centred = Centred.of(ranges)
        is_wide = (centred.width > WIDE).any() & (name is None)
        rival = centred.fallback if anywhere(is_wide) else None
        relaxation = CentredPlanes(centred, rival, is_wide, ranges.point, x.box.magnitude)
        return Relaxed(centred.probabilities, _about_centre(x, centred), relaxation)


def _about_centre(x: Ranges, centred: Centred) -> Linearisation:
    """`p − p⁰ = Π·(slope∘t + r)`, with `Π = I − p⁰1ᵀ`, `t = Πᵀδ` and `r` in a box.

    Every error keeps the sum of `p` at 1, so values that the keys share cancel in attention.
    """
    p0, slope, remainder, rounding = centred.linearisation()
    middle, one = remainder.midpoint, torch.ones_like(p0)
    centre = p0 + middle - p0 * middle.sum(-1, keepdim=True)
    sizes = slope * (reach(x) + (p0 * reach(x)).sum(-1, keepdim=True)) + remainder.magnitude
    error = gamma(2 * p0.shape[-1] + 8) * (p0 + sizes + p0 * sizes.sum(-1, keepdim=True))
    # `xᵀΠSΠᵀx = Σ s_j·(x_j − p⁰·x)²`, and each `(x_j − p⁰·x)²` is at most `4‖x‖²`. Where `s_j` is
    # at most `k·p⁰_j`, the terms add up to at most `k` times a variance, so `k·max p⁰·‖x‖²`.
    is_light = p0 < 2.0**-40
    ratio = torch.where(is_light, 0.0, slope.detach() / p0.detach()).amax(-1, keepdim=True)
    gain = ratio * p0.amax(-1, keepdim=True) + 4 * (slope * is_light).sum(-1, keepdim=True)
    gain = inflate(gain, 4 * p0.shape[-1])
    tangent = Chain(RankOne.centring(p0), RankOne(slope, -p0, slope), gain)
    spread = DiagonalSpread(remainder.reach(middle), 1, RankOne(one, -p0, one))
    return Linearisation.of((x,), centre, (tangent,), error + rounding, (spread,))


def _between(x: Ranges, method: planes.Relaxation) -> Linearisation:
    """The mean of a method's two planes for each output, and how far they stray from it."""
    eye = identity_for(x.centre).expand(*x.centre.shape, -1)
    below, above = method.lower(eye), -method.lower(-eye)
    slope = (below.slope + above.slope) / 2
    stray = x.radius_of(RowMatrices((above.slope - below.slope) / 2))
    low, high = below(x.centre), above(x.centre)
    sizes = planes.dot(below.slope.abs() + above.slope.abs(), x.magnitude)
    rounding = gamma(eye.shape[-1] + 8) * (sizes + below.offset.abs() + above.offset.abs())
    error = inflate((high - low).abs() / 2 + stray + rounding) + TINY
    return Linearisation.of((x,), (low + high) / 2, (RowMatrices(slope),), error)
