"""An activation's error, carried through the dense layer that reads it as one ellipsoid per row.

A wide layer then needs no symbol for each neuron. For a smooth curve it is also far tighter: the
neurons' errors are nearly squares of one vector `u`, so they cannot all be extreme at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.batching import agreed
from tightmax.core.constant import Constant
from tightmax.core.graph import Operator
from tightmax.core.rounding import FLOOR, TINY, gamma, inflate, length
from tightmax.ops.affine import Scale
from tightmax.ops.curves import Curve
from tightmax.ops.nonlinear import Linearisation, Ranges
from tightmax.ops.parabolas import Parabola
from tightmax.ops.spreads import Spread

# Neurons along one side of a tile of the kernel matrix.
_TILE = 384


@dataclass(frozen=True, eq=False)
class DeferredError:
    """An error of at most `radius`, left out of `linearisation`, that makes `spread` later."""

    linearisation: Linearisation
    radius: Tensor
    spread: Spread


def by_band(inputs: Sequence[Ranges], band: Linearisation, matrix: Tensor) -> DeferredError:
    """The error of the usual linearisation, of an activation or of a gate's product."""
    sizes = band.error * _lengths(matrix) + TINY
    diagonal = sizes.sum(-1, keepdim=True) * sizes / _lengths(matrix).square()
    shapes = [matrix.T @ (row[:, None] * matrix) for row in diagonal.reshape(-1, len(matrix))]
    zero = torch.zeros_like(band.error)
    bare = Linearisation.of(inputs, band.centre, band.tangents, zero, band.spreads)
    return DeferredError(bare, band.error, _spread(shapes, diagonal.sqrt(), matrix))


def by_parabolas(
    op: Operator, x: Ranges, ball: Spread, loose: Tensor, band: Linearisation, matrix: Tensor
) -> DeferredError | None:
    """None if the `band` would be as tight. `δ` lies in `ball`, to within `loose`.

    With `δ_k = a_k·u`, the squares `δ_k² = ⟨a_k a_kᵀ, uuᵀ⟩` are linear in a matrix of Frobenius
    norm at most 1. So they lie in the ellipsoid whose entries are `(a_k·a_l)²`; cubes likewise.
    """
    assert isinstance(op, Curve) and ball.dual == 2
    fit = Parabola.of(op, x.centre, x.box)
    reach = ball.radius
    far, lengths = reach + loose, _lengths(matrix)
    steepest = far * (2 * fit.bend.abs() + 3 * far * fit.twist.abs())
    error = inflate(fit.error + steepest * loose, 8)
    powers = inflate(torch.stack([fit.bend.abs() * reach**2, fit.twist.abs() * reach**3]), 4)
    taken = error + powers.sum(0) * len(matrix) ** -0.5 < band.error
    if not agreed(taken.any() & (error + powers.sum(0)).isfinite().all()):
        return None
    error, powers = torch.where(taken, error, band.error), powers * taken
    (tangent,) = band.tangents
    assert isinstance(tangent, Scale)
    slope = torch.where(taken, fit.slope, tangent.factor.value)
    centre = torch.where(taken, fit.height, band.centre)

    # Three ellipsoids add as in `row_ellipsoids`, with typical radii for their sizes.
    sizes = error * lengths + TINY
    curved = 2 * length(powers * lengths)[..., None]
    total = sizes.sum(-1, keepdim=True) + curved.sum(0)
    diagonal = total * sizes / lengths.square()
    bend, twist = torch.stack([fit.bend, fit.twist]) * taken * (total / curved).sqrt()
    rows = ball.generators.reshape(ball.slots, -1, len(matrix)).unbind(1)
    parts = (part.reshape(len(rows), -1) for part in (bend, twist, diagonal))
    shapes = [_shape_of_powers(*row, matrix=matrix) for row in zip(rows, *parts, strict=True)]
    # Products of two bends or two twists can underflow.
    scale = (bend.abs() + TINY + (twist.abs() + TINY) * reach) * reach.square() + diagonal.sqrt()
    bare = Linearisation.of((x,), centre, (Scale(Constant(slope)),), torch.zeros_like(centre))
    spread = _spread(shapes, scale, matrix, ball.slots)
    return DeferredError(bare, inflate(error + powers.sum(0), 2), spread)


def _lengths(matrix: Tensor) -> Tensor:
    """Positive weights of the neurons. Any would be sound."""
    lengths = length(matrix)
    return (lengths + 2.0**-10 * lengths.mean()).clamp(2.0**-100, 2.0**100)


def _shape_of_powers(
    generators: Tensor, bend: Tensor, twist: Tensor, diagonal: Tensor, *, matrix: Tensor
) -> Tensor:
    """`Wᵀ(bbᵀ∘K∘K + ttᵀ∘K∘K∘K + D)W` with `K = AᵀA`, from the tiles on one side of the diagonal."""
    generators, half = generators.contiguous(), []
    for start in range(0, len(matrix), _TILE):
        own = slice(start, start + _TILE)
        dots = generators[:, own].T @ generators[:, start:]
        kernel = (dots * twist[start:]).mul_(twist[own, None]) + bend[own, None] * bend[start:]
        kernel = kernel.mul_(dots).mul_(dots)
        kernel.diagonal().add_(diagonal[own])
        kernel[:, :_TILE] /= 2
        half.append(kernel @ matrix[start:])
    shape = matrix.T @ torch.cat(half)
    return shape + shape.T


def _spread(shapes: list[Tensor], scale: Tensor, matrix: Tensor, slots: int = 0) -> Spread:
    """From each row's `WᵀPW` as computed, where `|P_kl| ≤ scale_k·scale_l`.

    Entry (i, j) is off by at most `γ·t_i·t_j` with `t = scale·|W|`, which `n·γ·diag(t²)` dominates.
    """
    sizes, width = scale @ (matrix.abs() + FLOOR) + TINY, matrix.shape[1]
    rounding = width * gamma(4 * len(matrix) + 3 * slots + 64) * sizes.square()
    shape = torch.stack(shapes).reshape(*sizes.shape, width) + torch.diag_embed(rounding)
    return Spread.of_ellipsoids(ellipsoids.factor(shape, 1))
