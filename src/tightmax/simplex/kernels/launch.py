"""The Python entry to the kernels: compiles or loads them, and lays arrays out for them."""

import math
import types
from functools import cache
from importlib import import_module
from typing import Any

import numba
import numpy as np

from tightmax.simplex.kernels import team
from tightmax.simplex.kernels.compiling import cached
from tightmax.simplex.kernels.driver import DOUBLE, INDEXED, PAIRED, REDUCES
from tightmax.simplex.pieces import can_be_cut, in_pieces

_KERNELS = {
    "softmax": ("softmax", 0),
    "log_softmax": ("softmax", 0),
    "logsumexp": ("softmax", REDUCES),
    "cross_entropy": ("softmax", REDUCES | INDEXED),
    "soft_cross_entropy": ("softmax", REDUCES | PAIRED),
    "sparsemax": ("sparse", 0),
    "entmax15": ("sparse", 0),
    "softmax_backward": ("gradients", PAIRED),
    "log_softmax_backward": ("gradients", PAIRED),
    "sparsemax_backward": ("gradients", PAIRED),
    "entmax15_backward": ("gradients", PAIRED),
}
_BYTE, _SINGLE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)

_BODY: Any = None  # each copy of _entry has its own


def _entry(x: Any, other: Any, out: Any, rows: int, length: int, stride: int, scale: float) -> Any:
    return _BODY((x, other, out, rows, length, stride, scale))


@cache
def _load(name: str, double: bool) -> tuple[int, int, Any]:
    """A kernel's address and traits, and the object that keeps its code alive."""
    module, traits = _KERNELS[name]
    body = getattr(import_module(f"tightmax.simplex.kernels.{module}"), name)
    # A closure would be simpler, but numba's disk cache never finds a closure over a function.
    entry = types.FunctionType(_entry.__code__, {**globals(), "_BODY": body})
    entry.__name__ = f"{name}_{64 if double else 32}"
    pointer, size = numba.types.CPointer(numba.float64 if double else numba.float32), numba.int64
    signature = size(pointer, pointer, pointer, size, size, size, numba.float64)
    kernel = cached(numba.cfunc, signature, entry)
    return kernel.address, traits | (DOUBLE if double else 0), kernel


def run(name: str, x: Any, axis: int, temperature: float, mask: Any, other: Any) -> Any:
    """Run a kernel along an axis of a non-empty NumPy array. None if the kernel declines."""
    dtype = _DOUBLE if x.itemsize == 8 else _SINGLE
    address, traits, _ = _load(name, dtype is _DOUBLE)
    shape, flags = x.shape, x.flags
    out = None
    if mask is not None or x.dtype != dtype or not (flags.c_contiguous and flags.aligned):
        order = sorted(range(x.ndim), key=lambda dimension: -abs(x.strides[dimension]))
        if order != sorted(order) and 0 not in x.strides:
            return _in_memory_order(name, x, axis, temperature, mask, other, order)
        if traits & REDUCES and can_be_cut(x, axis):  # a whole copy would outweigh the result
            return in_pieces(
                lambda x, *rest: run(name, x, axis, temperature, *rest), x, mask, other, axis, np
            )
        x = out = x.astype(dtype, order="C")  # our own copy, so the result can overwrite it
        if mask is not None:
            np.copyto(x, -math.inf, where=~mask)
    if traits & REDUCES:
        out = np.empty(shape[:axis] + shape[axis + 1 :], dtype)
    elif out is None:
        out = np.empty(shape, dtype)
    first = second = x.ravel().view(_BYTE)
    if other is not None:
        second = np.asarray(other, np.int64 if traits & INDEXED else dtype).ravel().view(_BYTE)
    inner = math.prod(shape[axis + 1 :])
    done = team.work(
        address, traits, first, second, out.ravel().view(_BYTE), shape[axis], inner, 1 / temperature
    )
    return out if done else None


def _in_memory_order(
    name: str, x: Any, axis: int, temperature: float, mask: Any, other: Any, order: list[int]
) -> Any:
    """Run on a transposed array without copying it. The result is transposed likewise."""
    row_order = [dimension - (dimension > axis) for dimension in order if dimension != axis]
    if mask is not None:
        mask = np.broadcast_to(mask, x.shape).transpose(order)
    if other is not None:
        other = other.transpose(order if other.ndim == x.ndim else row_order)
    out = run(name, x.transpose(order), order.index(axis), temperature, mask, other)
    if out is None:
        return None
    return out.transpose(np.argsort(order if out.ndim == x.ndim else row_order))
