"""Chords of exp in log form, from which the nonlinear bounds are built without overflow."""

import math

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, round_down, round_up
from tightmax.ops.softmax.planes import sum_error

_LOG_TINY = -math.log(TINY)


def log_chord(exponent: Interval, risen: Tensor, left: Tensor) -> Tensor:
    """Upper bound on the log of exp's chord, `risen` above one end and `left` below the other.

    The ends may have been rounded outward.
    """
    lower, upper = round_up(exponent.lower, 16), exponent.upper
    width = risen + left
    wide = width > 1e-8
    safe = torch.where(wide, width, 1.0)
    mixed = torch.logaddexp((left / safe + TINY).log() + lower, (risen / safe + TINY).log() + upper)
    # On a short range the chord is within a factor exp(width²/8) of exp (Hoeffding's lemma).
    value = torch.where(wide, mixed, lower + risen + width * width)
    return round_up(value, 4) + gamma(LIBRARY_ULPS + 4) * _LOG_TINY


def reciprocal_of_sum(logs: Tensor, numerators: Tensor) -> Tensor:
    """Lower bound on `exp(numerators) / Σ exp(logs)`, summed over the last axis. At most 1."""
    total = round_up(logs.logsumexp(-1, keepdim=True)) + sum_error(logs.shape[-1])
    ratio = round_down(round_down(numerators) - total).clamp_max(0).exp()
    return round_down(ratio, LIBRARY_ULPS).clamp_min(0)
