"""What a condensed problem says of itself: its ranges, its sizes and its smaller form."""

from dataclasses import replace

import numpy as np
import torch
from search.condensed_problems import HAIR, States, holds, random_problems, random_states
from soundness import exact
from soundness.networks import ACTIVATIONS, NEED_POSITIVE, pick, tensor

from tightmax import ops
from tightmax.core.interval import Interval
from tightmax.core.sets import BoxSet
from tightmax.search.condensed.monotone import fix_monotone_inputs
from tightmax.search.condensed.problem import added, pieces, residue_range
from tightmax.search.condensed.semidefinite import Certificate, Lifted, certified_bound
from tightmax.search.condensed.unit_splitting import Lagrangian


def random_ranges(rng, kind):
    ends = tensor(rng.normal(size=200) + rng.normal(size=(2, 200)) * 10 ** rng.uniform(-3, 0, 200))
    return Interval(*(ends.exp() if kind in NEED_POSITIVE else ends).sort(0).values)


def test_a_residue_stays_in_its_range():
    rng = np.random.default_rng(0)
    for kind in ACTIVATIONS:
        box, base = random_ranges(rng, kind), tensor(rng.normal(size=200))
        z = box.lower.lerp(box.upper, tensor(np.linspace(0, 1, 257))[:, None])
        residues, found = kind().evaluate(z) - base * z, residue_range(kind(), box, base)
        assert holds(found, residues)
        for end in (box.lower, box.upper):
            true = exact.evaluate(kind(), exact.exact(end)) - exact.exact(base) * exact.exact(end)
            assert not exact.escapes(found, true)
        assert ((found.upper - found.lower) / (residues.amax(0) - residues.amin(0))).median() < 1.01


def test_the_pieces_of_a_range_leave_no_gap():
    rng = np.random.default_rng(0)
    for kind in ACTIVATIONS:
        box = random_ranges(rng, kind)
        cut = pieces(kind(), box, 3)
        starts, stops = cut.lower.sort(0).values, cut.upper.sort(0).values
        assert (cut.lower <= cut.upper).all()
        assert torch.equal(
            torch.cat([starts, box.upper[None]]), torch.cat([box.lower[None], stops])
        )


def test_implied_ranges_hold_every_argument():
    filled = []
    for rng, problem in random_problems(120):
        z = random_states(rng, problem).units()[0]
        ranges = problem.implied_ranges()
        assert holds(ranges, z)
        filled += ((z.amax(0) - z.amin(0)) / (ranges.upper - ranges.lower)).tolist()
        known = Interval(*z.quantile(tensor([0.2, 0.8]), 0, interpolation="nearest"))
        kept = z[((known.lower <= z) & (z <= known.upper)).all(1)]
        assert holds(problem.implied_ranges(known), kept)
    assert np.quantile(filled, 0.6) > 0.999


def test_the_scales_of_rounding_cover_the_terms():
    for rng, problem in random_problems(60):
        states, (argument_sizes, residue_sizes) = random_states(rng, problem), problem.sizes()
        x, (z, e) = states.x.abs(), (values.abs() for values in states.units())
        terms = x @ problem.on_input.abs().T + e @ problem.on_residues.abs().T
        assert (terms + states.shifts.abs() + z <= argument_sizes + HAIR).all()
        assert (e <= residue_sizes + HAIR).all()
        terms = x @ problem.slope.abs().T + e @ problem.weight.abs().T + z @ problem.pull.abs().T
        terms = terms + problem.offset.abs() + problem.gain.abs().sum(1)
        assert (terms <= problem.row_sizes(argument_sizes, residue_sizes) + HAIR).all()


