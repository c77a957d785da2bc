"""Softmax and its relatives in the array API. The kernels are tested against these.

Each takes floats in which −inf marks a masked score, and has no branch on their values, so it runs
on any device and under any tracer. A row with +inf shares its mass among those scores, a row with
NaN is NaN, and a row that is all −inf has no mass.
"""

import math

from tightmax.simplex.scores import Array, Namespace, constant

ALPHAS = {"softmax": 1.0, "entmax15": 1.5, "sparsemax": 2.0}  # the cases of entmax with kernels


def peak_of(x: Array, axis: int, xp: Namespace) -> Array:
    """Each row's largest score, as a constant; −inf for a row of length 0."""
    if x.shape[axis] == 0:
        return xp.sum(constant(x), axis=axis, keepdims=True) - math.inf
    return xp.max(constant(x), axis=axis, keepdims=True)


def shifted(x: Array, peak: Array, temperature: float, xp: Namespace) -> Array:
    """(x − peak)/temperature, or its limit where the peak is infinite."""
    limit = xp.where(x == math.inf, xp.zeros_like(peak), -math.inf)
    return xp.where(xp.isinf(peak), limit, (x - peak) / temperature)


def normalised(weights: Array, axis: int, xp: Namespace) -> Array:
    """weights/Σweights, or zeros if all are zero."""
    total = xp.sum(weights, axis=axis, keepdims=True)
    return weights / xp.where(total == 0, 1.0, total)


def _rounding_error(x: Array, peak: Array, xp: Namespace) -> Array:
    """What rounding takes from x − peak, by Knuth's two-sum."""
    difference = x - peak
    part = difference - x
    lost = (x - (difference - part)) - (peak + part)
    return xp.where(xp.isfinite(lost), lost, 0.0)


def softmax(x: Array, axis: int, temperature: float, xp: Namespace) -> Array:
    """exp(x − m)/Σexp(x − m), with m = max x."""
    peak = peak_of(x, axis, xp)
    weights = xp.exp(shifted(x, peak, temperature, xp))
    if temperature == 1:  # exp magnifies the rounding of x − m, which costs tiny results digits
        weights = weights + weights * _rounding_error(constant(x), peak, xp)
    return normalised(weights, axis, xp)


def _log_sum(z: Array, axis: int, xp: Namespace) -> Array:
    """log Σexp z for max z = 0, as log1p of the other terms; 0 for a row with no mass."""
    wins = xp.astype(z == 0, z.dtype)
    ties = xp.sum(wins, axis=axis, keepdims=True) - 1
    others = xp.sum(xp.exp(z) - wins, axis=axis, keepdims=True) + ties
    return xp.log1p(xp.where(others < 0, 0.0, others))


def log_softmax(x: Array, axis: int, temperature: float, xp: Namespace) -> Array:
    """(x − m) − log1p(the other terms), so that the winner's value does not round to 0."""
    z = shifted(x, peak_of(x, axis, xp), temperature, xp)
    return xp.where(z == -math.inf, -math.inf, z - _log_sum(z, axis, xp))


def logsumexp(x: Array, axis: int, temperature: float, xp: Namespace) -> Array:
    """m + log1p(the other terms)."""
    peak = peak_of(x, axis, xp)
    log_sum = _log_sum(shifted(x, peak, temperature, xp), axis, xp)
    return xp.squeeze(peak / temperature + log_sum, axis=axis)


def expectation(values: Array, target: Array, axis: int, xp: Namespace) -> Array:
    """values[target] for class indices, or Σ target·values with 0·(−inf) = 0."""
    if target.ndim < values.ndim:
        # Some libraries count a negative index from the end. This makes it out of range in all.
        index = xp.expand_dims(xp.where(target < 0, values.shape[axis], target), axis=axis)
        return xp.squeeze(xp.take_along_axis(values, index, axis=axis), axis=axis)
    unused = (target == 0) & (values == -math.inf)
    return xp.sum(xp.astype(target, values.dtype) * xp.where(unused, 0.0, values), axis=axis)


def jacobian_product(p: Array, vector: Array, alpha: float, axis: int, xp: Namespace) -> Array:
    """(diag(s) − ssᵀ/Σs)·vector: the Jacobian of α-entmax, and of softmax at α = 1."""
    s = jacobian_weights(p, alpha, xp)
    vector = xp.where(s == 0, 0.0, vector)
    # The product ignores a shift. This one keeps the winner's entry from cancelling to 0.
    if s.shape[axis]:
        heaviest = xp.where(s == peak_of(s, axis, xp), vector, -math.inf)
        vector = vector - xp.max(heaviest, axis=axis, keepdims=True)
    return s * (vector - xp.sum(normalised(s, axis, xp) * vector, axis=axis, keepdims=True))


def jacobian_weights(p: Array, alpha: float, xp: Namespace) -> Array:
    """s = p^(2−α) on the support and 0 off it, held below overflow for a large α."""
    if alpha == 1:
        return p
    floor = float(xp.finfo(p.dtype).max) ** (0.5 / (2 - alpha)) if alpha > 2.5 else 0.0
    base = xp.where(p > floor, p, floor or 1.0)
    return xp.where(p > 0, base ** (2 - alpha), p * 0)
