"""Arithmetic on constants that tracks its error, and notices when there is none.

Every operand is a real number here, whatever its type. An exact result stays exact, so that masks
and the constants of a spelt-out layer are recognised.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tightmax.core.constant import Constant
from tightmax.core.graph import Shape
from tightmax.core.rounding import LIBRARY_ULPS, TINY, UNIT, inflate
from tightmax.errors import UnsupportedError
from tightmax.graph.builder.values import (
    Fixed,
    Value,
    Variable,
    checked,
    finite,
    is_fixed,
    shape_of,
)
from tightmax.ops import Op, Sqrt


def lift(x: Fixed) -> Constant:
    return x if isinstance(x, Constant) else Constant(x.double())


def weight(x: Fixed) -> Constant:
    """`x` as an operator holds it."""
    x = lift(x)
    for part in (x.value, x.error):
        # The sum is the quick test, and can overflow.
        if part is not None and not (part.sum().isfinite() or part.isfinite().all()):
            raise UnsupportedError("a weight or constant is NaN or infinite")
    return x


def parts(x: Fixed) -> tuple[Tensor, Tensor]:
    """The value and the error, in one shape."""
    x = lift(x)
    error = x.value.new_zeros(()) if x.error is None else x.error
    return x.value, error.expand(x.value.shape)


def settle(value: Tensor, error: Tensor) -> Fixed:
    return Constant(value, error.detach()) if error.any() else value


def equals(x: Fixed, number: float) -> bool:
    """Whether every entry is exactly `number`, and no gradient could move it."""
    x = lift(x)
    return x.error is None and not x.value.requires_grad and bool((x.value == number).all())


def is_short(x: Tensor) -> Tensor:
    """Where `x` fits float32. The float64 product of two such numbers is exact."""
    return x.float() == x


def _is_stored(x: Fixed) -> bool:
    """Whether `x` is exact and fits float32 throughout, as most models' weights do."""
    x = lift(x)
    return x.error is None and torch.equal(x.value.float().double(), x.value)


def add(left: Fixed, right: Fixed) -> Fixed:
    """The sum. Its rounding error is found exactly, by Knuth's two-sum."""
    (a, error_a), (b, error_b) = parts(left), parts(right)
    total = a + b
    with torch.no_grad():
        share = total - a
        error = ((a - (total - share)) + (b - share)).abs() + error_a + error_b
        clean = (error == 0) | ((a.isinf() | b.isinf()) & (error_a + error_b).isfinite())
        error = inflate(error, 2).masked_fill(clean, 0)
    return settle(total, error)


def multiply(left: Fixed, right: Fixed) -> Fixed:
    (a, error_a), (b, error_b) = parts(left), parts(right)
    product = a * b
    if _is_stored(left) and _is_stored(right):
        return product
    with torch.no_grad():
        size_a, size_b, size = a.abs(), b.abs(), product.abs()
        sure_a, sure_b = error_a == 0, error_b == 0
        doubling = (torch.frexp(size_a).mantissa == 0.5) | (torch.frexp(size_b).mantissa == 0.5)
        fits = (is_short(a) & is_short(b)) | (doubling & (size > TINY) & size.isfinite())
        clean = (fits & sure_a & sure_b) | (sure_a & (a == 0)) | (sure_b & (b == 0))
        clean |= (a.isinf() | b.isinf()) & (error_a < size_a) & (error_b < size_b)
        error = UNIT * size + size_a * error_b + error_a * (size_b + error_b)
        error = inflate(error, 4).masked_fill(clean, 0)
    return settle(product, error)


def divide(left: Fixed, right: Fixed) -> Fixed:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        a, b = left.double(), right.double()
        quotient = a / b
        clean = (is_short(quotient) & is_short(b) & (quotient * b == a)) | a.isinf() | b.isinf()
        clean |= b == 0
        return settle(quotient, inflate(UNIT * quotient.abs()).masked_fill(clean, 0))
    value, error = parts(right)
    inverse = 1 / value
    with torch.no_grad():
        least = (value.abs() - error).clamp(min=0)
        error = inflate(inverse.abs() * (UNIT + error / least), 4)
    return multiply(left, Constant(inverse, error))


def square_root(x: Fixed) -> Fixed:
    if isinstance(x, Tensor):
        square = x.double()
        root = square.sqrt()
        if (is_short(root) & (root * root == square)).all():
            return root
    return fold(Sqrt(), x)


def maximum(left: Fixed, right: Fixed) -> Fixed:
    (a, error_a), (b, error_b) = parts(left), parts(right)
    return settle(torch.maximum(a, b), torch.maximum(error_a, error_b))


def wave(function: Callable[[Tensor], Tensor], x: Value) -> Fixed:
    """Sine or cosine, as position encodings use them. Neither magnifies an error."""
    if not is_fixed(x):
        raise UnsupportedError("sine and cosine are supported on constants only")
    value, error = parts(x)
    return Constant(function(value), inflate(error + 2 * LIBRARY_ULPS * UNIT))


def fold(op: Op, *inputs: Fixed) -> Fixed:
    """`op` on constants, with the error that its own interval rule gives."""
    constants = [weight(x) for x in inputs]
    value = op.evaluate(*(x.value[None] for x in constants))[0]
    if not value.numel():
        return value
    with torch.no_grad():
        error = op.interval(*(x.bounds for x in constants)).reach(value)
    return Constant(value, error)


def apply(op: Op, shape: Shape, *inputs: Value) -> Fixed | Variable:
    """A new variable, or the folded result if the inputs (all of one kind) are constants."""
    if 0 in checked(shape):
        return torch.zeros(shape, dtype=torch.float64)
    operands = [finite(x) for x in inputs]
    variables = tuple(x for x in operands if isinstance(x, Variable))
    if variables:
        return Variable(op, variables, shape)
    return fold(op, *(x for x in operands if not isinstance(x, Variable)))


def unary(op: Op, x: Value) -> Fixed | Variable:
    return apply(op, shape_of(x), x)
