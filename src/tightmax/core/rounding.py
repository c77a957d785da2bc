"""Bounds on float64 rounding error.

The model: `+ − × ÷ sqrt` are correctly rounded, sums and dot products may run in any order (with
or without fused multiply-add), and exp, log, erf, tanh and their kin are within `LIBRARY_ULPS`
units of the result. The formulas follow Higham, Accuracy and Stability of Numerical Algorithms.
"""

import torch
from torch import Tensor

UNIT = 2.0**-53
# Far above all that underflow can lose in one step, and its square is still a normal number.
TINY = 2.0**-500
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
