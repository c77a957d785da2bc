"""Products of two perturbed tensors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.batching import agreed
from tightmax.core.budget import Budget, Use
from tightmax.core.constant import Constant
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import TINY, gamma, inflate, length, round_down, round_up
from tightmax.core.tensors import contract, total
from tightmax.ops.affine import Dense, Scale
from tightmax.ops.curves import Square
from tightmax.ops.nonlinear import (
    Linearisation,
    NonlinearOp,
    Planes,
    Ranges,
    Relaxation,
    Relaxed,
    Terms,
    affords_matrices,
    reach,
    unit_rows,
)
from tightmax.ops.spreads import AnySpread, DiagonalSpread, Spread
from tightmax.ops.tangents import LeftProduct, RowMatrices


def _place(ranges: Ranges, middle: Tensor, radius: Tensor) -> Tensor:
    """Where the centre sits in the range, from 0 to 1."""
    return (0.5 + (ranges.centre - middle) / (2 * radius)).detach().nan_to_num(0.5).clamp(0, 1)


@dataclass(frozen=True)
class _Factor:
    """`(form·input − middle)/radius` for a batch of forms: a number in [−1, 1]."""

    form: Tensor
    middle: Tensor
    radius: Tensor
    magnitude: Tensor  # of form·input

    @property
    def scaled(self) -> Tensor:
        return self.form / self.radius.reshape(-1, *[1] * (self.form.dim() - 1))


def _as_squares(
    a: _Factor, b: _Factor, sign: Tensor, tilt: Tensor, gain: Tensor, products: int = 1
) -> Terms:
    """`r·s·(sign·a·b − tilt·(a + sign·b)) + gain`, as `4ab = (a + b)² − (a − b)²`.

    `r` and `s` are the radii. A group holds `products` neighbouring products.
    """

    def paired(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], 1).flatten(0, 1)

    b = _Factor(b.form, b.middle, sign * b.radius, b.magnitude)
    size, zero = a.radius * b.radius.abs(), torch.zeros_like(tilt)
    first, second = -a.middle / a.radius, -b.middle / b.radius
    scale = 1 + a.magnitude / a.radius + b.magnitude / b.radius.abs()
    error = gamma(4 * (a.form[0].numel() + b.form[0].numel()) + 32) * scale
    return Terms(
        Square(),
        (paired(a.scaled, a.scaled), paired(b.scaled, -b.scaled)),
        paired(first + second, first - second),
        paired(size / 4, -size / 4),
        paired(-tilt * size, zero),
        paired(gain * (1 - gamma(4)) - 8 * size * error * (1 + error), zero),
        2 * products,
    )


def _entries(chosen: Tensor, middle: Tensor, radius: Tensor) -> _Factor:
    at, within = middle.flatten()[chosen], radius.flatten()[chosen]
    return _Factor(unit_rows(chosen, middle), at, within, at.abs() + within)


@dataclass(frozen=True, eq=False)
class McCormick(Relaxation):
    """`w·a·b ≥ θ·(|w|·s·a + w·r·b) − |w|·r·s` for `|a| ≤ r`, `|b| ≤ s` and any θ in [−1, 1].

    `a` and `b` are the inputs less their midpoints, and θ is `2·position − 1`. The two ends are
    McCormick's planes (1976).
    """

    middles: tuple[Tensor, Tensor]
    radii: tuple[Tensor, Tensor]
    error: Tensor  # r·s, and rounding

    def start(self, weights: Tensor) -> Tensor:
        return torch.full_like(weights, 0.5)

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        (x, y), (r, s) = self.middles, self.radii
        on_x, on_y = weights * y, weights * x
        if position is not None:
            tilt = 2 * position - 1
            on_x, on_y = on_x + tilt * weights.abs() * s, on_y + tilt * weights * r
        offset = contract(weights, x * y) - contract(on_x, x) - contract(on_y, y)
        return Planes((on_x, on_y), offset - contract(weights.abs(), self.error))

    def openings(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, int]:
        return 2 * weights.abs() * self.radii[0] * self.radii[1], 2

    def terms(self, weights: Tensor, position: Tensor | None, chosen: Tensor) -> Terms:
        a, b = (_entries(chosen, *pair) for pair in zip(self.middles, self.radii, strict=True))
        weight = weights.flatten()[chosen]
        tilt = 2 * (self.start(weights) if position is None else position).flatten()[chosen] - 1
        found = _as_squares(a, b, weight.sign(), tilt, a.radius * b.radius)
        return _scaled(found, weight.abs().repeat_interleave(2))


def _scaled(terms: Terms, factor: Tensor) -> Terms:
    weight, slope, gain = (factor * part for part in (terms.weight, terms.slope, terms.gain))
    return replace(terms, weight=weight, slope=slope, gain=gain)


@dataclass(frozen=True, eq=False)
class Dots(Relaxation):
    """Planes for `X @ Y`: the tangent, and `|δX_i·δY_j| ≤ bound_ij`."""

    tangent: Linearisation
    bound: Tensor
    centres: tuple[Tensor, Tensor]
    reaches: tuple[Tensor, Tensor]

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        return self.tangent.lower(weights)

    def openings(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, int]:
        return 2 * weights.abs() * self.bound, 2 * self.centres[0].shape[-1]

    def terms(self, weights: Tensor, position: Tensor | None, chosen: Tensor) -> Terms:
        (rows, inner), columns = self.centres[0].shape[-2:], self.bound.shape[-1]
        each = chosen.repeat_interleave(inner)
        step = torch.arange(inner, device=chosen.device).repeat(len(chosen))
        left = each // columns * inner + step
        right = (each // (rows * columns) * inner + step) * columns + each % columns
        # Any radius will do for scaling; one far below the rest would only magnify rounding.
        radii = [reach + 2.0**-10 * reach.max() for reach in self.reaches]
        a, b = _entries(left, self.centres[0], radii[0]), _entries(right, self.centres[1], radii[1])
        weight = weights.flatten()[each]
        gain = self.bound.flatten()[each] / inner
        found = _as_squares(a, b, weight.sign(), torch.zeros_like(weight), gain, inner)
        return _scaled(found, weight.abs().repeat_interleave(2))


@dataclass(frozen=True, eq=False)
class Multiply(NonlinearOp):
    """`x·y`, entry by entry, for two tensors of one shape."""

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks

    def interval(self, *inputs: Interval) -> Interval:
        x, y = inputs
        corners = torch.stack([a * b for a in (x.lower, x.upper) for b in (y.lower, y.upper)])
        lower, upper = round_down(corners.amin(0)), round_up(corners.amax(0))
        largest = torch.finfo(lower.dtype).max / 2  # in case of overflow
        return Interval(lower.clamp_max(largest), upper.clamp_min(-largest))

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        x, y = inputs
        middles = x.box.midpoint, y.box.midpoint
        r, s = x.box.reach(middles[0]), y.box.reach(middles[1])
        error = r * s + gamma(8 * r.numel() + 16) * x.magnitude * y.magnitude + TINY
        centre = middles[1] * x.centre + middles[0] * (y.centre - middles[1])
        tangents = Scale(Constant(middles[1])), Scale(Constant(middles[0]))
        return Relaxed(
            self.interval(x.box, y.box),
            Linearisation.of(inputs, centre, tangents, error),
            McCormick(middles, (r, s), error),
        )


@dataclass(frozen=True, eq=False)
class Mixture(Relaxation):
    """Planes for `X @ Y` that apply the weights `W` to the rows of `Y` before relaxing.

    `Σ W∘(δX δY) = Σ_il a_il·b_il`, with `a = X − middle` and `b_il = W_i·δY_l`. The ellipsoid of
    row `l` bounds `|b_il|` by `C_il`, and then `a·b ≥ θ·(C·a + r·b) − r·C` as in `McCormick`.
    At θ = −1 and a lower end of 0, each row of `Y` counts at its own worst value.
    `X` is (..., m, k), and so is the position of each item.
    """

    middle: Tensor
    radius: Tensor
    default: Tensor
    rows: Tensor  # (..., k, n): the centre of Y
    reach: Tensor  # (..., k, n)
    factors: Tensor  # (..., k, n, n)
    rounding: Tensor  # (..., m, n)

    @property
    def scratch(self) -> int:
        return self.middle.numel() * self.rows.shape[-1]

    def start(self, weights: Tensor) -> Tensor:
        return self.default.expand(len(weights), *self.default.shape)

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        tilt = 2 * (self.default if position is None else position) - 1
        spans = self._spans(weights)
        at_centre = torch.einsum("b...in,...ln->b...il", weights, self.rows)
        mixture = torch.addcmul(self.middle, tilt, self.radius)
        loss = mixture * at_centre + spans * torch.addcmul(self.radius, tilt, self.middle)
        slopes = torch.addcmul(at_centre, tilt, spans), mixture.mT @ weights
        return Planes(slopes, -total(loss) - contract(weights.abs(), self.rounding))

    def _spans(self, weights: Tensor) -> Tensor:
        along = torch.einsum("b...in,...lns->b...ils", weights, self.factors)
        return torch.minimum(
            length(along),
            torch.einsum("b...in,...ln->b...il", weights.abs(), self.reach),
        )

    def openings(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, int]:
        return 2 * self._spans(weights) * self.radius, 2

    def terms(self, weights: Tensor, position: Tensor | None, chosen: Tensor) -> Terms:
        a = _entries(chosen, self.middle, self.radius)
        form = a.form.mT @ weights
        widest = self.rows.abs() + length(self.factors) + self.reach
        spans = self._spans(weights).flatten()[chosen]
        b = _Factor(form, contract(form, self.rows), spans, contract(form.abs(), widest))
        tilt = 2 * (self.default if position is None else position).flatten()[chosen] - 1
        return _as_squares(a, b, torch.ones_like(tilt), tilt, a.radius * spans)


@dataclass(frozen=True, eq=False)
class MatMul(NonlinearOp):
    """`X @ Y`, for (..., m, k) and (..., k, n) with the same leading axes.

    The tangent at the centres leaves `δX δY`. Where `X ≥ 0`, as attention weights are, each row
    of that is a small mixture of the rows of `δY`, and lies in an ellipsoid. Otherwise each entry
    is a dot product of two vectors in ellipsoids, at most `‖LₓᵀLᵧ‖₂`. Where memory is short, balls
    stand for the ellipsoids.
    """

    mixes = True

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ inputs[1]

    def influence(self, position: int, marks: Tensor) -> Tensor:
        return marks.sum(-1 - position, keepdim=True)

    def interval(self, *inputs: Interval) -> Interval:
        x, y = inputs
        a, b = x.midpoint, y.midpoint
        r, s = x.reach(a), y.reach(b)
        rounding = gamma(a.shape[-1] + 2) * (x.magnitude @ y.magnitude)
        radius = a.abs() @ s + r @ (b.abs() + s) + rounding
        return Interval.around(a @ b, inflate(radius, a.shape[-1]))

    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed:
        x, y = inputs
        box, inner = self.interval(x.box, y.box), x.centre.shape[-1]
        tangents = Dense(Constant(y.centre)), LeftProduct(x.centre)
        centre, error = x.centre @ y.centre, inflate(reach(x) @ reach(y), inner)
        if agreed((x.box.lower >= 0).all()):
            spread, planes = _mixed_rows(x, y, budget)
            linearisation = Linearisation.of(inputs, centre, tangents, 0 * error, (spread,))
            return Relaxed(box.meet(_hull(x, y.box)), linearisation, planes or linearisation)
        if affords_matrices(budget, x.centre) and affords_matrices(budget, y.centre, -2):
            error = torch.fmin(error, ellipsoids.largest_dot(x.ellipsoid(), y.ellipsoid(-2)))
        else:
            error = torch.fmin(error, inflate(x.row_length() * y.row_length(-2)))
        linearisation = Linearisation.of(inputs, centre, tangents, error)
        dots = Dots(linearisation, error, (x.centre, y.centre), (reach(x), reach(y)))
        return Relaxed(box, linearisation, dots)


def _mixed_rows(x: Ranges, y: Ranges, budget: Budget) -> tuple[AnySpread, Mixture | None]:
    """Around `δX δY`, and planes that are tighter than that, if they fit."""
    *_, inner, width = y.centre.shape
    rows = x.centre.numel() // inner
    if not budget.allows(Use.MATRICES, width * max(y.centre.numel(), rows * width)):
        radii = inflate(reach(x) @ y.row_length(), inner)
        return DiagonalSpread(radii.expand(*radii.shape[:-1], width), 2), None
    factors = y.ellipsoid()
    spread = Spread.of_ellipsoids(ellipsoids.weighted_sum(reach(x), factors))
    fits = budget.allows(Use.GENERATORS, 2 * x.centre.numel() * width)
    return spread, _mixture(x, y, factors) if fits else None


def _mixture(x: Ranges, y: Ranges, factors: Tensor) -> Mixture:
    middle = x.box.midpoint
    radius = x.box.reach(middle)
    widest = y.magnitude + length(factors)
    steps = 4 * (middle.numel() + y.centre.numel()) + 16
    rounding = gamma(steps) * (x.magnitude @ widest) + TINY
    return Mixture(middle, radius, _place(x, middle, radius), y.centre, reach(y), factors, rounding)


def _hull(x: Ranges, y: Interval) -> Interval:
    """For `X ≥ 0`, each entry lies between the row's sum times the least and the largest `Y`."""
    ones = torch.ones_like(x.centre)[..., None, :]
    radius = x.radius_of(RowMatrices(ones))
    rounding = gamma(x.centre.shape[-1]) * x.centre.abs().sum(-1, keepdim=True)
    sums = Interval.around(x.centre.sum(-1, keepdim=True), inflate(radius + rounding))
    ends = Interval(y.lower.amin(-2, keepdim=True), y.upper.amax(-2, keepdim=True))
    return Multiply().interval(sums, ends)
