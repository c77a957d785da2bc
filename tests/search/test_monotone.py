"""Fixing inputs and noise never raises a row, however narrowly a derivative misses one sign."""

from dataclasses import replace

import numpy as np
import torch
from search.condensed_problems import HAIR, States, holds, random_problems, random_states
from soundness.networks import pick, tensor

from tightmax.core.interval import Interval
from tightmax.search.condensed import monotone

BOXES = ("box", "box", np.inf)


def derivatives(states):
    """Of the row, with every group in full: in the inputs, and in the units' arguments."""
    leaves = states.x.clone().requires_grad_(), states.shifts.clone().requires_grad_()
    row = States(states.problem, *leaves).least_margin(in_full=True)
    return torch.autograd.grad(row.sum(), leaves)


def nearly_one_sign(rng, values, share):
    """What to add to each column, so that this share of its range is on the other side of 0."""
    lower, upper = values.amin(0), values.amax(0)
    side = torch.tensor(rng.random(len(lower)) < 0.5)
    return -lower.lerp(upper, torch.where(side, tensor(share), tensor(1 - share)))


def balanced(rng, problem, share):
    """With every derivative across 0 by this share of its range, or clear of 0 if negative."""
    for stage in reversed(problem.stages):
        pulls, pull = derivatives(random_states(rng, problem))[1], problem.pull.clone()
        pull[0, stage.span] += nearly_one_sign(rng, pulls[:, stage.span], share)
        problem = replace(problem, pull=pull)
    rates = derivatives(random_states(rng, problem))[0]
    return replace(problem, slope=problem.slope + nearly_one_sign(rng, rates, share))


def fixed_and_checked(rng, problem):
    """Each state must be no lower than the nearest one that is left, which keeps its ranges."""
    states = random_states(rng, problem)
    z = states.units()[0]
    # Ranges that were known beforehand hold for true inputs, but not for the states they move to.
    known = Interval(*z.quantile(tensor(pick(rng, ([0, 1], [0, 1], [0.1, 0.9]))), 0))
    fixed = monotone.fix_monotone_inputs(replace(problem, ranges=known))
    box, true = fixed.region.box, ((known.lower <= z) & (z <= known.upper)).all(1)
    moved = States(
        fixed,
        states.x.clamp(box.lower.flatten(), box.upper.flatten()),
        states.shifts.clamp(fixed.shift - fixed.noise, fixed.shift + fixed.noise),
    )
    assert (moved.least_margin() <= states.least_margin() + HAIR)[true].all()
    assert holds(fixed.ranges, moved.units()[0][true])
    # Proofs cover the outer box, whose ends may be a rounding beyond those of the samples.
    whole = problem.region.box
    assert all(
        ((end == whole.lower) | (end == whole.upper)).all() for end in (box.lower, box.upper)
    )
    return fixed


def test_the_ranges_of_derivatives_hold_them():
    filled = []
    for rng, problem in random_problems(120, norms=BOXES):
        rates, pulls = derivatives(random_states(rng, problem))
        found = monotone._pulls(problem, problem.ranges)
        assert holds(found, pulls)
        assert holds(monotone._around(problem.slope[0], problem.on_input, found), rates)
        filled += ((pulls.amax(0) - pulls.amin(0)) / (found.upper - found.lower)).tolist()
    assert np.quantile(filled, 0.7) > 0.999


def test_fixing_never_raises_the_row():
    for rng, problem in random_problems(150, norms=BOXES):
        fixed_and_checked(rng, problem)


def test_a_derivative_that_only_just_changes_sign():
    for rng, problem in random_problems(150, norms=BOXES):
        fixed_and_checked(rng, balanced(rng, problem, pick(rng, (0.002, 0.002, 0.03))))


def test_a_derivative_that_only_just_keeps_its_sign_is_fixed():
    """With one unit the ranges of derivatives are exact."""
    settled = []
    for rng, problem in random_problems(40, norms=("box",), widths=(1,), radius=1):
        fixed = fixed_and_checked(rng, balanced(rng, problem, -0.02))
        box = fixed.region.box
        settled.append(torch.equal(box.lower, box.upper) and fixed.noise.max() < HAIR)
    assert np.mean(settled) > 0.8
