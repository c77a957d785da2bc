"""PyTorch's operators, by their ATen names. A rule takes the operator's own arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tightmax.core.constant import Constant
from tightmax.errors import UnsupportedError
from tightmax.graph.builder import activations as act
from tightmax.graph.builder import arithmetic, constants, discrete, movement, rows, windows
from tightmax.graph.builder.arithmetic import add, mean, total, where
from tightmax.graph.builder.movement import broadcast, narrow, swap_axes
from tightmax.graph.builder.patterns import divide, multiply, subtract
from tightmax.graph.builder.products import einsum, matmul
from tightmax.graph.builder.values import Operand, Value, as_value, exact, rank_of, shape_of
from tightmax.graph.builder.windows import Window
from tightmax.readers.pytorch.steps import Operator, kind_of

# These need only the shape of their result, which the tracer has recorded.
RESHAPES = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel"),
    *("squeeze", "unsqueeze", "alias", "clone", "contiguous", "detach", "lift_fresh_copy"),
}
BROADCASTS = {"expand", "expand_as", "broadcast_to"}
CASTS = {"to", "_to_copy", "type_as"}
SPLITS = {"split", "split_with_sizes", "chunk"}
# These run as they are, on the positions of a tensor's entries.
MOVES = {
    *("diagonal", "flip", "gather", "index", "index_select", "pixel_shuffle", "pixel_unshuffle"),
    *("repeat", "repeat_interleave", "roll", "tile", "unfold", "take_along_dim", "take"),
    "_unsafe_index",
}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
# These give Python a fact about a tensor that does not depend on its values.
QUERIES = {"is_same_size", "is_pinned", "is_floating_point", "is_complex", "size", "numel", "dim"}
QUERIES |= {"result_type"}


def has_rule(function: Operator) -> bool:
    kind = kind_of(function)
    return kind in RULES or any(
        kind in group for group in (RESHAPES, BROADCASTS, CASTS, SPLITS, MOVES)
    )


def unread_argument(kind: str) -> int | None:
    """The position of a tensor that gives an operator only its shape or its type."""
    if kind.endswith("_like") or kind.startswith("new_") or kind in ("copy", "fill", "zero"):
        return 0
    return 1 if kind in ("view_as", "reshape_as", "expand_as", "type_as", "to") else None


def _axes(x: Value, dim: int | Sequence[int] | None) -> Sequence[int]:
    if not rank_of(x):
        return []
    return [dim] if isinstance(dim, int) else dim or range(rank_of(x))


def _reduction(reduce: Callable[[Value, Sequence[int], bool], Value]) -> Callable[..., Value]:
    return lambda x, dim=None, keepdim=False, dtype=None: reduce(x, _axes(x, dim), keepdim)


def _extreme(reduce: Callable[..., Value], pair: Callable[..., Value]) -> Callable[..., Any]:
    """`max` and `min`. Along an axis they also return positions, which are not supported."""

    def lower(x: Value, other: Any = None, keepdim: bool = False) -> Any:
        if isinstance(other, int):
            return [reduce(x, [other], keepdim)]
        return reduce(x, range(rank_of(x)), False) if other is None else pair(x, other)

    return lower


def _variance(
    x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = _axes(x, dim)
    count = math.prod(shape_of(x)[axis] for axis in axes)
    freedom = subtract(count, int(unbiased) if correction is None else correction)
    return multiply(mean(act.power(rows.centre(x, axes), 2), axes, keepdim), divide(count, freedom))


def _norm(
    x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if order == math.inf:
        return act.largest(act.absolute(x), _axes(x, dim), keepdim)
    if order not in (1, 2):
        raise UnsupportedError(f"norms of order 1, 2 and inf are supported, not {order}")
    summed = total(act.absolute(x) if order == 1 else multiply(x, x), _axes(x, dim), keepdim)
    return summed if order == 1 else act.sqrt(summed)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return discrete.refuse(a, b) if rounding_mode else divide(a, b)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    """PyTorch returns `x` past the threshold, where softplus is within `exp(−threshold)` of it."""
    if threshold < 10:
        raise UnsupportedError(f"with the threshold {threshold} it jumps; the default is 20")
    gap = torch.tensor(2 * math.exp(-threshold) / abs(beta), dtype=torch.float64)
    return add(divide(act.softplus(multiply(x, beta)), beta), Constant(0 * gap, gap))


def _dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise UnsupportedError("it drops values at random even in evaluation mode")
    return x


def _randomised_relu(
    x: Value, lower: float = 1 / 8, upper: float = 1 / 3, train: bool = False
) -> Value:
    return act.leaky_relu(_dropout(x, 1, train), (lower + upper) / 2)


def _plus_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = multiply(matmul(a, b), alpha)
    return add(product, multiply(bias, beta)) if beta else product


def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = rows.share_heads(key, query), rows.share_heads(value, query)
    scores = rows.mask_scores(rows.attention_scores(query, key, scale), attn_mask)
    if is_causal:
        scores = rows.mask_scores(scores, rows.key_offsets(scores) <= 0)
    weights = rows.softmax(scores, -1, empty_rows_are_zero=True)
    return matmul(_dropout(weights, dropout_p, True), value)


def _layer_norm(
    x: Value, shape: list, gain: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return rows.affine(rows.normalize(x, -len(shape), eps, centred=True), gain, bias)


def _rms_norm(x: Value, shape: list, gain: Any, eps: float) -> Value:
    return rows.affine(rows.normalize(x, -len(shape), eps, centred=False), gain, None)


def _group_norm(
    x: Value, groups: int, gain: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return rows.group_norm(x, groups, gain, bias, eps)


def _batch_norm(x: Value, *arguments: Any) -> Value:
    gain, bias, average, variance, from_batch, _, eps = arguments[:7]
    if from_batch:
        raise UnsupportedError("it has no stored statistics, so each output depends on the batch")
    return rows.batch_norm(x, gain, bias, average, variance, eps)


def _instance_norm(x: Value, *arguments: Any) -> Value:
    gain, bias, _, _, from_input, _, eps = arguments[:7]
    if from_input:
        return rows.group_norm(x, shape_of(x)[1], gain, bias, eps)
    return _batch_norm(x, *arguments)


def _windows(
    rank: int, width: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[Window]:
    def each(setting: Any) -> list[int]:
        return ([setting] if isinstance(setting, int) else list(setting)) * rank

    settings = zip(each(width)[:rank], each(stride or width), each(dilation), strict=False)
    plain = [Window(*row, ceil=ceil) for row in settings]
    if padding == "same":
        return [replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in plain]
    pads = each(0 if padding == "valid" else padding)
    return [replace(w, before=pad, after=pad) for w, pad in zip(plain, pads, strict=False)]


def _batched(function: Callable[[Value], Value], x: Value, rank: int) -> Value:
    """PyTorch's convolutions and pools also take an input without a batch axis."""
    if rank_of(x) == rank + 2:
        return function(x)
    return movement.squeeze(function(movement.unsqueeze(x, [0])), [0])


