"""The Python entry to the kernels: compiles or loads them, and lays arrays out for them."""

import math
import types
from functools import cache
from importlib import import_module
from typing import Any

import numba
import numpy as np

from tightmax.simplex.kernels import LOADING, driver, split, team
from tightmax.simplex.kernels.compiling import cached
from tightmax.simplex.kernels.driver import DOUBLE, INDEXED, PAIRED, REDUCES
from tightmax.simplex.pieces import can_be_cut, in_pieces

_KERNELS = {
    "softmax": ("softmax", 0),
    "log_softmax": ("softmax", 0),
    "logsumexp": ("softmax", REDUCES),
    "cross_entropy": ("softmax", REDUCES | INDEXED),
    "soft_cross_entropy": ("softmax", REDUCES | PAIRED),
    "softmax_split": ("split", 0),
    "log_softmax_split": ("split", 0),
    "sparsemax": ("sparse", 0),
    "entmax15": ("sparse", 0),
    "softmax_backward": ("gradients", PAIRED),
    "log_softmax_backward": ("gradients", PAIRED),
    "sparsemax_backward": ("gradients", PAIRED),
    "entmax15_backward": ("gradients", PAIRED),
}
_BYTE, _SINGLE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)

_CHUNK, _CHUNK_BYTES = 64, 1 << 17  # the least of a row, and of a slab, worth a thread
_STRIP_BYTES = 4096  # the processor fetches ahead within a page, so narrower strips collide

_BODY: Any = None  # each copy of _entry has its own


def _first_byte(array: Any) -> int:
    return array.ctypes.data


_start = cached(
    numba.njit, numba.int64(numba.types.Array(numba.uint8, 1, "C", readonly=True)), _first_byte
)


def _entry(x: Any, other: Any, out: Any, rows: int, length: int, stride: int, scale: float) -> Any:
    return _BODY((x, other, out, rows, length, stride, scale))


@cache
def _load(name: str, double: bool) -> tuple[int, int, Any]:
    with LOADING:
        return _compile(name, double)


@cache  # threads that waited for the lock find the work done
def _compile(name: str, double: bool) -> tuple[int, int, Any]:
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
    traits, flags, out = _KERNELS[name][1], x.flags, None
    if mask is not None or x.dtype != dtype or not (flags.c_contiguous and flags.aligned):
        order = sorted(range(x.ndim), key=lambda dimension: -abs(x.strides[dimension]))
        if order != sorted(order) and 0 not in x.strides:
            return _in_memory_order(name, x, axis, temperature, mask, other, order)
        if traits & REDUCES and can_be_cut(x, axis):  # a whole copy would outweigh the result
            return in_pieces(
                lambda x, *rest: run(name, x, axis, temperature, *rest), x, mask, other, axis, np
            )
        x = x.astype(dtype, order="C")
        out = None if traits & REDUCES else x  # our own copy, so the result can overwrite it
        if mask is not None:
            np.copyto(x, -math.inf, where=~mask)
    first = second = _address(x)
    if other is not None:
        other = np.ascontiguousarray(other, np.int64 if traits & INDEXED else dtype)
        second = _address(other)
    return run_at(name, dtype is _DOUBLE, (first, second), x.shape, axis, temperature, out)


def run_at(
    name: str,
    double: bool,
    addresses: tuple[int, int],
    shape: tuple[int, ...],
    axis: int,
    temperature: float,
    out: Any = None,
) -> Any:
    """Like `run`, given the addresses of x and `other`, which the caller keeps alive.

    Both are C-contiguous and have the kernel's element types.
    """
    dtype, before, after = _DOUBLE if double else _SINGLE, shape[:axis], shape[axis + 1 :]
    outer, length, inner = math.prod(before), shape[axis], math.prod(after)
    if out is None:
        out = np.empty(before + after if _KERNELS[name][1] & REDUCES else shape, dtype)
    threads = team.threads_for(outer * length * inner * dtype.itemsize)
    rest = _address(out), outer, length, inner
    if threads > 1 and is_split(name, outer, length, inner * dtype.itemsize, threads):
        kernel, traits, _ = _load(f"{name}_split", double)
        table = np.zeros(driver.table_size(threads, outer, inner), dtype)
        traits, addresses = traits + threads * driver.CHUNKS, (addresses[0], _address(table))
        phases = split.PHASES
    else:
        (kernel, traits, _), phases = _load(name, double), 1
    for phase in range(phases):
        job = kernel, traits + phase * driver.PHASE, *addresses, *rest
        if not team.work(job, 1 / temperature, threads):
            return None
    return out


def is_split(name: str, outer: int, length: int, width: int, threads: int) -> bool:
    """Whether threads share each row: the slabs, `width` bytes wide, are few, long and narrow."""
    return (
        outer < 2 * threads
        and outer % threads > 0
        and length >= _CHUNK * threads
        and length * width >= _CHUNK_BYTES * threads
        and width < _STRIP_BYTES * threads
        and f"{name}_split" in _KERNELS
    )


def _address(x: Any) -> int:
    """Where a C-contiguous array starts. Several times faster than asking NumPy."""
    return _start(x.ravel().view(_BYTE))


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
