"""Checks the arguments that every map shares, and unifies the kinds of array."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tightmax.errors import InputError

Array = Any  # a NumPy array, a torch tensor, or any other array of the array API standard
Namespace = Any  # the module whose functions work on such an array

# Whether `tightmax.load` is recording the operators of a module, in this thread.
being_read = ContextVar("being_read", default=False)

# Beyond these, 1/temperature comes too close to the ends of float32's range.
MILD_TEMPERATURES = 1e-30, 1e30


@dataclass(slots=True)
class Scores:
    """Checked arguments: floats, an axis counted from 0, and a boolean mask or None."""

    values: Array
    axis: int
    temperature: float
    mask: Array
    xp: Namespace
    dtype: Any  # of the result

    def widened(self) -> Array:
        """The values in the precision that definitions work in: float32 at least."""
        xp, values = self.xp, self.values
        if xp is np:
            return values if values.itemsize >= 8 else values.astype(np.float64)
        if not MILD_TEMPERATURES[0] < self.temperature < MILD_TEMPERATURES[1]:
            return xp.astype(values, xp.float64)
        return values if xp.finfo(values.dtype).bits >= 32 else xp.astype(values, xp.float32)

    def masked(self) -> Array:
        """The widened values, with −inf wherever the mask is false."""
        values = self.widened()
        return values if self.mask is None else self.xp.where(self.mask, values, -math.inf)

    def in_own_type(self, result: Array) -> Array:
        """A result in the input's float type."""
        if result.ndim == 0 and self.xp is np:
            result = result[()]  # a scalar, as from NumPy's own reductions
        if result.dtype == self.dtype:
            return result
        with self.quietly():
            return (
                result.astype(self.dtype) if self.xp is np else self.xp.astype(result, self.dtype)
            )

    def quietly(self) -> AbstractContextManager[Any]:
        """Silence NumPy's warnings: infinity, NaN and underflow all have defined results here."""
        return np.errstate(all="ignore") if self.xp is np else nullcontext()

    def beside(self, argument: Any, name: str) -> Array:
        """Another argument as the same kind of array, on the same device."""
        if self.xp is np:
            return _as_numpy(argument, name)
        if is_tensor(argument) and is_tensor(self.values):
            return argument.to(self.values.device)
        return self.xp.asarray(_as_numpy(argument, name).copy(), device=self.values.device)


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def constant(x: Array) -> Array:
    """The same values, through which no derivative flows."""
    return x.detach() if is_tensor(x) else x


def is_traced() -> bool:
    """Whether torch, which must be imported, is recording operators in place of running them."""
    torch = sys.modules["torch"]
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or being_read.get()


def has_memory(x: Array) -> bool:
    """Whether a tensor holds numbers, rather than standing for them in a transform."""
    torch = sys.modules["torch"]
    try:
        return type(x) in (torch.Tensor, torch.nn.Parameter) and x.data_ptr() != 0
    except RuntimeError:  # inside torch.func, or a sparse layout
        return False


def anywhere(condition: Array) -> bool:
    """Whether any element is true. False while a graph is traced, when values are unknown."""
    if is_tensor(condition) and (is_traced() or not has_memory(condition)):
        return False
    return bool(condition.any())


def kind_of(x: Array, xp: Namespace) -> str:
    """NumPy's letter for the element type: 'f', 'i' or 'b', and another for anything else."""
    if xp is np:
        kind = x.dtype.kind
        return "i" if kind == "u" else "f" if kind == "V" and "float" in x.dtype.name else kind
    if is_tensor(x):
        if x.is_floating_point():
            return "f"
        return "c" if x.is_complex() else "b" if x.dtype == xp.bool else "i"
    kinds = {"f": "real floating", "i": "integral", "b": "bool", "c": "complex floating"}
    return next(letter for letter, kind in kinds.items() if xp.isdtype(x.dtype, kind))


def _as_numpy(argument: Any, name: str) -> Array:
    try:
        return np.asarray(argument)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None


def _as_floats(x: Any) -> tuple[Array, Namespace]:
    xp: Namespace
    if type(x) is np.ndarray:
        xp = np
    elif is_tensor(x):
        import array_api_compat.torch as xp

        if x.is_floating_point():
            return x, xp
    elif hasattr(x, "__array_namespace__") and not isinstance(x, np.ndarray | np.generic):
        xp = x.__array_namespace__()
    elif isinstance(x, np.ndarray) and isinstance(x, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(x), -math.inf, _as_floats(x.data)[0]), np
    else:
        x, xp = _as_numpy(x, "the scores"), np
    kind = kind_of(x, xp)
    if kind == "f":
        return x, xp
    if kind in "ib":
        return x * 1.0, xp  # each library's default float type
    raise InputError(f"the scores must be real numbers, not {x.dtype}")


