"""Large arrays take a shorter way through `g(x)/Σg(x)` than single rows do."""

import functools

import numpy as np
import pytest
import torch

import tightmax as tm

MAPS = [
    tm.stablemax,
    tm.sigsoftmax,
    tm.spherical_softmax,
    functools.partial(tm.spherical_softmax, eps=0),
    tm.taylor_softmax,
    functools.partial(tm.taylor_softmax, order=20),
]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("function", MAPS)
def test_each_row_is_what_it_would_be_alone(function, kind):
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=(64, 2100))
    x[10, :5], x[20, 0], x[30, 0] = -np.inf, np.inf, np.nan
    x[40] *= 1e200
    x[50] *= 1e-200
    keep = rng.random(x.shape) < 0.8
    keep[60] = False
    whole = function(kind(x), temperature=0.5, where=kind(keep))
    rows = [function(row, temperature=0.5, where=kept) for row, kept in zip(x, keep, strict=True)]
    np.testing.assert_allclose(np.asarray(whole), rows, rtol=1e-11)
