"""Division by the root mean square: the nonlinear step of LayerNorm and RMSNorm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids, rounding
from tightmax.core.batching import agreed, anywhere
from tightmax.core.budget import Budget
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import gamma, inflate, round_down, round_up
from tightmax.ops.nonlinear import (
    Linearisation,
    NonlinearOp,
    Ranges,
    Relaxed,
    affords_matrices,
    reach,
)
from tightmax.ops.spreads import AnySpread, DiagonalSpread, Spread
from tightmax.ops.tangents import RankOne, RowMatrices, identity_for

# The ellipsoid is cut into this many slices across the centre's direction.
SLICES = 48
# From this many vertices on, an ℓ1 ball is far smaller than the ellipsoid around it.
MANY_VERTICES = 16
# A vector shorter than this has no direction that can be computed.
_SHORT = 2.0**-300
# Larger entries count as this in a lower bound on their squares, which must not overflow.
_LONG = 2.0**400


def _length(rows: Tensor) -> Tensor:
    return rounding.length(rows)[..., None]


def _largest(rows: Tensor) -> Tensor:
    """Over a leading axis of corners and the last axis of slices."""
    return rows.amax(0).amax(-1, keepdim=True)


def _hull(rows: Tensor) -> Interval:
    return Interval(-_largest(-rows), _largest(rows))


def _direction(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors and lengths. Both are 0 for a row that is too short."""
    length = _length(rows)
    return rows / length.clamp_min(_SHORT) * (length > _SHORT), length * (length > _SHORT)


@dataclass(frozen=True)
class _Slices:
    """`x = z·ĉ + V·u` with `‖u‖ ≤ 1` and `V·u ⊥ ĉ`, in slices of `t = axis·u`, which sets `z`.

    That holds to within a length of `doubt`, and `u` may have fewer entries than `x`.
    Tensors over the slices have them on the last axis, and the two ends of each on the first.
    """

    unit: Tensor  # ĉ
    length: Tensor  # of the centre
    across: Tensor | None  # V; None if the ellipsoid is a ball
    axis: Tensor
    lean: Tensor  # V·axis
    span: Tensor  # at least ‖V·u‖
    size: Tensor  # scale of the rounding errors
    doubt: Tensor
    t: Tensor
    z: Tensor
    girth: Tensor  # at least ‖u − t·axis‖
    aside: Tensor  # at least ‖V·u‖

    @property
    def nearest(self) -> Tensor:
        """At most `|z|`."""
        return torch.maximum(self.z[0], -self.z[1]).clamp(0, _LONG)

    @classmethod
    def of(cls, x: Ranges, budget: Budget) -> _Slices:
        (unit, length), noise = _direction(x.centre), gamma(4 * x.centre.shape[-1] + 16)
        missed, given = torch.zeros_like(length), x.one_ball()
        if affords_matrices(budget, x.centre):
            if given and given[0].dual <= 2 and 2 * given[0].slots <= unit.shape[-1]:
                factor, missed = given[0].generators.movedim(0, -1), 2 * _length(given[1])
            else:
                factor = x.ellipsoid()
            along, size = (unit[..., None, :] @ factor)[..., 0, :], _length(factor.flatten(-2))
            axis, depth = _direction(along)
            across = torch.addcmul(factor, unit[..., None], along[..., None, :], value=-1)
            lean = (across @ axis[..., None])[..., 0]
            span = ellipsoids.largest_singular_value(across)[..., None]
        else:
            span = size = x.row_length()
            (axis, depth), across, lean = _direction(span * unit), None, 0 * unit
        size = size + _length(x.magnitude)
        doubt = noise * size + 4 * _SHORT + missed
        span = span + doubt
        known = x.radius_of(RowMatrices(unit[..., None, :])) + doubt
        steps = torch.linspace(-1, 1, SLICES + 1, dtype=unit.dtype, device=unit.device)
        knots = steps * (known / depth.clamp_min(_SHORT)).clamp_max(1) * (depth > 0)
        t = torch.stack([knots[..., :-1], knots[..., 1:]])
        z = length + depth * t + torch.stack([-doubt, doubt])
        girth = (1 + noise - t.square().amin(0)).sqrt()
        aside = t.abs().amax(0) * _length(lean) + girth * span + doubt
        aside = torch.minimum(aside, torch.fmin(span, _length(reach(x)) + doubt))
        return cls(unit, length, across, axis, lean, span, size, doubt, t, z, girth, aside)


