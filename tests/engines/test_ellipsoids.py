"""Ellipsoids hold what they stand for, even when they are flat, tiny or huge."""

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
