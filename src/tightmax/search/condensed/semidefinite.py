"""A bound on a condensed problem that knows its units cannot all be extreme at once.

Lines treat each unit apart. Here each unit gets a parabola below it instead, which leaves one
quadratic in the inputs and the noise. Weights on those variables put them in an ellipsoid, over
which a quadratic has an exact minimum. This is the dual of a semidefinite relaxation (Shor, 1987).

`certificate_choice` picks the parabolas and the weights in float32; this proves with any choice.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.interval import Interval
from tightmax.core.rounding import FLOOR, TINY, gamma, inflate, length
from tightmax.core.tensors import PIECE, by_pieces
from tightmax.search.condensed.problem import Condensed, part, pieces

# Each unit's range is cut into 2^HALVINGS pieces to find how high its parabola can sit.
HALVINGS = 5


@dataclass(frozen=True, eq=False)
class Lifted:
    """A condensed problem of one row, in N variables `u` that lie in a product of unit balls.

    The arguments are `centre + matrix @ u`. The variables are the free inputs, then the residues
    of the units `feeding` others, then each unit's noise. `ball` numbers each variable's ball.
    """

    problem: Condensed
    centre: Tensor  # (U,)
    matrix: Tensor  # (U, N)
    ball: Tensor  # (N,)
    slope: Tensor  # of the row, on the free inputs
    offset: Tensor
    feeding: Tensor
    residue_centre: Tensor  # of the feeding units, as is the next
    residue_radius: Tensor

    @classmethod
    def of(cls, problem: Condensed) -> Lifted:
        # An ℓ1 ball lies in the ℓ2 ball of its radius.
        middle, given = problem.region.centre.flatten(), problem.region.generators
        radius, ball = given.radius.flatten(), given.group.flatten()
        free = ball >= 0
        feeding = problem.on_residues.any(0).nonzero()[:, 0]
        residues = part(problem.residue_ranges(problem.ranges), feeding)
        residue_radius = residues.reach(residues.midpoint)
        links = problem.on_residues[:, feeding]
        centre = problem.on_input @ middle + links @ residues.midpoint + problem.shift
        # Rounding in the centre and in the matrix joins the noise.
        steps, extent = len(middle) + problem.units + 8, middle.abs() + radius
        sizes = problem.on_input.abs() @ extent + problem.sizes()[0]
        noise = inflate(problem.noise + 2 * gamma(steps) * sizes)
        blocks = (problem.on_input * radius)[:, free], links * residue_radius, noise.diag()
        others = torch.arange(len(feeding) + problem.units, device=middle.device) + len(middle)
        slope, offset = problem.slope[0], problem.offset[0]
        return cls(
            problem,
            centre,
            torch.cat(blocks, 1),
            torch.cat([ball[free], others]).unique(return_inverse=True)[1],
            (slope * radius)[free],
            offset + slope @ middle - gamma(steps) * (slope.abs() @ extent + offset.abs()),
            feeding,
            residues.midpoint,
            residue_radius,
        )

    def radius(self, rows: Tensor) -> Tensor:
        """The most that each row (..., N) makes of the variables, before rounding."""
        count = int(self.ball.max()) + 1
        if count == len(self.ball):
            return rows.abs().sum(-1)
        squares = rows.new_zeros(*rows.shape[:-1], count).index_add(-1, self.ball, rows.square())
        return (squares + FLOOR).sqrt().sum(-1)

    def linear_part(self, prices: Tensor) -> Tensor:
        """The row's slope on all variables, when the feeding residues are bought at `prices`."""
        on_residues = -prices * self.residue_radius
        return torch.cat([self.slope, on_residues, torch.zeros_like(self.centre)])


@dataclass(frozen=True)
class Certificate:
    """A unit's parabola is `tilt·y + bend·y²` plus a constant; `y` is its argument less centre.

    `prices` are the multipliers of the equations that define the feeding residues.
    """

    tilt: Tensor  # (U,)
    bend: Tensor  # (U,)
    prices: Tensor
    shares: Tensor  # of groups 1 and up
    weights: Tensor  # of the balls


