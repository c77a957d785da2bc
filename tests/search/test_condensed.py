"""No bound on a condensed problem passes the network's least value, whatever is chosen."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from search.condensed_problems import check_statements, condensed_at, holds
from search.small_problems import OPTIONS, PATIENCE, by_descent, by_enumeration
from soundness.clock import after_batches
from soundness.networks import chain, samples, specimen, tensor
from soundness.trials import random_positions

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL, Budget
from tightmax.core.constant import Constant
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline
from tightmax.core.tensors import cast
from tightmax.engines.backward import lower_bounds
from tightmax.engines.tuning import tuned_positions
from tightmax.search.condensed.certificate_choice import choose_certificate
from tightmax.search.condensed.condensing import condense
from tightmax.search.condensed.monotone import fix_monotone_inputs
from tightmax.search.condensed.pairs import Pairs
from tightmax.search.condensed.problem import Condensed, Stage
from tightmax.search.condensed.semidefinite import Certificate, Lifted, certified_bound
from tightmax.search.condensed.unit_splitting import Lagrangian, Pace, UnitSplitting

# The layers, the kind of region, and its radius.
NETWORKS = {
    "rectifiers": (("rectifier", "rectifier"), "box", 0.6),
    "curves in a ball": (("perceptron", "residual"), 2, 0.5),
    "attention": (("attention", "rectifier"), "box", 0.3),
    "attention in a diamond": (("norm", "attention"), 1, 0.2),
    "products": (("gate", "gram"), math.inf, 0.1),
    "a wide quotient": (("rectifier", "quotient", "perceptron"), "box", 3),
    "nearly linear": (("attention", "gate", "perceptron"), "box", 0.02),
}


@functools.cache
def solved(name, rows=(0,)):
    rng, (layers, norm, radius) = np.random.default_rng(len(name)), NETWORKS[name]
    return by_descent(rng, specimen(rng, layers, (2, 3), norm, radius), rows)


def condensed(small, units=200, rng=None):
    """At tuned positions, or at random ones."""
    enclosure, objective = small.enclosure(), small.objective
    if rng is None:
        positions = tuned_positions(enclosure, objective, 8, Deadline())
    else:
        positions = random_positions(rng, enclosure, objective)
    return condense(enclosure, objective, positions, units, Budget())


def semidefinite_bound(problem, steps=30):
    lifted = Lifted.of(problem)
    return certified_bound(lifted, choose_certificate(lifted, steps, Deadline()))


def branched(problem, small, goal, batches, memory=USUAL):
    progress = small.progress(goal)
    search = UnitSplitting(problem, lambda points: points, progress, 0, OPTIONS, Budget(memory))
    search.run(after_batches(batches))
    return float(progress.certified[0])


def stated_rows(problem, points, noise):
    """The rows of a condensed problem itself, with every group in full."""
    x = points.flatten(1)
    z = x @ problem.on_input.T + problem.shift + noise * problem.noise
    for stage in problem.stages:
        earlier = problem.residues(z)[:, : stage.start]
        z[:, stage.span] += earlier @ problem.on_residues[stage.span, : stage.start].T
    units = problem.residues(z) @ problem.weight.T + z @ problem.pull.T + problem.gain.sum(1)
    return x @ problem.slope.T + problem.offset + units


@pytest.mark.parametrize("layers", [("rectifier", "rectifier"), ("perceptron", "residual")])
def test_with_every_unit_open_it_is_the_network(layers):
    rng = np.random.default_rng(3)
    found = specimen(rng, layers, radius=0.5)
    problem = condensed(by_descent(rng, found, (0, 1, 2)), rng=rng)
    points = samples(rng, found.region, 64)
    rows = stated_rows(problem, points, 0)
    np.testing.assert_allclose(rows, found.graph.evaluate(points), atol=1e-6)


def with_true_arguments(small, units, rng):
    enclosure, points = small.enclosure(), samples(rng, small.region, 255)
    positions = random_positions(rng, enclosure, small.objective)
    points = torch.cat([small.point[None], points])
    return condensed_at(points, enclosure, small.objective, positions, units)


@pytest.mark.parametrize("units", [6, 200])
@pytest.mark.parametrize("name", NETWORKS)
class TestAtTrueInputs:
    def test_all_that_it_states(self, name, units):
        check_statements(*with_true_arguments(solved(name), units, np.random.default_rng(0)))

    def test_a_domain_keeps_its_inputs_and_stays_below_them(self, name, units):
        rng = np.random.default_rng(1)
        problem, _, z, rows = with_true_arguments(solved(name), units, rng)
        near = (
            z.lerp(end, tensor(rng.random(z.shape) ** 4)) for end in vars(problem.ranges).values()
        )
        unit = torch.tensor(rng.integers(problem.units, size=(len(z), 1)))
        ranges = Pairs(problem).implied(Interval(*near), unit)
        assert holds(ranges, z, 1e-9)
        exact, split = Lagrangian.of(problem), torch.ones(16, 2 * problem.units, dtype=torch.bool)
        ranges = Interval(ranges.lower[:16], ranges.upper[:16])
        rough, rough_ranges = cast((exact, ranges), torch.float32)
        start = exact.start().repeat(16, 1)
        settings = rough.tuned(rough_ranges, split, start, Pace(12, 0.2), math.inf, Deadline())[
            0
        ].double()
        assert (
            exact.dual(ranges, problem.lines(ranges), settings).bound <= rows[:16, 0] + 1e-9
        ).all()


@pytest.mark.parametrize("units", [6, 200])
@pytest.mark.parametrize("name", NETWORKS)
class TestBelowTheLeastValue:
    def test_any_certificate(self, name, units):
        rng, small = np.random.default_rng(0), solved(name)
        lifted = Lifted.of(condensed(small, units, rng))
        best = choose_certificate(lifted, 20, Deadline())
        assert certified_bound(lifted, best) <= small.least
        for size in (1e-3, 0.1, 1, 1e6, 1e30, math.nan):
            parts = (p + size * tensor(rng.normal(size=p.shape)) for p in vars(best).values())
            assert not certified_bound(lifted, Certificate(*parts)) > small.least

    def test_any_multipliers(self, name, units):
        rng = np.random.default_rng(1)
        for small in (solved(name), solved(name, (0, 1))):
            problem = condensed(small, units, rng)
            if problem is None:  # several rows open only entries of elementwise layers
                continue
            lagrangian = Lagrangian.of(problem)
            settings = tensor(rng.uniform(-0.3, 1.3, (64, sum(lagrangian.layout)))).clamp(0, 1)
            settings[:, -2 * problem.units :] *= tensor(np.resize([0, 1e-3, 1, 1e4], (64, 1)))
            ends = (end.expand(64, -1) for end in (problem.ranges.lower, problem.ranges.upper))
            ranges = Interval(*ends)
            bounds = lagrangian.dual(ranges, problem.lines(ranges), settings).bound
            assert -math.inf < float(bounds.max()) <= small.least

    def test_branching_towards_a_false_goal(self, name, units):
        small = solved(name)
        goal = float(small.least) + 1e-9
        assert -math.inf < branched(condensed(small, units), small, goal, 4) <= small.least


@pytest.mark.parametrize("seed", range(4))
def test_splitting_rectifiers_reaches_the_enumerated_minimum(seed):
    small = by_enumeration(np.random.default_rng(seed), 20)
    problem, least = condensed(small), float(small.least)
    root = float(lower_bounds(small.enclosure(), small.objective))
    goal = least - 0.02 * (least - root) - 1e-6
    assert goal < branched(problem, small, goal, PATIENCE) <= small.least
    assert branched(problem, small, least + 1e-9, 8) <= small.least
    assert branched(problem, small, least + 1e-9, 8, memory=1e3) <= small.least
    assert semidefinite_bound(problem) <= small.least


@pytest.mark.parametrize("name", ["curves in a ball", "a wide quotient", "nearly linear"])
def test_splitting_curves_and_terms_closes_half_of_the_gap(name):
    small = solved(name)
    root = float(lower_bounds(small.enclosure(), small.objective))
    goal = float(small.least + (root - small.least) / 2)
    assert goal < branched(condensed(small), small, goal, PATIENCE) <= small.least


def test_the_semidefinite_bound_sees_that_units_cannot_all_be_extreme():
    """`−‖Wx‖²` on a ball, whose least value is `−σ²`. Lines lose each unit's worst case."""
    rng = np.random.default_rng(0)
    weight, last = rng.normal(size=(8, 12)), -np.ones((12, 3))
    dense = (ops.Dense(Constant(tensor(matrix))) for matrix in (weight, last))
    graph = chain((8,), next(dense), ops.Square(), next(dense))
    region = tm.Ball(np.zeros(8), 1).input_set((8,))
    small = replace(solved("products"), graph=graph, region=region)
    least, root = (
        -(np.linalg.norm(weight, 2) ** 2),
        lower_bounds(small.enclosure(), small.objective),
    )
    assert root < 2 * least < 1.3 * least < semidefinite_bound(condensed(small), 100) <= least


