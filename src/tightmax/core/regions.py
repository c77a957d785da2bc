"""The regions that users describe: boxes and balls."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Shape
from tightmax.core.interval import Interval
from tightmax.core.rounding import round_down, round_up
from tightmax.core.sets import BallSet, BoxSet, InputSet
from tightmax.core.settings import exact_subnormals
from tightmax.core.tensors import replaced
from tightmax.errors import InputError

# What a ball's norm runs over: one axis, the whole input (None), or whichever suits `where`.
type Axis = int | Literal["auto"] | None


@exact_subnormals()
def as_numbers(values: Any, name: str, finite: bool = True) -> Tensor:
    """A float64 copy of a number, a list, an array or a tensor."""
    try:
        if isinstance(values, Tensor):
            tensor = values.cpu().double().clone()
        else:
            tensor = torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if tensor.isnan().any() or (finite and tensor.isinf().any()):
        raise InputError(f"{name} has an entry that is NaN or infinite")
    return tensor


def fitted(tensor: Tensor, shape: Shape, name: str = "the region") -> Tensor:
    """`tensor` in a model's input shape. It may be flat, or differ by axes of length 1."""
    own, wanted = ([n for n in sizes if n != 1] for sizes in (tensor.shape, shape))
    if own != wanted and own != [math.prod(shape)]:
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, but the model's input has shape {list(shape)}"
        )
    return tensor.reshape(shape)


@dataclass(frozen=True, eq=False)
class Box:
    """Every input between `lower` and `upper`, which are shaped like one input of the model.

    Two numbers stand for the same range in every entry.
    """

    lower: Any
    upper: Any
    _ends: Interval = field(init=False, repr=False)

    @exact_subnormals()
    def __post_init__(self) -> None:
        lower, upper = as_numbers(self.lower, "lower"), as_numbers(self.upper, "upper")
        if lower.dim() and upper.dim() and lower.shape != upper.shape:
            shapes = f"{list(lower.shape)} and {list(upper.shape)}"
            raise InputError(f"lower and upper must have one shape, not {shapes}")
        if (lower > upper).any():
            raise InputError(
                f"lower is above upper at index {(lower > upper).nonzero()[0].tolist()}"
            )
        object.__setattr__(self, "_ends", Interval(*torch.broadcast_tensors(lower, upper)))

    def input_set(self, shape: Shape) -> InputSet:
        ends = self._ends.lower, self._ends.upper
        box = Interval(*(fitted(end, shape) if end.dim() else end.expand(shape) for end in ends))
        return BoxSet(box, box)


@dataclass(frozen=True, eq=False)
class Ball:
    """Every input within `radius` of `x`, in the norm 1, 2 or inf, and within `clip` if given.

    Without `where`, it is one ball over the whole input. `where` is a boolean mask of what may
    move: either one entry per position (the shape of `x` without `axis`) or one per entry of `x`.
    Each position then has a ball of its own, over the last axis. To choose otherwise, give the
    `axis` that the norm runs over, or `axis=None` for one ball.
    """

    x: Any
    radius: float
    norm: float = 2
    where: Any = None
    axis: Axis = "auto"
    clip: tuple[Any, Any] | None = None
    _set: InputSet = field(init=False, repr=False)

    @exact_subnormals()
    def __post_init__(self) -> None:
        x = torch.atleast_1d(as_numbers(self.x, "x"))
        radius = as_numbers(self.radius, "radius")
        if radius.dim() or radius < 0:
            raise InputError(f"radius must be one number, zero or more, not {self.radius}")
        if str(self.norm) not in ("1", "1.0", "2", "2.0", "inf"):
            raise InputError(f"norm must be 1, 2 or inf, not {self.norm!r}")
        axis = self.axis if self.axis != "auto" else None if self.where is None else -1
        if axis is not None and axis not in range(-x.dim(), x.dim()):
            raise InputError(f"axis {axis!r} does not exist in x of shape {list(x.shape)}")
        free = self._free_entries(x, axis) & (radius > 0)
        inner = Interval(x - radius * free, x + radius * free)
        box = Interval(
            torch.where(free, round_down(inner.lower), x),
            torch.where(free, round_up(inner.upper), x),
        )
        if self.clip is not None:
            limits = self._limits(x)
            box, inner = box.meet(limits), inner.meet(limits)
        found: InputSet = BoxSet(box, inner)
        if float(self.norm) != math.inf and free.any():
            axes = range(x.dim()) if axis is None else [axis % x.dim()]
            from_end = tuple(each - x.dim() for each in axes)
            found = BallSet(box, inner, x, radius.detach(), int(float(self.norm)), from_end, free)
        object.__setattr__(self, "_set", found)

    def _free_entries(self, x: Tensor, axis: int | None) -> Tensor:
        if self.where is None:
            return torch.ones_like(x, dtype=torch.bool)
        given = self.where.cpu().numpy() if isinstance(self.where, Tensor) else self.where
        mask = torch.from_numpy(np.array(given))
        if mask.dtype != torch.bool:
            raise InputError("where must be a mask of booleans, not a list of indices or numbers")
        shape = list(mask.shape)
        if mask.dim() < x.dim():
            mask = mask.reshape(*[1] * (x.dim() - 1 - mask.dim()), *shape)
            mask = mask.unsqueeze(-1 if axis is None else axis)
        try:
            return mask.expand(x.shape)
        except RuntimeError:
            raise InputError(f"where has shape {shape}, but x has shape {list(x.shape)}") from None

    def _limits(self, x: Tensor) -> Interval:
        try:
            lower, upper = (
                as_numbers(end, "clip", False).expand(x.shape) for end in self.clip or ()
            )
        except TypeError, ValueError, RuntimeError:
            raise InputError("clip must be a lower and an upper limit, such as (0, 1)") from None
        if ((x < lower) | (x > upper)).any():
            span = f"{x.min():g} to {x.max():g}"
            raise InputError(f"x lies outside the clip range: its entries run from {span}")
        return Interval(lower, upper)

    def input_set(self, shape: Shape) -> InputSet:
        found = replaced(self._set, lambda own: fitted(own, shape) if own.dim() else own)
        if isinstance(found, BallSet) and isinstance(self._set, BallSet):
            return replace(found, axes=_same_axes(self._set, shape))
        return found


def _same_axes(balls: BallSet, shape: Shape) -> tuple[int, ...]:
    """The axes of `shape` that hold the entries which `balls.axes` hold."""
    own = balls.centre.shape
    if math.prod(own[axis] for axis in balls.axes) == math.prod(shape):
        return tuple(range(-len(shape), 0))
    (axis,) = balls.axes
    after = math.prod(own[len(own) + axis + 1 :])
    for candidate in range(len(shape)):
        if shape[candidate] == own[axis] and math.prod(shape[candidate + 1 :]) == after:
            return (candidate - len(shape),)
    raise InputError(f"the ball's axis has no match in the model's input of shape {list(shape)}")


Region = Box | Ball
