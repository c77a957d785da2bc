"""α-entmax and its loss in the array API, with the conventions of `definitions`.

p = max((α − 1)x − τ, 0)^(1/(α−1)), with τ such that Σp = 1 (Peters, Niculae and Martins, ACL 2019).
"""

import math
from numbers import Real
from typing import Any

from tightmax.errors import InputError
from tightmax.simplex.definitions import (
    expectation,
    jacobian_product,
    normalised,
    peak_of,
    shifted,
)
from tightmax.simplex.scores import Array, Namespace, constant, is_tensor


def read_alpha(alpha: Any) -> float:
    if not isinstance(alpha, Real) or not 1 <= float(alpha) < math.inf:
        raise InputError(f"alpha must be a finite number, 1 or more, not {alpha!r}")
    return float(alpha)


def _by_sorting(z: Array, alpha: float, xp: Namespace) -> Array:
    """α = 2 or 1.5, along the last axis, for max z = 0.

    If the support were the k largest scores, τ would solve a linear or a quadratic equation.
    """
    z = z * (alpha - 1)
    ranked = -xp.sort(xp.where(z < -1, 1.0, -z), axis=-1)  # τ ≥ −1, so lower scores are all alike
    count = xp.arange(1, z.shape[-1] + 1, dtype=z.dtype, device=z.device)
    mean = ranked.cumsum(-1) / count
    if alpha == 2:
        candidates = mean - 1 / count
    else:
        room = (1 - (ranked**2).cumsum(-1)) / count + mean**2
        candidates = mean - xp.sqrt(xp.where(room < 0, 0.0, room))
    excess = z - peak_of(xp.where(candidates <= ranked, candidates, -1.0), -1, xp)

    # One Newton step removes the rounding of the running sums.
    inside = xp.where(excess < 0, 0.0, excess)
    slope = xp.astype(inside > 0, z.dtype) if alpha == 2 else 2 * inside
    error = xp.sum(inside ** (1 / (alpha - 1)), axis=-1, keepdims=True) - 1
    excess = excess - error / xp.sum(slope, axis=-1, keepdims=True)
    return normalised(
        xp.where((excess < 0) | (inside == 0), 0.0, excess) ** (1 / (alpha - 1)), -1, xp
    )


def _by_bisection(z: Array, alpha: float, xp: Namespace) -> Array:
    """Any α > 1, along the last axis, for max z = 0.

    With a = α − 1 and the largest probability e⁻ᵗ, log p = log1p(a·z·eᵃᵗ)/a − t, and t lies in
    [0, log K]. Unlike a search for τ, this loses no digits as α nears 1 or grows.
    """
    a, limits = alpha - 1, xp.finfo(z.dtype)
    most = math.log(limits.max) - 1

    def probabilities(t: Array) -> Array:
        inner = a * z * xp.exp(xp.where(a * t > most, most, a * t))
        return xp.exp(xp.log1p(xp.where(inner < -1, -1.0, inner)) / a - t)

    low, width = xp.zeros_like(z[..., :1]), 32.0  # e³² is more than any row's length
    for _ in range(6 - round(math.log2(limits.eps))):
        width /= 2
        mass = xp.sum(probabilities(low + width), axis=-1, keepdims=True)
        low = xp.where(mass >= 1, low + width, low)

    # For α > 2 a score enters the support so steeply that the sum can jump over 1 within one
    # rounding of t. Mixing the two ends gives what is missing to the scores that jump.
    over, under = probabilities(low), probabilities(low + width + low * float(limits.eps))
    missing = 1 - xp.sum(under, axis=-1, keepdims=True)
    jump = xp.where(over < under, 0.0, over - under)
    return normalised(
        under + xp.where(missing < 0, 0.0, missing) * normalised(jump, -1, xp), -1, xp
    )


def _increment(z: Array, xp: Namespace) -> Array:
    """Zeros that have the derivatives of z."""
    z = xp.where(xp.isfinite(z), z, 0.0)
    return z - constant(z)


def entmax(x: Array, axis: int, temperature: float, xp: Namespace, alpha: float) -> Array:
    """α-entmax for α > 1."""
    z = shifted(x, peak_of(x, axis, xp), temperature, xp)
    solve = _by_sorting if alpha in (1.5, 2.0) else _by_bisection
    swap = tuple(axis if d == x.ndim - 1 else x.ndim - 1 if d == axis else d for d in range(x.ndim))
    p = xp.permute_dims(solve(xp.permute_dims(constant(z), swap), alpha, xp), swap)
    if not is_tensor(x):
        return p
    # Autograd does not see the search. A midpoint step of length zero leaves p as it is, and
    # gives it exact first and second derivatives.
    step = _increment(z, xp)
    halfway = p + jacobian_product(p, step, alpha, axis, xp) / 2
    return p + jacobian_product(halfway, step, alpha, axis, xp)


def _entropy(p: Array, alpha: float, axis: int, xp: Namespace) -> Array:
    """Tsallis entropy Σ(p − p^α)/(α(α − 1)), with no cancellation as α nears 1."""
    log_p = xp.log(xp.where(p > 0, p, 1.0))
    if alpha == 1:
        return -xp.sum(p * log_p, axis=axis)
    return xp.sum(p * xp.expm1((alpha - 1) * log_p), axis=axis) / (alpha * (1 - alpha))


def loss(z: Array, p: Array, target: Array, alpha: float, axis: int, xp: Namespace) -> Array:
    """(p − y)·z + H(p) − H(y), for shifted scores z, p = entmax(z) and the target y.

    The Fenchel-Young loss (Blondel, Martins and Niculae, JMLR 2020). Its gradient is p − y.
    """
    fixed = constant(p)
    value = expectation(z, fixed, axis, xp) + _entropy(fixed, alpha, axis, xp)
    value = value - expectation(z, target, axis, xp)
    if target.ndim == z.ndim:
        value = value - _entropy(xp.astype(target, z.dtype), alpha, axis, xp)
    if is_tensor(z):  # a zero with no gradient, whose second derivative is the loss's
        value = value + xp.sum((p - fixed) * _increment(z, xp), axis=axis) / 2
    return xp.where(value == math.inf, math.inf, value)  # an impossible target has no gradient