def test_leaving_out_fixed_inputs_changes_nothing():
    smaller = 0
    for rng, whole in random_problems(120, shape=(2, 2)):
        if (
            isinstance(whole.region, BoxSet) and rng.random() < 0.5
        ):  # some inputs move, but only just
            lower, upper = whole.region.inner.lower, whole.region.inner.upper
            box = Interval(lower, lower.lerp(upper, tensor(rng.choice([0, 1e-13, 1], (2, 2)))))
            whole = replace(whole, region=BoxSet(box, box))
        problem, expand = whole.without_fixed_inputs()
        smaller += problem.on_input.shape[1] < 4
        own = random_states(rng, problem, 256)
        x = expand(own.x.reshape(-1, *problem.region.centre.shape))
        same = States(whole, x.flatten(1), own.shifts - problem.shift + whole.shift)
        torch.testing.assert_close(own.units(), same.units(), rtol=0, atol=HAIR)
        torch.testing.assert_close(own.least_margin(), same.least_margin(), rtol=0, atol=HAIR)
        assert (problem.noise >= whole.noise).all() and holds(problem.ranges, own.units()[0])
        moving = (
            torch.stack([box.lower, box.upper])[:, box.lower < box.upper]
            for box in (problem.region.box, whole.region.box)
        )
        assert torch.equal(*moving)
    assert smaller > 10


def test_a_sum_of_ranges_is_rounded_outward():
    terms = tensor(np.random.default_rng(0).normal(size=(3, 200)))
    total = added(*(Interval(term, term) for term in terms))
    assert not exact.escapes(total, exact.exact(terms).sum(0))


def exactly(problem, x):
    """The arguments and the row at one input, without noise."""
    x, names = exact.exact(x), ("on_input", "shift", "on_residues", "base")
    on_input, shift, links, base = (exact.exact(getattr(problem, name)) for name in names)
    z, e = on_input @ x + shift, 0 * shift
    for stage in problem.stages:
        z[stage.span] += links[stage.span] @ e
        e[stage.span] = exact.evaluate(stage.op, z[stage.span]) - (base * z)[stage.span]
    parts = (problem.slope, x), (problem.weight, e), (problem.pull, z)
    constant = exact.exact(problem.offset).sum() + exact.exact(problem.gain).sum()
    return z, sum(exact.dot(*part) for part in parts) + constant


def test_rounding_is_paid_for_where_large_terms_cancel():
    """The region is a point far out, or all but one, so that rounding is all that bounds lose."""
    for rng, problem in random_problems(80, shape=(3,)):
        far, gain = tensor(pick(rng, (1, 1e6)) * rng.normal(size=3)), problem.gain.clone()
        large = pick(rng, (0, 1e8))
        gain[0, 0] += large
        gain[0, -1] -= large
        box = Interval(far, torch.cat([far[:2], far[2:].nextafter(far[2:] + rng.integers(2))]))
        problem = replace(
            problem,
            region=BoxSet(box, box),
            stages=tuple(replace(stage, op=ops.Relu()) for stage in problem.stages),
            shift=tensor(rng.normal(size=problem.units)) - problem.on_input @ far,
            offset=-problem.slope @ far,
            gain=gain,
            noise=0 * problem.noise,
            group=0 * problem.group,
        )
        problem = replace(problem, ranges=problem.implied_ranges())
        z, row = exactly(problem, far)
        smaller = problem.without_fixed_inputs()[0]
        assert not exact.escapes(problem.ranges, z)
        assert not exact.escapes(smaller.implied_ranges(), z)
        moved = exact.dot(problem.slope, exact.exact(far * (box.lower == box.upper)))
        assert smaller is problem or float(smaller.offset) <= float(problem.offset) + moved
        lifted = Lifted.of(problem)
        assert (abs(z - exact.exact(lifted.centre)) <= lifted.radius(lifted.matrix).numpy()).all()
        for form in (problem, smaller, fix_monotone_inputs(problem)):
            lagrangian, lifted = Lagrangian.of(form), Lifted.of(form)
            ranges = Interval(form.ranges.lower[None], form.ranges.upper[None])
            dual = lagrangian.dual(ranges, form.lines(ranges), lagrangian.start().double())
            assert row - 1e-4 < float(dual.bound) <= row
            flat, prices = 0 * form.base, 0 * lifted.residue_centre
            # Without parabolas, the best weight of a variable is the size of its slope.
            choice = Certificate(flat, flat, prices, tensor([]), lifted.linear_part(prices).abs())
            assert row - 1e-4 < certified_bound(lifted, choice) <= row
