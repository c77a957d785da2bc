"""Ellipsoids hold what they stand for, even when they are flat, tiny or huge."""

import math

import numpy as np
import pytest
import torch
from soundness import exact
from soundness.networks import tensor

from tightmax.core import ellipsoids
from tightmax.core.rounding import FLOOR, TINY

SIZES = [1e-170, 1e-40, 1, 1e60]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rank", [0, 1, 3, 6])
def test_a_factor_covers_its_matrix_in_its_thinnest_directions(size, rank):
    generators = tensor(size * np.random.default_rng(rank).normal(size=(4, rank)))
    generators[0] *= 1e-9
    factor = ellipsoids.factor(generators @ generators.T, rank)
    for direction in exact.exact(torch.linalg.svd(generators).U.T):
        given, found = (sum((direction @ exact.exact(m)) ** 2) for m in (generators, factor))
        assert given <= found <= given + 1e-7 * size**2 + 2 * FLOOR


@pytest.mark.parametrize("size", SIZES)
def test_the_largest_singular_value(size):
    rng = np.random.default_rng(0)
    for matrix in (rng.normal(size=(5, 5)), np.outer([1, 2, 3], [4, 5, 6]), np.eye(8)):
        true = max(exact.MP.svd_r(exact.MP.matrix((size * matrix).tolist()), compute_uv=False))
        found = float(ellipsoids.largest_singular_value(tensor(size * matrix)))
        assert true <= found <= 1.07 * true + 2 * TINY


def test_the_largest_singular_value_of_a_large_matrix():
    """The last hides its top direction from a power iteration that starts at the diagonal."""
    hidden = np.eye(200)
    hidden[:2, :2] += [[1, -1], [-1, 1]]
    for matrix in (np.random.default_rng(0).normal(size=(200, 200)), np.zeros((200, 200)), hidden):
        true, found = np.linalg.norm(matrix, 2), ellipsoids.largest_singular_value(tensor(matrix))
        assert true <= found <= 1.2 * true + 2 * TINY


def test_a_weighted_sum_covers_the_worst_mixture():
    rng = np.random.default_rng(1)
    weights, factors = tensor(rng.random((2, 5))), tensor(rng.normal(size=(5, 3, 3)))
    directions = tensor(rng.normal(size=(200, 3)))
    worst = weights @ (directions @ factors).norm(dim=-1)
    found = (directions @ ellipsoids.weighted_sum(weights, factors)).norm(dim=-1)
    assert (worst <= found).all() and (found <= 1.6 * worst).all()


def longest_sum(generators, dual):
    """`Σ_g G_g·u_g` for generators (groups, slots, n), by ascent from the top singular vector."""
    heading = torch.linalg.svd(generators.flatten(0, 1)).Vh[0]
    for _ in range(30):
        slopes = generators @ heading
        if dual == math.inf:
            slopes = slopes * (slopes.abs() == slopes.abs().amax(1, keepdim=True))
        u = slopes / slopes.norm(2, 1, keepdim=True) * (1 - 2.0**-50 if dual == 2 else 1)
        u = u if dual == 2 else slopes.sign()
        heading = (u[..., None] * generators).sum((0, 1))
    return exact.MP.norm((exact.exact(u)[..., None] * exact.exact(generators)).sum((0, 1)).tolist())


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("dual", [1, 2, math.inf])
@pytest.mark.parametrize(("groups", "slots"), [(1, 1), (1, 6), (7, 1), (3, 2)])
def test_the_lengths_of_rows(groups, slots, dual, axis):
    generators = tensor(np.random.default_rng(slots).normal(size=(groups, slots, 3, 4)))
    rows = generators.movedim(axis, -1).unbind(2)
    reached = np.array([longest_sum(row, dual) for row in rows])
    loosest = 1.05 if groups == 1 and (dual > 1 or slots == 1) else 1.7
    for size in (0, 2.0**-600, 2.0**-460, 1, 2.0**300, 2.0**1000):
        found = ellipsoids.row_lengths(size * generators, dual, axis)
        assert found.shape == generators[0, 0].sum(axis, keepdim=True).shape
        found = exact.exact(found.flatten())
        assert not (found < size * reached).any()
        assert size > 1e100 or (found <= loosest * size * reached + 100 * TINY).all()


@pytest.mark.parametrize("work", [0, 2, 5])
@pytest.mark.parametrize("size", [0, 1e-170, 1, 1e60])
def test_the_largest_dot_with_work_for_only_some_rows(size, work, monkeypatch):
    """The real limit takes seconds to reach. The longest rows get their own bounds."""
    monkeypatch.setattr(ellipsoids, "_PAIR_WORK", work * 2 * 2 * 3**3)
    rng = np.random.default_rng(0)
    left = rng.normal(size=(2, 5, 3, 3)) * 3.0 ** rng.permutation(5)[:, None, None] * size
    right = rng.normal(size=(2, 2, 3, 3))
    left[0, 0], right[0, 0] = size * np.outer([1, 2, 3], [3, 1, 2]), np.outer([1, 2, 3], [1, 0, 1])
    found = ellipsoids.largest_dot(tensor(left), tensor(right)).numpy()
    ranks = np.linalg.norm(left / (size or 1), axis=(2, 3)).argsort()[:, ::-1].argsort()
    for h, i, j in np.ndindex(found.shape):
        product = exact.MP.matrix((exact.exact(left[h, i]).T @ exact.exact(right[h, j])).tolist())
        true = max(exact.MP.svd_r(product, compute_uv=False))
        apart = np.linalg.norm(left[h, i], 2) * np.linalg.norm(right[h, j], 2)
        assert true <= found[h, i, j] <= 1.07 * (true if ranks[h, i] < work else apart) + 1e-130
