"""What callers see: kinds of array, shapes, masks, gradients and messages."""

import re

import numpy as np
import pytest
import torch

import tightmax as tm
from tightmax.ops.softmax.methods import SoftmaxMethod

METHODS = list(SoftmaxMethod)
NAN = float("nan")


def test_small_exponentials_are_not_swamped():
    assert tm.softmax_interval([-40, -40], [-30, 0]).upper[0] >= 0.99995
    for method in METHODS:
        assert tm.softmax_planes([-40, -40], [-30, 0], method).upper([-30, -40])[0] >= 0.99995


def test_a_huge_box_gives_the_unit_interval():
    box = tm.softmax_interval([-200, -200], [200, 200])
    np.testing.assert_allclose(box, [[0, 0], [1, 1]], atol=1e-100)
    assert box.lower.min() >= 0 and box.upper.max() <= 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_tensors_come_back_as_tensors(dtype):
    lower = torch.tensor([0.0, 1.0], dtype=dtype, requires_grad=True)
    planes = tm.softmax_planes(lower, lower + 1, weights=[[1, -1]])
    for result in (*tm.softmax_interval(lower, lower + 1), planes.lower.slope, planes.upper(lower)):
        assert result.dtype == dtype and result.requires_grad


def test_lists_and_odd_arrays_come_back_as_numpy():
    expected = tm.softmax_interval([2, 1, 0], [3, 2, 1])
    assert isinstance(expected.lower, np.ndarray) and expected.lower.dtype == np.float64
    backward = np.arange(3, dtype=">f8")[::-1]
    np.testing.assert_array_equal(tm.softmax_interval(backward, backward + 1), expected)


@pytest.mark.parametrize("method", METHODS)
def test_batches_broadcast(method):
    rng = np.random.default_rng(0)
    lower, weights = rng.normal(size=(2, 1, 3)), rng.normal(size=(4, 5, 3))
    planes = tm.softmax_planes(lower, lower + 1, method, weights)
    assert planes.lower.slope.shape == (2, 4, 5, 3) and planes.upper.offset.shape == (2, 4, 5)
    alone = tm.softmax_planes(lower[1, 0], lower[1, 0] + 1, method, weights[2, 3])
    np.testing.assert_allclose(planes.upper(lower)[1, 2, 3], alone.upper(lower[1, 0]), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_one_score_and_empty_batches(method):
    single = tm.softmax_planes([0.0], [1.0], method)
    assert single.lower([0.5]) <= 1 <= single.upper([0.5])
    assert tm.softmax_planes(np.zeros((0, 3)), 1, method).lower.slope.shape == (0, 3, 3)
    assert tm.softmax_planes([0, 0], 1, method, np.zeros((0, 2))).lower.offset.shape == (0,)


@pytest.mark.parametrize("method", METHODS)
def test_masked_scores_are_left_out(method):
    short = tm.softmax_planes([0, 1], [1, 2], method)
    for planes in (
        tm.softmax_planes([0, 1, -np.inf], [1, 2, -np.inf], method),
        tm.softmax_planes([0, 1, NAN], [1, 2, NAN], method, where=[True, True, False]),
    ):
        for plane, expected in zip(planes, short, strict=True):
            found = plane([0.5, 1.5, -np.inf])
            np.testing.assert_allclose(found[:2], expected([0.5, 1.5]), atol=1e-6)
            assert not plane.slope[:, 2].any()


def test_a_wholly_masked_row_gives_zeros():
    assert not np.any(tm.softmax_interval([0, 1], [1, 2], where=[False, False]))


@pytest.mark.parametrize("method", [m for m in METHODS if m != "joint"])
def test_gradients_match_differences(method):
    lower = torch.tensor([0.1, -0.7, 0.9], dtype=torch.float64, requires_grad=True)
    upper = torch.tensor([0.8, 0.4, 1.3], dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([[0.5, -1.2, 2.0]], dtype=torch.float64, requires_grad=True)

    def values(*given):
        planes = tm.softmax_planes(given[0], given[1], method, given[2])
        return tuple(plane([0.3, 0.0, 1.0]) for plane in planes)

    assert torch.autograd.gradcheck(values, (lower, upper, weights), fast_mode=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lower": [0, 2]}, "lower is above upper at index [1]"),
        ({"lower": [[0, 0], [NAN, 0]]}, "lower is NaN at index [1, 0]"),
        ({"upper": [1, NAN]}, "upper is NaN at index [1]"),
        ({"method": "best"}, "unknown softmax method 'best'; choose one of interval, shi,"),
        ({"upper": [1, 1, 1]}, "do not broadcast together: lower (2,), upper (3,)"),
        ({"lower": 0, "upper": 1}, "shape (..., K) with K ≥ 1, not ()"),
        ({"lower": [], "upper": []}, "shape (..., K) with K ≥ 1, not (0,)"),
        ({"lower": ["a", "b"]}, "lower must be a rectangular array of real numbers"),
        ({"upper": [[1, 1], [1]]}, "upper must be a rectangular array of real numbers"),
        ({"lower": [0j, 0j]}, "lower must be real"),
        ({"weights": [[1, 2, 3]]}, "weights has shape (1, 3), but its last axis must match the 2"),
        ({"weights": [[1, NAN]]}, "weights is NaN at index [0, 1]"),
        ({"weights": [[np.inf, 0]]}, "weights is beyond ±1e+100 at index [0, 0]"),
        ({"lower": np.zeros(50_000), "upper": 1}, "shape (50000, 50000), past the limit"),
        ({"where": [0.0, 1.0]}, "where must be boolean"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(tm.InputError, match=re.escape(message)):
        tm.softmax_planes(**{"lower": [0, 0], "upper": [1, 1], **arguments})


@pytest.mark.parametrize(
    ("x", "method", "message"),
    [
        ([0, 2], "er", "x is outside the box at index [1]"),
        ([NAN, 0], "er", "x is NaN at index [0]"),
        ([0, 0], "joint", "unknown softmax curve 'joint'; choose one of er, lse, lse1, lse2"),
    ],
)
def test_bad_input_to_curves_is_named(x, method, message):
    with pytest.raises(tm.InputError, match=re.escape(message)):
        tm.softmax_curves(x, [0, 0], [1, 1], method)