def _conv(
    x: Value,
    kernel: Value,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    rank = rank_of(kernel) - 2
    sliding = _windows(rank, shape_of(kernel)[2:], stride, padding, dilation, False)
    return _batched(lambda x: windows.convolve(x, kernel, bias, sliding, groups), x, rank)


def _conv_transpose(
    x: Value,
    kernel: Value,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    extra: Any = (0,),
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    rank = rank_of(kernel) - 2
    plain = _windows(rank, shape_of(kernel)[2:], stride, padding, dilation, False)
    cropping = [
        replace(w, after=w.after - more) for w, more in zip(plain, extra * rank, strict=False)
    ]
    return _batched(
        lambda x: windows.convolve_transposed(x, kernel, bias, cropping, groups), x, rank
    )


def _max_pool(
    rank: int,
    x: Value,
    width: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Value:
    sliding = _windows(rank, width, stride, padding, dilation, ceil)
    return _batched(lambda x: windows.max_pool(x, sliding), x, rank)


def _average_pool(
    rank: int,
    x: Value,
    width: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    padded: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor is not None:
        raise UnsupportedError("divisor_override is not supported")
    sliding = _windows(rank, width, stride, padding, 1, ceil)
    return _batched(lambda x: windows.average_pool(x, sliding, padded), x, rank)


def _pad(x: Value, pads: list[int], mode: str = "constant", value: float | None = None) -> Value:
    widths = list(zip(pads[::2], pads[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (rank_of(x) - len(widths)) + widths
    if mode == "constant":
        return arithmetic.pad(x, widths, mode, value or 0)
    sides = zip(shape_of(x), widths, strict=True)
    if mode == "circular" and any(max(ends) > size + min(*ends, 0) for size, ends in sides):
        raise UnsupportedError("it wraps entries that it crops, which torch leaves uninitialised")
    sources = torch.nn.functional.pad(movement.positions(shape_of(x)).double(), pads, mode)
    return movement.take(x, sources.long())


def _slice(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return narrow(x, dim, slice(start, end, step))


def _select(x: Value, dim: int, index: int) -> Value:
    return movement.gather(x, dim, torch.tensor(index))


def _written(read: Callable[..., Value]) -> Callable[..., Value]:
    """The operator that overwrites what `read` would return."""

    def lower(x: Value, updates: Value, *place: Any) -> Value:
        index = exact(read(movement.positions(shape_of(x)), *place), "the index")
        return arithmetic.overwrite(x, index, updates)

    return lower


def _index_put(x: Value, indices: list, updates: Value, accumulate: bool = False) -> Value:
    if accumulate:
        raise UnsupportedError("accumulate=True is not supported")
    return _written(torch.ops.aten.index)(x, updates, indices)


def _put(x: Value, index: Value, updates: Value, accumulate: bool = False) -> Value:
    if accumulate:
        raise UnsupportedError("accumulate=True is not supported")
    return _written(torch.take)(x, movement.reshape(updates, shape_of(index)), index)


def _stack(pieces: list[Value], dim: int = 0) -> Value:
    return arithmetic.concatenate([movement.unsqueeze(x, [dim]) for x in pieces], dim)


def _glu(x: Value, dim: int = -1) -> Value:
    value, gate = movement.split(x, dim, [shape_of(x)[dim] // 2] * 2)
    return multiply(value, act.sigmoid(gate))


def _triangle(part: Callable[..., torch.Tensor], x: Value, diagonal: int = 0) -> Value:
    return where(part(torch.ones(shape_of(x)[-2:], dtype=torch.bool), diagonal), x, 0.0)


def _reversed(x: Value) -> Value:
    return movement.permute(x, range(rank_of(x))[::-1])


RULES: dict[str, Callable[..., Any]] = {
    # Arithmetic
    "abs": act.absolute,
    "add": lambda a, b, alpha=1: add(a, multiply(b, alpha)),
    "cos": functools.partial(constants.wave, torch.cos),
    "cumsum": lambda x, dim, dtype=None: arithmetic.cumulative_sum(x, dim),
    "div": _divide,
    "erf": act.erf,
    "exp": act.exp,
    "expm1": lambda x: add(act.exp(x), -1),
    "log": act.log,
    "log1p": lambda x: act.log(add(x, 1)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "mul": multiply,
    "neg": arithmetic.negate,
    "pow": act.power,
    "reciprocal": arithmetic.reciprocal,
    "rsqrt": lambda x: act.power(x, -0.5),
    "rsub": lambda a, b, alpha=1: subtract(b, multiply(a, alpha)),
    "sin": functools.partial(constants.wave, torch.sin),
    "sqrt": act.sqrt,
    "square": lambda x: multiply(x, x),
    "sub": lambda a, b, alpha=1: subtract(a, multiply(b, alpha)),
    "true_divide": divide,
    "where": where,
    "isnan": discrete.is_nan,
    # Activations
    "celu": lambda x, alpha=1: act.elu(x, alpha, arithmetic.reciprocal(alpha)),
    "clamp": act.clip,
    "clamp_max": act.minimum,
    "clamp_min": act.maximum,
    "clip": act.clip,
    "elu": lambda x, alpha=1, scale=1, inner=1: multiply(act.elu(x, alpha, inner), scale),
    "gelu": act.gelu,
    "glu": _glu,
    "hardsigmoid": act.hard_sigmoid,
    "hardswish": act.hard_swish,
    "hardtanh": lambda x, lower=-1, upper=1: act.clip(x, lower, upper),
    "leaky_relu": lambda x, slope=0.01: act.leaky_relu(x, slope),
    "log_sigmoid": lambda x: arithmetic.negate(act.softplus(arithmetic.negate(x))),
    "maximum": act.maximum,
    "minimum": act.minimum,
    "mish": act.mish,
    "prelu": lambda x, slope: act.leaky_relu(
        x, movement.reshape(slope, [-1, *[1] * (rank_of(x) - 2)][: rank_of(x)])
    ),
    "relu": act.relu,
    "relu6": lambda x: act.clip(x, 0, 6),
    "rrelu": _randomised_relu,
    "sigmoid": act.sigmoid,
    "silu": act.silu,
    "softplus": _softplus,
    "tanh": act.tanh,
    # Reductions
    "amax": _reduction(act.largest),
    "amin": _reduction(act.smallest),
    "linalg_vector_norm": _norm,
    "logsumexp": _reduction(rows.log_sum_exp),
    "max": _extreme(act.largest, act.maximum),
    "mean": _reduction(mean),
    "min": _extreme(act.smallest, act.minimum),
    "prod": _reduction(act.product),
    "std": lambda *args, **kwargs: act.sqrt(_variance(*args, **kwargs)),
    "sum": _reduction(total),
    "var": _variance,
    # Layers
    "addmm": _plus_product,
    "baddbmm": _plus_product,
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, *rest: [
        _batch_norm(x, *rest[:4], False, *rest[4:])
    ],
    "einsum": lambda equation, operands, path=None: einsum(equation, operands),
    "embedding": lambda table, ids, *_: movement.gather(table, 0, exact(ids, "the index")),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "linear": lambda x, w, bias=None: rows.affine(matmul(x, _reversed(w)), None, bias),
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    # Movement
    "cat": lambda pieces, dim=0: arithmetic.concatenate(pieces, dim),
    "concat": lambda pieces, dim=0: arithmetic.concatenate(pieces, dim),
    "constant_pad_nd": lambda x, pads, value=0: _pad(x, pads, "constant", value),
    "copy": lambda x, source, non_blocking=False: broadcast(source, shape_of(x)),
    "fill": lambda x, value: broadcast(as_value(value), shape_of(x)),
    "index_put": _index_put,
    "mT": swap_axes,
    "narrow": lambda x, dim, start, length: _slice(_slice(x, dim, start), dim, 0, length),
    "numpy_T": _reversed,
    "pad": _pad,
    "permute": movement.permute,
    "put": _put,
    "select": _select,
    "select_scatter": _written(_select),
    "slice": _slice,
    "slice_scatter": _written(_slice),
    "stack": _stack,
    "swapaxes": swap_axes,
    "t": _reversed,
    "transpose": swap_axes,
    "tril": functools.partial(_triangle, torch.tril),
    "triu": functools.partial(_triangle, torch.triu),
    "unbind": lambda x, dim=0: [_select(x, dim, i) for i in range(shape_of(x)[dim])],
}
for _name in ("matmul", "mm", "bmm", "mv", "dot"):
    RULES[_name] = matmul
for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    RULES[_name] = _dropout
for _name in ("softmax", "_softmax"):
    RULES[_name] = lambda x, dim, dtype=None: rows.softmax(x, dim)
RULES["_safe_softmax"] = lambda x, dim, dtype=None: rows.softmax(x, dim, empty_rows_are_zero=True)
for _name in ("log_softmax", "_log_softmax"):
    RULES[_name] = lambda x, dim, dtype=None: rows.log_softmax(x, dim)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    RULES[_name] = functools.partial(discrete.compare, getattr(torch, _name))
for _name in ("ceil", "floor", "round", "sign", "trunc"):
    RULES[_name] = discrete.refuse
for _rank in (1, 2, 3):
    RULES[f"conv{_rank}d"] = _conv
    RULES[f"conv_transpose{_rank}d"] = _conv_transpose
    RULES[f"max_pool{_rank}d"] = functools.partial(_max_pool, _rank)
    RULES[f"avg_pool{_rank}d"] = functools.partial(_average_pool, _rank)
    RULES[f"adaptive_avg_pool{_rank}d"] = windows.adaptive_average_pool
