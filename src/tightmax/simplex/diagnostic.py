"""How much gradient survives a map, at a batch of logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightmax.errors import InputError
from tightmax.simplex import definitions, dispatch, weights
from tightmax.simplex.scores import Array, Namespace, Scores, constant, read_scores
from tightmax.simplex.sparse import read_alpha

SATURATED_BELOW = 0.01

# From a map's options to its α, or to its function g.
_MAPS: dict[str, Callable[..., float | weights.Weight]] = {
    "softmax": lambda: 1.0,
    "sparsemax": lambda: 2.0,
    "entmax": lambda alpha=1.5: read_alpha(alpha),
    "stablemax": lambda: weights.STABLE,
    "sigsoftmax": lambda: weights.SIGMOID_EXP,
    "taylor_softmax": lambda order=2: weights.taylor(order),
    "spherical_softmax": lambda eps=1e-6: weights.spherical(eps),
    "g_softmax": lambda g, log=False: weights.custom(g, log),
}


@dataclass(frozen=True)
class Saturation:
    """Float64 arrays with one entry for each row of the logits."""

    gain: Array  # the Frobenius norm of the Jacobian ∂p/∂x
    surviving: Array  # gain over softmax's gain at equal scores; NaN with fewer than two scores
    top: Array  # the largest probability

    @property
    def saturated(self) -> float:
        """The share of rows in which less than 1% survives, among rows that can be measured."""
        measured = int((self.surviving >= 0).sum())
        return int((self.surviving < SATURATED_BELOW).sum()) / measured if measured else math.nan

    def __str__(self) -> str:
        values = np.ravel(self.surviving.tolist())
        values = values[values >= 0]
        if not values.size:
            return "no row has two scores to compare"
        return (
            f"{self.saturated:.0%} of {values.size} rows are saturated; "
            f"in the median row {100 * np.median(values):.3g}% of the gradient survives"
        )


def _log_slope(weight: weights.Weight, x: Array, xp: Namespace) -> Array:
    """(log g)′ by central differences, which need nothing more from a user's g."""
    x = xp.where(xp.isfinite(x), x, 1.0)
    step = 1e-7 * (xp.abs(x) + 1e-2)
    return (weight.log(x + step, xp) - weight.log(x - step, xp)) / (2 * step)


def _column_norms(s: Array, axis: int, xp: Namespace) -> Array:
    """The length of each column of diag(s) − ssᵀ/Σs."""
    q = definitions.normalised(s, axis, xp)
    leads = q > 0.75

    def others(terms: Array) -> Array:
        """The sum of the row's other terms. Subtracting a leader from the total would give 0."""
        rest = xp.sum(xp.where(leads, 0.0, terms), axis=axis, keepdims=True)
        return xp.where(leads, rest, xp.sum(terms, axis=axis, keepdims=True) - terms)

    return s * xp.sqrt(others(q) ** 2 + others(q**2))


def saturation(
    logits: Any,
    map: Any = "softmax",
    axis: int = -1,
    temperature: float = 1.0,
    where: Any = None,
    **options: Any,
) -> Saturation:
    """Measure how much of a gradient on the probabilities reaches the logits.

    `map` is one of tightmax's maps or its name, and `options` are its own: alpha, order, eps, g
    or log. Every map's Jacobian is (diag(s) − ssᵀ/Σs)·diag(d), so its norm takes linear time.
    """
    name = map if isinstance(map, str) else getattr(map, "__name__", repr(map))
    if name not in _MAPS:
        raise InputError(f"map must be one of {', '.join(_MAPS)}, not {name}")
    try:
        rule = _MAPS[name](**options)
    except TypeError:
        raise InputError(f"{name} cannot be called with the options {sorted(options)}") from None
    if np.ndim(temperature):
        raise InputError("saturation takes one temperature, not an array of them")
    given = read_scores(logits, axis, float(temperature), where)
    xp, axis = given.xp, given.axis
    x = xp.astype(constant(given.masked()), xp.float64) / given.temperature
    scores = Scores(x, axis, 1.0, None, xp, x.dtype)
    with scores.quietly():
        if isinstance(rule, weights.Weight):
            p = constant(dispatch.family(rule, scores))
            slopes = xp.where(p == 0, 0.0, constant(_log_slope(rule, x, xp)))
            columns = _column_norms(p, axis, xp) * slopes
        else:
            p = dispatch.entmax(scores, rule)
            columns = _column_norms(definitions.jacobian_weights(p, rule, xp), axis, xp)
        gain = xp.sqrt(xp.sum(columns**2, axis=axis)) / given.temperature
        count = xp.sum(xp.astype(x != -math.inf, x.dtype), axis=axis)
        top = xp.squeeze(definitions.peak_of(p, axis, xp), axis=axis)
        return Saturation(gain, gain * count / xp.sqrt(count - 1), top)
