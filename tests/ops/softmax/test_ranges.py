"""The interface that the verifier uses: differences, a centre, centred ranges and masks."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tightmax.core.interval import Interval
from tightmax.ops.softmax.centred import Centred
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.joint import Joint
from tightmax.ops.softmax.methods import SoftmaxMethod, relax
from tightmax.ops.softmax.ranges import ScoreRanges, centre_weights
from tightmax.ops.softmax.vertex import Vertex

METHODS = list(SoftmaxMethod)
RADII = [0, 1e-9, 1e-3, 0.05, 0.05, 0.05, 0.3, 1, 3, 20, 500]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def hull(values):
    """Floats that enclose exact values along the first axis."""
    low, high = values.min(0).astype(float), values.max(0).astype(float)
    return Interval(
        *(torch.tensor(np.nextafter(v, e)) for v, e in [(low, -np.inf), (high, np.inf)])
    )


@pytest.fixture(scope="module", params=["inside", "outside"])
def zonotope(request, exact):
    """Correlated scores with a large common shift, and the tightest ranges that hold them."""
    radius = torch.tensor(RADII, dtype=torch.float64)[:, None]
    middle, keep = normal(len(RADII), 5), torch.ones(len(RADII), 5, dtype=torch.bool)
    middle[3, 0], middle[4, 1], keep[5:7, 2] = -1e4, torch.finfo(torch.float32).min, False
    generators = radius * (normal(3, len(RADII), 5, seed=1) / 3 + normal(3, len(RADII), 1, seed=2))
    noise = torch.tensor(list(itertools.product([-1, 0, 1], repeat=3)), dtype=torch.float64)
    x = (middle + torch.einsum("pg,gnk->pnk", noise, generators)).numpy()
    centre = middle + (request.param == "outside") * (radius + 0.01) * normal(5, seed=3)
    scores = exact.of(x)
    moved = scores - exact.of(centre)
    t = moved - (exact.of(centre_weights(centre, keep)) * moved).sum(-1, keepdims=True)
    differences = hull(scores[..., None, :] - scores[..., None])
    ranges = ScoreRanges(hull(scores), keep, differences, centre, hull(t))
    p, weights = exact.softmax(np.where(keep, x, -np.inf)), normal(len(RADII), 3, 5, seed=4)
    return SimpleNamespace(ranges=ranges, x=x, t=t, p=p, weights=weights, y=exact.dot(weights, p))


@pytest.mark.parametrize("dropped", [(), ("differences",), ("centred",)])
@pytest.mark.parametrize("method", METHODS)
def test_planes_hold_within_the_ranges(method, dropped, zonotope, exact):
    ranges = dataclasses.replace(zonotope.ranges, **dict.fromkeys(dropped))
    plane = relax(method, ranges).lower(zonotope.weights)
    assert (exact.plane(plane, zonotope.x) <= zonotope.y).all()
    assert not plane.slope[5:7, :, 2].any()


@pytest.mark.parametrize("given", ["differences", "centred"])
def test_probability_range_uses_what_is_given(given, zonotope):
    full = zonotope.ranges
    plain = ScoreRanges(full.box, full.keep, centre=full.centre)
    found = probability_range(dataclasses.replace(plain, **{given: getattr(full, given)}))
    assert (found.lower.numpy() <= zonotope.p).all() and (zonotope.p <= found.upper.numpy()).all()
    loose = probability_range(plain)
    assert (found.upper - found.lower)[2:7].sum() < 0.6 * (loose.upper - loose.lower)[2:7].sum()


@pytest.mark.parametrize("build", [Vertex.of, Joint.of, Centred.of])
def test_centred_ranges_tighten(build, zonotope):
    full, weights, x = zonotope.ranges, zonotope.weights, torch.tensor(zonotope.x)
    tight, loose = (
        (torch.tensor(zonotope.y.astype(float)) - build(r).lower(weights)(x))[:, 2:7].mean()
        for r in (dataclasses.replace(full, differences=None), ScoreRanges(full.box, full.keep))
    )
    assert tight < 0.6 * loose


@pytest.mark.parametrize("seed", range(3))
def test_any_position_and_any_slope_is_sound(seed, zonotope, exact):
    free = normal(*zonotope.weights.shape, seed=seed)
    for plane in (
        Centred.of(zonotope.ranges).lower(zonotope.weights, (free + 0.5).clamp(0, 1)),
        Joint.of(zonotope.ranges).lower(zonotope.weights, free / 10**seed),
    ):
        assert (exact.plane(plane, zonotope.x) <= zonotope.y).all()


def test_linearisation_encloses(zonotope, exact):
    p0, slope, remainder, rounding = Centred.of(zonotope.ranges).linearisation()
    assert rounding.max() < 1e-13 and slope[2:7].any(-1).all() and not slope[-1].any()
    p0, slope, low, high = (exact.of(v) for v in (p0, slope, remainder.lower, remainder.upper))
    # The solutions are r = p − κ·p0 − slope∘t. Some κ must put all of r within the remainder.
    rest, slack = zonotope.p - slope * zonotope.t, exact.of(rounding) / 4
    weighted = p0 > 0
    divisor = np.where(weighted, p0, 1)
    least = np.where(weighted, (rest - high - slack) / divisor, -np.inf).max(-1)
    most = np.where(weighted, (rest - low + slack) / divisor, np.inf).min(-1)
    assert (least <= most).all()
    assert (weighted | ((low - slack <= rest) & (rest <= high + slack))).all()


def test_remainder_is_second_order():
    centre = normal(6)
    reach = torch.full_like(centre, 0.01)
    ranges = ScoreRanges(
        Interval(centre - 1, centre + 1), None, None, centre, Interval(-reach, reach)
    )
    p0, _, remainder, _ = Centred.of(ranges).linearisation()
    assert (remainder.upper - remainder.lower <= 1.05 * p0 * 0.01**2 / 2).all()


@pytest.mark.parametrize("mask", [-1e4, -3.4e38, torch.finfo(torch.float64).min])
@pytest.mark.parametrize("method", METHODS)
def test_a_finite_mask_costs_nothing(method, mask):
    centre, weights = torch.tensor([0.3, -0.2, 1.0, mask], dtype=torch.float64), normal(3, 4)
    radius = 0.1 + 1e-9 * centre.abs()
    box, centred = Interval.around(centre, radius), Interval(-radius, radius)
    masked, absent = (
        relax(method, ScoreRanges(box, keep, None, centre, centred)).lower(weights)
        for keep in (None, torch.arange(4) < 3)
    )
    torch.testing.assert_close(masked.slope, absent.slope, atol=1e-9, rtol=0)
    torch.testing.assert_close(masked.offset, absent.offset, atol=1e-9, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_nan_ranges_say_nothing(method):
    unknown = torch.full((3,), torch.nan, dtype=torch.float64)
    box = Interval(unknown, unknown)
    plane = relax(method, ScoreRanges(box, None, None, unknown, box)).lower(torch.eye(3).double())
    assert not plane.slope.any()
    assert ((plane.offset <= 0) & (plane.offset > -1e-9)).all()


def in_float32(value):
    if dataclasses.is_dataclass(value):
        fields = {f.name: in_float32(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return type(value)(**fields)
    assert isinstance(value, torch.Tensor | int | float)
    return value.float() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("method", METHODS)
def test_float32_copies_serve_for_tuning(method, zonotope):
    relaxation, weights = relax(method, zonotope.ranges), zonotope.weights.clone()
    weights[:, 0] = 0
    narrow = weights.float().requires_grad_()
    plane = in_float32(relaxation).lower(narrow)
    (plane.offset.sum() + plane.slope.square().sum()).backward()
    assert plane.offset.isfinite().all() and narrow.grad.isfinite().all()
    x = zonotope.ranges.point
    expected = relaxation.lower(weights)(x)
    torch.testing.assert_close(plane(x.float()).double()[:8], expected[:8], atol=2e-3, rtol=2e-3)


def test_centred_gradients_match_differences():
    centre = normal(2, 4)
    relaxation = Centred.of(ScoreRanges(Interval(centre - 0.5, centre + 0.3)))
    given = normal(2, 3, 4, seed=1).requires_grad_(), normal(2, 3, 4).sigmoid().requires_grad_()
    assert torch.autograd.gradcheck(lambda w, at: relaxation.lower(w, at)(centre), given)
