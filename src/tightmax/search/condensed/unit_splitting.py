"""Branch and bound on the units of a condensed problem, with Lagrange multipliers for the splits.

The bound follows β-CROWN (Wang et al., 2021), for any function of one variable.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.ascent import Ascent
from tightmax.core.batching import with_gradient
from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, gamma, term_size
from tightmax.core.tensors import cast
from tightmax.engines.backward import minimum
from tightmax.ops.elementwise import Lines
from tightmax.search.condensed.pairs import Pairs
from tightmax.search.condensed.problem import Condensed, part
from tightmax.search.frontier import Domains, Frontier, select
from tightmax.search.problem import Progress


@dataclass(frozen=True)
class Pace:
    steps: int
    rate: float


ROOT, CHILD, LEAF = Pace(steps=40, rate=0.3), Pace(steps=5, rate=0.15), Pace(steps=100, rate=0.1)
# A batch of fewer domains than this costs about as much as one of this many.
SMALL = 32
# Numbers in the largest tensor of one batch.
BATCH = 2**18


@dataclass(frozen=True)
class Dual:
    """A bound for each of D domains, with the plane and the units' weights behind it."""

    bound: Tensor
    slope: Tensor  # (D, n)
    weight: Tensor  # (D, U), on the residues
    positions: Tensor  # (D, U)


@dataclass(frozen=True, eq=False)
class Lagrangian:
    """The bound as a function of one vector of settings per domain.

    Settings are nonnegative: the lines' positions, the groups' shares and the rows' shares, all up
    to 1; then the multipliers of the ranges' lower and upper ends, in units of `scale`.
    """

    problem: Condensed
    scale: Tensor
    argument_sizes: Tensor
    row_sizes: Tensor
    layout: tuple[int, ...]

    @classmethod
    def of(cls, problem: Condensed) -> Lagrangian:
        units, ranges = problem.units, problem.ranges
        width, residues = ranges.upper - ranges.lower, problem.residue_ranges(ranges)
        slack = problem.weight.abs().amax(0) * (residues.upper - residues.lower)
        scale = (4 * (slack + slack.mean()) / width).nan_to_num(0, 0)
        layout = units, int(problem.group.max()), len(problem.offset), units, units
        sizes = problem.sizes()
        return cls(problem, scale, sizes[0], problem.row_sizes(*sizes), layout)

    def start(self) -> Tensor:
        problem = self.problem
        positions = torch.cat([lines.default for lines in problem.lines(problem.ranges)])
        shares = positions.new_ones(sum(self.layout[1:3]))
        return torch.cat([positions, shares, positions.new_zeros(2 * problem.units)])[None].float()

    def dual(self, ranges: Interval, lines: list[Lines], settings: Tensor) -> Dual:
        problem, rigorous = self.problem, settings.dtype == torch.float64
        positions, shares, rows, below, above = settings.split(self.layout, 1)
        rows = (rows + 1e-9) / (rows + 1e-9).sum(1, keepdim=True)
        share = problem.shares(shares)
        weight, pull, gain = (
            share * (rows @ p) for p in (problem.weight, problem.pull, problem.gain)
        )
        below, above = below * self.scale, above * self.scale
        pull = pull + above - below
        offset = rows @ problem.offset + (gain + below * ranges.lower - above * ranges.upper).sum(1)
        weights, pulls, sizes = [], [], torch.zeros_like(offset)
        for stage, own in zip(reversed(problem.stages), reversed(lines), strict=True):
            span = stage.span
            weight, here = weight[:, : stage.start], weight[:, span]
            slope, intercept = own.pick(here, positions[:, span])
            pulls.append(torch.addcmul(pull[:, span], here, slope - problem.base[span]))
            weights.append(here)
            offset = offset + (here * intercept).sum(1)
            if stage.start:
                weight = torch.addmm(weight, pulls[-1], problem.on_residues[span, : stage.start])
            if rigorous:
                line = term_size(slope.abs() + problem.base[span].abs(), self.argument_sizes[span])
                sizes = sizes + (here.abs() * (line + intercept.abs())).sum(1)
        weight, pull = torch.cat(weights[::-1], 1), torch.cat(pulls[::-1], 1)
        slope = torch.addmm(rows @ problem.slope, pull, problem.on_input)
        offset = offset + pull @ problem.shift - pull.abs() @ problem.noise
        if rigorous:
            sizes = (
                sizes + (pull.abs() + below + above) @ self.argument_sizes + rows @ self.row_sizes
            )
            offset = offset - gamma(4 * problem.units + 4 * len(problem.offset) + 16) * sizes - TINY
        shaped = slope.reshape(len(slope), *problem.region.box.lower.shape)
        return Dual(minimum(problem.region, shaped, offset), shaped, weight, positions)

    def tuned(
        self,
        ranges: Interval,
        split: Tensor,
        settings: Tensor,
        pace: Pace,
        goal: float,
        deadline: Deadline,
    ) -> tuple[Tensor, Tensor]:
        """The best settings found, in float32, and the arguments at the relaxed optimum.

        Only the ends marked in `split` (D, 2U) get multipliers.
        """
        lines, units = self.problem.lines(ranges), self.problem.units
        ceiling = torch.cat([torch.ones_like(settings[:, : -2 * units]), 1e4 * split.float()], 1)
        best, chosen = torch.full_like(settings[:, 0], -torch.inf), settings
        ascent, heights = (
            Ascent(pace.rate, 0.15 ** (1 / pace.steps)),
            torch.zeros_like(ranges.upper),
        )
        for step in range(pace.steps + 1):
            bound, slope = with_gradient(lambda at: self.dual(ranges, lines, at).bound, settings)
            chosen = torch.where((bound > best)[:, None], settings, chosen)
            best = torch.maximum(best, bound)
            if step and (step == pace.steps or (best > goal).all() or deadline.remaining <= 0):
                break
            gradient = slope()
            # The derivative in an upper end's multiplier is the argument less that end.
            heights = heights + (gradient[:, -units:] - heights) * 2 / (step + 2)
            settings = ascent.step(gradient).add_(settings).clamp_min_(0).minimum(ceiling)
        arguments = (ranges.upper + heights / self.scale).nan_to_num(0.0)
        return chosen, arguments.clamp(ranges.lower, ranges.upper)