@dataclass(frozen=True, eq=False)
class Normalize(NonlinearOp):
    """`x·s` with `s = (mean(x²) + eps)^(−1/2)`, over the last axis of length `d`.

    Split `x` into `z·ĉ` along the centre and `v` across it. For constants `s₀` and `κ`,

        x·s = (κ·z·ĉ + s₀·v) + (z·s − κ·z)·ĉ + (s − s₀)·v.

    The first part is the tangent. `s` is monotone in `|z|` and `‖v‖`, so each slice of the input's
    ellipsoid bounds the rest at its corners. Where `s` strays most, the slices are thin, so the
    last term fits in a small copy of the ellipsoid, or of the ℓ1 ball if the input is one. A row
    for which all that is wider than the ball `‖x·s‖ ≤ √d` takes the ball.
    """

    mixes = True

    eps: float

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * (inputs[0].square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks.sum(-1, keepdim=True)

    def is_defined_on(self, *inputs: Interval) -> bool:
        return self.eps > 0 or agreed((self._energy(inputs[0]).lower > 0).all())

    def _energy(self, box: Interval) -> Interval:
        """Range of `mean(x²) + eps`."""
        steps = box.lower.shape[-1] + 4
        nearest = torch.maximum(box.lower, -box.upper).clamp(0, _LONG)
        return Interval(
            round_down(nearest.square().mean(-1, keepdim=True) + self.eps, steps),
            round_up(box.magnitude.square().mean(-1, keepdim=True) + self.eps, steps),
        )

    def interval(self, *inputs: Interval) -> Interval:
        return self._range(inputs[0], _inverse_root(self._energy(inputs[0])))

    def _range(self, box: Interval, s: Interval) -> Interval:
        found = Interval(
            round_down(torch.minimum(box.lower * s.lower, box.lower * s.upper)),
            round_up(torch.maximum(box.upper * s.lower, box.upper * s.upper)),
        )
        limit = torch.full_like(box.lower, math.sqrt(box.lower.shape[-1]) * (1 + gamma(1)))
        return found.meet(Interval(-limit, limit))

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        (x,) = inputs
        cut, size = _Slices.of(x, budget), x.centre.shape[-1]
        energy = Interval(
            round_down(cut.nearest.square() / size + self.eps, 4),
            round_up((cut.z.square().amax(0) + cut.aside.square()) / size + self.eps, 4),
        )
        s = _inverse_root(energy.meet(self._energy(x.box)))
        scales = torch.stack([s.lower, s.upper])
        linearisation = self._linearised(x, cut, scales)
        return Relaxed(self._range(x.box, _hull(scales)), linearisation, linearisation)

    def _linearised(self, x: Ranges, cut: _Slices, scales: Tensor) -> Linearisation:
        size = x.centre.shape[-1]
        root, noise = math.sqrt(size), gamma(8 * size + 64)
        # Any s₀ and κ are sound. This s₀ balances the slices in which the last term is largest.
        inset = SLICES // 7
        scale = (scales[1, ..., inset, None] + scales[0, ..., -1 - inset, None]) / 2
        slope = self.eps * (cut.length.square() / size + self.eps).pow(-1.5)

        radial = self._radial(cut, slope)
        wobble = radial.reach(radial.midpoint)

        # (s − s₀)·u lies in a spheroid about `axis`.
        strays = (scales - scale)[:, None]
        axial, sideways = (
            (strays * cut.t).flatten(0, 1),
            (strays * cut.girth).expand(2, *cut.t.shape),
        )
        shift, sideways = _hull(axial).midpoint, sideways.flatten(0, 1)
        least = noise * _largest(scales)
        polar, equatorial = (_largest(part.abs()) + least for part in (axial - shift, sideways))
        fit = _largest(((axial - shift) / polar).square() + (sideways / equatorial).square())
        polar, equatorial = (inflate((fit + noise).sqrt() * part) for part in (polar, equatorial))

        error = (noise * cut.size + cut.doubt) * (_largest(scales) + slope + polar + equatorial)
        near = torch.maximum(polar, equatorial) * cut.span + wobble + error < root
        near = near & (cut.size < _LONG)
        hull, whole = x.one_ball(), root * (1 + noise)
        rest: AnySpread
        if hull and hull[0].dual > 2 and hull[0].slots >= MANY_VERTICES and agreed(near.all()):
            vertices, loose = hull[0].generators, hull[1]
            stray = inflate(_largest((scales - scale).abs()))
            across = vertices - cut.unit * (vertices * cut.unit).sum(-1, keepdim=True)
            rest, shift = Spread(stray * across, math.inf), torch.zeros_like(shift)
            error = error + stray * (2 * _length(loose) + noise * cut.size + _SHORT)
        elif cut.across is None:
            radius = torch.where(near, inflate(equatorial * cut.span), whole)
            rest = DiagonalSpread(radius.expand_as(x.centre), 2)
        else:
            bulge = ((polar - equatorial) * cut.lean)[..., None]
            factor = torch.addcmul(
                equatorial[..., None] * cut.across, bulge, cut.axis[..., None, :]
            )
            if anywhere(~near) and (factor.shape[-1] == size or not agreed(near.all())):
                factor = torch.nn.functional.pad(factor, (0, size - factor.shape[-1]))
                factor = factor.where(near[..., None], whole * identity_for(x.centre))
            rest = Spread.of_ellipsoids(factor)
        centre, scale, slope, unit, error, wobble = (
            torch.where(near, part, 0.0)
            for part in (
                radial.midpoint * cut.unit + shift * cut.lean,
                *(scale, slope, cut.unit, error.expand_as(x.centre), wobble),
            )
        )
        spreads = Spread((wobble * unit)[None], 1), rest
        tangent = RankOne(scale, unit, (slope - scale) * unit, torch.maximum(slope, scale))
        return Linearisation.of((x,), centre, (tangent,), error, spreads)

    def _radial(self, cut: _Slices, slope: Tensor) -> Interval:
        """Range of `z·s − slope·(z − ‖c‖)`, from the corners of each slice.

        `z·s` is monotone in `‖v‖`. It rises with `z`, with a second derivative within `3s²/√d`.
        """
        size, step = cut.unit.shape[-1], cut.z[1] - cut.z[0]
        energies = cut.z.square() / size + self.eps
        heights = cut.z * torch.stack([energies, energies + cut.aside.square() / size]).rsqrt()
        heights = (heights - slope * (cut.z - cut.length)).flatten(0, 1)
        curvature = 3 / math.sqrt(size) / (cut.nearest.square() / size + self.eps)
        between = torch.fmin(slope * step, curvature * step.square() / 8)
        return Interval(_hull(heights - between).lower, _hull(heights + between).upper)


def _inverse_root(energy: Interval) -> Interval:
    return Interval(round_down(energy.upper.rsqrt(), 4), round_up(energy.lower.rsqrt(), 4))
