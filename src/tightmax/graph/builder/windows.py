"""Convolution and pooling, on tensors of shape (N, C, ...) with one to three further axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax import ops
from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder.activations import largest
from tightmax.graph.builder.arithmetic import multiply, pad, reciprocal, scatter
from tightmax.graph.builder.constants import apply, weight
from tightmax.graph.builder.movement import (
    gather,
    move_axis,
    narrow,
    permute,
    rearrange,
    reshape,
    swap_axes,
)
from tightmax.graph.builder.products import matmul
from tightmax.graph.builder.rows import affine, per_channel
from tightmax.graph.builder.values import Fixed, Value, checked, is_fixed, shape_of
from tightmax.graph.builder.work import spend


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis. `ceil` keeps a last window that hangs over the end."""

    width: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil: bool = False

    def __post_init__(self) -> None:
        if min(self.width, self.stride, self.dilation) < 1:
            raise InputError("kernel sizes, strides and dilations must be at least 1")

    @property
    def span(self) -> int:
        return self.dilation * (self.width - 1) + 1

    def count(self, size: int) -> int:
        """The number of windows on an axis of this length."""
        room = size + self.before + self.after - self.span
        count = (-(-room // self.stride) if self.ceil else room // self.stride) + 1
        if self.ceil and (count - 1) * self.stride >= size + self.before:
            count -= 1
        if count < 1:
            raise InputError(f"a window of {self.span} does not fit an axis of length {size}")
        return count

    def taps(self, size: int) -> Tensor:
        """The position of each entry of each window, (count, width). Padding lies outside."""
        count, width = checked((self.count(size), self.width))
        starts = torch.arange(count) * self.stride - self.before
        return starts[:, None] + torch.arange(width) * self.dilation


def _sizes(x: Value, windows: Sequence[Window]) -> tuple[int, ...]:
    shape = shape_of(x)
    if len(shape) != len(windows) + 2 or not 1 <= len(windows) <= 3:
        raise InputError(f"a kernel of {len(windows)} axes does not fit the shape {list(shape)}")
    return shape[2:]


def _kernel(kernel: Value) -> Fixed:
    if not is_fixed(kernel):
        raise UnsupportedError("its kernel depends on the perturbed input")
    return kernel


def convolve(
    x: Value, kernel: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    counts = [w.count(size) for w, size in zip(windows, _sizes(x, windows), strict=True)]
    (batch, channels), (outputs, inputs) = shape_of(x)[:2], shape_of(kernel)[:2]
    if channels != inputs * groups or outputs % groups:
        raise InputError(
            f"a kernel of shape {list(shape_of(kernel))} in {groups} groups does not fit an input "
            f"of shape {list(shape_of(x))}"
        )
    shared = tuple(max(min(w.before, w.after), 0) for w in windows)
    rest = [(w.before - both, w.after - both) for w, both in zip(windows, shared, strict=True)]
    x = pad(x, [(0, 0), (0, 0), *rest])
    tiled = all(w.stride == w.width == w.span for w in windows) and not any(shared)
    if tiled and groups == 1 and any(w.width > 1 for w in windows):
        y = _patches(x, _kernel(kernel), counts)
    else:
        spend(batch * math.prod(counts) * math.prod(shape_of(kernel)))
        strides, dilations = tuple(w.stride for w in windows), tuple(w.dilation for w in windows)
        op = ops.Conv(weight(_kernel(kernel)), shape_of(x), strides, shared, dilations, groups)
        y = apply(op, (batch, outputs, *counts), x)
    return affine(y, None, per_channel(bias, y))


def _patches(x: Value, kernel: Fixed, counts: list[int]) -> Value:
    """A convolution whose windows tile the input is one dense layer on each patch."""
    (batch, channels), (outputs, _, *widths) = shape_of(x)[:2], shape_of(kernel)
    split = []
    for axis, (count, width) in enumerate(zip(counts, widths, strict=True), 2):
        x = narrow(x, axis, slice(count * width))
        split += [count, width]
    rank = 2 + len(split)
    x = permute(reshape(x, (batch, channels, *split)), (*range(0, rank, 2), *range(1, rank, 2)))
    y = matmul(
        reshape(x, (batch, math.prod(counts), -1)), swap_axes(reshape(kernel, (outputs, -1)))
    )
    return move_axis(reshape(y, (batch, *counts, outputs)), -1, 1)


def convolve_transposed(
    x: Value, kernel: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """Here `before` and `after` crop the output, and the kernel is (in, out / groups, ...)."""
    for axis, (window, size) in enumerate(zip(windows, _sizes(x, windows), strict=True), 2):
        x = scatter(x, axis, torch.arange(size) * window.stride, (size - 1) * window.stride + 1)

    def mirrored(tensor: Tensor) -> Tensor:
        swapped = tensor.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        return swapped.flip(list(range(2, tensor.dim())))

    plain = [
        Window(w.width, 1, w.dilation, w.span - 1 - w.before, w.span - 1 - w.after) for w in windows
    ]
    return convolve(x, rearrange(_kernel(kernel), mirrored), bias, plain, groups)


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    for axis, (window, size) in enumerate(zip(windows, _sizes(x, windows), strict=True), 2):
        taps = window.taps(size)
        inside = (taps >= 0) & (taps < size)
        if not inside.any(1).all():
            raise UnsupportedError("a pooling window holds nothing but padding")
        # Padding never wins, so another entry of the window stands in for it.
        stand_in = taps.gather(1, inside.long().argmax(1, keepdim=True))
        x = largest(gather(x, axis, torch.where(inside, taps, stand_in)), [axis + 1], False)
    return x


def average_pool(x: Value, windows: Sequence[Window], count_padding: bool) -> Value:
    divisor, covering = torch.ones((), dtype=torch.long), []
    for window, size in zip(windows, _sizes(x, windows), strict=True):
        taps = window.taps(size)
        start, end = (-window.before, size + window.after) if count_padding else (0, size)
        divisor = divisor[..., None] * ((taps >= start) & (taps < end)).sum(1)
        after = max(window.after, int(taps.max()) + 1 - size)
        covering.append(replace(window, after=after))
    channels = shape_of(x)[1]
    ones = torch.ones(checked((channels, 1, *(window.width for window in windows))))
    return multiply(convolve(x, ones, None, covering, channels), reciprocal(divisor))


def adaptive_average_pool(x: Value, counts: Sequence[int]) -> Value:
    """Each of the last axes is cut into `count` windows, which may overlap."""
    for axis, count in enumerate(counts, -len(counts)):
        size, window = shape_of(x)[axis], torch.arange(count)
        entry = torch.arange(size)[:, None]
        member = (entry >= window * size // count) & (entry * count < (window + 1) * size)
        averaged = matmul(
            move_axis(x, axis, -1), multiply(member.double(), reciprocal(member.sum(0)))
        )
        x = move_axis(averaged, -1, axis)
    return x
