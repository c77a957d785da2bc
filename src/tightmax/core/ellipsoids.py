"""Batches of small ellipsoids.

A matrix `P` (..., n, n) stands for the vectors `δ` with `(λ·δ)² ≤ λᵀPλ` for every `λ`. A factor
`L` with `P ⪯ LLᵀ` writes the same vectors as `L·u` with `‖u‖₂ ≤ 1`.
"""

import math

import torch
from torch import Tensor

from tightmax.core.batching import agreed, anywhere
from tightmax.core.rounding import FLOOR, LIBRARY_ULPS, TINY, gamma, inflate, length
from tightmax.core.tensors import PIECE, by_pieces, pieces

# Multiplications for the pairs of one `largest_dot` that get a bound of their own.
_PAIR_WORK = 2**32
# Past this size, checking a guess at an eigenvalue is cheaper than powering the matrix.
_LARGE = 192
_REWEIGHTINGS = 2
_MATRIX = (-2, -1)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def factor(matrix: Tensor, steps: int) -> Tensor:
    """A factor of a matrix whose entries were summed from squares in `steps` operations.

    Those sums and Cholesky's method each miss entry (i, j) by at most `γ·sqrt(P_ii·P_jj)`, which
    `n·γ·diag(P)` dominates. If the method fails, `n·diag(P)` dominates `P` itself.
    """
    size = matrix.shape[-1]
    squares = diagonal(matrix) + FLOOR
    # Scaling to a unit diagonal keeps the factorisation clear of underflow.
    scale = squares.sqrt()
    unit = (matrix / scale[..., None]).div_(scale[..., None, :])
    margin = max(4 * size * gamma(steps + size), 2.0**-30)
    diagonal(unit).fill_(1 + margin)
    root, failed = torch.linalg.cholesky_ex(unit)
    if anywhere(failed):
        eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        root = torch.where(failed[..., None, None] == 0, root, eye * (size + 1) ** 0.5)
    return root * scale[..., None]


def around_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """A factor `L` and a box `r` such that each row of `points` (..., m, n) is `L·u + r·t`.

    Here `‖u‖₂ ≤ 1` and `|t| ≤ 1`, so they hold the points' whole symmetric hull. The ellipsoid of
    least trace is a multiple of `M^½`, for `M = Σ w_i·g_i·g_iᵀ` with the right weights. Any matrix
    is sound, since `r` takes what it misses.
    """
    with torch.no_grad():
        scale = points.abs().amax((-2, -1), keepdim=True) + TINY
        unit = (points / scale).nan_to_num(0, 0, 0)
        weights = unit.square().sum(-1, keepdim=True)
        for _ in range(_REWEIGHTINGS):
            weights = weights / (weights.sum(-2, keepdim=True) + TINY)
            values, vectors = torch.linalg.eigh(unit.mT @ (weights * unit))
            roots = (values.relu() + 2.0**-40)[..., None, :] ** 0.25
            weights = weights * (unit @ vectors / roots).square().sum(-1, keepdim=True) ** 2
    inner, root = points @ vectors / roots, vectors * roots
    radius = length(inner).amax(-1)[..., None, None]
    rounding = gamma(points.shape[-1] + 4) * (points.abs().amax(-2) + (radius * root.abs()).sum(-1))
    missed = (points - inner @ root.mT).abs().amax(-2) + 2 * rounding
    return inflate(radius, points.shape[-1] + 4) * root, inflate(missed)


def largest_singular_value(matrix: Tensor) -> Tensor:
    """An upper bound, from the Frobenius norm of `(AᵀA)⁸`. It needs no eigen-solver.

    The matrix is scaled to Frobenius norm 1 first, so that the powers cannot underflow. Each
    product then loses at most a share `n·γ_n` of the largest eigenvalue.
    """
    matrix = matrix.mT if matrix.shape[-2] < matrix.shape[-1] else matrix
    found = by_pieces(_largest_singular_values, matrix.reshape(-1, *matrix.shape[-2:]))
    return found.reshape(matrix.shape[:-2])


def _largest_singular_values(matrix: Tensor) -> Tensor:
    size = matrix.shape[-2]
    scale = length(matrix, _MATRIX)
    unit = matrix / scale[..., None, None]
    power = torch.cat([rows @ unit for rows in pieces(unit.mT, -2)], -2)
    if power.shape[-1] > _LARGE and (found := _checked_eigenvalue(power)) is not None:
        return inflate(scale * found.sqrt(), 8 * size * size)
    for _ in range(3):
        power = power.mT @ power
    return inflate(scale * length(power, _MATRIX) ** (1 / 16), 8 * size * size + LIBRARY_ULPS)


