"""Kernels of softmax, log-softmax, log-sum-exp and cross-entropy.

A kernel takes the fields of one block (see sweeps). It returns False to hand the whole call back
to the definition, which it does for a score of +inf and for a target out of range.
"""

import math
from typing import Any

import numpy as np

from tightmax.simplex.kernels import simd
from tightmax.simplex.kernels.compiling import compiled, inlined
from tightmax.simplex.kernels.elementary import LIFT, coarse, lifted_exp, lifted_exp_below, log1p
from tightmax.simplex.kernels.native import as_indices
from tightmax.simplex.kernels.simd import Pointer, Vec, load, per_row, select, store
from tightmax.simplex.kernels.sweeps import Block, find_peaks, sweep


@inlined
def _split_peaks(block: Block, peaks: Pointer, parts: Any) -> None:
    """Write each peak as offset + head + rest, for lifted_exp_below on (x − offset)·scale.

    A large peak is all offset, because scores near it are subtracted exactly. So is any peak
    under a temperature, where scaling rounds anyway.
    """
    offsets, heads, rests = parts
    limit = 2048.0 if block[6] == 1.0 else 0.0
    for row in range(0, block[3], simd.lanes(peaks)):
        peak = load(peaks, row)
        small = select(simd.magnitude(peak) < limit, peak, 0.0)
        head = coarse(small)
        store(offsets, row, peak - small)
        store(heads, row, head)
        store(rests, row, small - head)


@sweep(terms=1, stores=True, prefetches=True)
def _exponentiate(x: Vec, other: Vec, scale: float, parts: Any) -> Any:
    offset, head, rest = parts
    weight = lifted_exp_below((x - offset) * scale, head, rest)
    return weight, weight, weight


@sweep(stores=True)
def _multiply(x: Vec, other: Vec, scale: float, factors: Any) -> Any:
    return x * factors[0], x, x


@sweep(terms=2, prefetches=True)
def sum_losers_and_count_winners(x: Vec, other: Vec, scale: float, peaks: Any) -> Any:
    x = (x - peaks[0]) * scale
    wins = x == 0.0
    return x, select(wins, 0.0, lifted_exp(x)), select(wins, 1.0, 0.0)


@inlined
def _log_probability(x: Vec, scale: float, normaliser: Any) -> Vec:
    peak, log_sum = normaliser
    return simd.fma(x - peak, scale, 0.0 - log_sum)


@sweep(stores=True)
def write_log_probabilities(x: Vec, other: Vec, scale: float, normaliser: Any) -> Any:
    return _log_probability(x, scale, normaliser), x, x


@sweep(terms=2)
def _weigh_log_probabilities(x: Vec, target: Vec, scale: float, normaliser: Any) -> Any:
    log_p = _log_probability(x, scale, normaliser)
    wrong = select(target > 1.0, 1.0, select(simd.magnitude(target) == target, 0.0, 1.0))
    return x, target * select(target == 0.0, 0.0 * normaliser[1], log_p), wrong


@inlined
def take_logs(sums: Pointer, winners: Pointer, rows: int, if_empty: float) -> None:
    """Replace each row's lifted sum over its losers by the log of its whole sum."""
    for row in range(0, rows, simd.lanes(sums)):
        losers = load(sums, row) * (1 / simd.by_precision(sums, *LIFT))
        others = losers + (load(winners, row) - 1.0)
        store(sums, row, select(others < 0.0, if_empty, log1p(others)))


@compiled
def _find_normalisers(block: Block, peaks: Pointer, log_sums: Pointer, if_empty: float) -> bool:
    """Write each row's peak m and log Σ exp((x − m)·scale), or `if_empty` if all are −inf.

    The block's `out` is only prefetched.
    """
    if not find_peaks(block, peaks):
        return False
    winners = per_row(peaks)
    sum_losers_and_count_winners(block, (peaks,), log_sums, winners)
    take_logs(log_sums, winners, block[3], if_empty)
    return True


@inlined
def write_weights(block: Block, peaks: Pointer, sums: Pointer) -> None:
    parts = per_row(peaks), per_row(peaks), per_row(peaks)
    _split_peaks(block, peaks, parts)
    _exponentiate(block, parts, sums, sums)


@inlined
def divide_weights(block: Block, sums: Pointer) -> None:
    _, other, out, rows, length, stride, scale = block
    for row in range(0, rows, simd.lanes(out)):
        total = load(sums, row)
        store(sums, row, select(total < 1.0, 0.0, 1.0 / total))  # below 1 only if all are −inf
    _multiply((out, other, out, rows, length, stride, scale), (sums,), sums, sums)


@inlined
def softmax(block: Block) -> bool:
    peaks, sums = per_row(block[0]), per_row(block[0])
    if not find_peaks(block, peaks):
        return False
    write_weights(block, peaks, sums)
    divide_weights(block, sums)
    return True


@inlined
def log_softmax(block: Block) -> bool:
    peaks, log_sums = per_row(block[0]), per_row(block[0])
    if not _find_normalisers(block, peaks, log_sums, 0.0):
        return False
    write_log_probabilities(block, (peaks, log_sums), peaks, peaks)
    return True


@inlined
def logsumexp(block: Block) -> bool:
    x, _, out, rows, length, stride, scale = block
    peaks, log_sums = per_row(x), per_row(x)
    if not _find_normalisers((x, x, x, rows, length, stride, scale), peaks, log_sums, -math.inf):
        return False
    for row in range(rows):
        out[row] = peaks[row] * scale + log_sums[row]
    return True


@inlined
def cross_entropy(block: Block) -> bool:
    """`other` points to one int64 class for each row."""
    x, other, out, rows, length, stride, scale = block
    peaks, log_sums, targets = per_row(x), per_row(x), as_indices(other)
    if not _find_normalisers((x, x, x, rows, length, stride, scale), peaks, log_sums, 0.0):
        return False
    row_step, class_step = (1, stride) if stride else (length, 1)
    for row in range(rows):
        target = targets[row]
        if target < 0 or target >= length:
            return False
        score = x[row * row_step + target * class_step]
        out[row] = (np.float64(peaks[row]) - score) * scale + log_sums[row]
    return True


@inlined
def soft_cross_entropy(block: Block) -> bool:
    """`other` holds the target probabilities."""
    x, other, out, rows, length, stride, scale = block
    peaks, log_sums, sums, wrong = per_row(x), per_row(x), per_row(x), per_row(x)
    if not _find_normalisers((x, x, other, rows, length, stride, scale), peaks, log_sums, 0.0):
        return False
    _weigh_log_probabilities(block, (peaks, log_sums), sums, wrong)
    for row in range(rows):
        if wrong[row]:
            return False
        out[row] = 0.0 - sums[row]
    return True
