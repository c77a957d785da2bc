"""What condensing and tuning state about a network holds at its true values, and only just."""

import numpy as np
from search.condensed_problems import HAIR, check_statements, condensed_at, holds
from search.small_problems import tiny_networks
from soundness.networks import Builder, enclosed, pick, samples, tensor
from soundness.trials import random_positions

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL, Budget
from tightmax.core.constant import Constant
from tightmax.core.options import Deadline
from tightmax.engines.backward import lower_bounds, lower_plane
from tightmax.engines.tuning import tightened, tuned_positions


def random_objective(rng, graph, rows):
    return {len(graph.nodes): tensor(rng.normal(size=(rows, 3)))}


def test_a_condensed_problem_holds_at_true_inputs():
    """With few units open, the closed ones make noise that some inputs use up."""
    gaps, noisy, grouped = [], 0, 0
    for rng, found, enclosure in tiny_networks(240, depth=3):
        objective = random_objective(rng, found.graph, pick(rng, (1, 1, 2)))
        positions = pick(rng, (random_positions(rng, enclosure, objective), {}))
        points, units = samples(rng, found.region, 512), pick(rng, (1, 2, 4, 8, 200))
        # The smaller budget holds a few units, and takes their rows back one at a time.
        budget = Budget(pick(rng, (1e4 if units < 8 else USUAL, USUAL)))
        stated = condensed_at(points, enclosure, objective, positions, units, budget)
        if stated:
            problem, *_, rows = stated
            gaps.append(float((rows - check_statements(*stated)).min()))
            noisy, grouped = noisy + (problem.noise.max() > 1e-3), grouped + problem.group.any()
    assert np.median(gaps) < 1e-6 and noisy > 20 and grouped > 20


def test_a_unit_that_reads_others_through_a_closed_one():
    """The closed unit's two lines have different slopes, and the noise takes the difference."""
    linked, region = 0, tm.Box(-1, 1).input_set((1,))
    for rng in map(np.random.default_rng, range(150)):
        built = Builder(tensor(np.linspace(-1, 1, 257))[:, None])
        for width in rng.integers(1, 3, 4):
            weight = tensor(rng.normal(size=(built.shape(built.last)[0], width)))
            z = built.add(ops.Dense(Constant(weight)), built.last)
            kink = built.values[z].quantile(rng.uniform(0.2, 0.8), 0)
            built.add(ops.Relu(), built.add(ops.Shift(Constant(-kink)), z))
        enclosure = enclosed(built.graph, region)
        objective = {built.last: tensor(rng.normal(size=(1, width)))}
        if stated := condensed_at(built.values[0], enclosure, objective, {}, rng.integers(2, 6)):
            check_statements(*stated)
            linked += stated[0].on_residues.any() and stated[0].noise.max() > 1e-3
    assert linked > 30


def test_a_tuned_plane_is_just_below_its_row():
    gaps = []
    for rng, found, enclosure in tiny_networks(60):
        objective, points = random_objective(rng, found.graph, 8), samples(rng, found.region, 512)
        rows = found.graph.evaluate(points) @ objective[len(found.graph.nodes)].T
        positions = tuned_positions(enclosure, objective, 10, Deadline())
        slope, offset = lower_plane(enclosure, objective, positions)
        assert (points.flatten(1) @ slope.flatten(1).T + offset <= rows + HAIR).all()
        bounds = lower_bounds(enclosure, objective, positions)
        assert (bounds <= rows + HAIR).all()
        gaps += (rows.amin(0) - bounds).tolist()
    assert np.quantile(gaps, 0.2) < 1e-6


def test_a_tightened_range_holds_its_value():
    narrower = 0
    for rng, found, enclosure in tiny_networks(60):
        value = int(rng.integers(len(found.graph.nodes) // 2, len(found.graph.nodes))) + 1
        box, steps = enclosure.boxes[value], pick(rng, (0, 4))
        urgency = tensor(rng.random(2 * box.lower.numel()))
        new = [*tightened(enclosure, value, box, urgency, 8, steps, Budget())][-1].box
        assert holds(new, found.graph.trace(samples(rng, found.region, 512))[value])
        narrower += bool((new.upper < box.upper - 1e-6).any())
    assert narrower > 10