def certified_bound(lifted: Lifted, choice: Certificate) -> float:
    """A lower bound on the row, rounding included, for any choice. It may be NaN."""
    problem = lifted.problem
    tilt, bend, prices = choice.tilt.double(), choice.bend.double(), choice.prices.double()
    shares = problem.shares(choice.shares.double().clamp(0, 1))
    weight = (shares * problem.weight[0]).index_add(0, lifted.feeding, prices)
    heights = _heights(lifted, weight, shares * problem.pull[0], tilt, bend)

    weights = choice.weights.double().abs()
    weights = weights + 1e-6 * weights.mean() + TINY
    rows = torch.cat([lifted.matrix, lifted.linear_part(prices)[None]])
    rows *= (weights.sum() / weights).sqrt()[lifted.ball]
    factor = ellipsoids.factor(_product(rows, rows.T), 2 * rows.shape[1] + 16)
    one = tilt.new_ones(1)
    quadratic = _least_on_ball(
        factor, torch.cat([tilt, one]), torch.cat([bend, 0 * one]), weights.sum()
    )

    parts = [heights, shares * problem.gain[0], -prices * lifted.residue_centre]
    terms = torch.cat([*parts, torch.stack([lifted.offset, quadratic])])
    residue_sizes = lifted.residue_centre.abs() + lifted.residue_radius
    sizes = (
        terms.abs().sum() + problem.row_sizes(*problem.sizes())[0] + prices.abs() @ residue_sizes
    )
    return float(terms.sum() - gamma(len(terms) + 8) * sizes - TINY)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return by_pieces(lambda rows: rows @ right, left, PIECE / 2)


def _heights(lifted: Lifted, weight: Tensor, pull: Tensor, tilt: Tensor, bend: Tensor) -> Tensor:
    """Lower bounds on `weight·e + pull·z − tilt·y − bend·y²` over each unit's range."""
    problem, found = lifted.problem, []
    for stage in problem.stages:
        span = stage.span
        box = pieces(stage.op, part(problem.ranges, span), HALVINGS)
        own = weight[span].expand_as(box.lower)
        slope, intercept = stage.op.lines(box, 1).pick(own, None)
        centre, base, curve = lifted.centre[span], problem.base[span], -bend[span]
        on_argument = own * (slope - base) + pull[span]
        least = _least_parabola(curve, on_argument - tilt[span], box.minus(centre))
        far = box.magnitude + centre.abs()
        rates = own.abs() * (slope.abs() + base.abs() + FLOOR) + pull[span].abs() + tilt[span].abs()
        sizes = (rates + curve.abs() * far) * far + (own * intercept).abs()
        found.append((least + on_argument * centre + own * intercept - gamma(32) * sizes).amin(0))
    return torch.cat(found)


def _least_parabola(curve: Tensor, slope: Tensor, box: Interval) -> Tensor:
    """Of `curve·y² + slope·y`, before rounding: at an end, or by the tangent near the vertex."""
    ends = torch.stack([box.lower, box.upper])
    vertex = (-slope / (2 * curve)).nan_to_num(0.0).clamp(box.lower, box.upper)
    tangent = (curve * vertex + slope) * vertex + (2 * curve * vertex + slope) * (ends - vertex)
    return torch.where(curve > 0, tangent, (curve * ends + slope) * ends).amin(0)


def _least_on_ball(factor: Tensor, tilt: Tensor, bend: Tensor, guess: Tensor) -> Tensor:
    """Lower bound on `tilt·y + bend·y²` for `y = factor @ s` and `‖s‖ ≤ 1`.

    Write it as `b·s + sᵀHs`. If `H + λI = RRᵀ` with `λ ≥ 0`, it is at least `−λ − ‖R⁻¹b/2‖²`. The
    factorisation and the solve are backward stable, and their errors act on a unit vector.
    """
    hessian, half = (
        _product(factor.T, bend[:, None] * factor),
        factor.T @ tilt[:, None] / 2,
    )
    lengths = length(factor)
    sizes = (bend.abs() * lengths + tilt.abs()) @ lengths
    best = torch.full_like(guess, -torch.inf)
    for excess in (8, 1, 0.3, 0.1, 0.04, 0.015, 0.005):
        multiplier, shifted = guess * (1 + excess), hessian.clone()
        shifted.diagonal().add_(multiplier)
        root, failed = torch.linalg.cholesky_ex(shifted)
        if failed:
            break
        loss = multiplier + torch.linalg.solve_triangular(root, half, upper=False).square().sum()
        found = -loss - gamma(4 * len(tilt) + 16) * (sizes + loss + root.square().sum())
        if not found > best:
            break
        best = found
    return best
