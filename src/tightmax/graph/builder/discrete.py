"""Comparisons, rounding and casts, which jump.

On constants the model's own framework computes them. These are the few cases in which the result
on a perturbed tensor is known.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tightmax import ops
from tightmax.errors import UnsupportedError
from tightmax.graph.builder.constants import equals
from tightmax.graph.builder.values import (
    Operand,
    Value,
    Variable,
    as_value,
    common_shape,
    is_fixed,
    nan_entries,
    shape_of,
    unmasked,
)

# Floats in which constants are read as real numbers. Any other type is the framework's business.
WIDE = (torch.float32, torch.float64)


def refuse(*operands: Operand, **_: Any) -> NoReturn:
    """The rule of an elementwise operator that is supported on constants only."""
    common_shape(*(shape_of(as_value(x)) for x in operands))
    raise UnsupportedError("its input depends on the perturbed input, and must be a constant")


def compare(relation: Callable[[Tensor, Tensor], Tensor], left: Operand, right: Operand) -> Tensor:
    """With −inf: only what a mask hides is infinite."""
    a, b = as_value(left), as_value(right)
    shape = common_shape(shape_of(a), shape_of(b))
    if is_fixed(a) or not is_fixed(b) or not equals(b, -math.inf):
        refuse(a, b)
    values, keep = unmasked(a)
    stand_in = torch.where(nan_entries(values), math.nan, torch.where(keep, 0, -math.inf))
    return relation(stand_in, torch.tensor(-math.inf)).expand(shape)


def is_nan(x: Value) -> Tensor:
    """Models test a softmax for NaN to find its wholly masked rows."""
    source = x
    while isinstance(source, Variable) and isinstance(source.op, ops.Reshape | ops.Permute):
        source = source.inputs[0]
    if not isinstance(source, Variable) or not isinstance(source.op, ops.Softmax):
        refuse(x)
    if nan_entries(source.inputs[0]).any():  # runtimes differ in which operators pass a NaN on
        raise UnsupportedError("its input is computed from a softmax whose mask hides a whole row")
    return nan_entries(unmasked(x)[0]).expand(shape_of(x))


def check_type(x: Value, dtype: torch.dtype, precision: float) -> None:
    """Refuse a perturbed result in a type whose spacing at 1 is coarser than `precision`."""
    if not is_fixed(x) and not (dtype.is_floating_point and torch.finfo(dtype).eps <= precision):
        raise UnsupportedError(f"it rounds a perturbed tensor to {dtype}, which cannot be bounded")


def is_read_as_real(computed: Tensor, operands: list[torch.dtype]) -> bool:
    """Whether a constant that the framework `computed` stands for a result of exact arithmetic.

    Integers, booleans, 16- and 8-bit floats, float64 cast to float32, and whatever overflows are
    taken as the framework has them.
    """
    if computed.dtype not in WIDE or not any(dtype in WIDE for dtype in operands):
        return False
    narrows = computed.dtype == torch.float32 and torch.float64 in operands
    return not narrows and bool(computed.isfinite().all())
