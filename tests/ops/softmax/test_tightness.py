"""Each method gives its published formula, and `joint` beats them all."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import softmax

import tightmax as tm
from tightmax.ops.softmax.methods import SoftmaxMethod

WEI = ["lin", "er", "lse"]


def boxes(count, keys, seed=0, radii=(0.2, 2)):
    rng = np.random.default_rng(seed)
    centre, radius = rng.normal(size=(count, keys)), np.geomspace(*radii, count)[:, None]
    return centre - radius, centre + radius


def gap(lower, upper, method, weights=None):
    planes, middle = tm.softmax_planes(lower, upper, method, weights), (lower + upper) / 2
    return planes.upper(middle) - planes.lower(middle)


def chord(y, low, high):
    return np.exp(low) + (y - low) * (np.exp(high) - np.exp(low)) / (high - low)


def test_interval_and_vertex_are_attained_at_corners():
    lower, upper = boxes(12, 5, radii=(0.01, 300))
    corners = np.array(list(itertools.product([False, True], repeat=5)))[:, None]
    p = softmax(np.where(corners, upper, lower), -1)
    box = tm.softmax_interval(lower, upper)
    np.testing.assert_allclose([box.lower, box.upper], [p.min(0), p.max(0)], 1e-11, 1e-140)
    weights = np.random.default_rng(1).normal(size=(3, 5))
    planes = tm.softmax_planes(lower, upper, "vertex", weights)
    np.testing.assert_allclose(planes.lower.offset, (p @ weights.T).min(0), atol=1e-12)
    np.testing.assert_allclose(planes.upper.offset, (p @ weights.T).max(0), atol=1e-12)


def test_curves_follow_their_formulas():
    low, high = np.array([0.0, -1, 0.5]), np.array([1.0, 0.5, 2.5])
    x = np.array([0.2, 0.1, 1.9])
    least, most = (side[0] for side in tm.softmax_interval(low, high))
    p = softmax(x)[0]
    er = 1 / (1 + chord(x[1:] - x[0], low[1:] - high[0], high[1:] - low[0]).sum())
    starred = 1 + chord(x[:2] - x[2], low[:2] - high[2], high[:2] - low[2]).sum()
    above = chord(np.log(p), np.log(least), np.log(most))
    expected = {
        "er": (er, most + least - most * least / p),
        "lse1": (np.exp(x[0]) / chord(x, low, high).sum(), above),
        "lse2": (np.exp(x[0] - x[2]) / starred, above),
    }
    expected["lse"] = max(expected["lse1"], expected["lse2"])
    for method, values in expected.items():
        found = tm.softmax_curves(x, low, high, method)
        np.testing.assert_allclose([found.lower[0], found.upper[0]], values, rtol=1e-10)


@pytest.mark.parametrize("method", ["er", "lse"])
def test_planes_are_the_tangents_of_the_curves(method):
    lower, upper = (torch.tensor(side[1]) for side in boxes(3, 4))
    middle, planes = (lower + upper) / 2, tm.softmax_planes(lower, upper, method)

    def curves(x):
        return tuple(tm.softmax_curves(x, lower, upper, method))

    slopes = torch.autograd.functional.jacobian(curves, middle)
    for plane, value, slope in zip(planes, curves(middle), slopes, strict=True):
        torch.testing.assert_close(plane(middle), value, atol=1e-10, rtol=0)
        torch.testing.assert_close(plane.slope, slope, atol=1e-10, rtol=0)


@pytest.mark.parametrize("method", ["er", "lse1", "lse2"])
def test_curves_are_convex_below_and_concave_above(method):
    lower, upper = boxes(50, 4)
    first, second = np.random.default_rng(1).uniform(lower, upper, (2, 50, 4))
    found = tm.softmax_curves([first, second, (first + second) / 2], lower, upper, method)
    assert (found.lower[2] <= found.lower[:2].mean(0) + 1e-11).all()
    assert (found.upper[2] >= found.upper[:2].mean(0) - 1e-11).all()


@pytest.mark.parametrize("method", list(SoftmaxMethod))
def test_a_point_has_no_gap(method):
    x = np.array([[2, 1, 0.1], [1e4, 1e4 - 1, -1e4], [0, 0, 0]])
    assert gap(x, x, method).max() < 1e-8


@pytest.mark.parametrize("method", ["shi", *WEI, "centred", "joint"])
def test_sloped_methods_are_second_order(method):
    wide, narrow = (gap(*boxes(5, 4, radii=(r, r)), method) for r in (1e-2, 1e-3))
    np.testing.assert_allclose(wide / narrow, 100, rtol=0.15)


@pytest.mark.parametrize("keys", [4, 16, 128])
def test_joint_halves_the_gap_on_weighted_sums(keys):
    lower, upper = boxes(30, keys)
    weights = np.random.default_rng(1).normal(size=(30, 2, keys))
    best = np.min([gap(lower, upper, method, weights) for method in WEI], 0)
    assert (gap(lower, upper, "joint", weights) / best).mean() < 0.5


@pytest.mark.parametrize("keys", [2, 5, 150])
def test_joint_is_never_looser_on_single_outputs(keys):
    lower, upper = boxes(6, keys, radii=(1e-3, 20))
    weights = np.vstack([np.eye(keys)[:2], np.ones(keys)])
    best = np.min([gap(lower, upper, m, weights) for m in SoftmaxMethod if m != "joint"], 0)
    assert (gap(lower, upper, "joint", weights) <= best + 1e-12).all()
