"""Backward kernels. `x` is the map's result and `other` is the gradient that arrives."""

import math
from typing import Any

from tightmax.simplex.kernels import simd
from tightmax.simplex.kernels.compiling import inlined
from tightmax.simplex.kernels.elementary import LIFT, lifted_exp
from tightmax.simplex.kernels.simd import Vec, load, per_row, select, store
from tightmax.simplex.kernels.sweeps import Block, sweep


def _kernel(weigh: Any) -> Any:
    """The product with the Jacobian diag(s) − ssᵀ/Σs, where s = weigh(p)."""
    weight_of = inlined(weigh)

    @sweep(terms=2)
    def measure(p: Vec, gradient: Vec, scale: float, unused: Any) -> Any:
        weight = weight_of(p)
        return p, select(weight == 0.0, 0.0, weight * gradient), weight

    @sweep(stores=True)
    def write(p: Vec, gradient: Vec, scale: float, means: Any) -> Any:
        weight = weight_of(p)
        return select(weight == 0.0, 0.0, weight * (gradient - means[0]) * scale), p, p

    @inlined
    def kernel(block: Block) -> bool:
        means, weights = per_row(block[0]), per_row(block[0])
        measure(block, (means,), means, weights)
        for row in range(0, block[3], simd.lanes(means)):
            store(means, row, load(means, row) / load(weights, row))
        write(block, (means,), means, means)
        return True

    return kernel


def _probability(p: Vec) -> Vec:
    return p


def _root(p: Vec) -> Vec:
    return simd.sqrt(p)


def _support(p: Vec) -> Vec:
    return select(p > 0.0, 1.0, p)


softmax_backward = _kernel(_probability)
entmax15_backward = _kernel(_root)
sparsemax_backward = _kernel(_support)


@sweep(terms=1)
def _sum_unmasked(log_p: Vec, gradient: Vec, scale: float, unused: Any) -> Any:
    return log_p, select(log_p == -math.inf, 0.0, gradient), log_p


@sweep(stores=True)
def _write_log_gradient(log_p: Vec, gradient: Vec, scale: float, sums: Any) -> Any:
    p = lifted_exp(log_p) * (1 / simd.by_precision(log_p, *LIFT))
    return select(log_p == -math.inf, 0.0, (gradient - p * sums[0]) * scale), p, p


@inlined
def log_softmax_backward(block: Block) -> bool:
    sums = per_row(block[0])
    _sum_unmasked(block, (sums,), sums, sums)
    _write_log_gradient(block, (sums,), sums, sums)
    return True
