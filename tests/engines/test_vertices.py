"""An ℓ1 ball is bounded by its vertices, not by the round ball that holds it."""

import numpy as np
import pytest
import torch
from soundness import exact
from soundness.networks import Layers, descend, enclosed, samples, tensor
from soundness.trials import misses

import tightmax as tm
from tightmax import ops
from tightmax.core import ellipsoids


@pytest.mark.parametrize("size", [0, 1e-200, 1e-3, 1, 1e100])
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_the_ellipsoid_and_the_box_hold_every_point(rank, size):
    rng = np.random.default_rng(rank)
    points = tensor(size * rng.normal(size=(9, rank)) @ rng.normal(size=(rank, 4)))
    root, box = ellipsoids.around_points(points)
    factor = exact.MP.matrix(root.tolist())
    for point in points.tolist():
        # The normal of the ellipsoid at this point is where it is most nearly left out.
        normal = (factor * factor.T) ** -1 * exact.MP.matrix(point)
        reach = exact.MP.norm(factor.T * normal) + exact.MP.fdot(box.tolist(), map(abs, normal))
        assert exact.MP.fdot(point, normal) <= reach
    assert box.max() <= 1e-10 * size + 1e-140


def test_many_points_in_few_dimensions_need_a_far_smaller_ellipsoid():
    points = tensor(np.random.default_rng(0).normal(size=(64, 4)))
    assert ellipsoids.around_points(points)[0].norm() < 0.55 * points.norm()


def normalised(rng, shape, radius, axis=-1, eps=1e-5):
    built = Layers(rng, tm.Ball(rng.normal(size=shape), radius, 1, axis=axis).input_set(shape))
    flat = built.reshape(built.add(ops.Normalize(eps), 0), -1, 1, shape[1])
    built.add(ops.Dense(built.constant(shape[1], 6)), flat)
    return built, enclosed(built.graph, built.region)


def worst_points(rng, built):
    """Where descent ends for each output and sign, and the vertices."""
    centre, count = built.region.centre, built.values[-1][0].numel()
    signs = torch.cat([torch.eye(count), -torch.eye(count)]).double()

    def losses(points):
        return (built.graph.evaluate(points).flatten(1) * signs).sum(1)

    steps = 0.999999 * built.region.radius * torch.eye(centre.numel()).double()
    steps = steps.reshape(-1, *centre.shape)
    ends = descend(built.region, losses, samples(rng, built.region, len(signs)), 20)[0]
    return torch.cat([ends, centre + steps, centre - steps])


@pytest.mark.parametrize("radius", [1e-9, 1e-3, 0.1, 0.6, 30])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3), -1), ((8, 2), None), ((6, 3), None), ((2, 16), -1), ((1, 20), -1)]
)
def test_normalising_an_l1_ball_misses_nothing(shape, axis, radius):
    rng = np.random.default_rng(0)
    for eps in (1e-12, 0.1):
        built, enclosure = normalised(rng, shape, radius, axis, eps)
        assert not misses(rng, enclosure, worst_points(rng, built))


def test_normalising_a_wide_l1_ball_is_nearly_exact():
    """The ellipsoid around the ball leaves an excess of 22%."""
    rng = np.random.default_rng(0)
    built, enclosure = normalised(rng, (1, 64), 1.0)
    values, box = built.graph.evaluate(worst_points(rng, built)), enclosure.boxes[-1]
    assert 1 < ((box.upper - box.lower) / (values.amax(0) - values.amin(0))).mean() < 1.15
