"""The functions g of the family g(x)/Σg(x), which is evaluated as softmax of log g."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tightmax.errors import InputError
from tightmax.simplex.scores import Array, Namespace, Scores, anywhere, is_exporting

Elementwise = Callable[[Array, Namespace], Array]

HIGHEST_ORDER = 40


class Weight(NamedTuple):
    """A function g, up to a constant factor."""

    log: Elementwise  # log g at finite scores, without overflow
    plain: Elementwise | None = None  # g in operators that can be bounded, for exported graphs
    from_user: bool = False
    quick: Elementwise | None = None  # log g where it comes out finite; not for gradients


def log_weights(weight: Weight, scores: Scores) -> Scores:
    """The scores whose softmax is g(x)/Σg(x). Infinity and NaN pass through, and never reach g."""
    xp, x = scores.xp, scores.masked()
    with scores.quietly():
        x = x if scores.temperature == 1 else x / scores.temperature
        finite = xp.isfinite(x)
        logs = xp.where(finite, weight.log(xp.where(finite, x, 1.0), xp), x)
    return Scores(logs, scores.axis, 1.0, None, xp, scores.dtype)


def quick_log_weights(weight: Weight, scores: Scores) -> Scores:
    """The same, several times faster, for ordinary arrays whose values can be looked at."""
    if weight.quick is not None:
        xp, x = scores.xp, scores.widened()
        logs = weight.quick(x if scores.temperature == 1 else x / scores.temperature, xp)
        if xp.all(xp.isfinite(logs)):
            return Scores(logs, scores.axis, 1.0, scores.mask, xp, scores.dtype)
    return log_weights(weight, scores)


def _log_stable(x: Array, xp: Namespace) -> Array:
    sign = xp.where(x < 0, -1.0, xp.ones_like(x))  # not abs, whose gradient at 0 is 0
    return sign * xp.log1p(sign * x)


def _log_sigmoid_exp(x: Array, xp: Namespace) -> Array:
    if is_exporting(x):
        import torch

        return x - torch.nn.functional.softplus(-x)
    negative = x < 0
    return xp.where(negative, 2 * x, x) - xp.log1p(xp.exp(xp.where(negative, x, -x)))


def _quick_sigmoid_exp(x: Array, xp: Namespace) -> Array:
    size = xp.abs(x)
    return x + (x - size) / 2 - xp.log(1 + xp.exp(-size))


STABLE = Weight(
    _log_stable,
    lambda x, xp: x.clamp(min=0) + (1 + (-x).relu()).reciprocal(),
    quick=lambda x, xp: xp.copysign(xp.log(1 + xp.abs(x)), x),
)
SIGMOID_EXP = Weight(_log_sigmoid_exp, quick=_quick_sigmoid_exp)


def _polynomial(log: Elementwise, plain: Elementwise) -> Weight:
    return Weight(log, plain, quick=lambda x, xp: xp.log(plain(x, xp)))


def _product_of_squares(roots: tuple[tuple[float, float], ...]) -> Weight:
    """The polynomial Π((x − a)² + b²), whose roots are a ± ib. No term cancels another."""

    def log(x: Array, xp: Namespace) -> Array:
        return 2 * sum(
            xp.log(xp.hypot((x - a) / math.hypot(a, b), xp.full_like(x, b / math.hypot(a, b))))
            for a, b in roots
        )

    def plain(x: Array, xp: Namespace) -> Array:
        factors = [(xp.square(x - a) + b * b) / (a * a + b * b) for a, b in roots]
        for factor in factors[1:]:
            factors[0] = factors[0] * factor
        return factors[0]

    return _polynomial(log, plain)


def _taylor_roots(order: int) -> tuple[tuple[float, float], ...]:
    scale = order / math.e  # balances the coefficients, which keeps the roots accurate
    roots = scale * np.roots([scale**k / math.factorial(k) for k in range(order, -1, -1)])
    return tuple((float(root.real), float(root.imag)) for root in roots if root.imag > 0)


# Found at import, in a few milliseconds, because torch.compile cannot trace a root finder.
_TAYLOR = {n: _product_of_squares(_taylor_roots(n)) for n in range(2, HIGHEST_ORDER + 1, 2)}


def taylor(order: Any) -> Weight:
    """Σ xᵏ/k! over k ≤ order."""
    if not isinstance(order, Integral) or int(order) not in _TAYLOR:
        raise InputError(f"order must be an even integer from 2 to {HIGHEST_ORDER}, not {order!r}")
    return _TAYLOR[int(order)]


def _log_or_mask(g: Array, xp: Namespace) -> Array:
    """log g, which at g = 0 is −inf with a gradient of zero."""
    return xp.where(g == 0, -math.inf, xp.log(xp.where(g == 0, 1.0, g)))


def spherical(eps: Any) -> Weight:
    """x² + eps."""
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise InputError(f"eps must be a finite number, 0 or more, not {eps!r}")

    def log(x: Array, xp: Namespace) -> Array:
        length = xp.hypot(x, xp.full_like(x, math.sqrt(eps))) if eps else xp.abs(x)
        return 2 * _log_or_mask(length, xp)

    # With a smaller eps, a square that underflows could matter.
    build = _polynomial if float(eps) > 1e-30 else Weight
    return build(log, lambda x, xp: xp.square(x) + float(eps))


def custom(g: Any, log: bool) -> Weight:
    """A user's function, which returns g, or log g if `log` is true."""
    if not callable(g):
        raise InputError(f"g must be a function of an array, not {g!r}")

    def call(x: Array, xp: Namespace) -> Array:
        result = g(x)
        if getattr(result, "shape", None) != x.shape:
            raise InputError(f"g must return an array of its argument's shape, {tuple(x.shape)}")
        return result if result.dtype == x.dtype else xp.astype(result, x.dtype)

    def checked_log(x: Array, xp: Namespace) -> Array:
        values = call(x, xp)
        if anywhere(values < 0):
            raise InputError("g returned a negative weight; if it returns log g, pass log=True")
        if anywhere(values == math.inf):
            raise InputError("g overflowed; make it return log g, and pass log=True")
        return _log_or_mask(values, xp)

    return Weight(call, None, True) if log else Weight(checked_log, call, True)
