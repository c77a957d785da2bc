"""Known values, edge cases, kinds of array and bad arguments, for every map."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tightmax as tm

INF, NAN = math.inf, math.nan
MAPS = {
    "softmax": tm.softmax,
    "sparsemax": tm.sparsemax,
    "entmax15": tm.entmax,
    "entmax125": partial(tm.entmax, alpha=1.25),
    "entmax3": partial(tm.entmax, alpha=3),
    "stablemax": tm.stablemax,
    "sigsoftmax": tm.sigsoftmax,
    "spherical": tm.spherical_softmax,
    "taylor": tm.taylor_softmax,
    "own": partial(tm.g_softmax, g=lambda x: 1 + abs(x)),
}
every_map = pytest.mark.parametrize("function", MAPS.values(), ids=MAPS)
both_kinds = pytest.mark.parametrize(
    "kind", [np.asarray, partial(torch.tensor, dtype=torch.float64)], ids=["numpy", "torch"]
)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_known_values(both_paths):
    assert_allclose(tm.softmax([2, 1, 0.1]), [0.659, 0.242, 0.099], atol=5e-4)
    assert_allclose(tm.softmax([3, 4, 2]), [0.2447285, 0.6652410, 0.0900306], atol=5e-8)
    for x in [2, 1, 0], np.float32([102, 101, 100]):
        assert_allclose(tm.softmax(x), [0.665, 0.245, 0.090], atol=5e-4)
    assert_array_equal(tm.softmax([7.3] * 4), [0.25] * 4)
    geometric = tm.softmax(0.5 * np.arange(9))
    assert_allclose(geometric[1:] / geometric[:-1], math.exp(0.5))
    t = np.arange(-30, 31)
    assert_allclose(tm.softmax(-(t**2) / 18), np.exp(-(t**2) / 18) / math.sqrt(18 * math.pi))


def test_small_losses_and_large_scores(both_paths):
    assert_allclose(tm.log_softmax([40.0, 0.0]), [-math.exp(-40), -40], rtol=1e-15)
    assert_allclose(tm.cross_entropy(np.float32([1e8, 1e8]), 0), math.log(2), rtol=1e-7)
    assert_array_equal(tm.log_softmax([0, 5], where=[True, False]), [0, -INF])
    assert_array_equal(tm.softmax(np.float32([3e38, -3e38])), [1, 0])
    assert_array_equal(tm.logsumexp([[1e308, 0], [-INF, -INF], [INF, 0]]), [1e308, -INF, INF])
    assert tm.logsumexp(normal(2, 3), 0, keepdims=True).shape == (1, 3)


def test_entmax_limits(both_paths):
    x = 3 * normal(5, 20)
    assert_array_equal(tm.entmax(x, 1), tm.softmax(x))
    assert_allclose(tm.entmax(x, 1 + 1e-9), tm.softmax(x), rtol=1e-6)
    assert_allclose(tm.entmax(torch.tensor(x).float(), 1 + 1e-9), tm.softmax(x), rtol=1e-5)
    assert_array_equal(tm.entmax(np.float16([-1000] + 127 * [-1005])), [1] + 127 * [0])
    assert_allclose(tm.sparsemax([0.5, 0.2, -1]), [0.65, 0.35, 0])
    assert_allclose(tm.entmax(np.zeros(1000), 50), 1e-3)
    assert_allclose(tm.entmax([0, -0.11], 10), [0.99 ** (1 / 9), 1 - 0.99 ** (1 / 9)])


@pytest.mark.parametrize("alpha", [1.1, 1.5, 1.75, 2, 3])
def test_entmax_meets_its_optimality_conditions(alpha):
    x = normal(20, 30) * np.geomspace(0.01, 10, 20)[:, None]
    p = tm.entmax(x, alpha)
    assert_allclose(p.sum(1), 1)
    thresholds = (alpha - 1) * x - p ** (alpha - 1)
    tau = np.take_along_axis(thresholds, p.argmax(1)[:, None], 1)
    assert_allclose((thresholds - tau)[p > 0], 0, atol=1e-12)
    assert ((thresholds - tau)[p == 0] <= 1e-12).all()


@pytest.mark.parametrize(
    ("function", "g"),
    [
        (tm.stablemax, lambda x: np.where(x < 0, 1 / (1 + abs(x)), 1 + x)),
        (tm.sigsoftmax, lambda x: np.exp(x) / (1 + np.exp(-x))),
        (partial(tm.spherical_softmax, eps=0.5), lambda x: x**2 + 0.5),
        (partial(tm.g_softmax, g=np.sin, log=True), lambda x: np.exp(np.sin(x))),
        *[
            (
                partial(tm.taylor_softmax, order=n),
                lambda x, n=n: sum(x**k / math.factorial(k) for k in range(n + 1)),
            )
            for n in (2, 4, 10, 18)
        ],
    ],
)
def test_family_follows_its_formula(function, g):
    x = 3 * normal(4, 9)
    assert_allclose(
        function(x, temperature=2), g(x / 2) / g(x / 2).sum(1, keepdims=True), rtol=1e-10
    )


@every_map
@both_kinds
def test_infinity_and_nan(function, kind, both_paths):
    assert_array_equal(function(kind([[1, 1, INF], [INF, 0, INF]])), [[0, 0, 1], [0.5, 0, 0.5]])
    p = function(kind([[1, NAN, -INF], [-INF] * 3, [1, 1, -INF], [NAN] * 3]))
    assert_allclose(p, [[NAN] * 3, [0] * 3, [0.5, 0.5, 0], [NAN] * 3], rtol=1e-15)
    assert np.isnan(function(kind([INF, NAN])).tolist()).all()


@every_map
@both_kinds
def test_a_mask_removes_scores(function, kind, both_paths):
    x, keep = normal(3, 5), np.array([True, False, True, True, False])
    x[:, 1] = NAN
    p = np.asarray(function(kind(x), where=keep))
    assert_allclose(p[:, keep], function(x[:, keep]), atol=1e-14)
    assert not p[:, ~keep].any()
    assert not function(kind(x), where=False).any()
    assert_array_equal(function(np.ma.masked_invalid(x)), function(x, where=~np.isnan(x)))


@every_map
@both_kinds
def test_axes_and_empty_arrays(function, kind):
    x = normal(2, 3, 4)
    for axis in 0, 1, -3, np.int64(2):
        expected = np.moveaxis(function(np.moveaxis(x / 2, axis, -1)), -1, axis)
        assert_allclose(function(kind(x), axis=axis, temperature=2), expected, atol=1e-14)
    for shape in (0,), (0, 3), (3, 0):
        assert function(kind(np.zeros(shape))).shape == shape


@pytest.mark.parametrize("function", [*MAPS.values(), tm.log_softmax, tm.logsumexp])
def test_kind_and_float_type_are_kept(function, both_paths):
    x = np.array([[1, 2, 4], [0, 0, -3]])
    expected = function(x.tolist())
    assert expected.dtype == function(x.astype(np.int8)).dtype == np.float64
    assert function(torch.tensor(x)).dtype == torch.float32
    for dtype in np.float16, np.float32, np.longdouble, np.dtype(">f8"):
        result = function(x.astype(dtype))
        assert result.dtype == dtype
        assert_allclose(result.astype(float), expected, atol=2e-3)
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        result = function(torch.tensor(x, dtype=dtype, requires_grad=True))
        assert result.dtype == dtype
        assert_allclose(result.detach().double(), expected, atol=2e-2)
    assert function(torch.ones(2, 3, device="meta")).device.type == "meta"


def test_numpy_bfloat16(both_paths):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    p = tm.softmax(np.array([1, 1], bfloat16))
    assert p.dtype == bfloat16
    assert p.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("function", list(MAPS.values())[:-1], ids=list(MAPS)[:-1])
def test_no_weight_overflows(function):
    assert_allclose(function(torch.tensor([1e30, 1e30, 0])), [0.5, 0.5, 0], atol=1e-7)


def test_temperatures(both_paths):
    assert_array_equal(tm.softmax(torch.tensor([1.0, 2.0]), temperature=1e-300), [0, 1])
    assert_allclose(tm.softmax([[0, 2], [0, 4]], temperature=[[1], [2]]), [tm.softmax([0, 2])] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.softmax([1, 2], axis=1), "axis 1 is out of range"),
        (lambda: tm.softmax(3.0), "axis -1 is out of range"),
        (lambda: tm.softmax([1, 2], axis=0.5), "one integer"),
        *[
            (partial(tm.softmax, [1, 2], temperature=t), "positive")
            for t in (0, -1, NAN, INF, "hot", None, [1, 0])
        ],
        (lambda: tm.softmax([1, 2], where=[0.0, -INF]), "boolean"),
        (lambda: tm.softmax([1, 2], where=[True] * 3), "broadcast"),
        (lambda: tm.softmax([[1, 2], [3]]), "cannot be read"),
        (lambda: tm.softmax(["a"]), "real numbers"),
        (lambda: tm.softmax(torch.tensor([1j])), "real numbers"),
        (lambda: tm.entmax([1, 2], 0.5), "alpha"),
        (lambda: tm.taylor_softmax([1, 2], order=3), "even"),
        (lambda: tm.spherical_softmax([1, 2], eps=-1), "eps"),
        (lambda: tm.g_softmax([-1, 2], lambda x: x), "negative"),
        (lambda: tm.g_softmax([1000, 2], np.exp), "overflowed"),
        (lambda: tm.g_softmax([1, 2], np.sum), "shape"),
        (lambda: tm.softmax_jvp([1, 2], [1]), "shape"),
        (lambda: tm.cross_entropy([[1, 2]], [0.5]), "integer classes"),
        (lambda: tm.saturation([1, 2], "hardmax"), "one of"),
        (lambda: tm.saturation([1, 2], alpha=2), "options"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tm.InputError, match=message):
        call()


@both_kinds
@pytest.mark.parametrize("loss", [tm.cross_entropy, tm.entmax_loss, tm.stablemax_loss])
@pytest.mark.parametrize("target", [[2], [-1], [[1.5, 0]], [[-0.5, 1]], [[NAN, 1]]])
def test_target_out_of_range(loss, target, kind, both_paths):
    with pytest.raises(tm.InputError, match="out of range"):
        loss(kind([[1, 2]]), target)


@pytest.mark.parametrize("name", ["stablemax", "sigsoftmax", "spherical_softmax", "taylor_softmax"])
def test_family_losses_match_their_maps(name):
    x, loss = normal(3, 4), getattr(tm, f"{name}_loss")
    log_p = np.log(getattr(tm, name)(x))
    assert_allclose(loss(x, [0, 1, 2]), -np.diag(log_p))
    assert_allclose(loss(x, np.full((3, 4), 0.25)), -log_p.mean(1))


def test_losses_at_the_edges(both_paths):
    assert_array_equal(tm.cross_entropy([[0, -INF]] * 2, [[1.0, 0], [0.5, 0.5]]), [0, INF])
    assert_array_equal(tm.cross_entropy([[0, -INF], [-INF, -INF]], [1, 0]), [INF, INF])
    assert tm.cross_entropy(np.zeros((0, 3)), np.zeros(0, int)).shape == (0,)
    assert_allclose(tm.sigsoftmax_loss([-1e4, 0], 0), 2e4 - math.log(2))
    assert_array_equal(tm.sparsemax_loss([[1e9, 1e9 - 2]] * 2, [0, 1]), [0, 2])
    x = normal(3, 4)
    for alpha in 1, 1.3, 2:
        assert_allclose(tm.entmax_loss(x, tm.entmax(x, alpha), alpha), 0, atol=1e-14)
    assert_allclose(tm.entmax_loss(x, [0, 1, 2], 1 + 1e-9), tm.cross_entropy(x, [0, 1, 2]))
