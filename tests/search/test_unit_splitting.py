"""Branching on units loses no state, and comes close to the least value from below."""

import math
from unittest import mock

import numpy as np
import torch
from search.condensed_problems import (
    HAIR,
    least_value,
    progress_towards,
    random_problems,
    random_states,
)
from search.small_problems import OPTIONS
from soundness.clock import after_batches
from soundness.networks import pick, tensor

from tightmax.core.budget import USUAL, Budget
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline
from tightmax.core.tensors import cast
from tightmax.search.condensed.unit_splitting import Lagrangian, Pace, UnitSplitting


def problems(count):
    yield from random_problems(count)
    yield from random_problems(count // 3, rows=2)


def started(problem, goal, memory=USUAL):
    progress = progress_towards(goal, problem)
    return UnitSplitting(problem, lambda x: x, progress, 0, OPTIONS, Budget(memory))


def members(lower, upper, z):
    """Which states lie in which domains: (domains, states)."""
    return ((lower[:, None] <= z + HAIR) & (z - HAIR <= upper[:, None])).all(2)


def test_a_domain_s_bound_is_below_its_states():
    """Domains of all sizes around single states, with tuned settings and with random ones."""
    gaps = []
    for rng, problem in problems(60):
        states = random_states(rng, problem)
        z, margins = states.units()[0], states.least_margin()
        ends = problem.ranges.lower, problem.ranges.upper
        ranges = Interval(
            *(z[:48].lerp(end, tensor(rng.random(z[:48].shape) ** 3)) for end in ends)
        )
        least = margins.where(members(ranges.lower, ranges.upper, z), math.inf).amin(1)
        lagrangian, split = Lagrangian.of(problem), torch.ones(48, 2 * problem.units).bool()
        rough, rough_ranges = cast((lagrangian, ranges), torch.float32)
        start = lagrangian.start().repeat(48, 1)
        tuned = rough.tuned(rough_ranges, split, start, Pace(20, 0.2), math.inf, Deadline())[
            0
        ].double()
        for settings in (tensor(rng.random(tuned.shape)), start.double(), tuned):
            bounds = lagrangian.dual(ranges, problem.lines(ranges), settings).bound
            assert (bounds <= least + HAIR).all()
        gaps.append(float((least - bounds).min()))
    assert np.quantile(gaps, 0.3) < 1e-4


def test_every_state_keeps_a_domain_with_a_bound_below_it():
    """With no goal, a domain is closed only if it cannot be split."""
    for rng, problem in problems(36):
        states = random_states(rng, problem)
        search = started(problem, math.inf)
        search.run(after_batches(3))
        frontier, (z, _), margins = search.frontier, states.units(), states.least_margin()
        promised = torch.full_like(margins, frontier.dropped)
        if frontier.size:
            bounds, (lower, upper, *_) = frontier.pop(frontier.size)
            queued = bounds[:, None].where(members(lower, upper, z), math.inf).amin(0)
            promised = promised.minimum(queued)
        assert (promised <= margins + HAIR).all()


def test_the_search_comes_close_and_never_passes():
    """The goal is a hair too high, far too high, or low enough to be reached."""
    gaps = []
    for rng, problem in problems(60):
        least = least_value(rng, problem)
        spread = float(random_states(rng, problem).least_margin().max()) - least + 1e-6
        goal = least + spread * pick(rng, (1e-6, 1e-6, 0.3, -0.01))
        search = started(problem, goal, pick(rng, (1e9, 1e9, 1e9, 3e3)))
        search.run(after_batches(4))
        (bound,) = search.progress.certified.tolist()
        assert bound <= least + HAIR
        gaps.append((least - bound) / spread)
    assert np.median(gaps) < 1e-3


def test_settings_out_of_their_range_prove_nothing():
    """Tuning is not trusted: it runs in float32, and may overflow."""
    tuned = Lagrangian.tuned
    for rng, problem in problems(15):
        least = least_value(rng, problem)

        def wild(self, *arguments, rng=rng):
            settings, optimum = tuned(self, *arguments)
            changes = rng.choice([0, 0, -0.5, -3, math.nan, math.inf], settings.shape)
            return settings + torch.tensor(changes).float(), optimum

        with mock.patch.object(Lagrangian, "tuned", wild):
            search = started(problem, least + 1e-6)
            search.run(after_batches(2))
        assert search.progress.certified[0] <= least + HAIR
