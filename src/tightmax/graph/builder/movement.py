"""Functions that move, copy or drop values. All of them are exact."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.errors import InputError
from tightmax.graph.builder.constants import apply, parts, settle
from tightmax.graph.builder.values import (
    Fixed,
    Masked,
    Value,
    Variable,
    axis_of,
    checked,
    common_shape,
    masked,
    rank_of,
    resized,
    shape_of,
)


def move_fixed(x: Fixed, function: Callable[[Tensor], Tensor]) -> Fixed:
    return settle(*map(function, parts(x))) if isinstance(x, Constant) else function(x)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One size may be −1."""
    source, target = shape_of(x), tuple(shape)
    if target.count(-1) == 1 and 0 not in target:
        target = resized(target, target.index(-1), math.prod(source) // -math.prod(target))
    if math.prod(target) != math.prod(source) or any(size < 0 for size in target):
        raise InputError(f"a tensor of shape {list(source)} cannot take the shape {list(shape)}")
    if target == source:
        return x
    if isinstance(x, Masked):
        return masked(reshape(x.values, target), x.keep.reshape(target))
    if not isinstance(x, Variable):
        return move_fixed(x, lambda tensor: tensor.reshape(target))
    if isinstance(x.op, ops.Reshape):
        return reshape(x.inputs[0], target)
    return apply(ops.Reshape(source, target), target, x)


def permute(x: Value, order: Sequence[int]) -> Value:
    source, axes = shape_of(x), tuple(axis_of(x, axis) for axis in order)
    if sorted(axes) != list(range(len(source))):
        raise InputError(f"{list(order)} is not an order of {len(source)} axes")
    target = tuple(source[axis] for axis in axes)
    long_axes = [axis for axis in axes if source[axis] != 1]
    if long_axes == sorted(long_axes):
        return reshape(x, target)
    if isinstance(x, Masked):
        return masked(permute(x.values, axes), x.keep.permute(axes))
    if not isinstance(x, Variable):
        return move_fixed(x, lambda tensor: tensor.permute(axes))
    if isinstance(x.op, ops.Permute):
        return permute(x.inputs[0], [x.op.order[axis] for axis in axes])
    return apply(ops.Permute(axes), target, x)


def swap_axes(x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(rank_of(x)))
    first, second = axis_of(x, first), axis_of(x, second)
    order[first], order[second] = second, first
    return permute(x, order)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(rank_of(x)))
    order.insert(axis_of(x, target), order.pop(axis_of(x, source)))
    return permute(x, order)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = {axis_of(x, axis) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(shape_of(x)) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(shape_of(x))
    rank = len(shape) + len(axes)
    if any(not -rank <= axis < rank for axis in axes):
        raise InputError(f"axes {list(axes)} do not fit a tensor of {rank} axes")
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def gather(x: Value, axis: int, index: Tensor) -> Value:
    """As `numpy.take`: the axes of `index` replace `axis`."""
    axis, source = axis_of(x, axis), shape_of(x)
    size = source[axis]
    target = checked((*source[:axis], *index.shape, *source[axis + 1 :]))
    flat = index.flatten().long()
    if ((flat < -size) | (flat >= size)).any():
        raise InputError(f"an index is outside axis {axis} of a tensor of shape {list(source)}")
    flat = torch.where(flat < 0, flat + size, flat)
    if isinstance(x, Masked):
        x = masked(gather(x.values, axis, flat), x.keep.index_select(axis, flat))
    elif not isinstance(x, Variable):
        x = move_fixed(x, lambda tensor: tensor.index_select(axis, flat))
    elif not torch.equal(flat, torch.arange(size)):
        x = apply(ops.Gather(axis, flat, size), resized(source, axis, len(flat)), x)
    return reshape(x, target)


def narrow(x: Value, axis: int, part: slice) -> Value:
    entries = range(shape_of(x)[axis_of(x, axis)])[part]
    return gather(x, axis, entries.start + entries.step * torch.arange(len(entries)))


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    length = shape_of(x)[axis_of(x, axis)]
    if sum(sizes) != length or min(sizes) < 0:
        raise InputError(f"an axis of length {length} cannot be split into {list(sizes)}")
    return [gather(x, axis, index) for index in torch.arange(length).split(list(sizes))]


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """`x` broadcast against `shape`."""
    target = common_shape(shape_of(x), checked(tuple(shape)))
    if not isinstance(x, Variable | Masked):
        return move_fixed(x, lambda tensor: tensor.expand(target))
    x = unsqueeze(x, range(len(target) - rank_of(x)))
    for axis, size in enumerate(target):
        if shape_of(x)[axis] != size:
            x = gather(x, axis, torch.zeros(size, dtype=torch.long))
    return x


def positions(shape: Sequence[int]) -> Tensor:
    """The row-major position of each entry of a tensor."""
    return torch.arange(math.prod(checked(tuple(shape)))).reshape(tuple(shape))


def take(x: Value, index: Tensor) -> Value:
    """Entries of the flattened `x`. Where it can, this picks along each axis and keeps the axes."""
    shape = shape_of(x)
    if index.dim() == len(shape) and index.numel():
        picked, expected = x, positions(shape)
        for axis, size in enumerate(shape):
            line = index.movedim(axis, -1).reshape(-1, index.shape[axis])[0]
            line = line // math.prod(shape[axis + 1 :]) % size
            picked, expected = gather(picked, axis, line), expected.index_select(axis, line)
        if torch.equal(expected, index):
            return picked
    return gather(reshape(x, [-1]), 0, index)


def rearrange(x: Value, function: Callable[[Tensor], Tensor]) -> Value:
    """`function(x)`, for any torch function that only moves or copies the entries of a tensor."""
    if isinstance(x, Variable | Masked):
        return take(x, function(positions(shape_of(x))))
    return move_fixed(x, function)
