"""ONNX's layers: products, convolution, pooling, normalisation, softmax and attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder import activations, arithmetic, rows, windows
from tightmax.graph.builder.movement import reshape, swap_axes, unsqueeze
from tightmax.graph.builder.patterns import divide, multiply
from tightmax.graph.builder.products import einsum, matmul
from tightmax.graph.builder.values import Value, axis_of, exact, is_discrete, rank_of, shape_of
from tightmax.graph.builder.windows import Window
from tightmax.readers.onnx.registry import RULES, rule, single
from tightmax.readers.onnx.shapes import flatten

_EPSILON = single(1e-5)


def _over_rows(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int | None = None, opset: int) -> Value:
        axis = (-1 if opset >= 13 else 1) if axis is None else axis
        if opset >= 13 or axis in (-1, rank_of(x) - 1):
            return function(x, axis)
        # Until opset 13 a row ran over all axes from `axis` on.
        return reshape(function(flatten(x, axis=axis), -1), shape_of(x))

    return lower


RULES.update(
    Einsum=lambda *xs, equation: einsum(equation, list(xs)),
    LogSoftmax=_over_rows(rows.log_softmax),
    MatMul=matmul,
    Softmax=_over_rows(rows.softmax),
)


@rule("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = multiply(matmul(swap_axes(a) if transA else a, swap_axes(b) if transB else b), alpha)
    return y if c is None or beta == 0 else arithmetic.add(y, multiply(c, beta))


def _windows(
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    ceil_mode: int = 0,
) -> list[Window]:
    rank = len(kernel_shape)
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    columns = kernel_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    return [replace(Window(*row), ceil=bool(ceil_mode)) for row in zip(*columns, strict=True)]


def _split_padding(window: Window, padding: int, auto_pad: str) -> Window:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return replace(window, before=before, after=padding - before)


def _sliding(x: Value, *, auto_pad: str = "NOTSET", **settings: Any) -> list[Window]:
    plain = _windows(**settings)
    if auto_pad in ("NOTSET", "VALID"):
        return plain
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise InputError(f"there is no auto_pad {auto_pad!r}")
    return [
        _split_padding(w, max((size - 1) // w.stride * w.stride + w.span - size, 0), auto_pad)
        for w, size in zip(plain, shape_of(x)[2:], strict=True)
    ]


@rule("Conv")
def _conv(x: Value, kernel: Value, bias: Any = None, *, group: int = 1, **settings: Any) -> Value:
    settings["kernel_shape"] = shape_of(kernel)[2:]
    return windows.convolve(x, kernel, bias, _sliding(x, **settings), group)


@rule("ConvTranspose")
def _conv_transpose(
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **settings: Any,
) -> Value:
    settings["kernel_shape"] = shape_of(kernel)[2:]
    cropping = []
    for axis, (window, size) in enumerate(zip(_windows(**settings), shape_of(x)[2:], strict=True)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis + 2 - rank_of(x)] if output_shape else size * window.stride
            surplus = (size - 1) * window.stride + window.span + extra - wanted
            window = _split_padding(window, max(surplus, 0), auto_pad)
            if output_shape and surplus < 0:  # onnxruntime puts all the missing entries last
                extra -= surplus
        cropping.append(replace(window, after=window.after - extra))
    return windows.convolve_transposed(x, kernel, bias, cropping, group)


@rule("MaxPool")
def _max_pool(x: Value, *, storage_order: int = 0, **settings: Any) -> Value:
    return windows.max_pool(x, _sliding(x, **settings))


@rule("AveragePool")
def _average_pool(x: Value, *, count_include_pad: int = 0, **settings: Any) -> Value:
    return windows.average_pool(x, _sliding(x, **settings), bool(count_include_pad))


@rule("BatchNormalization")
def _batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Value:
    if training_mode or outputs > 1:
        raise UnsupportedError("it is in training mode; export the model in evaluation mode")
    features = x if spatial else flatten(x)
    return reshape(rows.batch_norm(features, gain, bias, mean, variance, epsilon), shape_of(x))


@rule("LayerNormalization")
def _layer_norm(
    x: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Value, ...]:
    y = rows.affine(rows.normalize(x, axis, epsilon, centred=True), gain, bias)
    if outputs == 1:
        return (y,)
    axes = range(axis_of(x, axis), rank_of(x))
    variance = arithmetic.mean(activations.power(rows.centre(x, axes), 2), axes)
    return y, arithmetic.mean(x, axes), activations.power(arithmetic.add(variance, epsilon), -0.5)


@rule("RMSNormalization")
def _rms_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Value:
    return multiply(rows.normalize(x, axis, epsilon, centred=False), gain)


@rule("InstanceNormalization")
def _instance_norm(x: Value, gain: Value, bias: Value, *, epsilon: float = _EPSILON) -> Value:
    return rows.group_norm(x, shape_of(x)[1], gain, bias, epsilon)


@rule("GroupNormalization")
def _group_norm(
    x: Value,
    gain: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    opset: int,
) -> Value:
    # Until opset 21 the gain and bias were per group, not per channel.
    grouped = x if opset >= 21 else reshape(x, (shape_of(x)[0], num_groups, -1))
    return reshape(rows.group_norm(grouped, num_groups, gain, bias, epsilon), shape_of(x))


def _split_heads(x: Value, heads: int) -> Value:
    return x if rank_of(x) == 4 else swap_axes(reshape(x, (*shape_of(x)[:2], heads, -1)), 1, 2)


@rule("Attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> tuple[Value, ...]:
    q = _split_heads(query, q_num_heads)
    k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    earlier: Any = 0  # The keys that come before the first query.
    if past_key is not None and past_value is not None:
        k, v = arithmetic.concatenate([past_key, k], 2), arithmetic.concatenate([past_value, v], 2)
        earlier = shape_of(past_key)[2]
    raw = capped = rows.attention_scores(q, rows.share_heads(k, q), scale)
    if softcap > 0:
        capped = multiply(activations.tanh(divide(raw, softcap)), softcap)
    queries, keys = shape_of(raw)[-2:]
    if mask is not None and (missing := keys - shape_of(mask)[-1]) > 0:
        widths = [(0, 0)] * (rank_of(mask) - 1) + [(0, missing)]
        mask = arithmetic.pad(mask, widths, fill=False if is_discrete(mask) else -math.inf)
    keep = torch.tensor(True)
    if lengths is not None:
        valid = exact(unsqueeze(lengths, [1, 2, 3]), "the number of keys")
        keep, earlier = torch.arange(keys) < valid, valid - queries
    ahead = rows.key_offsets(raw) - earlier
    if is_causal or right_window_size >= 0:
        keep = keep & (ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        keep = keep & (ahead >= -left_window_size)
    scores = rows.mask_scores(rows.mask_scores(capped, mask), keep)
    weights = rows.softmax(scores, -1, empty_rows_are_zero=True)
    y = matmul(weights, rows.share_heads(v, q))
    if rank_of(query) == 3:
        y = reshape(swap_axes(y, 1, 2), (*shape_of(query)[:2], -1))
    return y, k, v, (raw, capped, scores, weights)[qk_matmul_output_mode]
