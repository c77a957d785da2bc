"""An activation's error, carried through the dense layer that reads it as one ellipsoid per row.

A wide layer then needs no symbol for each neuron. For a smooth curve it is also far tighter: the
neurons' errors are nearly squares of one vector `u`, so they cannot all be extreme at once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.core.options import Deadline
from tightmax.core.rounding import FLOOR, TINY, gamma, inflate, length
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.ops import Dense, Scale, Shift
from tightmax.ops.curves import Curve
from tightmax.ops.nonlinear import Linearisation, Spread
from tightmax.ops.parabolas import Parabola
from tightmax.ops.tangents import has_room_for_matrices

# Neurons along one side of a tile of the kernel matrix.
_TILE = 384


@dataclass(frozen=True, eq=False)
class Folded:
    """An error of at most `radius`, left out of `linearisation`, that makes `spread` later."""

    linearisation: Linearisation
    radius: Tensor
    spread: Spread


def reading_matrix(graph: Graph, lanes: Lanes, value: int) -> Tensor | None:
    """The weights of the one layer that reads `value`, if it is dense and narrows the rows."""
    if len(lanes.readers[value]) == 1:
        (reader,) = lanes.readers[value]
        op, shape = graph.nodes[reader - 1].op, graph.shape_of(reader)
        if isinstance(op, Dense) and op.weight.value.dim() == 2:
            narrows = shape[-1] < len(op.weight.value)
            if narrows and has_room_for_matrices(torch.empty(shape, device="meta")):
                return op.weight.value
    return None


def leads_to_parabolas(graph: Graph, lanes: Lanes, value: int) -> bool:
    """Whether only shifts and scales lie between `value` and a smooth curve that can be folded."""
    while len(lanes.readers[value]) == 1:
        (value,) = lanes.readers[value]
        op = graph.nodes[value - 1].op
        if not isinstance(op, Shift | Scale):
            smooth = isinstance(op, Curve) and op.jerk is not None
            return smooth and reading_matrix(graph, lanes, value) is not None
    return False


def by_band(x: Zonotope, band: Linearisation, matrix: Tensor) -> Folded:
    """The error of the activation's usual linearisation."""
    sizes = band.error * _lengths(matrix) + TINY
    diagonal = sizes.sum(-1, keepdim=True) * sizes / _lengths(matrix).square()
    shapes = [matrix.T @ (row[:, None] * matrix) for row in diagonal.reshape(-1, len(matrix))]
    zero = torch.zeros_like(band.error)
    bare = Linearisation.of((x,), band.centre, band.tangents, zero)
    return Folded(bare, band.error, _spread(shapes, diagonal.sqrt(), matrix))


def by_parabolas(
    op: Curve, x: Zonotope, outline: Zonotope, band: Linearisation, matrix: Tensor, until: Deadline
) -> Folded | None:
    """None if the `band` would be as tight. `outline` holds `x` with one ball in each row.

    With `δ_k = a_k·u`, the squares `δ_k² = ⟨a_k a_kᵀ, uuᵀ⟩` are linear in a matrix of Frobenius
    norm at most 1. So they lie in the ellipsoid whose entries are `(a_k·a_l)²`; cubes likewise.
    """
    if len(outline.blocks) != 1:
        return None
    (block,) = outline.blocks
    fit = Parabola.of(op, x.centre, x.box)
    reach = inflate(block.radius(), block.count)
    # The ball misses the loose part of δ.
    far, lengths = reach + outline.loose, _lengths(matrix)
    steepest = far * (2 * fit.bend.abs() + 3 * far * fit.twist.abs())
    error = inflate(fit.error + steepest * outline.loose, 8)
    powers = inflate(torch.stack([fit.bend.abs() * reach**2, fit.twist.abs() * reach**3]), 4)
    taken = error + powers.sum(0) * len(matrix) ** -0.5 < band.error
    if not taken.any() or not (error + powers.sum(0)).isfinite().all():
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
    shapes, rows = [], block.batch.reshape(block.count, -1, len(matrix)).unbind(1)
    parts = (part.reshape(len(rows), -1) for part in (bend, twist, diagonal))
    for row in zip(rows, *parts, strict=True):
        until.check()
        shapes.append(_shape_of_powers(*row, matrix=matrix))
    # Products of two bends or two twists can underflow.
    scale = (bend.abs() + TINY + (twist.abs() + TINY) * reach) * reach.square() + diagonal.sqrt()
    bare = Linearisation.of((x,), centre, (Scale(Constant(slope)),), torch.zeros_like(centre))
    spread = _spread(shapes, scale, matrix, block.count)
    return Folded(bare, inflate(error + powers.sum(0), 2), spread)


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
        kernel = (dots * twist[start:]).mul_(twist[own, None]).addr_(bend[own], bend[start:])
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
    return Spread(ellipsoids.factor(shape, 1).movedim(-1, 0), 2)
