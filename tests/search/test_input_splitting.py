"""Branching on the input reaches the least value, and never passes it."""

import itertools
import math

import numpy as np
import pytest
import torch
from search.condensed_problems import HAIR, holds
from search.small_problems import OPTIONS, PATIENCE, by_descent, by_enumeration, tiny_networks
from soundness import exact
from soundness.clock import after_batches
from soundness.networks import aim, chain, enclosed, pick, samples, specimen, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL, Budget
from tightmax.core.interval import Interval
from tightmax.engines.backward import lower_bounds
from tightmax.search import input_splitting
from tightmax.search.input_splitting import InputSplitting, suits
from tightmax.search.problem import Problem, Progress

PROBLEMS = {
    "rectifiers": lambda rng: by_enumeration(rng, 3),
    "curves": lambda rng: by_descent(rng, specimen(rng, ("perceptron",) * 3, (1, 3), radius=2)),
    "two rows": lambda rng: by_descent(
        rng, specimen(rng, ("rectifier", "residual"), (1, 2), radius=3), (0, 2)
    ),
    "a product": lambda rng: by_descent(rng, specimen(rng, ("gate", "gram"), (1, 2), radius=1)),
    "attention": lambda rng: by_descent(rng, specimen(rng, ("attention",), (2, 1), radius=1)),
}


