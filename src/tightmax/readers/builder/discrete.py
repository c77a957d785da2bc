"""Comparisons, rounding and casts. They jump, so they are supported on constants only."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.errors import UnsupportedError
from tightmax.readers.builder.constants import equals, weight
from tightmax.readers.builder.values import (
    Masked,
    Operand,
    Value,
    Variable,
    as_value,
    common_shape,
    exact,
    is_discrete,
    is_fixed,
    shape_of,
    unmasked,
)


def step(function: Callable[[Tensor], Tensor], x: Value) -> Tensor:
    """A monotone step function, such as floor, wherever the error in `x` cannot change it."""
    if isinstance(x, Constant):
        bounds = weight(x).bounds
        if torch.equal(function(bounds.lower), function(bounds.upper)):
            return function(x.value)
    return function(exact(x, "its input"))


def compare(relation: Callable[[Tensor, Tensor], Tensor], left: Operand, right: Operand) -> Tensor:
    a, b = as_value(left), as_value(right)
    shape = common_shape(shape_of(a), shape_of(b))
    if not is_fixed(a) and is_fixed(b) and equals(b, -math.inf):
        # Only what a mask hides is infinite.
        return relation(torch.where(unmasked(a)[1], 0, -math.inf), b.double()).expand(shape)  # type: ignore[union-attr]
    return relation(exact(a, "a compared tensor"), exact(b, "a compared tensor"))


def is_nan(x: Value) -> Tensor:
    """Exporters test a softmax for NaN to clear its wholly masked rows, which are zero here."""
    source = x
    while isinstance(source, Variable) and isinstance(source.op, ops.Reshape | ops.Permute):
        source = source.inputs[0]
    if isinstance(source, Variable) and isinstance(source.op, ops.Softmax):
        return torch.zeros(shape_of(x), dtype=torch.bool)
    return (x.value if isinstance(x, Constant) else exact(x, "its input")).isnan()


def cast(x: Value, dtype: torch.dtype) -> Value:
    """Between floating-point types a cast changes nothing: the graph is a real function."""
    if dtype.is_floating_point:
        return x.double() if is_discrete(x) else x
    if isinstance(x, Variable | Masked):
        raise UnsupportedError(f"it rounds a perturbed tensor to {dtype}, which cannot be bounded")
    if dtype == torch.bool:
        return step(torch.sign, x).bool()
    return (x if is_discrete(x) else step(torch.trunc, x)).to(dtype)
