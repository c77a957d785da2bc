"""Layers that act on whole rows: softmax, normalisation and attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tightmax import ops
from tightmax.errors import InputError
from tightmax.graph.builder.arithmetic import add, mean, multiply, reciprocal, subtract
from tightmax.graph.builder.constants import square_root, unary
from tightmax.graph.builder.movement import gather, move_axis, reshape, squeeze, swap_axes
from tightmax.graph.builder.products import matmul
from tightmax.graph.builder.values import (
    Operand,
    Value,
    Variable,
    axis_of,
    common_shape,
    is_discrete,
    masked,
    rank_of,
    shape_of,
    unmasked,
)


def softmax(x: Value, axis: int, empty_rows_are_zero: bool = False) -> Value:
    """Entries of −inf are left out. A row with nothing else is NaN, or zero in fused attention."""
    values, keep = unmasked(move_axis(x, axis, -1))
    weights = unary(ops.Softmax(None if keep.all() else keep.contiguous()), values)
    if isinstance(weights, Variable) and not empty_rows_are_zero and not keep.any(-1).all():
        weights.makes_nan = ~keep.any(-1, keepdim=True)
    return move_axis(weights, -1, axis)


def log_softmax(x: Value, axis: int) -> Value:
    keep = unmasked(x)[1]
    if not keep.all():
        return masked(unary(ops.Log(), add(softmax(x, axis), ~keep)), keep)
    return move_axis(unary(ops.LogSoftmax(), move_axis(x, axis, -1)), -1, axis)


def log_sum_exp(x: Value, axes: Sequence[int], keep_axes: bool = True) -> Value:
    for axis in axes:
        x = mean(subtract(x, log_softmax(x, axis)), [axis])
    return x if keep_axes else squeeze(x, axes)


def centre(x: Value, axes: Sequence[int]) -> Value:
    if [axis_of(x, axis) for axis in axes] == [rank_of(x) - 1]:
        return unary(ops.Centre(), x)
    return subtract(x, mean(x, axes))


def affine(x: Value, gain: Value | None, bias: Value | None) -> Value:
    x = x if gain is None else multiply(x, gain)
    return x if bias is None else add(x, bias)


def normalize(x: Value, axis: int, eps: float, *, centred: bool) -> Value:
    """LayerNorm (if `centred`) or RMSNorm over the axes from `axis` on, without gain and bias."""
    if not 0 <= eps < math.inf:
        raise InputError(f"epsilon is {eps}, and must be finite and not negative")
    shape = shape_of(x)
    rows = reshape(x, (*shape[: axis_of(x, axis)], -1))
    rows = unary(ops.Centre(), rows) if centred else rows
    return reshape(unary(ops.Normalize(eps), rows), shape)


def per_channel(values: Value | None, like: Value) -> Value | None:
    """One value for each channel, shaped to broadcast against `like`, which is (N, C, ...)."""
    return None if values is None else reshape(values, (-1, *[1] * (rank_of(like) - 2)))


def group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, eps: float) -> Value:
    shape = shape_of(x)
    rows = normalize(reshape(x, (shape[0], groups, -1)), -1, eps, centred=True)
    return affine(reshape(rows, shape), per_channel(gain, x), per_channel(bias, x))


def batch_norm(
    x: Value, gain: Value | None, bias: Value | None, average: Value, variance: Value, eps: float
) -> Value:
    """Batch normalisation with stored statistics."""
    factor = affine(reciprocal(unary(ops.Sqrt(), add(variance, eps))), gain, None)
    offset = affine(multiply(average, -1), factor, bias)
    return affine(x, per_channel(factor, x), per_channel(offset, x))


def share_heads(x: Value, query: Value) -> Value:
    """Keys or values (..., heads, length, size), repeated for each of the query's heads."""
    heads, wanted = shape_of(x)[-3], shape_of(query)[-3]
    if wanted % heads:
        raise InputError(f"{wanted} query heads cannot share {heads} key and value heads")
    return gather(x, -3, torch.arange(wanted) // (wanted // heads))


def attention_scores(query: Value, key: Value, scale: Operand | None) -> Value:
    if scale is None:
        scale = reciprocal(square_root(torch.tensor(shape_of(query)[-1])))
    return multiply(matmul(query, swap_axes(key)), scale)


def mask_scores(scores: Value, mask: Value | None) -> Value:
    """A boolean mask is true for the keys that count. Any other mask is added."""
    if mask is None:
        return scores
    common_shape(shape_of(scores), shape_of(mask))
    if is_discrete(mask) and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf)
    return add(scores, mask)


def key_offsets(scores: Value) -> Tensor:
    """The key's position minus the query's, for each score."""
    queries, keys = shape_of(scores)[-2:]
    return torch.arange(keys) - torch.arange(queries)[:, None]
