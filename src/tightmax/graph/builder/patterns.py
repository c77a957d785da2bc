"""Subtraction, multiplication and division that recognise layers which a model spells out.

One operator bounds more tightly than its parts. Every rule here is an identity over the reals for
the constants that the model stores, or states the difference as an error that proofs pay for.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import torch

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.rounding import UNIT
from tightmax.graph.builder import arithmetic, constants
from tightmax.graph.builder.constants import equals, lift, parts, settle, unary
from tightmax.graph.builder.movement import move_axis, move_fixed
from tightmax.graph.builder.rows import softmax
from tightmax.graph.builder.values import (
    Fixed,
    Operand,
    Value,
    Variable,
    as_value,
    common_shape,
    is_fixed,
    masked,
    shape_of,
)

_ONE = torch.ones((), dtype=torch.float64)
_ROOT_TWO = Constant(_ONE * math.sqrt(2), _ONE * 2 * UNIT)
# GELU's tanh form takes the tanh of `A·x + B·x³`.
_GELU_TANH = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}
# The most operators that a pattern follows in a row.
_DEPTH = 6

# Coefficients by degree.
Polynomial = dict[int, Fixed]
Sign = Literal["positive", "nonnegative"] | None


def subtract(left: Operand, right: Operand) -> Value:
    if (
        isinstance(left, Variable)
        and isinstance(right, Variable)
        and _unbroadcast(right).mean_of is left
        and common_shape(left.shape, right.shape) == left.shape
    ):
        return unary(ops.Centre(), left)
    return arithmetic.subtract(left, right)


def multiply(left: Operand, right: Operand) -> Value:
    if isinstance(left, Variable) and isinstance(right, Variable):
        shape = common_shape(left.shape, right.shape)
        for x, other in ((left, right), (right, left)):
            for rule in (_gated, _normalized, _softmax) if x.shape == shape else ():
                if (fused := rule(x, other)) is not None:
                    return fused
    return arithmetic.multiply(left, right)


def divide(left: Operand, right: Operand) -> Value:
    a, b = as_value(left), as_value(right)
    if is_fixed(a) and is_fixed(b):
        common_shape(shape_of(a), shape_of(b))
        return constants.divide(a, b)
    return multiply(a, arithmetic.reciprocal(b))


def _unbroadcast(x: Variable) -> Variable:
    while isinstance(x.op, ops.Gather) and x.op.size == 1:
        x = x.inputs[0]
    return x


def _argument(x: Variable | None, kind: type) -> Variable | None:
    """The input of the operator that made `x`, if that is a `kind`."""
    if x is None or not isinstance(_unbroadcast(x).op, kind):
        return None
    return _unbroadcast(_unbroadcast(x).inputs[0])


def _number(constant: Constant) -> Fixed | None:
    """`constant`, if it is a single number that is not being trained."""
    if constant.value.numel() != 1 or constant.value.requires_grad:
        return None
    return move_fixed(settle(*parts(constant)), lambda tensor: tensor.reshape(()))


def _multiples(x: Variable) -> Iterator[tuple[Fixed, Variable]]:
    """The ways to write `x` as a number times an earlier variable, nearest first."""
    factor: Fixed = _ONE
    for _ in range(_DEPTH):
        yield factor, x
        if not isinstance(x.op, ops.Scale) or (number := _number(x.op.factor)) is None:
            return
        factor, x = constants.multiply(factor, number), x.inputs[0]


def _polynomial(y: Variable, x: Variable, depth: int = _DEPTH) -> Polynomial | None:
    """`y` as an elementwise polynomial in `x`."""
    if y is x:
        return {1: _ONE}
    if not depth or not isinstance(
        y.op, ops.Scale | ops.Shift | ops.Add | ops.Multiply | ops.Square
    ):
        return None
    operands = [_polynomial(source, x, depth - 1) for source in y.inputs]
    first, second = operands[0], operands[-1]
    if isinstance(y.op, ops.Scale | ops.Shift):
        number = _number(y.op.factor if isinstance(y.op, ops.Scale) else y.op.offset)
        second = None if number is None else {0: number}
    if first is None or second is None:
        return None
    terms = [*first.items(), *second.items()]
    if not isinstance(y.op, ops.Add | ops.Shift):
        pairs = itertools.product(first.items(), second.items())
        terms = [(i + j, constants.multiply(a, b)) for (i, a), (j, b) in pairs]
    result: Polynomial = {}
    for degree, term in terms:
        result[degree] = constants.add(result[degree], term) if degree in result else term
    return result if max(result) <= 3 else None


def _gated(value: Variable, gate: Variable) -> Value | None:
    """`x·sigmoid(c·x)`, `x·(1 + erf(c·x))` and `x·(1 + tanh(a·x + b·x³))`, times any number."""
    curve = gate
    while isinstance(curve.op, ops.Scale | ops.Shift):
        curve = curve.inputs[0]
    if not isinstance(curve.op, ops.Sigmoid | ops.Erf | ops.Tanh):
        return None
    outer = _polynomial(gate, curve)
    if outer is None:
        return None
    # The gate must vanish at −∞, where the sigmoid is 0 and the others are −1.
    start = outer.get(0, 0 * _ONE)
    if not isinstance(curve.op, ops.Sigmoid):
        start = constants.add(start, constants.multiply(outer[1], -_ONE))
    if not equals(start, 0):
        return None
    for factor, x in _multiples(value):
        inner = _polynomial(curve.inputs[0], x)
        if inner is not None and (fused := _gated_unit(curve.op, x, inner)) is not None:
            return arithmetic.multiply(fused, constants.multiply(factor, outer[1]))
    return None


def _gated_unit(curve: ops.Op, x: Variable, inner: Polynomial) -> Value | None:
    """`x·(curve(inner(x)) − curve(−∞))`."""
    if isinstance(curve, ops.Tanh):
        return _gelu_tanh(x, inner)
    if set(inner) != {1} or not 1e-6 < abs(lift(inner[1]).value) < 1e6:
        return None
    # x·sigmoid(kx) = silu(kx)/k, and x·(1 + erf(kx/√2)) = 2·gelu(kx)/k.
    is_silu = isinstance(curve, ops.Sigmoid)
    k = inner[1] if is_silu else constants.multiply(inner[1], _ROOT_TWO)
    unit = unary(ops.Silu() if is_silu else ops.Gelu(), arithmetic.multiply(x, k))
    return arithmetic.multiply(unit, constants.divide(_ONE if is_silu else 2 * _ONE, k))


def _gelu_tanh(x: Variable, inner: Polynomial) -> Value | None:
    """`x·(1 + tanh(u))`, where `u` is GELU's `u₀ = A·x + B·x³` with rounded coefficients.

    If both are within a relative `ρ ≤ 10⁻⁶`, then `|u − u₀| ≤ ρ|u₀|` and `|x| ≤ |u₀|/A`, so
    `|x|·|tanh u − tanh u₀| ≤ ρ·u₀²·sech²((1 − ρ)u₀)/A ≤ 0.6ρ`, because `t²·sech²t < 0.44`.
    """
    if set(inner) != set(_GELU_TANH):
        return None
    deviation = 0.0
    for degree, ideal in _GELU_TANH.items():
        value, error = parts(inner[degree])
        deviation = max(deviation, float(abs(value - ideal) + error) / ideal + 16 * UNIT)
    if not deviation <= 1e-6:
        return None
    doubled = arithmetic.multiply(unary(ops.GeluTanh(), x), 2)
    return arithmetic.add(doubled, Constant(0 * _ONE, 0.6 * deviation * _ONE))


def _is_same(a: Variable, b: Variable) -> bool:
    both_centred = isinstance(a.op, ops.Centre) and isinstance(b.op, ops.Centre)
    return a is b or (both_centred and a.inputs == b.inputs)


def _normalized(x: Variable, inverse: Variable) -> Value | None:
    """`x / sqrt(c·mean(x²) + eps)`, which is `normalize(s·x) / s` for `s = √c`."""
    variance = _argument(_argument(inverse, ops.Reciprocal), ops.Sqrt)
    if variance is None:
        return None
    eps = 0.0
    if isinstance(variance.op, ops.Shift):
        number = _number(variance.op.offset)
        if not isinstance(number, torch.Tensor) or number < 0:
            return None
        eps, variance = float(number), variance.inputs[0]
    for factor, summed in _multiples(variance):
        if summed.mean_of is not None:
            squares, axis = summed.mean_of, len(x.shape) - 1
            break
        if isinstance(summed.op, ops.Sum):
            squares, axis = summed.inputs[0], summed.op.axis
            factor = constants.multiply(factor, summed.op.size * _ONE)
            break
    else:
        return None
    if not isinstance(squares.op, ops.Square) or not lift(factor).bounds.lower > 0:
        return None
    gain: Fixed = _ONE
    if isinstance(x.op, ops.Scale) and not _is_same(x, squares.inputs[0]):
        gain, x = x.op.factor, x.inputs[0]
    if not _is_same(x, squares.inputs[0]):
        return None
    root = constants.square_root(factor)
    rows = unary(ops.Normalize(eps), move_axis(arithmetic.multiply(x, root), axis, -1))
    return arithmetic.multiply(move_axis(rows, -1, axis), constants.divide(gain, root))


def _softmax(x: Variable, inverse: Variable) -> Value | None:
    """`g / Σg` is the softmax of `log g` if `g` is positive, but for a mask of zeros and ones."""
    summed = _argument(inverse, ops.Reciprocal)
    if summed is None or not isinstance(summed.op, ops.Sum) or summed.inputs[0] is not x:
        return None
    axis, keep = summed.op.axis, _mask(x)
    if keep is not None:
        x = x.inputs[0]
    if _sign(x) != "positive" or (keep is not None and not keep.any(axis).all()):
        return None
    scores = x.inputs[0] if isinstance(x.op, ops.Exp) else Variable(ops.Log(), (x,), x.shape)
    if keep is not None and (inner := _mask(scores)) is not None and torch.equal(inner, keep):
        scores = scores.inputs[0]
    if isinstance(scores.op, ops.Add) and _is_shift(scores.inputs[1], axis):
        scores = scores.inputs[0]
    return softmax(scores if keep is None else masked(scores, keep), axis)


def _sign(x: Variable, depth: int = 2 * _DEPTH) -> Sign:
    """What the operators that make `x` guarantee of every entry."""
    if isinstance(x.op, ops.Exp | ops.Sigmoid | ops.Softplus):
        return "positive"
    if isinstance(x.op, ops.Relu | ops.Square):
        return "nonnegative"
    keeps_sign = ops.Add | ops.Multiply | ops.Reciprocal | ops.Scale | ops.Shift | ops.Sqrt
    if not depth or not isinstance(x.op, keeps_sign):
        return None
    signs = {_sign(source, depth - 1) for source in x.inputs}
    if isinstance(x.op, ops.Scale | ops.Shift):
        lower = (x.op.factor if isinstance(x.op, ops.Scale) else x.op.offset).bounds.lower
        signs.add("positive" if (lower > 0).all() else None)
    if None in signs:
        return None
    is_sum = isinstance(x.op, ops.Add | ops.Shift)
    return "positive" if signs == {"positive"} or (is_sum and len(signs) > 1) else "nonnegative"


def _mask(x: Variable) -> torch.Tensor | None:
    """Where `x` keeps its input, if it multiplies that by zeros and ones."""
    if not isinstance(x.op, ops.Scale):
        return None
    factor = x.op.factor
    if factor.error is not None or factor.value.requires_grad:
        return None
    keep = factor.value == 1
    return keep.expand(x.shape) if (keep | (factor.value == 0)).all() else None


def _is_shift(x: Variable, axis: int) -> bool:
    """Whether `x` is the same all along `axis`."""
    return _unbroadcast(x).shape[axis] == 1
