"""The four kinds of value that a model computes with, and how a perturbed one is made."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeGuard

import torch
from torch import Tensor

from tightmax.core.constant import Constant
from tightmax.core.graph import Shape
from tightmax.errors import InputError, UnsupportedError
from tightmax.ops import Op

MAX_ELEMENTS = 2**24  # of one computed tensor; stored weights may be larger
MAX_TOTAL_ELEMENTS = 2**28  # of all the tensors that a model computes


@dataclass(eq=False, repr=False)
class Variable:
    """A tensor that depends on the perturbed input, which is the one variable with no `op`.

    `mean_of` records that this is exactly the mean of another variable over its last axis, which
    the rounded factor `1/n` no longer shows. Where a mask hides a whole row, the model's softmax
    is NaN and ours is zero: `makes_nan` marks such entries, and `drops_nan` those at which the
    model selects another value.
    """

    op: Op | None
    inputs: tuple[Variable, ...]
    shape: Shape
    name: str = ""
    mean_of: Variable | None = None
    makes_nan: Tensor | None = None
    drops_nan: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Masked:
    """`values` where `keep` (of the same shape) is true, and −inf elsewhere."""

    values: Variable
    keep: Tensor


# A plain tensor of any type is exact. A `Constant` came out of inexact arithmetic.
Fixed = Tensor | Constant
Value = Fixed | Variable | Masked
Operand = Value | float


def is_fixed(x: object) -> TypeGuard[Fixed]:
    return isinstance(x, Tensor | Constant)


def is_discrete(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and not x.is_floating_point()


def as_value(x: Operand) -> Value:
    if isinstance(x, int | float):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
    return x


def shape_of(x: Value) -> Shape:
    if isinstance(x, Masked):
        return x.values.shape
    return tuple(x.value.shape if isinstance(x, Constant) else x.shape)


def rank_of(x: Value) -> int:
    return len(shape_of(x))


def axis_of(x: Value, axis: int) -> int:
    """`axis` counted from 0."""
    rank = rank_of(x)
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} does not exist in a tensor of shape {list(shape_of(x))}")
    return axis % rank


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def checked(shape: Shape) -> Shape:
    """`shape`, if a tensor may have it. Call this before allocating."""
    if any(size < 0 for size in shape):
        raise InputError(f"the shape {list(shape)} has a negative size")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise InputError(
            f"a tensor of shape {list(shape)} is past the limit of {MAX_ELEMENTS:,} elements"
        )
    return tuple(shape)


def check_total(elements: int) -> None:
    if elements > MAX_TOTAL_ELEMENTS:
        raise InputError(
            f"its tensors are past the limit of {MAX_TOTAL_ELEMENTS:,} elements in all"
        )


def common_shape(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    if any(len(options) > 1 for options in sizes):
        raise InputError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return checked(tuple(options.pop() for options in sizes))


def exact(x: Value, role: str) -> Tensor:
    """`x`, which must be known exactly because it serves as `role`."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Constant):
        raise UnsupportedError(
            f"{role} comes out of inexact arithmetic, so it is not known exactly"
        )
    raise UnsupportedError(f"{role} depends on the perturbed input, and must be a constant")


def finite(x: Value) -> Fixed | Variable:
    if isinstance(x, Masked):
        raise UnsupportedError(
            "its input holds -inf from a mask; such a tensor can be moved, shifted, scaled and "
            "selected from, and must then go into a softmax, exp or maximum"
        )
    return x


def masked(values: Value, keep: Tensor) -> Value:
    """`values` with −inf wherever `keep` is false."""
    if keep.all():
        return values
    if isinstance(values, Masked):
        return masked(values.values, keep & values.keep)
    if isinstance(values, Variable):
        return Masked(values, keep.expand(values.shape))
    if isinstance(values, Constant):
        return Constant(values.value.masked_fill(~keep, -math.inf), values.error)
    return values.masked_fill(~keep, -math.inf)


def unmasked(x: Value) -> tuple[Fixed | Variable, Tensor]:
    """Finite values and a `keep` that `masked` turns back into `x`."""
    if isinstance(x, Masked):
        return x.values, x.keep
    if isinstance(x, Variable) or is_discrete(x):
        return x, torch.tensor(True)
    value = x.value if isinstance(x, Constant) else x
    keep = value != -math.inf
    value = value.masked_fill(~keep, 0)
    return Constant(value, x.error) if isinstance(x, Constant) else value, keep


def nan_entries(x: Fixed | Variable) -> Tensor:
    """Where the model holds NaN because a mask hid a whole row. It broadcasts to `x`."""
    found: dict[Variable, Tensor] = {}
    for variable in in_order(x) if isinstance(x, Variable) else ():
        nan = variable.makes_nan
        if variable.op is not None and not found.keys().isdisjoint(variable.inputs):
            inputs = [torch.ones(source.shape, dtype=torch.float64) for source in variable.inputs]
            for ones, source in zip(inputs, variable.inputs, strict=True):
                ones.masked_fill_(found.get(source, torch.tensor(False)), math.nan)
            spread = variable.op.evaluate(*(ones[None] for ones in inputs))[0].isnan()
            nan = spread if nan is None else spread | nan
        if nan is not None:
            found[variable] = nan if variable.drops_nan is None else nan & ~variable.drops_nan
    return found[x] if isinstance(x, Variable) and x in found else torch.tensor(False)


class Computed(Protocol):
    @property
    def inputs(self) -> Sequence[Self]: ...


def in_order[T: Computed](output: T) -> Iterator[T]:
    """`output` and all that it is computed from, each after its own inputs."""
    seen = {output}
    stack = [(output, iter(output.inputs))]
    while stack:
        source = next((source for source in stack[-1][1] if source not in seen), None)
        if source is None:
            yield stack.pop()[0]
        else:
            seen.add(source)
            stack.append((source, iter(source.inputs)))


def label(x: object, name: str) -> None:
    """Give `name` to the variables behind `x` that have none yet."""
    pending = list(x) if isinstance(x, list | tuple) else [x]
    while pending:
        item = pending.pop()
        if isinstance(item, Masked):
            pending.append(item.values)
        elif isinstance(item, Variable) and not item.name:
            item.name = name
            pending.extend(item.inputs)
