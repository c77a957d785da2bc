"""Each part of the semidefinite bound against the true least value that it stands for."""

import math
from dataclasses import replace

import numpy as np
import torch
from search.condensed_problems import HAIR, holds, least_value, random_problems, random_states
from soundness.networks import tensor

from tightmax.core.interval import Interval
from tightmax.core.options import Deadline
from tightmax.core.sets import BoxSet
from tightmax.search.condensed import semidefinite
from tightmax.search.condensed.certificate_choice import choose_certificate
from tightmax.search.condensed.pairs import Pairs
from tightmax.search.condensed.semidefinite import Certificate, Lifted, certified_bound


def variables(lifted, states):
    """The `u` of each state. The noise takes up whatever the other variables leave."""
    problem, (z, e) = states.problem, states.units()
    region, centre = problem.region, problem.region.centre.flatten()
    if isinstance(region, BoxSet):
        radius = (region.box.upper - region.box.lower).flatten() / 2
    else:
        radius = region.radius * region.free.flatten().double()
    residues = (e[:, lifted.feeding] - lifted.residue_centre) / lifted.residue_radius
    others = torch.cat([((states.x - centre) / radius)[:, radius > 0], residues], 1)
    rest = z - lifted.centre - others @ lifted.matrix[:, : others.shape[1]].T
    return torch.cat([others, rest / lifted.matrix[:, others.shape[1] :].diagonal()], 1)


def test_every_state_lies_in_the_unit_balls():
    for rng, problem in random_problems(120):
        problem = replace(problem, noise=problem.noise + 0.01)
        problem = replace(problem, ranges=problem.implied_ranges())
        lifted, states = Lifted.of(problem), random_states(rng, problem)
        u = variables(lifted, states)
        assert (u.square() @ torch.nn.functional.one_hot(lifted.ball).double()).max() < 1 + 1e-9
        linear = states.x @ problem.slope[0] + problem.offset
        lifted_linear = u[:, : len(lifted.slope)] @ lifted.slope + lifted.offset
        torch.testing.assert_close(lifted_linear, linear, rtol=0, atol=1e-9)
        forms = tensor(rng.normal(size=(8, u.shape[1])))
        assert (u @ forms.T <= lifted.radius(forms) + 1e-8).all()


def test_each_parabola_sits_just_below_its_unit():
    gaps = []
    for rng, problem in random_problems(100):
        lifted, ranges = Lifted.of(problem), problem.ranges
        weight, pull, tilt, bend = tensor(rng.normal(size=(4, problem.units)))
        z = ranges.lower.lerp(ranges.upper, tensor(np.linspace(0, 1, 2001))[:, None])
        for _ in range(2):
            y = z - lifted.centre
            left = weight * problem.residues(z) + pull * z - tilt * y - bend * y * y
            heights = semidefinite._heights(lifted, weight, pull, tilt, bend)
            assert (heights <= left + HAIR).all()
            gaps += (left.amin(0) - heights).tolist()
            # Level the ends, so that the least value may lie between them.
            tilt = tilt + (left[-1] - left[0]) / (z[-1] - z[0])
    assert np.median(gaps) < 1e-5


def least_on_ball(hessian, slope):
    """Of `slope·s + sᵀHs` on the unit ball, at the point that bisection on its multiplier finds."""
    values, vectors = np.linalg.eigh(hessian)
    half, low = vectors.T @ slope / 2, max(0, -values[0])
    high = low + np.linalg.norm(half)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if np.linalg.norm(half / (values + middle)) > 1 else (low, middle)
        )
    s = -half / (values + high)
    return 2 * half @ s + values @ s**2, high


def test_a_quadratic_is_bounded_on_a_ball_whatever_the_guess():
    rng, gaps = np.random.default_rng(0), []
    for size in [1, 2, 3, 8] * 25:
        factor, (tilt, bend) = np.tril(rng.normal(size=(size, size))), rng.normal(size=(2, size))
        least, multiplier = least_on_ball(factor.T @ (bend[:, None] * factor), factor.T @ tilt)
        for share in (1e-3, 0.3, 0.9, 30, 1 / 1.005):
            arguments = map(tensor, (factor, tilt, bend, share * multiplier))
            bound = float(semidefinite._least_on_ball(*arguments))
            assert bound <= least + HAIR
        gaps.append(least - bound)
    assert np.median(gaps) < 1e-9


def test_the_bound_nearly_reaches_the_least_value_and_never_passes_it():
    gaps = []
    for rng, problem in random_problems(70):
        lifted, least = Lifted.of(problem), least_value(rng, problem)
        best = choose_certificate(lifted, 25, Deadline())
        bound = certified_bound(lifted, best)
        assert bound <= least + HAIR
        gaps.append((least - bound) / (random_states(rng, problem).least_margin().max() - least))
        for name, part in vars(best).items():
            for size in (0.1, 3):
                moved = replace(best, **{name: part + size * tensor(rng.normal(size=part.shape))})
                assert not certified_bound(lifted, moved) > least + HAIR
    assert np.quantile(gaps, 0.3) < 1e-3


def test_a_group_s_share_scales_all_that_it_gives():
    grouped = [(rng, problem) for rng, problem in random_problems(60) if problem.group.any()]
    for rng, problem in grouped:
        choice = choose_certificate(Lifted.of(problem), 5, Deadline())
        choice = replace(choice, shares=tensor(rng.random(len(choice.shares))))
        shares = torch.cat([tensor([1]), choice.shares])[problem.group]
        scaled = {name: shares * getattr(problem, name) for name in ("weight", "pull", "gain")}
        plain = replace(problem, group=0 * problem.group, **scaled)
        bounds = (certified_bound(Lifted.of(each), choice) for each in (problem, plain))
        assert math.isclose(*bounds, abs_tol=1e-9)
    assert len(grouped) > 10


def test_a_certificate_of_nonsense_proves_nothing():
    for rng, problem in random_problems(10):
        lifted, least = Lifted.of(problem), least_value(rng, problem)
        best = choose_certificate(lifted, 5, Deadline())
        for factor in (0, -1, 1e30, math.inf, math.nan):
            choice = Certificate(*(factor * part for part in vars(best).values()))
            assert not certified_bound(lifted, choice) > least + HAIR


def test_a_split_narrows_other_units_only_to_where_they_can_be():
    """Each domain pins one unit to its value in one state, which leaves the others least room."""
    narrowed = 0
    for rng, problem in random_problems(80, widths=(3, 1)):
        z = random_states(rng, problem, 512).units()[0]
        unit = torch.tensor(rng.integers(problem.units, size=(len(z), 1)))
        whole = [end.expand_as(z) for end in (problem.ranges.lower, problem.ranges.upper)]
        near = [z.lerp(end, tensor(rng.choice([0, 0, 0.5], (len(z), 1)))) for end in whole]
        ends = (e.scatter(1, unit, n.gather(1, unit)) for e, n in zip(whole, near, strict=True))
        before = Interval(*ends)
        ranges = Pairs(problem).implied(before, unit)
        assert holds(ranges, z)
        narrowed += bool((ranges.upper < before.upper - 1e-3).any())
    assert narrowed > 40
