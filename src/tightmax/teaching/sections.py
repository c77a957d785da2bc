"""Softmax's bounds sampled along a line or over a plane, for the plots and the explorer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tightmax.errors import InputError
from tightmax.ops.softmax.api import SoftmaxPlanes, softmax_curves, softmax_planes
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.simplex import softmax

_CURVES = {"er": {"er": "curve"}, "lse": {"lse1": "curve 1", "lse2": "curve 2"}}


@dataclass(frozen=True, eq=False)
class Cut:
    """One output of a two-input softmax, and its bounds by name, against x₀ − x₁."""

    lead: np.ndarray
    truth: np.ndarray
    bounds: dict[str, np.ndarray]


def diagonal_cut(
    lower: ArrayLike,
    upper: ArrayLike,
    method: str,
    output: int = 0,
    planes: SoftmaxPlanes | None = None,
) -> Cut:
    """Along the diagonal of the box on which the first score rises while the second falls.

    Softmax depends only on their difference, so this shows every value that it takes. `planes`
    are the method's for that output, if they are at hand.
    """
    low, high = np.asarray(lower, dtype=float), np.asarray(upper, dtype=float)
    if low.shape != (2,) or high.shape != (2,) or not np.isfinite([low, high]).all():
        raise InputError("a picture needs a finite box of two scores")
    if output not in (0, 1):
        raise InputError(f"output must be 0 or 1, not {output!r}")
    planes = planes or softmax_planes(low, high, method, np.eye(2)[output])
    x = np.linspace([low[0], high[1]], [high[0], low[1]], 121).clip(low, high)
    bounds = {"upper plane": planes.upper(x)[:, 0], "lower plane": planes.lower(x)[:, 0]}
    for curve, label in _CURVES.get(method, {}).items():
        found = softmax_curves(x, low, high, curve)
        bounds |= {"upper curve": found.upper[:, output], f"lower {label}": found.lower[:, output]}
    return Cut(x[:, 0] - x[:, 1], softmax(x)[:, output], bounds)


def every_method(lower: np.ndarray, upper: np.ndarray, row: np.ndarray) -> dict[str, SoftmaxPlanes]:
    """Each method's planes around `row·softmax(x)`."""
    return {str(method): softmax_planes(lower, upper, method, row) for method in SoftmaxMethod}


def mean_gap(planes: SoftmaxPlanes, lower: np.ndarray, upper: np.ndarray) -> float:
    """The mean distance between two planes over the box, which is their distance at its centre."""
    centre = (lower + upper) / 2
    return float(planes.upper(centre)[0] - planes.lower(centre)[0])
