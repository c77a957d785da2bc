"""Bounds hold where tiny numbers meet huge ones, whether or not subnormal numbers are flushed."""

import math

import numpy as np
import pytest
import torch
from engines.rescaling import FLUSHING, flushing, times, trial
from soundness import exact
from soundness.networks import Builder, as_network, chain, enclosed, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core import ellipsoids
from tightmax.core.constant import Constant
from tightmax.core.rounding import ROOT_ULPS
from tightmax.engines.backward import lower_bounds
from tightmax.engines.intervals import interval_bounds

every_mode = pytest.mark.parametrize("when", FLUSHING)


def _scale(power, factor=1.0):
    return ops.Scale(Constant(times(factor, power)))


def test_no_bound_misses_on_rescaled_networks():
    outcomes = {seed: trial(seed) for seed in range(180)}
    assert {seed: faults for seed, (faults, _) in outcomes.items() if faults} == {}
    assert sum(is_useful for _, is_useful in outcomes.values()) > len(outcomes) / 5


@pytest.mark.parametrize("power", [560, 600, 900])
def test_a_mixture_under_tiny_weights(power):
    """`relu(x₀)·(x₁, x₂)` for `x₀` in [0, 1] and the others in [−1, 1]. Its least value is −1."""
    built = Builder(torch.ones(1, 1, 3, dtype=torch.float64))
    first, rest = (built.add(ops.Gather(1, torch.tensor(k), 3), 0) for k in ([0], [1, 2]))
    left = built.add(ops.Relu(), built.add(_scale(power), first))
    built.reshape(built.add(_scale(-power), built.add(ops.MatMul(), left, rest)), 2)
    net, region = as_network(built.graph), tm.Box([[0, -1, -1]], [[1, 1, 1]])
    assert tm.verify(net, region, 0, at_least=-1.001, attack=False).verdict == "proved"
    result = tm.verify(net, region, 0, at_least=-0.9, attack=False, branch=False)
    assert result.verdict == "unknown" and result.margins[0].certified <= -0.1


@every_mode
def test_subnormal_weights_pay_for_their_rounding(when):
    """The first and last terms cancel, and floats lose the one between."""
    graph = chain((3,), ops.Dense(Constant(times([[1.0], [1.0], [-1.0]], -1060))))
    x = times(np.ones(3), [1000, 900, 1000])
    with flushing(when):
        found = tm.bounds(as_network(graph), tm.Box(x, x))
    assert -math.inf < found.lower[0] <= 2.0**-160 <= found.upper[0] < math.inf


EXTREME_CHAINS = {
    "a subnormal weight": (2.0**1000 / 3, _scale(-1060, 0.7)),
    "a subnormal dense weight": (2.0**1000 / 3, ops.Dense(Constant(times([[0.7]], -1030)))),
    "a subnormal input": (2.0**-1030, ops.Relu(), _scale(1000)),
    "a weight that underflows on its way back": (2.0**1000, _scale(-520, 0.7), _scale(-520, 0.7)),
    "an error that underflows": (2.0**-500 / 3, _scale(-560, 0.7), _scale(1000), _scale(60)),
    "a subnormal slope": (2.0**520, ops.Reciprocal(), _scale(520)),
}


@every_mode
@pytest.mark.parametrize("name", EXTREME_CHAINS)
def test_a_tiny_number_meets_a_huge_one(name, when):
    x, *steps = EXTREME_CHAINS[name]
    graph, sides = chain((1,), *steps), tensor([[1], [-1]])
    with flushing(when):
        region = tm.Box(x, x).input_set((1,))
        enclosure = enclosed(graph, region)
        boxes = interval_bounds(graph, region.box), enclosure.boxes[-1]
        below, above = lower_bounds(enclosure, {len(steps): sides}).tolist()
    true = exact.trace(graph, [x])[-1]
    assert not any(exact.escapes(box, true) for box in boxes)
    assert below <= true[0] <= -above


@every_mode
def test_a_product_with_a_subnormal_input(when):
    built = Builder(torch.ones(1, 1, dtype=torch.float64))
    built.add(ops.Multiply(), 0, built.add(ops.Shift(Constant(times(1.0, 1000))), 0))
    with flushing(when):
        box = interval_bounds(built.graph, tm.Box(0, 2.0**-1030).input_set((1,)).box)
    assert 2.0**-30 < box.upper < 2.0**-20


@every_mode
@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize(("radius", "slope"), [(600, -600), (1000, -1030), (-1030, 1000)])
def test_the_least_value_on_a_huge_or_a_tiny_ball(radius, slope, norm, when):
    region = tm.Ball(np.zeros(4), 2.0**radius, norm).input_set((4,))
    slopes = times(np.ones((1, 4)), slope)
    with flushing(when):
        found = float(region.minimum(slopes))
    assert -math.inf < found <= -{1: 1, 2: 2, math.inf: 4}[norm] * 2.0 ** (radius + slope)


@pytest.mark.parametrize("power", [-600, 0, 600])
def test_a_counterexample_lies_in_its_ball(power):
    region = tm.Ball(np.zeros(4), 2.0**power).input_set((4,))
    member = region.member_near(times(np.ones(4), power), np.dtype(np.float64))
    assert sum(exact.exact(member) ** 2) <= exact.MP.ldexp(1, 2 * power)


@every_mode
def test_a_weighted_sum_keeps_a_thin_direction(when):
    factors, weights = tensor([[[2.0**200, 0], [0, 2.0**-440]]]), times([[1.0]], 300)
    with flushing(when):
        found = ellipsoids.weighted_sum(weights, factors)
    assert 2.0**-140 <= found[0, 1].abs().max() < math.inf


@every_mode
def test_softmax_bounds_below_the_normal_numbers_of_float32(when):
    x = torch.tensor([0.0, -95.0], dtype=torch.float32)
    with flushing(when):
        box, planes = tm.softmax_interval(x, x), tm.softmax_planes(x - 1, x, "lse")
        ends = planes.lower(x), planes.upper(x)
    for lower, upper in (box, ends):
        assert float(lower[1]) <= math.exp(-95) <= float(upper[1]) < 1e-12


def test_softmax_planes_read_a_subnormal_weight():
    x, weights = torch.zeros(2), torch.tensor([2e-38, 1e-38])
    with flushing("always"):
        found = tm.softmax_planes(x, x, "vertex", weights).upper(x)
    assert float(weights.double().mean()) <= float(found) < 1.51e-38


def test_a_small_weight_still_gives_a_proof():
    net = as_network(chain((1,), _scale(-400), ops.Relu(), _scale(400)))
    found = tm.bounds(net, tm.Box(1, 2))
    assert 1 - 1e-9 < found.lower[0] <= 1 and 2 <= found.upper[0] < 2 + 1e-9


@pytest.mark.parametrize(("name", "exponent"), [("sqrt", 0.5), ("rsqrt", -0.5)])
def test_roots_are_as_accurate_as_assumed(name, exponent):
    rng = np.random.default_rng(0)
    x = times(1 + rng.random(2000), rng.integers(-1020, 1020, 2000))
    found = getattr(x, name)().numpy()
    errors = abs(exact.exact(found) - exact.exact(x) ** exponent) / np.spacing(found)
    assert errors.max() <= ROOT_ULPS