@pytest.mark.parametrize("name", [name for name, case in NETWORKS.items() if case[1] not in (1, 2)])
def test_fixing_monotone_inputs_keeps_the_least_value(name):
    rng, small = np.random.default_rng(2), solved(name)
    whole = condensed(small)
    fixed = fix_monotone_inputs(whole)
    points, noise = samples(rng, whole.region, 256), tensor(rng.uniform(-1, 1, (256, whole.units)))
    moved = points.clamp(fixed.region.box.lower, fixed.region.box.upper)
    assert not (stated_rows(fixed, moved, noise) > stated_rows(whole, points, noise) + 1e-9).any()
    problem = fixed.without_fixed_inputs()[0]
    assert not semidefinite_bound(problem) > small.least
    assert branched(problem, small, float(small.least) + 1e-9, 4) <= small.least


def test_a_nearly_linear_problem_has_its_inputs_fixed():
    small = solved("nearly linear")
    fixed = fix_monotone_inputs(condensed(small))
    assert int((fixed.region.box.lower < fixed.region.box.upper).sum()) <= 1
    root = float(lower_bounds(small.enclosure(), small.objective))
    goal = float(small.least + (root - small.least) / 20)
    assert goal < branched(fixed.without_fixed_inputs()[0], small, goal, PATIENCE)


def test_a_group_cannot_be_switched_off_once_inputs_are_fixed():
    """`row ≥ −x + ω·z` with `z = 1.5x ± 1`. If the noise is −1 at x = 1, the row there is −0.5."""
    zero, one = tensor([0]), tensor([1])
    problem = Condensed(
        region=tm.Box(0, 1).input_set((1,)),
        stages=(Stage(ops.Square(), 0, 1),),
        ranges=Interval(-one, 2.5 * one),
        base=zero,
        shift=zero,
        noise=one,
        group=torch.tensor([1]),
        on_input=1.5 * one[None],
        on_residues=zero[None],
        slope=-one[None],
        offset=zero,
        weight=zero[None],
        pull=one[None],
        gain=zero[None],
    )
    assert semidefinite_bound(fix_monotone_inputs(problem)) <= -0.5
