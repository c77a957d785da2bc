"""Branch and bound on the units of a condensed problem, with Lagrange multipliers for the splits.

The bound follows β-CROWN (Wang et al., 2021), for any function of one variable.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.casting import cast
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, gamma
from tightmax.engines.backward import minimum
from tightmax.engines.tuning import Ascent
from tightmax.ops.elementwise import Lines
from tightmax.search.condensed import Condensed, part
from tightmax.search.frontier import Frontier, select
from tightmax.search.problem import Progress

ROOT_STEPS, STEPS, LEAF_STEPS = 40, 12, 100
# Numbers in the largest tensor of one batch.
BATCH = 2**18


@dataclass(frozen=True)
class Dual:
    """A bound for each of D domains, with the plane and the units' weights behind it."""

    bound: Tensor
    slope: Tensor  # (D, n)
    weight: Tensor  # (D, U), on the residues
    pull: Tensor  # (D, U), on the arguments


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
    def of(cls, problem: Condensed) -> "Lagrangian":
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
                line = (slope.abs() + problem.base[span].abs()) * self.argument_sizes[span]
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
        return Dual(minimum(problem.region, shaped, offset), shaped, weight, pull)

    def tuned(
        self, ranges: Interval, settings: Tensor, steps: int, rate: float, goal: float
    ) -> Tensor:
        """The best settings found, in float32. Only ends that a split has moved get multipliers."""
        lines, root, units = self.problem.lines(ranges), self.problem.ranges, self.problem.units
        moved = torch.cat([ranges.lower > root.lower, ranges.upper < root.upper], 1)
        ceiling = torch.cat([torch.ones_like(settings[:, : -2 * units]), moved * 1e4], 1)
        best, chosen = torch.full_like(settings[:, 0], -torch.inf), settings
        ascent = Ascent(rate, 0.15 ** (1 / steps))
        for step in range(steps + 1):
            with torch.enable_grad():
                settings = settings.detach().requires_grad_()
                bound = self.dual(ranges, lines, settings).bound
                score = bound.sum()
            chosen = torch.where((bound > best)[:, None], settings.detach(), chosen)
            best = torch.maximum(best, bound.detach())
            if step == steps or (best > goal).all():
                break
            step_taken = ascent.step(torch.autograd.grad(score, settings)[0])
            settings = step_taken.add_(settings.detach()).clamp_min_(0).minimum(ceiling)
        return chosen


@torch.no_grad()
def split_units(
    problem: Condensed,
    expand: Callable[[Tensor], Tensor],
    progress: Progress,
    clause: int,
    options: Options,
    deadline: Deadline,
) -> None:
    """Raise the clause's certified bound until it passes its goal, or the deadline comes.

    `expand` turns points of the problem's region into inputs of the graph.
    """
    exact = Lagrangian.of(problem)
    rough = cast(exact, torch.float32)
    frontier = Frontier(options.memory * 1e9 / 2)
    batch = max(8, min(BATCH // max(problem.on_input.shape[1], 4 * problem.units), 512))
    ranges = Interval(problem.ranges.lower[None], problem.ranges.upper[None])
    settings, inherited, steps, rate = (
        exact.start(),
        problem.offset.new_full((1,), -torch.inf),
        ROOT_STEPS,
        0.3,
    )
    while True:
        goal = progress.goal(clause)
        settings = rough.tuned(cast(ranges, torch.float32), settings, steps, rate, goal)
        lines = problem.lines(ranges)
        dual = exact.dual(ranges, lines, _checked(settings))
        bounds = torch.maximum(dual.bound, inherited)
        if options.attack:
            worst = bounds.topk(min(len(bounds), 8), largest=False).indices
            progress.try_points(expand(problem.region.minimiser(dual.slope[worst])))
        worth, unit = _worth(problem, ranges, lines, dual).max(1)
        stuck = ~(worth > 0) & ~(bounds > goal)
        if stuck.any():  # with nothing left to split, only better multipliers can help
            leaves = Interval(ranges.lower[stuck], ranges.upper[stuck])
            better = rough.tuned(
                cast(leaves, torch.float32), settings[stuck], LEAF_STEPS, 0.1, goal
            )
            last = exact.dual(leaves, problem.lines(leaves), _checked(better)).bound
            frontier.drop(torch.maximum(last, bounds[stuck]))
        if not stuck.all():
            frontier.push(
                bounds[~stuck], select((ranges.lower, ranges.upper, settings, unit), ~stuck), goal
            )
        progress.domains += len(bounds)
        progress.certify(clause, frontier.bound)
        if not frontier.size or frontier.bound > goal or deadline.remaining <= 0:
            return
        inherited, (lower, upper, settings, unit) = frontier.pop(batch)
        ranges = _halves(problem, Interval(lower, upper), unit)
        settings, inherited, steps, rate = settings.repeat(2, 1), inherited.repeat(2), STEPS, 0.15


def _checked(settings: Tensor) -> Tensor:
    return settings.double().nan_to_num(0.0, 0.0, 0.0).clamp_min(0)


def _worth(problem: Condensed, ranges: Interval, lines: list[Lines], dual: Dual) -> Tensor:
    """What each unit's line gives up at its split point. It is 0 where the lines are exact."""
    cuts, worth = problem.split_points(ranges), []
    for stage, own in zip(problem.stages, lines, strict=True):
        weight, cut = dual.weight[:, stage.span], cuts[:, stage.span]
        slope, intercept = own.pick(weight, None)
        loss = weight * (stage.op.evaluate(cut) - slope * cut - intercept)
        height = own.gap(part(ranges, stage.span))
        worth.append((height > 0) * (loss + 1e-3 * weight.abs() * height + TINY))
    return torch.cat(worth, 1).nan_to_num(0.0)


def _halves(problem: Condensed, ranges: Interval, unit: Tensor) -> Interval:
    cut = problem.split_points(ranges).gather(1, unit[:, None])
    return Interval(
        torch.cat([ranges.lower, ranges.lower.scatter(1, unit[:, None], cut)]),
        torch.cat([ranges.upper.scatter(1, unit[:, None], cut), ranges.upper]),
    )
