"""Nonlinear elementwise functions and extremes, in terms of the graph's few operators."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tightmax import ops
from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder import constants
from tightmax.graph.builder.arithmetic import add, negate, reciprocal, subtract, where
from tightmax.graph.builder.constants import lift, unary
from tightmax.graph.builder.movement import broadcast, narrow, squeeze
from tightmax.graph.builder.patterns import divide, multiply
from tightmax.graph.builder.values import (
    Operand,
    Value,
    as_value,
    common_shape,
    exact,
    is_fixed,
    masked,
    shape_of,
    unmasked,
)

# Subtracting a limit further away than this, and adding it back, would cost too many digits.
_FAR = 1e6


def relu(x: Value) -> Value:
    if is_fixed(x):
        return constants.maximum(x, torch.tensor(0))
    values, keep = unmasked(x)
    return multiply(unary(ops.Relu(), values), keep)


def sigmoid(x: Value) -> Value:
    values, keep = unmasked(x)
    return multiply(unary(ops.Sigmoid(), values), keep)


def exp(x: Value) -> Value:
    values, keep = unmasked(x)
    return multiply(unary(ops.Exp(), multiply(values, keep)), keep)


def log(x: Value) -> Value:
    if is_fixed(x) and constants.equals(x, 1):
        return lift(x).value.log()
    return unary(ops.Log(), x)


def sqrt(x: Value) -> Value:
    return constants.square_root(x) if is_fixed(x) else unary(ops.Sqrt(), x)


def tanh(x: Value) -> Value:
    return unary(ops.Tanh(), x)


def erf(x: Value) -> Value:
    return unary(ops.Erf(), x)


def softplus(x: Value) -> Value:
    return unary(ops.Softplus(), x)


def silu(x: Value) -> Value:
    return unary(ops.Silu(), x)


def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise InputError(f"GELU has no approximation named {approximate!r}")
    return unary(ops.GeluTanh() if approximate == "tanh" else ops.Gelu(), x)


def absolute(x: Value) -> Value:
    return maximum(x, negate(x)) if is_fixed(x) else add(relu(x), relu(negate(x)))


def leaky_relu(x: Value, slope: Operand) -> Value:
    return add(multiply(x, slope), multiply(relu(x), subtract(1, slope)))


def elu(x: Value, alpha: Operand, inner: Operand = 1) -> Value:
    """`x` where it is positive, and `alpha·(exp(inner·x) − 1)` elsewhere."""
    return add(relu(x), multiply(add(exp(multiply(minimum(x, 0), inner)), -1), alpha))


def hard_sigmoid(x: Value) -> Value:
    return divide(clip(add(x, 3), 0, 6), 6)


def hard_swish(x: Value) -> Value:
    return multiply(x, hard_sigmoid(x))


def mish(x: Value) -> Value:
    return multiply(x, tanh(softplus(x)))


def power(base: Operand, exponent: Operand) -> Value:
    x, y = as_value(base), as_value(exponent)
    shape = common_shape(shape_of(x), shape_of(y))
    if isinstance(y, Tensor) and not y.requires_grad:
        y = lift(y).value
        # Unlike exp(y·log x), products of `x` and its root also serve `x ≤ 0`.
        halves = [2 * float(number) for number in y.unique()[:17]]
        if len(halves) == 1 and halves[0].is_integer() and abs(halves[0]) <= 128:
            return broadcast(_half_power(x, int(halves[0])), shape)
        if len(halves) <= 16 and all(number in range(0, 129, 2) for number in halves):
            terms = (where(2 * y == n, _half_power(x, int(n)), 0.0) for n in halves)
            return functools.reduce(add, terms)
    return exp(multiply(unary(ops.Log(), x), y))


def _half_power(x: Value, halves: int) -> Value:
    """`x` to the power `halves / 2`, by repeated squaring."""
    if halves < 0:
        return reciprocal(_half_power(x, -halves))
    if halves == 0:
        return torch.ones(shape_of(x), dtype=torch.float64)
    if halves <= 2:
        return x if halves == 2 else sqrt(x)
    if halves == 3:
        return multiply(x, sqrt(x))
    root = _half_power(x, halves // 4 * 2)
    square = multiply(root, root)
    return multiply(square, _half_power(x, halves % 4)) if halves % 4 else square


def maximum(left: Operand, right: Operand) -> Value:
    """`b + relu(a − b)`. With a constant `b`, `a` appears once, so nested limits stay exact."""
    a, b = as_value(left), as_value(right)
    common_shape(shape_of(a), shape_of(b))
    if is_fixed(a) and is_fixed(b):
        return constants.maximum(a, b)
    (a, keep_a), (b, keep_b) = map(unmasked, (b, a) if is_fixed(a) else (a, b))
    if is_fixed(b) and (lift(b).value < -_FAR).any():
        larger = add(a, relu(subtract(b, a)))
    else:
        larger = add(b, relu(subtract(a, b)))
    if keep_a.all() and keep_b.all():
        return larger
    return masked(where(keep_a & keep_b, larger, where(keep_a, a, b)), keep_a | keep_b)


def minimum(left: Operand, right: Operand) -> Value:
    return negate(maximum(negate(left), negate(right)))


def clip(x: Value, lower: Operand | None = None, upper: Operand | None = None) -> Value:
    x = x if lower is None else maximum(x, lower)
    return x if upper is None else minimum(x, upper)


def largest(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    for axis in axes:
        x = _tournament(x, axis)
    return x if keep_axes else squeeze(x, axes)


def _tournament(x: Value, axis: int) -> Value:
    size = shape_of(x)[axis]
    if not size:
        raise UnsupportedError("it takes the extreme of an empty tensor")
    if size == 1:
        return x
    half = size // 2
    pairs = maximum(narrow(x, axis, slice(half)), narrow(x, axis, slice(half, 2 * half)))
    winner = _tournament(pairs, axis)
    return maximum(winner, narrow(x, axis, slice(-1, None))) if size % 2 else winner


def smallest(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    return negate(largest(negate(x), axes, keep_axes))


def product(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    for axis in axes:
        shape = shape_of(x)
        if not math.prod(shape):
            x = exact(x, "an empty tensor").prod(axis, keepdim=True)
        elif shape[axis] > 1024:
            raise UnsupportedError(f"it multiplies {shape[axis]} factors, and the limit is 1,024")
        else:
            factors = [narrow(x, axis, slice(i, i + 1)) for i in range(shape[axis])]
            x = functools.reduce(multiply, factors)
    return x if keep_axes else squeeze(x, axes)