def _checked_eigenvalue(matrix: Tensor) -> Tensor | None:
    """A guess by power iteration, if Cholesky's method confirms it as an upper bound.

    That method succeeds only on a matrix within `n·γ_n` times its diagonal of a definite one.
    """
    vector = diagonal(matrix)[..., None]
    for _ in range(16):
        vector = matrix @ vector
        growth = length(vector, _MATRIX)[..., None, None]
        vector = vector / growth
    guess = 1.2 * growth
    eye = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    failed = torch.linalg.cholesky_ex((guess * eye - matrix).detach())[1]
    return None if agreed(failed.any()) else guess[..., 0, 0]


def row_lengths(generators: Tensor, dual: float, axis: int) -> Tensor:
    """Bound on the length of `Σ_g G_g·u_g` along `axis`, for generators (groups, slots, *shape).

    With `s = ‖G‖_F`, it is at most `√Σs` times the spectral norm of all the `G/√s` side by side.
    An ℓ1 ball reaches furthest at a vertex.
    """
    generators = generators.flatten(0, 1)[:, None] if dual == 1 else generators
    steps = 4 * (math.prod(generators.shape[:2]) + generators.shape[axis])

    def of_rows(rows: Tensor) -> Tensor:
        if dual == math.inf:
            return length(rows).amax(-1).sum(-1)
        sizes = length(rows, _MATRIX)
        scaled = (rows * sizes.rsqrt()[..., None, None]).flatten(1, 2)
        return torch.fmin(sizes.sum(1), sizes.sum(1).sqrt() * largest_singular_value(scaled))

    rows = generators.movedim(axis, -1)
    found = by_pieces(of_rows, rows.reshape(*rows.shape[:2], -1, rows.shape[-1]).movedim(2, 0))
    return inflate(found, steps).reshape(*rows.shape[2:-1], 1).movedim(-1, axis)


def largest_dot(left: Tensor, right: Tensor) -> Tensor:
    """Bound on `|a·b|` for each pair of factors (..., m, k, k) and (..., n, k, k): (..., m, n).

    It is `‖LᵀR‖₂` for as many of the largest `L` as the work allows, and `‖L‖₂·‖R‖₂` for the rest.
    """
    size, lengths = left.shape[-1], length(left, _MATRIX)

    def paired(chosen: Tensor) -> Tensor:
        rows = chosen.split(max(1, PIECE // right.numel()), -3)
        products = (torch.einsum("...ida,...jdb->...ijab", own, right) for own in rows)
        return torch.cat([*map(largest_singular_value, products)], -2)

    count = _PAIR_WORK // (right.numel() * size)
    if count >= lengths.shape[-1]:
        found = paired(left)
    else:
        found = (
            largest_singular_value(left)[..., None] * largest_singular_value(right)[..., None, :]
        )
        if count:
            top = lengths.topk(count).indices[..., None]
            tight = paired(left.take_along_dim(top[..., None], -3))
            found = found.scatter(-2, top.expand_as(tight), tight)
    return inflate(found + gamma(size) * lengths[..., None] * length(right, _MATRIX)[..., None, :])


def weighted_sum(weights: Tensor, factors: Tensor) -> Tensor:
    """A factor around `Σ_l a_il·δ_l` with `|a| ≤ weights` (..., m, k) and `δ_l` in `factors[l]`.

    By Cauchy-Schwarz, `(Σ a_l·r_l)² ≤ (Σ a_l·s_l)·Σ a_l·r_l²/s_l` for any positive sizes `s_l`.
    """
    sizes, weights = length(factors, _MATRIX), weights + FLOOR
    shapes = factors @ (factors.mT / sizes[..., None, None])
    mixed = (weights @ shapes.flatten(-2)).unflatten(-1, shapes.shape[-2:])
    # A thin direction can underflow in either product, and the total size then magnifies the loss.
    diagonal(mixed).add_(FLOOR * (1 + weights.detach().sum(-1, keepdim=True)))
    totals = weights @ sizes[..., None]
    return factor(mixed * totals[..., None], 2 * weights.shape[-1] + shapes.shape[-1])
