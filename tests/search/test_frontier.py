"""The queue of domains keeps a bound on all that went into it."""

import itertools
import math

import numpy as np
import torch
from soundness.networks import tensor

from tightmax.core.budget import Budget
from tightmax.search.frontier import Frontier


def test_no_domain_is_lost():
    """Each domain carries its own bound, so that mixing them up would show.

    In the end, each has come out once, or else is no lower than the bound of those given up.
    """
    for seed, memory, goal in itertools.product(range(4), (0, 3200, 32000, 1e7), (-9, 0, 9)):
        rng, frontier, left = np.random.default_rng(seed), Frontier(Budget(memory)), []
        for step in range(200):
            if step < 50:
                bounds = tensor(rng.normal(size=rng.integers(1, 9)) - step / 20 * (seed % 2))
                frontier.push(bounds, (bounds[:, None].clone(),), goal)
                left += bounds.tolist()
            assert frontier.bound == min(left, default=math.inf)
            if frontier.size:
                popped, (own,) = frontier.pop(int(rng.integers(1, 5)))
                assert torch.equal(popped, own[:, 0]) and popped.max() <= goal
                assert sum(bound in popped.tolist() for bound in left) == len(popped)
                left = [bound for bound in left if bound not in popped.tolist()]
        assert not frontier.size and (memory < 1e7 or frontier.bound > goal)


def test_the_least_of_the_dropped_bounds_stays():
    frontier = Frontier(Budget())
    for bounds, least in (([], math.inf), ([3, 2], 2), ([4], 2), ([-1, 5], -1)):
        frontier.drop(tensor(bounds))
        assert frontier.bound == least


def test_a_domain_without_a_real_bound_stays_open():
    for bound in (math.nan, math.inf, -math.inf):
        pushed, dropped = Frontier(Budget()), Frontier(Budget())
        pushed.push(tensor([1, bound]), (tensor([0, 0]),), 0.0)
        dropped.drop(tensor([1, bound]))
        assert pushed.bound == dropped.bound == -math.inf
