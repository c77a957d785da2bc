"""Fixing the inputs in which a condensed problem is monotone.

Read the condensed problem as a function of its input and its noise, with every group in full. If
its derivative in some input keeps one sign on the whole box, the minimum is at that input's end.
Fixing those inputs narrows the units, which narrows the derivative, and so on. Where the linear
part dominates, this ends with a handful of free inputs and no unstable unit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import gamma, inflate, underflow
from tightmax.core.sets import BoxSet
from tightmax.ops import Multiply
from tightmax.search.condensed.problem import Condensed, added, part


def _around(centre: Tensor, matrix: Tensor, weights: Interval) -> Interval:
    """Range of `centre + weights @ matrix`."""
    middle, steps = weights.midpoint, len(matrix) + 2
    radius = (weights.reach(middle) + gamma(steps) * weights.magnitude) @ matrix.abs()
    radius = radius + underflow(weights.magnitude)
    return Interval.around(
        centre + middle @ matrix, inflate(radius + gamma(steps) * centre.abs(), steps)
    )


def _pulls(problem: Condensed, ranges: Interval) -> Interval:
    """Range of the row's derivative in each unit's argument."""
    lower, upper = torch.zeros_like(problem.base), torch.zeros_like(problem.base)
    for stage in reversed(problem.stages):
        span = stage.span
        weight = _around(
            problem.weight[0, span], problem.on_residues[:, span], Interval(lower, upper)
        )
        slopes = stage.op.slopes(part(ranges, span)).minus(problem.base[span])
        own = problem.pull[0, span]
        pull = added(Multiply().interval(weight, slopes), Interval(own, own))
        lower[span], upper[span] = pull.lower, pull.upper
    return Interval(lower, upper)


def fix_monotone_inputs(problem: Condensed) -> Condensed:
    """The same minimum over a smaller box. The problem has one row, and splittable entries."""
    shape = problem.region.box.lower.shape
    # The new minimum is at a point that no input need reach, where a group's sum may be negative.
    problem = replace(problem, group=torch.zeros_like(problem.group))
    while True:
        ranges = problem.implied_ranges()
        pulls = _pulls(problem, ranges)
        rates = _around(problem.slope[0], problem.on_input, pulls)
        rising, falling = (rates.lower > 0).reshape(shape), (rates.upper < 0).reshape(shape)
        box, inner = (
            Interval(
                torch.where(falling, ends.upper, ends.lower),
                torch.where(rising, ends.lower, ends.upper),
            )
            for ends in (problem.region.box, problem.region.inner)
        )
        settled = (pulls.lower > 0) | (pulls.upper < 0)
        shift = problem.shift - settled * pulls.upper.sign() * problem.noise
        noise = torch.where(settled, gamma(1) * shift.abs(), problem.noise)
        free = [int((ends.lower < ends.upper).sum()) for ends in (problem.region.box, box)]
        problem = replace(
            problem, region=BoxSet(box, inner), shift=shift, noise=noise, ranges=ranges
        )
        if free[1] >= 0.98 * free[0]:
            return replace(problem, ranges=problem.implied_ranges())
