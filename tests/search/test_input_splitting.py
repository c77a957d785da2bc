"""Branching on the input reaches the least value, and never passes it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from search.small_problems import OPTIONS, PATIENCE, by_descent, by_enumeration
from soundness.networks import specimen, tensor

from tightmax.core.options import Deadline
from tightmax.engines.backward import lower_bounds
from tightmax.search.frontier import Frontier
from tightmax.search.input_splitting import InputSplitting

PROBLEMS = {
    "rectifiers": lambda rng: by_enumeration(rng, 3),
    "curves": lambda rng: by_descent(rng, specimen(rng, ("perceptron",) * 3, (1, 3), radius=2)),
    "two rows": lambda rng: by_descent(
        rng, specimen(rng, ("rectifier", "residual"), (1, 2), radius=3), (0, 2)
    ),
    "a product": lambda rng: by_descent(rng, specimen(rng, ("gate", "gram"), (1, 2), radius=1)),
    "attention": lambda rng: by_descent(rng, specimen(rng, ("attention",), (2, 1), radius=1)),
}


def split(small, goal, *pauses, options=OPTIONS):
    progress = small.progress(goal)
    search = InputSplitting(small.enclosure(), progress, options, Deadline())
    for seconds in pauses:
        search.run(Deadline.after(seconds))
    return progress.certified[0]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_converges_from_below(name, seed):
    small = PROBLEMS[name](np.random.default_rng(seed))
    least, root = small.least, float(lower_bounds(small.enclosure(), small.objective).max())
    goal = float(least - (least - root) / 20 - 1e-6)
    assert goal < split(small, goal, 0, PATIENCE) <= least
    false = float(least) + 1e-12
    assert -math.inf < split(small, false, 0, 0.05, 0.05) <= least
    assert split(small, false, 0.05, options=replace(OPTIONS, memory=2e-6)) <= least


@pytest.mark.parametrize("budget", [0, 400, 1e6])
def test_the_frontier_never_loses_a_domain(budget):
    """Each domain carries its own bound, so that mixing them up would show."""
    rng, frontier, left = np.random.default_rng(0), Frontier(budget), []
    for _ in range(40):
        bounds = tensor(rng.normal(size=rng.integers(1, 9)))
        frontier.push(bounds, (bounds[:, None].clone(),), 1.0)
        left += bounds.tolist()
        assert frontier.bound == min(left)
        if frontier.size:
            popped, (own,) = frontier.pop(3)
            assert torch.equal(popped, own[:, 0])
            left = [bound for bound in left if bound not in popped.tolist()]


@pytest.mark.parametrize("bound", [math.nan, math.inf])
def test_a_domain_without_a_real_bound_stays_open(bound):
    pushed, dropped = Frontier(1e6), Frontier(1e6)
    pushed.push(tensor([1, bound]), (tensor([0, 0]),), 0.0)
    dropped.drop(tensor([1, bound]))
    assert pushed.bound == dropped.bound == -math.inf
