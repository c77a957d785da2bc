"""Bounds on a condensed problem hold when its inputs, units and row are of any size."""

from dataclasses import replace

import numpy as np
import torch
from engines.rescaling import FLUSHING, flushing, random_power, times
from search.condensed_problems import random_problem
from search.test_condensed_bounds import exactly
from soundness import exact
from soundness.networks import pick, tensor

from tightmax import ops
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline
from tightmax.core.sets import BoxSet
from tightmax.search.condensed.certificate_choice import choose_certificate
from tightmax.search.condensed.monotone import fix_monotone_inputs
from tightmax.search.condensed.pairs import Pairs
from tightmax.search.condensed.problem import Condensed
from tightmax.search.condensed.semidefinite import Lifted, certified_bound
from tightmax.search.condensed.unit_splitting import Lagrangian


def _rescaled(rng):
    """A problem of rectifiers, with a power of two for the input, for each unit and for the row."""
    while True:
        own = random_problem(rng, norms=("box",), shape=(2,), radius=pick(rng, (1e-6, 0.3)))
        x, row = random_power(rng), random_power(rng)
        z = np.array([random_power(rng, x) for _ in range(own.units)])
        box = Interval(times(own.region.box.lower, x), times(own.region.box.upper, x))
        parts = {
            "shift": times(own.shift, z),
            "on_input": times(own.on_input, z[:, None] - x),
            "on_residues": times(own.on_residues, z[:, None] - z),
            "slope": times(own.slope, row - x),
            "offset": times(own.offset, row),
            "weight": times(own.weight, row - z),
            "pull": times(own.pull, row - z),
            "gain": times(own.gain, row),
        }
        if all(part.isfinite().all() for part in parts.values()):
            stages = tuple(replace(stage, op=ops.Relu()) for stage in own.stages)
            plain = {"noise": 0 * own.noise, "group": 0 * own.group, "stages": stages}
            return replace(own, region=BoxSet(box, box), **plain, **parts)


def _bounds(rng, problem: Condensed):
    lagrangian, lifted = Lagrangian.of(problem), Lifted.of(problem)
    ranges = Interval(problem.ranges.lower[None], problem.ranges.upper[None])
    start = lagrangian.start().double()
    for settings in (start, tensor(rng.random(start.shape))):
        yield float(lagrangian.dual(ranges, problem.lines(ranges), settings).bound)
    yield certified_bound(lifted, choose_certificate(lifted, 1, Deadline()))


def check(seed):
    """Returns whether the best bound is within a factor of 100 of the row's least value."""
    rng = np.random.default_rng(seed)
    problem = _rescaled(rng)
    ends = problem.region.inner
    corners = torch.cartesian_prod(*torch.stack([ends.lower, ends.upper], 1))
    arguments, rows = zip(*(exactly(problem, x) for x in corners), strict=True)
    with flushing(FLUSHING[seed % 3]):
        problem = replace(problem, ranges=problem.implied_ranges())
        whole = Interval(problem.ranges.lower[None], problem.ranges.upper[None])
        paired = Pairs(problem).implied(whole, torch.tensor([[0]]))
        fixed = fix_monotone_inputs(problem).without_fixed_inputs()[0]
        bounds = [*_bounds(rng, problem), *_bounds(rng, fixed)]
    assert not any(exact.escapes(paired, z[None]) for z in arguments), seed
    bounds = [bound for bound in bounds if np.isfinite(bound)]
    assert all(bound <= min(rows) for bound in bounds), seed
    return any(min(rows) - bound < 100 * abs(min(rows)) for bound in bounds)


def test_no_bound_passes_a_corner():
    assert sum(map(check, range(150))) > 15