class UnitSplitting:
    """The search for one clause. `expand` turns points of the problem into inputs of the graph."""

    def __init__(
        self,
        problem: Condensed,
        expand: Callable[[Tensor], Tensor],
        progress: Progress,
        clause: int,
        options: Options,
        budget: Budget,
    ) -> None:
        self.problem, self.expand, self.options, self.budget = problem, expand, options, budget
        self.progress, self.clause = progress, clause
        self.exact = Lagrangian.of(problem)
        self.rough = cast(self.exact, torch.float32)
        self.frontier = Frontier(budget)
        self.pairs = Pairs(problem)
        whole = Interval(problem.ranges.lower[None], problem.ranges.upper[None])
        unsplit = torch.zeros(1, 2 * problem.units, dtype=torch.bool, device=whole.lower.device)
        unbounded = problem.offset.new_full((1,), -torch.inf)
        self._visit(whole, unsplit, self.exact.start(), unbounded, ROOT)
        progress.certify(clause, self.frontier.bound)

    def run(self, deadline: Deadline) -> None:
        """Raise the clause's certified bound until it passes its goal, or the deadline comes."""
        problem, frontier = self.problem, self.frontier
        batch = max(8, min(BATCH // max(problem.on_input.shape[1], 4 * problem.units), 256))
        while (
            frontier.size and not self.progress.is_settled(self.clause) and deadline.remaining > 0
        ):
            inherited, (lower, upper, split, settings, order) = frontier.pop(batch)
            domains: Domains = (lower, upper, split, settings, inherited, order)
            # While domains are few, a step costs the same for more of them: split several times.
            for level in range(min(order.shape[1], max(1, int(math.log2(SMALL / len(order)))))):
                domains = self._halves(domains, level)
            lower, upper, split, settings, inherited, _ = domains
            if len(lower):
                self._visit(Interval(lower, upper), split, settings, inherited, CHILD)
            self.progress.certify(self.clause, frontier.bound)

    def _halves(self, domains: Domains, level: int) -> Domains:
        """Both parts of each domain, less any that no input reaches."""
        lower, upper, split, *rest, order = domains
        unit = order[:, level, None]
        cut = self.problem.split_points(Interval(lower, upper)).gather(1, unit)
        halves = Interval(
            torch.cat([lower, lower.scatter(1, unit, cut)]),
            torch.cat([upper.scatter(1, unit, cut), upper]),
        )
        ends = torch.cat([unit + self.problem.units, unit])
        halves = self.pairs.implied(halves, unit.repeat(2, 1))
        doubled = (torch.cat([part, part]) for part in (*rest, order))
        found = halves.lower, halves.upper, split.repeat(2, 1).scatter(1, ends, True), *doubled
        return select(found, ~(halves.lower > halves.upper).any(1))

    def _visit(
        self, ranges: Interval, split: Tensor, settings: Tensor, inherited: Tensor, pace: Pace
    ) -> None:
        """Bound the domains, and queue the open ones with the units to split next."""
        problem, progress, goal = self.problem, self.progress, self.progress.goal(self.clause)
        settings, arguments = self.rough.tuned(
            cast(ranges, torch.float32), split, settings, pace, goal, self.budget.deadline
        )
        lines = problem.lines(ranges)
        dual = self.exact.dual(ranges, lines, settings.double().nan_to_num(0, 0, 0).clamp_min(0))
        bounds = torch.maximum(dual.bound, inherited)
        if self.options.attack:
            most = min(8, self.budget.passes(Use.ATTACK, progress.problem.graph))
            worst = bounds.topk(min(len(bounds), most), largest=False).indices
            progress.try_points(self.expand(problem.region.minimiser(dual.slope[worst])))
        worth, order = _worth(problem, ranges, lines, dual, arguments).topk(
            min(4, problem.units), 1
        )
        domains = ranges.lower, ranges.upper, split, settings, order
        leaf = ~(worth[:, 0] > 0) & ~(bounds > goal)
        if not leaf.all():
            self.frontier.push(bounds[~leaf], select(domains, ~leaf), goal)
        if pace is LEAF:
            self.frontier.drop(bounds[leaf])
        elif leaf.any():  # with nothing left to split, only better multipliers can help
            lower, upper, split, settings, _ = select(domains, leaf)
            self._visit(Interval(lower, upper), split, settings, bounds[leaf], LEAF)
        progress.domains += len(bounds)


def _worth(
    problem: Condensed, ranges: Interval, lines: list[Lines], dual: Dual, arguments: Tensor
) -> Tensor:
    """What each unit's line gives up, at its split point and at the relaxed optimum.

    It is 0 where the lines are exact.
    """
    points, worth = torch.stack([problem.split_points(ranges), arguments.double()]), []
    for stage, own in zip(problem.stages, lines, strict=True):
        weight, at = dual.weight[:, stage.span], points[..., stage.span]
        slope, intercept = own.pick(weight, dual.positions[:, stage.span])
        at_cut, at_optimum = (weight * (stage.op.evaluate(at) - slope * at - intercept)).relu()
        height = own.gap(part(ranges, stage.span))
        loss = at_optimum + at_cut / 20 + 1e-3 * weight.abs() * height
        worth.append((height > 0) * (loss + TINY))
    return torch.cat(worth, 1).nan_to_num(0.0)
