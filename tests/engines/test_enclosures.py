"""Forward ranges and backward planes hold at sampled and attacked inputs, on any budget."""

import numpy as np
import pytest
import torch
from soundness import exact
from soundness.networks import (
    NORMS,
    Layers,
    descend,
    enclosed,
    pick,
    random_region,
    samples,
    specimen,
)
from soundness.trials import misses

from tightmax import ops
from tightmax.core.options import Deadline
from tightmax.core.sets import BoxSet
from tightmax.core.sets.balls import DUAL_NORM
from tightmax.engines.backward import lower_bounds
from tightmax.engines.plan import Plan
from tightmax.engines.tuning import tuned_positions
from tightmax.ops.softmax.methods import SoftmaxMethod

NETWORKS = {
    "perceptron": ("rectifier", "perceptron", "residual"),
    "convolutional": ("convolution", "rectifier", "movement", "convolution", "perceptron"),
    "transformer": ("norm", "attention", "norm", "feed_forward", "attention"),
    "gated": ("gate", "gram", "log_softmax", "quotient"),
}
SIDES = torch.cat([torch.eye(3), -torch.eye(3)]).double()


def attacked(rng, found):
    """The inputs at which each output was least and largest, and then some samples."""

    def losses(points):
        return (found.graph.evaluate(points) * SIDES).sum(1)

    worst = descend(found.region, losses, samples(rng, found.region, len(SIDES)), 12)[0]
    return torch.cat([worst, samples(rng, found.region, 64)])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_each_kind_of_region_at_each_budget(name, norm):
    rng = np.random.default_rng([len(name), NORMS.index(norm)])
    found = specimen(rng, NETWORKS[name], (3, 4), norm, pick(rng, (0.01, 0.05, 0.3)))
    points = attacked(rng, found)
    for memory, plan in [
        (1e9, Plan(tightening=1e7, tightening_steps=2)),
        (1e9, Plan(symbols=30)),
        (3e4, Plan(symbols=300, tightening=1e4)),
        (3e3, Plan()),
        (1, Plan()),
    ]:
        enclosure = enclosed(found.graph, found.region, plan, memory)
        assert misses(rng, enclosure, points) == [], (memory, plan)
        assert memory < 1e9 or enclosure.boxes[-1].magnitude.isfinite().all()


@pytest.mark.parametrize("method", SoftmaxMethod)
def test_each_softmax_method(method):
    rng = np.random.default_rng(list(SoftmaxMethod).index(method))
    for radius, norm in ((0.02, 2), (0.3, "box"), (30, "box")):
        found = specimen(rng, ("attention", "attention"), (3, 3), norm, radius)
        assert (
            misses(rng, enclosed(found.graph, found.region, softmax=method), attacked(rng, found))
            == []
        )


@pytest.mark.parametrize("name", NETWORKS)
def test_tuning_raises_the_bounds_and_keeps_them_true(name):
    rng = np.random.default_rng(len(name))
    found = specimen(rng, NETWORKS[name], radius=0.3)
    enclosure, objective = enclosed(found.graph, found.region), {len(found.graph.nodes): SIDES}
    plain = lower_bounds(enclosure, objective)
    tuned = lower_bounds(
        enclosure, objective, tuned_positions(enclosure, objective, 15, Deadline())
    )
    assert tuned.sum() > plain.sum()
    for row, bound, point in zip(SIDES, tuned.tolist(), attacked(rng, found), strict=False):
        assert bound <= exact.dot(row, exact.trace(found.graph, point)[-1])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_small_region_gets_nearly_exact_bounds(name):
    rng = np.random.default_rng(len(name))
    found = specimen(rng, NETWORKS[name], radius=1e-5)
    values, box = (
        found.graph.evaluate(attacked(rng, found)),
        enclosed(found.graph, found.region).boxes[-1],
    )
    assert (box.upper - box.lower <= 1.05 * (values.amax(0) - values.amin(0)) + 1e-7).all()


def shuffling_network(rng, region):
    """Affine, and made to split, swap, copy and rejoin the rows whose symbols share storage."""
    built = Layers(rng, region)
    built.dense(0)
    for _ in range(8):
        x, layer = built.last, pick(rng, ("dense", "movement", "movement", "convolution", None))
        if layer:
            getattr(built, layer)(x)
            continue
        alike = [value for value in range(x + 1) if built.shape(value) == built.shape(x)]
        rows = built.shape(x)[0]
        turned = built.add(ops.Gather(0, torch.tensor(rng.permutation(rows)), rows), x)
        built.add(ops.Add(), pick(rng, [*alike, turned]), turned)
    return built.graph


@pytest.mark.parametrize("norm", NORMS)
def test_affine_networks_get_their_exact_range(norm):
    """A symbol that was wrongly shared or parted would move an end of it."""
    rng = np.random.default_rng(NORMS.index(norm))
    for _ in range(12):
        region = random_region(rng, (3, 3), norm, 0.5).input_set((3, 3))
        graph = shuffling_network(rng, region)
        centre = graph.evaluate(region.centre[None])[0]
        units = torch.eye(9, dtype=torch.float64).reshape(9, 3, 3)
        slopes = (graph.evaluate(region.centre + units) - centre).flatten(1).T.reshape(-1, 3, 3)
        if isinstance(region, BoxSet):
            widest = (slopes.abs() * (region.box.upper - region.box.lower)).sum((1, 2))
        else:
            lengths = (slopes * region.free).norm(DUAL_NORM[region.norm], region.axes, keepdim=True)
            widest = 2 * region.radius * lengths.sum((1, 2))
        values = graph.evaluate(region.minimiser(torch.cat([slopes, -slopes])))
        for memory in (1e9, 1e4, 2e3):
            box = enclosed(graph, region, Plan(), memory).boxes[-1]
            assert (box.lower <= values + 1e-12).all() and (values - 1e-12 <= box.upper).all()
            assert (
                memory < 1e9
                or ((box.upper - box.lower).flatten() <= widest * (1 + 1e-6) + 1e-5).all()
            )
