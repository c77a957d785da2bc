"""Hard boxes, and a softmax that does not round."""

import itertools
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest

INF = np.inf
LEAST32, LEAST64 = float(np.finfo(np.float32).min), float(np.finfo(np.float64).min)


def hard_boxes():
    """Lower and upper ends, (N, 4)."""
    rng = np.random.default_rng(0)
    boxes = []
    for shift, radius in itertools.product(
        [0, 1e4], [0, 1e-300, 1e-13, 1e-8, 1e-4, 0.1, 1, 5, 30, 200, 1e4]
    ):
        centre = shift + 2 * rng.normal(size=4)
        boxes.append((centre - radius * rng.random(4), centre + radius * rng.random(4)))
    boxes += [
        ([-40, -40, -INF, -INF], [-30, 0, -INF, -INF]),
        ([-200] * 4, [200] * 4),
        ([-1e4] * 4, [1e4] * 4),
        ([1e4, -1e4, 0, 1e4], [1e4, -1e4, 0, 1e4]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 0, 0, 0], [0, 1, 0, 1e-200]),
        ([0, -45, -52, -700], [1, -44, -49, -690]),
        ([0, 1, -1e4 - 1, -INF], [1, 2, -1e4 + 1, -INF]),
        ([0, 1, LEAST32, LEAST64], [1, 2, LEAST32 / 2, LEAST64]),
        ([0, 1, -1e9, 0], [1, 2, -20, 0]),
        ([0, -INF, 0, 0], [1, 0, 1, 0]),
        ([0, 0, 0, 0], [INF, 1, 1, INF]),
        ([-INF] * 4, [INF] * 4),
        ([3, -INF, -INF, -INF], [4, -INF, -INF, -INF]),
        ([-INF] * 4, [-INF] * 4),
        ([1e14, 1e14, 1e14, 0], [1e14 + 1, 1e14 + 2, 1e14, 1]),
        ([1e30, 1e30, -1e30, 0], [1e30, 1e30, 1e30, 1]),
        ([LEAST64] * 4, [LEAST64, LEAST64, LEAST64 / 2, -1e200]),
    ]
    return np.array(boxes, dtype=float).transpose(1, 0, 2)


def points_of(lower, upper, inner=5):
    """Every corner, the midpoint and some random points of each box: (P, N, K)."""
    keys = lower.shape[-1]
    limit = np.finfo(lower.dtype).max
    low, high = np.clip(lower, -limit, limit), np.clip(upper, -limit, limit)
    shares = [*itertools.product([0, 1], repeat=keys), [0.5] * keys]
    shares = np.array([*shares, *np.random.default_rng(1).random((inner, keys))])[:, None]
    points = np.clip((low * (1 - shares) + high * shares).astype(lower.dtype), low, high)
    return np.where(upper == -INF, -INF, points)


def to_exact(values):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(values, dtype=float))


def exact_softmax(x):
    def row(scores):
        top = max(scores)
        if top == -INF:
            return [mpmath.mpf(0)] * len(scores)
        # Terms below e^−2000 are stood in for by one that no float can tell from them.
        terms = [0 if s == -INF else mpmath.exp(max(s - top, -2000)) for s in scores]
        return [term / mpmath.fsum(terms) for term in terms]

    rows = to_exact(x).reshape(-1, x.shape[-1])
    return np.array([row(r) for r in rows], dtype=object).reshape(x.shape)


def exact_dot(rows, vector):
    return (to_exact(rows) * vector[..., None, :]).sum(-1)


def exact_plane(plane, x):
    scores = to_exact(np.where(x == -INF, 0, x))
    return exact_dot(plane.slope, scores) + to_exact(plane.offset)


@pytest.fixture(scope="module")
def exact():
    with mpmath.workdps(60):
        yield SimpleNamespace(
            of=to_exact, softmax=exact_softmax, dot=exact_dot, plane=exact_plane, points=points_of
        )


@pytest.fixture(scope="module")
def hard(exact):
    lower, upper = hard_boxes()
    points = points_of(lower, upper)
    weights = np.vstack([np.eye(4)[:2], np.random.default_rng(2).normal(size=(2, 4))])
    weights = np.vstack([weights, np.ones(4), np.zeros(4), 1e6 + weights[2]])
    probabilities = exact_softmax(points)
    return SimpleNamespace(
        lower=lower,
        upper=upper,
        points=points,
        weights=weights,
        probabilities=probabilities,
        sums=exact_dot(weights, probabilities),
    )
