"""ONNX's operators that make constants, or only move values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder import arithmetic, movement
from tightmax.graph.builder.movement import gather, permute, positions, reshape
from tightmax.graph.builder.values import Value, axis_of, checked, exact, rank_of, shape_of
from tightmax.readers.onnx.registry import RULES, integers, rule
from tightmax.readers.onnx.typed import as_torch

RULES.update(
    Concat=lambda *xs, axis: arithmetic.concatenate(xs, axis),
    Expand=lambda x, shape: movement.broadcast(x, integers(shape, "the shape")),
    Gather=lambda x, index, *, axis=0: gather(x, axis, exact(index, "the index")),
    Identity=lambda x: x,
    SequenceAt=lambda items, position: items[integers(position, "the position")[0]],
    Shape=lambda x, *, start=0, end=None: torch.tensor(shape_of(x)[start:end], dtype=torch.long),
    Size=lambda x: torch.tensor(math.prod(shape_of(x))),
    Transpose=lambda x, *, perm=None: permute(x, perm or range(rank_of(x))[::-1]),
    Unsqueeze=lambda x, axes: movement.unsqueeze(x, integers(axes, "the axes")),
)


@rule("Constant")
def _constant(**attributes: Any) -> np.ndarray:
    ((kind, value),) = attributes.items()
    return value if kind == "value" else np.array(value, np.int64 if "int" in kind else np.float32)


@rule("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Tensor:
    fill = torch.zeros(()) if value is None else as_torch(value).reshape(())
    return fill.expand(checked(tuple(integers(shape, "the shape"))))


@rule("Range")
def _range(*limits: Value, stash_type: int = 1) -> Value:
    start, end, step = (exact(x, "a limit").reshape(()) for x in limits)
    count = checked((max(math.ceil((end.item() - start.item()) / step.item()), 0),))
    return arithmetic.add(arithmetic.multiply(positions(count), step), start)


@rule("Dropout")
def _dropout(x: Value, ratio: Any = None, training: Any = None, *, seed: int = 0) -> tuple:
    if any(integers(training, "the mode")) and (ratio is None or exact(ratio, "the ratio") != 0):
        raise UnsupportedError("it is in training mode, so its output is random")
    return x, torch.tensor(True).expand(shape_of(x))


@rule("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = integers(shape, "the shape")
    return reshape(x, sizes if allowzero else [n or shape_of(x)[i] for i, n in enumerate(sizes)])


@rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    shape = shape_of(x)
    axis = axis if axis == len(shape) else axis_of(x, axis)
    return reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@rule("Squeeze")
def _squeeze(x: Value, axes: Any = None) -> Value:
    units = [axis for axis, size in enumerate(shape_of(x)) if size == 1]
    return movement.squeeze(x, integers(axes, "the axes") or units)


@rule("Slice")
def _slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts, ends = integers(starts, "a start"), integers(ends, "an end")
    axes = integers(axes, "the axes") or range(len(starts))
    steps = integers(steps, "a step") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        start = max(start, -shape_of(x)[axis_of(x, axis)])
        x = movement.narrow(x, axis, slice(start, end, step))
    return x


def _equal_parts(length: int, part: int) -> list[int]:
    return [min(part, length - start) for start in range(0, length, part)]


@rule("Split")
def _split(
    x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple:
    length = shape_of(x)[axis_of(x, axis)]
    even = [*_equal_parts(length, -(-length // outputs) or 1), *[0] * outputs][:outputs]
    return tuple(movement.split(x, axis, integers(split, "the sizes") or even))


@rule("SplitToSequence")
def _split_to_sequence(x: Value, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list:
    sizes = integers(split, "the sizes") or [1]
    if split is None or not rank_of(split):
        sizes = _equal_parts(shape_of(x)[axis_of(x, axis)], sizes[0])
    if len(sizes) > 4096:
        raise UnsupportedError(f"it makes {len(sizes)} pieces, and the limit is 4,096")
    pieces = movement.split(x, axis, sizes)
    return (
        [movement.squeeze(p, [axis]) for p in pieces] if split is None and not keepdims else pieces
    )


@rule("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(shape_of(x), integers(repeats, "the repeats"), strict=True))
    checked(tuple(size * count for size, count in pairs))
    for axis, (size, count) in enumerate(pairs):
        x = gather(x, axis, torch.arange(size).repeat(count))
    return x


@rule("Pad")
def _pad(
    x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    pads, axes = integers(pads, "the padding"), integers(axes, "the axes") or range(rank_of(x))
    widths = [(0, 0)] * rank_of(x)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    return arithmetic.pad(x, widths, mode, 0 if value is None else value)


@rule("Trilu")
def _triangle(x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Value:
    (offset,) = integers(diagonal, "the diagonal") or [0]
    ones = torch.ones(shape_of(x)[-2:], dtype=torch.bool)
    return arithmetic.where(ones.triu(offset) if upper else ones.tril(offset), x, 0.0)


@rule("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    index = exact(indices, "the index").long()
    index = torch.where(index < 0, index + shape_of(x)[axis], index)
    return movement.rearrange(x, lambda tensor: tensor.gather(axis, index))


def _addressed(x: Value, indices: Value, batch_axes: int) -> Tensor:
    """The flat positions in `x` of the slices that the last axis of `indices` addresses."""
    index, shape = exact(indices, "the index").long(), shape_of(x)
    checked((*index.shape[:-1], *shape[batch_axes + index.shape[-1] :]))
    batch = [
        torch.arange(size).reshape(-1, *[1] * (index.dim() - 2 - axis))
        for axis, size in enumerate(shape[:batch_axes])
    ]
    return positions(shape)[(*batch, *index.unbind(-1))]


@rule("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return movement.take(x, _addressed(x, indices, batch_dims))


@rule("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if reduction != "none":
        raise UnsupportedError(f"the reduction {reduction!r} is not supported")
    return arithmetic.overwrite(x, _addressed(x, indices, 0), updates)


def _is_depth_first(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise InputError(f"there is no mode {mode!r}")
    return mode == "DCR"


@rule("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, _, height, width), block = shape_of(x), blocksize
    if _is_depth_first(mode):
        x = permute(reshape(x, (batch, block, block, -1, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = permute(reshape(x, (batch, -1, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, -1, height * block, width * block))


@rule("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = shape_of(x), blocksize
    x = reshape(x, (batch, channels, height // block, block, width // block, block))
    x = permute(x, (0, 3, 5, 1, 2, 4) if _is_depth_first(mode) else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, -1, height // block, width // block))
