"""What each curve states about itself, and its lines on many ranges at once."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from soundness import exact
from soundness.exact import MP
from soundness.networks import ACTIVATIONS, NEED_POSITIVE, tensor

from tightmax import ops
from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, UNIT
from tightmax.ops.curves import Curve
from tightmax.ops.parabolas import Parabola

CURVES = [kind for kind in ACTIVATIONS if issubclass(kind, Curve)]


def named(kind):
    return kind.__name__


def derivative(kind, x, order=1):
    """By central differences, which 256 bits make good to 30 digits."""
    f, x, step = exact.CURVES[kind], MP.mpf(x), MP.mpf(2) ** -64
    if order == 1:
        return (f(x + step) - f(x - step)) / (2 * step)
    return (f(x + step) - 2 * f(x) + f(x - step)) / step**2


def grid(kind):
    x = np.linspace(-8, 8, 97) + 0.01
    return x[x > 0] if kind in NEED_POSITIVE else x


def ranges(kind):
    """Between all pairs of some telling points, with ranges of no width among them."""
    ends = [-700, -40, -6, -2.4, -1.3, -0.75, -1e-9, 0, 1e-300, 0.3, 0.3 + 1e-9, 1.5, 9, 700]
    ends = [x for x in ends if x > 0] if kind in NEED_POSITIVE else ends
    return Interval(*tensor(list(itertools.combinations_with_replacement(ends, 2))).T)


def across(box, count):
    shares = torch.linspace(0, 1, count, dtype=torch.float64)[:, None]
    return box.lower.lerp(box.upper, shares).clamp(box.lower, box.upper)


@pytest.mark.parametrize("kind", CURVES, ids=named)
class TestConstants:
    def test_each_is_a_root_to_one_unit(self, kind):
        for order, roots in ((1, kind.turns), (2, kind.inflections)):
            for root in roots:
                unit = math.ulp(root or 1e-6)
                assert (
                    derivative(kind, root - unit, order) * derivative(kind, root + unit, order) < 0
                )

    def test_none_is_missing(self, kind):
        x = grid(kind)
        for order, roots in ((1, kind.turns), (2, kind.inflections)):
            values = [derivative(kind, point, order) for point in x]
            rising = np.array([value > 0 for value in values])
            first = kind.starts_convex if order == 2 else rising[0]
            expected = first ^ (np.searchsorted(roots, x) % 2 == 1)
            assert (rising == expected).all()

    def test_limits_hold(self, kind):
        far = [1e-9, 1e3] if kind in NEED_POSITIVE else [-1e3, 1e3]
        for x in [*grid(kind), *kind.turns, *far]:
            assert kind.limits[0] <= exact.CURVES[kind](MP.mpf(x)) <= kind.limits[1]


@pytest.mark.parametrize("kind", [kind for kind in CURVES if kind.jerk], ids=named)
class TestParabolas:
    def test_the_stated_limits_hold(self, kind):
        x = torch.linspace(-20, 20, 40001, dtype=torch.float64)
        value, slope = kind().evaluate(x), kind().derivative(x)
        assert 0.9 * kind.jerk < slope.diff(n=2).abs().max() / 1e-6 < kind.jerk
        assert (slope.abs() <= 2).all() and (value.abs() <= 1 + x.abs()).all()

    def test_they_follow_the_curve(self, kind):
        box, op = ranges(kind), kind()
        centre = box.lower.lerp(box.upper, tensor(np.resize([0.5, 0, 0.8, 1.5], len(box.lower))))
        fit, x = Parabola.of(op, centre, box), across(box, 1001)
        powers = fit.twist, fit.bend, fit.slope, fit.height

        def polynomial(coefficients, moves):
            return functools.reduce(lambda total, own: total * moves + own, coefficients)

        missed = (op.evaluate(x) - polynomial(powers, x - centre)).abs()
        worst = exact.exact(x.gather(0, missed.argmax(0, keepdim=True))[0])
        followed = polynomial(map(exact.exact, powers), worst - exact.exact(centre))
        assert (abs(exact.evaluate(op, worst) - followed) <= exact.exact(fit.error)).all()
        assert (fit.error <= kind.jerk * (box.upper - box.lower) ** 3 / 100 + 1e-6).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"])
def test_the_library_is_as_accurate_as_assumed(name):
    rng = np.random.default_rng(0)
    x = tensor(rng.normal(size=203) * 10 ** rng.uniform(-4, 1.5, 203))
    x = x.abs() if "log" in name else x
    found, true = exact.exact(getattr(x, name)()), [getattr(MP, name)(v) for v in x.tolist()]
    assert max(abs(found / true - 1)) <= LIBRARY_ULPS * UNIT


@pytest.mark.parametrize("kind", ACTIVATIONS, ids=named)
class TestLines:
    @pytest.mark.parametrize("sign", [1, -1])
    def test_they_hold_at_their_worst_points(self, kind, sign):
        box, op, rng = ranges(kind), kind(), np.random.default_rng(1)
        position = tensor(rng.uniform(-0.3, 1.3, len(box.lower))).clamp(0, 1)
        slope, intercept = op.lines(box, 1).pick(torch.full_like(position, sign), position)
        near = box
        for _ in range(4):
            x = across(near, 201)
            place = (sign * (op.evaluate(x) - slope * x)).argmin(0, keepdim=True)
            near = Interval(*(x.gather(0, (place + k).clamp(0, 200))[0] for k in (-1, 1)))
        worst = exact.exact(x.gather(0, place)[0])
        slack = exact.evaluate(op, worst) - exact.exact(slope) * worst - exact.exact(intercept)
        assert not (sign * slack < 0).any()

    def test_the_band_touches_the_curve(self, kind):
        box, op = ranges(kind), kind()
        chosen = (box.magnitude < 10) & ((box.lower > 0.1) | (kind not in NEED_POSITIVE))
        box = Interval(box.lower[chosen], box.upper[chosen])
        (slope, gap), x = op.lines(box, 1).band, across(box, 4001)
        rest = op.evaluate(x) - slope * x
        needed = rest.amax(0) - rest.amin(0)
        assert (gap.upper - gap.lower <= 1.02 * needed + 1e-11 * (1 + rest.abs().amax(0))).all()

    def test_slopes_enclose_the_derivative(self, kind):
        box = ranges(kind)
        chosen = (box.magnitude < 50) & ((box.lower.abs() > 1e-10) & (box.upper.abs() > 1e-10))
        box = Interval(box.lower[chosen], box.upper[chosen])
        x, slopes = across(box, 100).requires_grad_(), kind().slopes(box)
        (rates,) = torch.autograd.grad(kind().evaluate(x).sum(), x)
        for place in (rates.argmin(0), rates.argmax(0)):
            points = x.detach().gather(0, place[None])[0].tolist()
            true = np.array([derivative(kind, point) for point in points])
            room = Interval(slopes.lower - 1e-30, slopes.upper + 1e-30)
            assert not exact.escapes(room, true)


@pytest.mark.parametrize("kind", NEED_POSITIVE, ids=named)
def test_a_range_that_leaves_the_domain_gives_no_false_lines(kind):
    """The search may know less of an argument than the forward pass did."""
    op, box, x = kind(), Interval(tensor([-5, -1e-3, 0]), tensor([10] * 3)), tensor([1e-3] * 3)
    slope, gap = op.lines(box, 1).band
    assert not exact.escapes(gap, exact.exact(op.evaluate(x) - slope * x))
    assert not exact.escapes(op.slopes(box), exact.exact(op.derivative(x)))
    assert not op.is_defined_on(box)


def test_a_normalisation_without_epsilon_is_undefined_at_zero():
    box = Interval(tensor([-1, 0]), tensor([1, 1]))
    assert ops.Normalize(1e-12).is_defined_on(box) and not ops.Normalize(0.0).is_defined_on(box)
