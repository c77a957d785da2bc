"""A list of regions gets the bounds that each gets alone."""

import itertools
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from search.small_problems import by_descent
from soundness.networks import (
    ACTIVATIONS,
    NORMS,
    Layers,
    Specimen,
    as_network,
    chain,
    samples,
    specimen,
)
from soundness.trials import box_property, noting, short_round, short_search
from torch import nn

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.options import Options
from tightmax.core.properties import Inequality
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.tasks import questions
from tightmax.tasks.screening import proved_together

# vmap warns where it falls back to a loop.
pytestmark = pytest.mark.filterwarnings("error")

SHAPE = (3, 3)
NETWORKS = {
    "rectifiers": ("rectifier", "residual", "scalar"),
    "convolution": ("convolution", "movement", "movement", "movement", "rectifier"),
    "transformer": ("norm", "attention", "feed_forward"),
    "products": ("gate", "gram", "log_softmax", "quotient"),
    "curves": (),
}


def network(name, shape=SHAPE):
    """The network, and the middle of a region on which it is defined."""
    rng = np.random.default_rng(0)
    if name != "curves":
        found = specimen(rng, NETWORKS[name], shape)
        return as_network(found.graph), found.region.centre.numpy()
    x = rng.normal(size=shape)
    built, total = Layers(rng, tm.Ball(x, 1, math.inf).input_set(shape)), 0
    for kind in ACTIVATIONS:
        total = built.add(ops.Add(), total, built.activation(0, kind))
    total = built.add(ops.Scatter(1, torch.tensor([3, 0, 1]), 4), built.add(ops.Centre(), total))
    built.head(built.add(ops.Sum(0, shape[0]), total))
    return as_network(built.graph), x


def around(x, radius, norm):
    return tm.Box(x - radius, x + radius) if norm == "box" else tm.Ball(x, radius, norm, axis=-1)


def regions_near(x, norms=("box",), radii=(0.01, 0.02, 0.1)):
    rng = np.random.default_rng(0)
    pairs = itertools.product(radii, norms)
    return [around(x + 0.1 * rng.normal(size=x.shape), *pair) for pair in pairs]


def assert_as_alone(net, regions, effort=1, batched=True, **options):
    with noting(stages := set()):
        together = tm.bounds(net, regions, effort=effort, **options)
    assert together.lower.shape == together.upper.shape == (len(regions), *net.output_shape)
    assert "a batch of regions" in stages or not batched
    for number, region in enumerate(regions):
        alone = tm.bounds(net, region, effort=effort, **options)
        ends = np.array([alone.lower, alone.upper])
        width = np.nan_to_num(ends[1] / 2 - ends[0] / 2, posinf=0).max() * 2
        found = together.lower[number], together.upper[number]
        atol = (1e-9 if effort < 2 else 1e-4) * width + 1e-130
        np.testing.assert_allclose(found, ends, 1e-12, atol, err_msg=f"region {number}")
    return together


def test_the_networks_use_every_operator():
    kinds = {type(node.op) for name in NETWORKS for node in network(name)[0].graph.nodes}
    assert kinds == set(ops.REGISTRY)


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize("name", NETWORKS)
def test_boxes_and_balls_in_one_list(name, effort):
    """Each batch has three regions, which is also the length of both axes of the input."""
    net, x = network(name)
    assert_as_alone(net, regions_near(x, NORMS[::2] + NORMS[3:]), effort)


@pytest.mark.parametrize(
    ("name", "norm", "effort"),
    [
        ("rectifiers", "box", 3),
        ("convolution", 1, 3),
        ("transformer", 2, 2),
        ("products", math.inf, 2),
        ("curves", 2, 2),
    ],
)
def test_with_tuning(name, norm, effort):
    net, x = network(name)
    assert_as_alone(net, regions_near(x, (norm,), (0.05, 0.1)), effort)


@pytest.mark.parametrize("method", SoftmaxMethod)
def test_each_softmax_method(method):
    found = specimen(np.random.default_rng(0), ("attention",))
    regions = regions_near(found.region.centre.numpy(), radii=(0.01, 0.1, 0.3))
    assert_as_alone(as_network(found.graph), regions, softmax=method)


@pytest.mark.parametrize("norm", ["box", 2])
@pytest.mark.parametrize("name", NETWORKS)
def test_huge_regions_and_points(name, norm):
    net, x = network(name)
    assert_as_alone(net, regions_near(x, (norm,), (0, 0.1, 1e30, 0, 1e-13, 30)))