def split(small, goal, *pauses, memory=USUAL):
    progress = small.progress(goal)
    search = InputSplitting(small.enclosure(), progress, OPTIONS, Budget(memory))
    for batches in pauses:
        search.run(after_batches(batches))
    return float(progress.certified[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_converges_from_below(name, seed):
    small = PROBLEMS[name](np.random.default_rng(seed))
    least, root = small.least, float(lower_bounds(small.enclosure(), small.objective).max())
    goal = float(least - (least - root) / 20 - 1e-6)
    assert goal < split(small, goal, 0, PATIENCE) <= least
    false = float(least) + 1e-12
    assert -math.inf < split(small, false, 0, 8, 8) <= least
    assert split(small, false, 8, memory=2e3) <= least


def random_boxes(rng, whole, count):
    """Parts of a box, and points (points, boxes, entries) in each, half of them at corners."""
    shares = tensor(rng.random((2, count, whole.lower.numel()))).sort(0).values
    boxes = Interval(*whole.lower.flatten().lerp(whole.upper.flatten(), shares))
    shares = tensor(rng.random((512, *boxes.lower.shape)))
    shares[::2] = torch.where(shares[1::2] < 0.3, shares[::2], shares[::2].round())
    return boxes, boxes.lower.lerp(boxes.upper, shares)


def heights(planes, points):
    """(points, ..., boxes)"""
    return torch.einsum("...df,pdf->p...d", planes.slope, points) + planes.offset


def random_planes(rng, *shape):
    slope = tensor(rng.normal(size=shape) * (rng.random(shape) < 0.9))
    return input_splitting._Planes(slope, tensor(rng.normal(size=shape[:-1])) / 3)


def test_a_plane_s_least_value_is_that_of_its_lowest_corner():
    rng = np.random.default_rng(0)
    boxes, _ = random_boxes(rng, Interval(tensor([-1] * 3), tensor([1] * 3)), 100)
    planes = random_planes(rng, 2, 100, 3)
    corners = torch.where(planes.slope > 0, boxes.lower, boxes.upper)
    true = (exact.exact(planes.slope) * exact.exact(corners)).sum(-1) + exact.exact(planes.offset)
    least = planes.least(boxes)
    assert not exact.escapes(Interval(least, least + 1e-12), true)


def test_a_plane_that_overflows_bounds_nothing():
    boxes, slope = Interval(tensor([[2, 2]]), tensor([[3, 3]])), tensor([[[1, -1]], [[1, 0]]])
    planes = input_splitting._Planes(1e308 * slope, tensor([[0], [0]]))
    assert (planes.least(boxes) == -math.inf).all()


def test_a_box_sheds_only_points_that_settle_every_clause():
    rng, shrunk = np.random.default_rng(0), 0
    for clauses, rows, entries in itertools.product((1, 2), (1, 3), (1, 2, 3)):
        whole = Interval(tensor([-1] * entries), tensor([1] * entries))
        (boxes, points), level = random_boxes(rng, whole, 200), rng.normal() / 3
        planes = random_planes(rng, clauses, rows, 200, entries)
        left = input_splitting._clipped(planes, boxes, level)
        gone = ((points < left.lower) | (points > left.upper)).any(-1)
        assert (heights(planes, points).amax(2).amin(1) > level)[gone].all()
        shrunk += int((gone.any(0) & ~gone.all(0)).sum())
    assert shrunk > 400


def splittable(count):
    """Those of elementwise layers alone are bounded by lines, and the rest by forward passes."""
    elementwise = tiny_networks(count, ("rectifier", "perceptron", "residual"), ("box",), 3)
    networks = itertools.chain(elementwise, tiny_networks(count // 2, norms=("box",)))
    return (found for found in networks if suits(found[1].region))


def test_the_planes_and_ranges_of_a_box_hold_in_it():
    by_lines = set()
    for rng, found, enclosure in splittable(40):
        parts = input_splitting._Boxes(enclosure, torch.arange(3), OPTIONS, Budget())
        lower, upper, *ends = parts.start()
        whole = parts.inputs(torch.cat([lower, upper]), found.region.centre)
        assert holds(Interval(*whole), samples(rng, found.region, 16), 0)
        boxes, points = random_boxes(rng, Interval(lower, upper), 4)
        planes, _, ends = parts.bound(boxes, [end.expand(4, *end.shape[1:]) for end in ends])
        values = found.graph.trace(parts.inputs(points.flatten(0, 1), found.region.centre))
        values = [value.unflatten(0, points.shape[:2]) for value in values]
        assert (heights(planes, points) <= values[-1].mT + HAIR).all()
        for layer, *known in zip(parts.layers, ends[::2], ends[1::2], strict=True):
            assert holds(Interval(*known), values[found.graph.nodes[layer - 1].inputs[0]])
        by_lines.add(parts.by_lines)
    assert by_lines == {True, False}


CLAUSES = (((0,),), ((1,), (2,)), ((2, 0),), ((0, 1), (2,)))


def test_every_input_keeps_a_box_with_a_bound_below_it():
    """The goal is just too low, just too high, or higher than the margins of many inputs."""
    gaps = []
    for rng, found, enclosure in splittable(50):
        clauses, points = pick(rng, CLAUSES), samples(rng, found.region, 2048)
        outputs = found.graph.evaluate(points)
        margins = torch.stack([outputs[:, rows].amax(1) for rows in clauses]).amin(0)
        least, spread = float(margins.min()), float(margins.max() - margins.min()) + 1e-6
        goal = least + spread * pick(rng, (-0.03, 1e-6, 0.1, 0.5, 2))
        problem = Problem(found.graph, found.region, clauses, goal=aim(goal))
        search = InputSplitting(enclosure, Progress(problem), OPTIONS, Budget())
        search.run(after_batches(5))
        frontier, x = search.frontier, points.flatten(1)[:, search.parts.free]
        promised = torch.full_like(margins, frontier.dropped)
        if frontier.size:
            bounds, (_, lower, upper, *_) = frontier.pop(frontier.size)
            within = ((lower[:, None] <= x) & (x <= upper[:, None])).all(2)
            promised = promised.minimum(bounds[:, None].where(within, math.inf).amin(0))
        assert (promised <= margins + HAIR).all()
        assert max(search.progress.certified) <= least + HAIR
        gaps.append((least - float(search.progress.certified.min())) / spread)
    assert np.median(gaps) < 0.01


def identity_search(box, clauses):
    graph, region = chain((2,), ops.Relu()), box.input_set((2,))
    progress = Progress(Problem(graph, region, clauses, goal=aim(5.0)))
    return progress, enclosed(graph, region)


def test_a_box_that_cannot_be_split_keeps_its_bound():
    progress, enclosure = identity_search(tm.Box(1, 1 + 2**-51), ((0,),))
    search = InputSplitting(enclosure, progress, OPTIONS, Budget())
    search.run(after_batches(PATIENCE))
    assert not search.frontier.size and 1 - HAIR < search.frontier.bound <= 1


def test_a_settled_clause_takes_no_bound_from_the_others():
    progress, enclosure = identity_search(tm.Box([6, 8], [7, 9]), ((0,), (1,)))
    progress.certify(0, 5.5)
    InputSplitting(enclosure, progress, OPTIONS, Budget()).run(after_batches(PATIENCE))
    assert 5.5 <= progress.certified[0] <= 6 and 5 < progress.certified[1] <= 8
