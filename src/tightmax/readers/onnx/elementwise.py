"""ONNX's elementwise operators and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tightmax.graph.builder import activations as act
from tightmax.graph.builder import arithmetic, constants, discrete, rows
from tightmax.graph.builder.arithmetic import add, mean, total
from tightmax.graph.builder.movement import gather
from tightmax.graph.builder.patterns import divide, multiply, subtract
from tightmax.graph.builder.values import Value, rank_of, shape_of
from tightmax.readers.onnx.registry import RULES, integers, rule, single

_EARLIER = set(RULES)


def _gated(gate: Value, value: Value, *, alpha: float = 1.0) -> Value:
    return multiply(multiply(gate, act.sigmoid(multiply(gate, alpha))), value)


RULES.update(
    Abs=act.absolute,
    Add=add,
    Celu=lambda x, *, alpha=1.0: act.elu(x, alpha, arithmetic.reciprocal(alpha)),
    Cos=functools.partial(constants.wave, torch.cos),
    Div=divide,
    Elu=lambda x, *, alpha=1.0: act.elu(x, alpha),
    Erf=act.erf,
    Exp=act.exp,
    Expm1=lambda x: add(act.exp(x), -1),
    GeGLU=lambda a, b, *, approximate="none": multiply(act.gelu(a, approximate=approximate), b),
    Gelu=act.gelu,
    HardSwish=act.hard_swish,
    IsNaN=discrete.is_nan,
    Log=act.log,
    Log1p=lambda x: act.log(add(x, 1)),
    Max=lambda *xs: functools.reduce(act.maximum, xs),
    Mean=lambda *xs: divide(functools.reduce(add, xs), len(xs)),
    Min=lambda *xs: functools.reduce(act.minimum, xs),
    Mish=act.mish,
    Mul=multiply,
    Neg=arithmetic.negate,
    Pow=act.power,
    PRelu=act.leaky_relu,
    Reciprocal=arithmetic.reciprocal,
    Relu=act.relu,
    Sigmoid=act.sigmoid,
    Sin=functools.partial(constants.wave, torch.sin),
    Softplus=act.softplus,
    Softsign=lambda x: divide(x, add(act.absolute(x), 1)),
    Sqrt=act.sqrt,
    Sub=subtract,
    Sum=lambda *xs: functools.reduce(add, xs),
    SwiGLU=_gated,
    Swish=lambda x, *, alpha=1.0: _gated(x, torch.tensor(1), alpha=alpha),
    Tanh=act.tanh,
    Where=arithmetic.where,
)
for _name, _relation in {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}.items():
    RULES[_name] = functools.partial(discrete.compare, _relation)
for _name in ("And", "Ceil", "Floor", "Mod", "Not", "Or", "Round", "Sign", "Xor"):
    RULES[_name] = discrete.refuse


@rule("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return discrete.compare(torch.eq, x, -math.inf) & bool(detect_negative)


@rule("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The graph is a real function. The interpreter refuses a type that is not a float."""
    return x


@rule("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x


@rule("Clip")
def _clip(x: Value, lower: Any = None, upper: Any = None, **limits: float) -> Value:
    return act.clip(x, limits.get("min", lower), limits.get("max", upper))


@rule("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = single(0.01)) -> Value:
    return act.leaky_relu(x, alpha)


@rule("Selu")
def _selu(
    x: Value, *, alpha: float = single(1.67326324235), gamma: float = single(1.05070098736)
) -> Value:
    return multiply(act.elu(x, alpha), gamma)


@rule("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float = single(0.2), beta: float = 0.5) -> Value:
    return act.clip(add(multiply(x, alpha), beta), 0, 1)


@rule("CumSum")
def _cumulative_sum(x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (axis,) = integers(along, "the axis")
    size = shape_of(x)[axis]
    order = torch.arange(size).flip(0) if reverse else torch.arange(size)
    x = gather(x, axis, order)
    if exclusive:
        x = arithmetic.pad(x, [(0, 0)] * (axis % rank_of(x)) + [(1, -1)])
    return gather(arithmetic.cumulative_sum(x, axis), axis, order)


def _reduction(reduce: Callable[[Value, list[int], bool], Value]) -> Callable[..., Value]:
    def lower(
        x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        every = [] if noop_with_empty_axes else list(range(rank_of(x)))
        return reduce(x, integers(axes, "the axes") or every, bool(keepdims))

    return lower


def _sum_of_squares(x: Value, axes: list[int], keep: bool) -> Value:
    return total(multiply(x, x), axes, keep)


RULES.update(
    ReduceL1=_reduction(lambda x, axes, keep: total(act.absolute(x), axes, keep)),
    ReduceL2=_reduction(lambda x, axes, keep: act.sqrt(_sum_of_squares(x, axes, keep))),
    ReduceLogSum=_reduction(lambda x, axes, keep: act.log(total(x, axes, keep))),
    ReduceLogSumExp=_reduction(rows.log_sum_exp),
    ReduceMax=_reduction(act.largest),
    ReduceMean=_reduction(mean),
    ReduceMin=_reduction(act.smallest),
    ReduceProd=_reduction(act.product),
    ReduceSum=_reduction(total),
    ReduceSumSquare=_reduction(_sum_of_squares),
    GlobalAveragePool=lambda x: mean(x, range(2, rank_of(x))),
    GlobalMaxPool=lambda x: act.largest(x, range(2, rank_of(x))),
)

# No result of these is larger than their inputs broadcast together.
ELEMENTWISE = frozenset(RULES.keys() - _EARLIER)