def test_regions_in_which_different_entries_move():
    net, x = network("transformer")
    masks = np.random.default_rng(0).random((4, *SHAPE)) < 0.4
    regions = [tm.Box(x, x + 0.1 * mask) for mask in masks]
    assert_as_alone(net, regions + [tm.Ball(x, 0.1, 2, row) for row in np.eye(3, dtype=bool)])


def test_a_wide_l1_ball_before_a_normalisation():
    net, x = network("transformer", (1, 20))
    assert_as_alone(net, regions_near(x, (1,), (0.01, 0.1, 50)))


@pytest.mark.parametrize("effort", range(3))
@pytest.mark.parametrize(
    "op", [ops.Log(), ops.Sqrt(), ops.Reciprocal(), ops.Normalize(0.0)], ids=str
)
def test_a_region_that_leaves_a_domain_spoils_no_other(op, effort):
    regions = [tm.Box(1, 2), tm.Box(-1, 1.5), tm.Box(2, 3), tm.Box(-2, 1)]
    found = assert_as_alone(as_network(chain((2,), op, ops.Sigmoid())), regions, effort)
    assert np.isfinite(found.lower).all(1).tolist() == [True, False, True, False]
    assert effort == 0 or "domain" in found.notes[0]


@pytest.mark.parametrize("memory", [1e-6, 3e-5, 1e-3, 3e-3])
def test_little_memory(memory):
    net, x = network("transformer")
    assert_as_alone(net, regions_near(x, ("box", 2)), batched=memory > 1e-3, memory=memory)


def test_a_list_of_none_or_one():
    net, x = network("rectifiers")
    for regions in ([], (tm.Ball(x, 0.1),)):
        assert assert_as_alone(net, regions, batched=False).notes == ()
    with pytest.raises(tm.InputError, match="Box or a Ball"):
        tm.bounds(net, [tm.Ball(x, 0.1), x])


@pytest.mark.parametrize("effort", range(3))
def test_gradients_reach_a_trainable_network(effort):
    torch.manual_seed(0)
    layers = nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 3), nn.LayerNorm(3), nn.ReLU()
    model, x = nn.Sequential(*layers, nn.Linear(3, 3), nn.Softmax(-1)), torch.randn(3, 1, 3)
    regions = [tm.Ball(each, 0.02, norm) for each in x for norm in (2, math.inf)]

    def gradient(asked):
        found = tm.bounds(tm.load(model, x[0], trainable=True), asked, effort=effort)
        parts = torch.autograd.grad((found.upper - 2 * found.lower).sum(), [*model.parameters()])
        return torch.cat([part.flatten() for part in parts])

    together = gradient(regions)
    assert together.any()
    torch.testing.assert_close(together, sum(map(gradient, regions)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("name", "last"), [("rectifiers", ops.Softmax()), ("transformer", None)])
def test_a_property_with_many_boxes(name, last):
    """Every third box has a clause that holds by a hair at one input. The others are easy."""
    rng = np.random.default_rng(1)
    found = specimen(rng, NETWORKS[name][:2], last=last)
    net, cases, margins = as_network(found.graph), [], []
    for number, given in enumerate(regions_near(found.region.centre.numpy(), radii=[1e-3] * 8)):
        region, clauses = given.input_set(SHAPE), []
        margins.append([])
        for place, k in enumerate(rng.permutation(3)[: 1 + number % 2].tolist()):
            least = float(by_descent(rng, Specimen(found.graph, region, given), (k,)).least)
            spread = float(found.graph.evaluate(samples(rng, region, 16))[:, k].max()) - least
            is_false = number % 3 == 1 and place == number % 2
            level = least + 1e-12 if is_false else least - spread - 1e-6
            clauses.append((Inequality({k: Fraction(1)}, {}, Fraction(level)),))
            margins[-1].append(least - level)
        cases += box_property(region, clauses).cases
    spec = replace(box_property(region), cases=tuple(cases))
    with noting(stages := set()):
        proved = dict(proved_together([*questions.about_property(net, spec)], Options(), Budget()))
    assert "a batch of regions" in stages and set(proved) == {0, 2, 3, 5, 6}
    for number, certified in proved.items():
        assert all(0 < c <= m for c, m in zip(certified.tolist(), margins[number], strict=True))
    easy = replace(spec, cases=tuple(cases[number] for number in proved))
    with short_search(short_round()):
        assert tm.verify(net, easy).verdict == "proved"
        assert tm.verify(net, replace(easy, cases=(*easy.cases, cases[1]))).verdict != "proved"
