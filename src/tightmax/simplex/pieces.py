"""Evaluates a map on a few rows at a time, so that temporary arrays stay small and in cache."""

import math
from collections.abc import Callable

from tightmax.simplex.scores import Array, Namespace

PIECE = 1 << 16  # elements


def can_be_cut(x: Array, axis: int) -> bool:
    return math.prod(x.shape) > max(2 * PIECE, x.shape[axis])


def in_pieces(
    function: Callable[[Array, Array, Array], Array],
    x: Array,
    mask: Array,
    target: Array,
    axis: int,
    xp: Namespace,
    most: int = PIECE,
) -> Array:
    """function(x, mask, target) in x's float type, or None if it is None for any piece.

    The target and the result are shaped like x, with or without `axis`. Only x may not be None.
    A piece has about `most` elements, but is never less than a row.
    """
    shape = tuple(x.shape)
    cut = next(d for d in range(x.ndim) if d != axis and shape[d] > 1)
    step = max(most * shape[cut] // math.prod(shape), 1)
    mask = None if mask is None else xp.broadcast_to(mask, shape)

    def piece(array: Array, start: int) -> Array:
        if array is None:
            return None
        before = cut - (array.ndim < x.ndim and cut > axis)
        return array[(slice(None),) * before + (slice(start, start + step),)]

    out = None
    for start in range(0, shape[cut], step):
        parts = piece(x, start), piece(mask, start), piece(target, start)
        result = (
            in_pieces(function, *parts, axis, xp, most)
            if math.prod(parts[0].shape) > max(2 * most, shape[axis])
            else function(*parts)
        )
        if result is None:
            return None
        if out is None:
            whole = shape if result.ndim == x.ndim else shape[:axis] + shape[axis + 1 :]
            out = xp.empty(whole, dtype=x.dtype, device=x.device)
        piece(out, start)[...] = result
    return out
