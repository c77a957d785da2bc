"""Bounds on float64 rounding error.

The model: `+ − × ÷` are correctly rounded, and sums and dot products may run in any order (with or
without fused multiply-add). sqrt and rsqrt are within `ROOT_ULPS` units of the result, and pow,
exp, log, erf, tanh and their kin within `LIBRARY_ULPS`. The formulas follow Higham, Accuracy and
Stability of Numerical Algorithms.

Any operation may also read or write a number below `NORMAL` as zero, as a thread does that flushes
subnormal numbers. That loss is absolute, and a huge factor magnifies it. So no allowance is purely
relative:

- A value has a size of at least `TINY`, and so has its error. No range ends at a subnormal number.
- A coefficient that multiplies a value may be off by `FLOOR`: see `underflow` and `term_size`.
- A root of a sum of squares gets `TINY` before anything multiplies it: see `length`.
"""

import torch
from torch import Tensor

UNIT = 2.0**-53
NORMAL = 2.0**-1022
# Even a rounding error of this much, 2^30 times NORMAL, covers what underflow loses in one step.
FLOOR = 2.0**-940
# The root of FLOOR, which covers squares that underflow.
TINY = 2.0**-470
# torch's sqrt is not correctly rounded. `gamma` has room for one root on top of its steps.
ROOT_ULPS = 2
# The vector libraries behind torch document at most 4.
LIBRARY_ULPS = 16


def gamma(steps: int) -> float:
    """Relative error of `steps` chained operations, such as a dot product of that length.

    This is twice `γ_n = n·u / (1 − n·u)` with room to spare, so it also covers the rounding made
    while an error bound is itself computed.
    """
    return 2 * (steps + 4) * UNIT


def inflate(value: Tensor, steps: int = 1) -> Tensor:
    """Upper bound on a nonnegative quantity computed in `steps` operations without cancellation."""
    return value * (1 + gamma(steps)) + TINY


def round_up(value: Tensor, steps: int = 1) -> Tensor:
    """Upper bound on a quantity of either sign whose relative error is that of `steps` steps."""
    return value * (1 + gamma(steps) * torch.sign(value.detach())) + TINY


def round_down(value: Tensor, steps: int = 1) -> Tensor:
    """The lower bound that matches `round_up`."""
    return -round_up(-value, steps)


def length(vectors: Tensor, axes: int | tuple[int, ...] = -1, order: float = 2) -> Tensor:
    """A norm that underflow cannot make too small. Its relative error is that of a sum."""
    return torch.linalg.vector_norm(vectors, order, axes) + TINY


def underflow(magnitudes: Tensor) -> Tensor:
    """The most that a linear form on values of these sizes loses if its coefficients underflow."""
    return (FLOOR * magnitudes.detach()).sum()


def term_size(coefficient: Tensor, magnitude: Tensor) -> Tensor:
    """Size of a coefficient times a value. A relative error of it also covers their underflow."""
    return (coefficient.abs() + FLOOR) * magnitude + FLOOR
