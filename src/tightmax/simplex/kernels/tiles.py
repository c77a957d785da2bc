"""Transposes a block into a tile and back, so that vectors are full when they run across rows."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tightmax.simplex.kernels.compiling import compiled, inlined, intrinsic

Matrix = Any  # (address, bytes from one line to the next)


@intrinsic
def _move(_: Any, source: Any, target: Any, size: Any) -> Any:
    """Copy `size` bytes. Once inlined with a constant size, this is one load and one store."""

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> None:
        source, target = (builder.inttoptr(x, ir.IntType(8).as_pointer()) for x in xs[:2])
        cgutils.raw_memcpy(builder, target, source, xs[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _move_square(_: Any, source: Any, target: Any, dtype: Any) -> Any:
    """Transpose 4 × 4 elements in registers."""
    line = ir.VectorType(ir.IntType(dtype.instance_type.bitwidth), 4)

    def generate(context: Any, builder: Any, signature: Any, xs: Any) -> None:
        def lines(matrix: Any) -> list[Any]:
            start, pitch = cgutils.unpack_tuple(builder, matrix)
            starts = (builder.add(start, builder.mul(pitch, pitch.type(n))) for n in range(4))
            return [builder.inttoptr(each, line.as_pointer()) for each in starts]

        values = [builder.load(pointer, align=1) for pointer in lines(xs[0])]
        zips = [ir.VectorType(ir.IntType(32), 4)(order) for order in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for _round in range(2):
            values = [builder.shuffle_vector(*values[n::2], each) for n in (0, 1) for each in zips]
        for value, pointer in zip(values, lines(xs[1]), strict=True):
            builder.store(value, pointer, align=1)

    return types.void(source, target, dtype), generate


@inlined
def _by_squares(source: Matrix, target: Matrix, shape: Any, size: int, dtype: Any) -> None:
    """The last square of a line overlaps its neighbour."""
    lines, columns = shape
    for top in range(0, lines, 4):
        line = min(top, lines - 4)
        for left in range(0, columns, 4):
            column = min(left, columns - 4)
            _move_square(
                (source[0] + line * source[1] + column * size, source[1]),
                (target[0] + column * target[1] + line * size, target[1]),
                dtype,
            )


@inlined
def _by_pieces(source: Matrix, target: Matrix, shape: Any, size: int, piece: int) -> None:
    """The last piece of an element overlaps its neighbour. The longer loop is the inner one."""
    few, many = (shape[0], source[1], size), (shape[1], size, target[1])
    if few[0] > many[0]:
        few, many = many, few
    for start in range(0, size, piece):
        at = min(start, size - piece)
        for i in range(few[0]):
            origin, goal = source[0] + at + i * few[1], target[0] + at + i * few[2]
            for j in range(many[0]):
                _move(origin + j * many[1], goal + j * many[2], piece)


@compiled
def transpose(source: Matrix, target: Matrix, shape: Any, size: int) -> None:
    """Transpose a matrix of the given shape, whose elements are `size` bytes: 4 or more."""
    if size == 4 and min(shape) >= 4:
        _by_squares(source, target, shape, 4, np.int32)
    elif size == 8 and min(shape) >= 4:
        _by_squares(source, target, shape, 8, np.int64)
    elif size < 8:
        _by_pieces(source, target, shape, size, 4)
    elif size < 16:
        _by_pieces(source, target, shape, size, 8)
    elif size < 32:
        _by_pieces(source, target, shape, size, 16)
    else:
        _by_pieces(source, target, shape, size, 32)