def _check_broadcast(argument: Array, name: str, scores: Scores) -> None:
    shape, full = tuple(argument.shape), tuple(scores.values.shape)
    pairs = zip(shape[::-1], full[::-1], strict=False)
    if len(shape) > len(full) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise InputError(
            f"{name} has shape {shape}, which does not broadcast to the scores' {full}"
        )


def _divide_by_array(scores: Scores, temperature: Any) -> None:
    """Apply a temperature that is learnt, or that differs between rows."""
    xp, values = scores.xp, scores.widened()
    temperature = scores.beside(temperature, "temperature")
    if kind_of(temperature, xp) not in "fi" or anywhere(
        ~(xp.isfinite(temperature) & (temperature > 0))
    ):
        raise InputError(f"temperature must be positive and finite, not {temperature}")
    _check_broadcast(temperature, "temperature", scores)
    if is_exporting(values):
        scores.values = values / temperature
        return
    finite = xp.isfinite(values)  # −inf/temperature would send NaN to the temperature's gradient
    scores.values = xp.where(finite, xp.where(finite, values, 0.0) / temperature, values)


def is_exporting(x: Array) -> bool:
    """Whether x is a tensor in a graph that is being recorded for use elsewhere."""
    if not is_tensor(x):
        return False
    import torch

    return torch.compiler.is_exporting() or torch.jit.is_tracing() or being_read.get()


def read_scores(x: Any, axis: Any, temperature: Any, where: Any) -> Scores:
    """Check a map's arguments. Nothing is copied unless it has to become an array of floats."""
    values, xp = _as_floats(x)
    rank = values.ndim
    if type(axis) is not int:
        if isinstance(axis, bool) or not isinstance(axis, Integral):
            raise InputError(f"axis must be one integer, not {axis!r}")
        axis = int(axis)
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for scores of shape {tuple(values.shape)}")
    scores = Scores(values, axis % rank, 1.0, None, xp, values.dtype)
    if values is not x and is_tensor(x) and values.itemsize < 4:
        scores.values = x.float()  # a half-precision default type would round the integers
    if type(temperature) is float or isinstance(temperature, Real):
        scores.temperature = float(temperature)
        if not 0 < scores.temperature < math.inf:
            raise InputError(f"temperature must be positive and finite, not {temperature}")
    else:
        _divide_by_array(scores, temperature)
    if where is not None:
        mask = scores.beside(where, "where")
        kind = kind_of(mask, xp)
        if kind not in "bi":
            raise InputError(
                f"where must be boolean, true for the scores to keep, not {mask.dtype}; "
                "add an additive mask to the scores instead"
            )
        _check_broadcast(mask, "where", scores)
        scores.mask = mask if kind == "b" else mask != 0
    return scores


def read_target(target: Any, scores: Scores) -> Array:
    """Class indices, with one axis fewer than the scores, or probabilities shaped like them."""
    xp, axis, shape = scores.xp, scores.axis, tuple(scores.values.shape)
    target = scores.beside(target, "target")
    kind, rows = kind_of(target, xp), shape[:axis] + shape[axis + 1 :]
    if kind == "i" and tuple(target.shape) == rows:
        return target if target.dtype == xp.int64 else xp.astype(target, xp.int64)
    if kind in "fib" and tuple(target.shape) == shape:
        return target
    raise InputError(
        f"target must be integer classes of shape {rows} or probabilities of shape {shape}, "
        f"not {target.dtype} of shape {tuple(target.shape)}"
    )


def check_target_range(target: Array, scores: Scores) -> None:
    """Apart from read_target, because kernels check the range as they go."""
    if target.ndim == scores.values.ndim:
        wrong, rule = ~((target >= 0) & (target <= 1)), "probabilities lie between 0 and 1"
    else:
        classes = scores.values.shape[scores.axis]
        wrong, rule = (target < 0) | (target >= classes), f"there are {classes} classes, from 0"
    if anywhere(wrong):
        raise InputError(f"target {target[wrong][0].item()} is out of range: {rule}")
