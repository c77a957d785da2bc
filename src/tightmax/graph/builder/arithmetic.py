"""Elementwise arithmetic with broadcasting, selection, sums, and joins (which are sums)."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tightmax import ops
from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder import constants
from tightmax.graph.builder.constants import apply, equals, parts, settle, weight
from tightmax.graph.builder.movement import broadcast, gather, narrow, reshape, squeeze, take
from tightmax.graph.builder.values import (
    Masked,
    Operand,
    Value,
    Variable,
    as_value,
    axis_of,
    check_total,
    checked,
    common_shape,
    exact,
    finite,
    is_discrete,
    is_fixed,
    masked,
    rank_of,
    resized,
    shape_of,
    unmasked,
)


def _operands(left: Operand, right: Operand) -> tuple[Value, Value, tuple[int, ...]]:
    """Both as values, a perturbed one first, and the shape of their result."""
    a, b = as_value(left), as_value(right)
    shape = common_shape(shape_of(a), shape_of(b))
    return (b, a, shape) if is_fixed(a) else (a, b, shape)


def add(left: Operand, right: Operand) -> Value:
    a, b, shape = _operands(left, right)
    if is_fixed(a) and is_fixed(b):
        return constants.add(a, b)
    (a, keep_a), (b, keep_b) = unmasked(a), unmasked(b)
    result = broadcast(a, shape)
    if isinstance(b, Variable):
        result = apply(ops.Add(), shape, result, broadcast(b, shape))
    elif not equals(b, 0):
        result = apply(ops.Shift(weight(b)), shape, result)
    return masked(result, keep_a & keep_b)


def multiply(left: Operand, right: Operand) -> Value:
    """The plain product. `patterns.multiply` also recognises spelt-out layers."""
    a, b, shape = _operands(left, right)
    if not is_fixed(b):
        if a is b:
            return apply(ops.Square(), shape, a)
        return apply(ops.Multiply(), shape, broadcast(a, shape), broadcast(b, shape))
    if is_fixed(a):
        return constants.multiply(a, b)
    factor = weight(b)
    if isinstance(a, Masked) and ((factor.bounds.lower > 0) | a.keep).all():
        return masked(multiply(a.values, b), a.keep)
    a = broadcast(a, shape)
    return a if equals(b, 1) else apply(ops.Scale(factor), shape, a)


def negate(x: Operand) -> Value:
    return multiply(x, -1)


def subtract(left: Operand, right: Operand) -> Value:
    return add(left, negate(right))


def reciprocal(x: Operand) -> Value:
    x = as_value(x)
    if is_fixed(x):
        return constants.divide(torch.tensor(1.0), x)
    return apply(ops.Reciprocal(), shape_of(x), x)


def where(condition: Value, left: Operand, right: Operand) -> Value:
    chosen, a, b = exact(condition, "its condition").bool(), as_value(left), as_value(right)
    shape = common_shape(shape_of(chosen), shape_of(a), shape_of(b))
    if is_discrete(a) and is_discrete(b):
        return torch.where(chosen, a, b)
    if is_fixed(a) and is_fixed(b):
        pairs = zip(parts(a), parts(b), strict=True)
        return settle(*(torch.where(chosen, first, second) for first, second in pairs))
    (a, keep_a), (b, keep_b) = unmasked(a), unmasked(b)
    keep = torch.where(chosen, keep_a, keep_b)
    result: Value = torch.zeros(())
    for x, wanted in ((a, chosen), (b, ~chosen)):
        if not (wanted & keep).any():
            continue
        if is_fixed(x):
            result = add(result, where(wanted, x, 0.0))
        elif (wanted | ~keep).all():
            result = add(result, x)  # what lies under the mask is never read
        else:
            selected = multiply(x, wanted)
            assert isinstance(selected, Variable)
            selected.drops_nan = ~wanted
            result = add(result, selected)
    return masked(broadcast(result, shape), keep)


def _axes(x: Value, axes: Sequence[int]) -> list[int]:
    return sorted({axis_of(x, axis) for axis in axes})


def total(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    axes = _axes(x, axes)
    for axis in axes:
        shape = shape_of(x)
        if (
            isinstance(x, Tensor)
            and ((real := x.double()) == real.round().clamp(-(2**26), 2**26)).all()
        ):
            x = real.sum(axis, keepdim=True)
        elif shape[axis] != 1:
            x = apply(ops.Sum(axis, shape[axis]), resized(shape, axis, 1), x)
    return x if keep_axes else squeeze(x, axes)


def mean(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    axes = _axes(x, axes)
    count = math.prod(shape_of(x)[axis] for axis in axes)
    summed = total(x, axes)
    if is_fixed(summed):
        result: Value = constants.divide(summed, torch.tensor(count))
    else:
        result = multiply(summed, reciprocal(count))
    last = axes == [rank_of(x) - 1] and count > 1
    if last and isinstance(result, Variable) and isinstance(x, Variable):
        result.mean_of = x
    return result if keep_axes else squeeze(result, axes)


def scatter(x: Value, axis: int, index: Tensor, size: int) -> Value:
    """`x` at the distinct entries `index` of an axis of `size` zeros."""
    shape = checked(resized(shape_of(x), axis, size))
    op = ops.Scatter(axis, index, size)
    if isinstance(x, Masked):
        hidden = op.evaluate((~x.keep).long()[None])[0]
        return masked(scatter(x.values, axis, index, size), hidden == 0)
    if isinstance(x, Variable):
        is_whole = len(index) == size and torch.equal(index, torch.arange(size))
        return x if is_whole else apply(op, shape, x)
    if isinstance(x, Tensor):
        return x.new_zeros(shape).index_copy(axis, index, x)
    return settle(*(op.evaluate(part[None])[0] for part in parts(x)))


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    pieces = [x for x in pieces if shape_of(x) != (0,)] or pieces
    axis = axis_of(pieces[0], axis)
    shapes = [shape_of(x) for x in pieces]
    if len({(len(shape), resized(shape, axis, 0)) for shape in shapes}) > 1:
        raise InputError(f"shapes {[list(s) for s in shapes]} cannot be joined on axis {axis}")
    sizes = [shape[axis] for shape in shapes]
    checked(resized(shapes[0], axis, sum(sizes)))
    if all(is_discrete(x) for x in pieces):
        return torch.cat([x for x in pieces if is_discrete(x)], axis)
    fixed = [parts(x) for x in pieces if is_fixed(x)]
    if len(fixed) == len(pieces):
        return settle(*(torch.cat(column, axis) for column in zip(*fixed, strict=True)))
    check_total(len(pieces) * math.prod(resized(shapes[0], axis, sum(sizes))))
    places = torch.arange(sum(sizes)).split(sizes)
    placed = [scatter(x, axis, at, sum(sizes)) for x, at in zip(pieces, places, strict=True)]
    return functools.reduce(add, sorted(placed, key=is_fixed))


def pad(
    x: Value, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: Operand = 0
) -> Value:
    """Widen each axis by `(before, after)`, or crop it where these are negative."""
    for axis, (before, after) in enumerate(widths):
        if before == after == 0:
            continue
        size = shape_of(x)[axis]
        checked(resized(shape_of(x), axis, before + size + after))
        index = torch.arange(-before, size + after)
        inside = (index >= 0) & (index < size)
        x = gather(x, axis, index[inside])
        index, size = index - max(-before, 0), shape_of(x)[axis]
        if mode == "constant":
            x, fill = scatter(x, axis, inside.nonzero()[:, 0], len(index)), as_value(fill)
            inside = inside.reshape(-1, *[1] * (rank_of(x) - axis - 1))
            x = where(inside, x, fill) if is_fixed(x) else add(x, where(inside, 0.0, fill))
        elif mode == "edge":
            x = gather(x, axis, index.clamp(0, size - 1))
        elif mode == "wrap":
            x = gather(x, axis, index % size)
        elif mode == "reflect":
            period = max(2 * size - 2, 1)
            x = gather(x, axis, torch.minimum(index % period, -index % period))
        else:
            raise UnsupportedError(f"padding mode {mode!r} is not supported")
    return x


def overwrite(x: Value, index: Tensor, updates: Value) -> Value:
    """`x` with `updates` written at the distinct flat positions `index`."""
    size, flat = math.prod(shape_of(x)), index.flatten()
    if len(flat.unique()) != len(flat):
        raise UnsupportedError("it writes to one position twice")
    source = torch.arange(size).index_copy(0, flat, size + torch.arange(len(flat)))
    both = concatenate([reshape(x, [size]), reshape(broadcast(updates, index.shape), [-1])], 0)
    return reshape(take(both, source), shape_of(x))


def cumulative_sum(x: Value, axis: int) -> Value:
    """Running sums, in doubling steps so that whole numbers stay exact."""
    axis = axis_of(x, axis)
    size, step = shape_of(finite(x))[axis], 1
    while step < size:
        head = narrow(x, axis, slice(size - step))
        x, step = add(x, scatter(head, axis, torch.arange(step, size), size)), 2 * step
    return x
