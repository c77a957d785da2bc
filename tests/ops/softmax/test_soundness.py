"""No bound may miss the true value, by however little."""

import numpy as np
import pytest
import torch

import tightmax as tm
from tightmax.ops.softmax.methods import SoftmaxMethod

METHODS = list(SoftmaxMethod)
CURVES = ["er", "lse1", "lse2", "lse"]


def assert_ordered(low, high):
    assert not np.argwhere(~(low <= high)).tolist()


def test_interval_encloses(hard):
    box = tm.softmax_interval(hard.lower, hard.upper)
    assert_ordered(box.lower, hard.probabilities)
    assert_ordered(hard.probabilities, box.upper)
    assert box.lower.min() >= 0 and box.upper.max() <= 1


@pytest.mark.parametrize("method", METHODS)
def test_planes_enclose(method, hard, exact):
    planes = tm.softmax_planes(hard.lower, hard.upper, method, hard.weights)
    for plane in planes:
        assert np.isfinite(plane.slope).all() and np.isfinite(plane.offset).all()
    assert_ordered(exact.plane(planes.lower, hard.points), hard.sums)
    assert_ordered(hard.sums, exact.plane(planes.upper, hard.points))
    assert_ordered(planes.lower(hard.points), hard.sums)
    assert_ordered(hard.sums, planes.upper(hard.points))


@pytest.mark.parametrize("method", CURVES)
def test_curves_enclose(method, hard):
    curves = tm.softmax_curves(hard.points, hard.lower, hard.upper, method)
    assert_ordered(curves.lower, hard.probabilities)
    assert_ordered(hard.probabilities, curves.upper)
    assert curves.lower.min() >= 0 and curves.upper.max() <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("method", METHODS)
def test_narrow_types_stay_sound(method, dtype, exact):
    rng = np.random.default_rng(3)
    centre = rng.normal(size=(10, 3)) + np.repeat([0, 1e3], 5)[:, None]
    radius = np.tile([0, 1e-3, 0.5, 4, 12], 2)[:, None]
    lower, upper = (centre - radius).astype(dtype), (centre + radius).astype(dtype)
    weights, points = rng.normal(size=(2, 3)), exact.points(lower, upper)
    truth = exact.softmax(points)
    sums = exact.dot(weights, truth)
    planes, box = (
        tm.softmax_planes(lower, upper, method, weights),
        tm.softmax_interval(lower, upper),
    )
    assert planes.lower.slope.dtype == planes.upper(points).dtype == box.lower.dtype == dtype
    assert all(
        np.isfinite(plane.slope).all() and np.isfinite(plane.offset).all() for plane in planes
    )
    assert_ordered(exact.plane(planes.lower, points), sums)
    assert_ordered(sums, exact.plane(planes.upper, points))
    assert_ordered(exact.of(planes.lower(points)), sums)
    assert_ordered(sums, exact.of(planes.upper(points)))
    assert_ordered(exact.of(box.lower), truth)
    assert_ordered(truth, exact.of(box.upper))


@pytest.mark.parametrize("keys", [2, 5, 24])
@pytest.mark.parametrize("method", METHODS)
def test_gradient_descent_finds_no_gap(method, keys, exact):
    generator = torch.Generator().manual_seed(keys)
    centre = 1.5 * torch.randn(8, keys, generator=generator, dtype=torch.float64)
    radius = torch.logspace(-2, 0.8, 8)[:, None] * torch.rand(8, keys, generator=generator)
    weights = torch.randn(8, 1, keys, generator=generator, dtype=torch.float64)
    lower, upper = centre - radius, centre + radius
    plane = tm.softmax_planes(lower, upper, method, weights).lower
    slope, row = plane.slope[:, 0], weights[:, 0]
    x = torch.lerp(lower, upper, torch.rand(24, 8, keys, generator=generator, dtype=torch.float64))
    for step in range(80):
        p = x.softmax(-1)
        gradient = p * (row - (row * p).sum(-1, keepdim=True)) - slope
        x = (x - 0.5 * 0.93**step * radius * gradient.sign()).clamp(lower, upper)
    worst = (row * x.softmax(-1) - slope * x).sum(-1).argmin(0)
    x = x[worst, torch.arange(8)].numpy()
    assert_ordered(exact.plane(plane, x), exact.dot(weights, exact.softmax(x)))


@pytest.mark.parametrize("method", METHODS)
def test_gradients_are_finite(method, hard):
    given = [torch.tensor(a, requires_grad=True) for a in (hard.lower, hard.upper, hard.weights)]
    planes = tm.softmax_planes(given[0], given[1], method, given[2])
    sum(plane.slope.square().sum() + plane.offset.sum() for plane in planes).backward()
    assert all(t.grad.isfinite().all() and t.grad.any() for t in given)


@pytest.mark.parametrize("method", CURVES)
def test_curve_gradients_are_finite(method, hard):
    given = [torch.tensor(a, requires_grad=True) for a in (hard.points, hard.lower, hard.upper)]
    sum(side.square().sum() for side in tm.softmax_curves(*given, method)).backward()
    assert all(t.grad.isfinite().all() and t.grad.any() for t in given)
