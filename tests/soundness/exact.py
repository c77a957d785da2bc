"""Every operator once more, on NumPy arrays of 256-bit numbers and with no code of its own.

An inexact weight is read at one end of its error, so that a bound must pay for that error.
"""

import itertools
from fractions import Fraction

import mpmath
import numpy as np

from tightmax import ops

MP = mpmath.MPContext()
MP.prec = 256


def _each(function):
    spread = np.frompyfunc(function, 1, 1)
    return lambda values: np.asarray(spread(values), dtype=object)


def exact(values):
    """The same numbers as a tensor or an array of floats holds."""
    with np.errstate(invalid="ignore"):
        return _each(MP.mpf)(np.asarray(values, dtype=np.float64).astype(object))


def as_fraction(number):
    mantissa, exponent = MP.frexp(number)
    return Fraction(int(MP.ldexp(mantissa, MP.prec)), 2**MP.prec) * Fraction(2) ** exponent


def dot(weights, values):
    """Of floats and exact numbers, over all entries. A zero weight removes its entry."""
    pairs = zip(np.asarray(weights).ravel().tolist(), values.flat, strict=True)
    return MP.fdot([pair for pair in pairs if pair[0]])


def escapes(box, values):
    """Whether a value lies outside its range. An end that is NaN says nothing."""
    ends = (np.broadcast_to(end, values.shape).ravel().tolist() for end in (box.lower, box.upper))
    return any(x < low or x > high for low, high, x in zip(*ends, values.flat, strict=True))


# Past these limits the functions differ from a constant by less than any float.
def _decay(x):
    return MP.exp(max(x, -3000))


def _erfc(x):
    return MP.erfc(min(max(x, -50), 50)) if abs(x) > 8 else 1 - MP.erf(x)


def _sigmoid(x):
    return 1 / (1 + _decay(-x)) if x > 0 else _decay(x) / (1 + _decay(x))


def _gelu_tanh(x):
    return x * _sigmoid(2 * MP.sqrt(2 / MP.pi) * (x + MP.mpf("0.044715") * x**3))


CURVES = {
    ops.Relu: lambda x: max(x, MP.zero),
    ops.Sigmoid: _sigmoid,
    ops.Tanh: lambda x: MP.tanh(min(max(x, -3000), 3000)),
    ops.Erf: lambda x: MP.erf(min(max(x, -50), 50)),
    ops.Gelu: lambda x: x * _erfc(-x / MP.sqrt(2)) / 2,
    ops.GeluTanh: _gelu_tanh,
    ops.Silu: lambda x: x * _sigmoid(x),
    ops.Softplus: lambda x: max(x, 0) + MP.log1p(_decay(-abs(x))),
    ops.Exp: _decay,
    ops.Log: MP.log,
    ops.Sqrt: MP.sqrt,
    ops.Reciprocal: lambda x: 1 / x,
    ops.Square: lambda x: x * x,
}


def _weight(constant):
    value = exact(constant.value)
    if constant.error is None:
        return value
    signs = np.resize([1, -1, -1, 1, 1], value.shape)
    return value + signs * exact(constant.error)


def _scatter(op, x):
    moved = np.moveaxis(x, op.axis, 0)
    result = np.full((op.size, *moved.shape[1:]), MP.zero, dtype=object)
    result[op.index.numpy()] = moved
    return np.moveaxis(result, 0, op.axis)


def _convolve(op, x):
    kernel = _weight(op.weight)
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in op.padding)], constant_values=MP.zero)
    spans = [d * (width - 1) + 1 for d, width in zip(op.dilation, kernel.shape[2:], strict=True)]
    axes = zip(padded.shape[2:], spans, op.stride, strict=True)
    starts = [range(0, size - span + 1, stride) for size, span, stride in axes]
    result = np.empty((len(x), len(kernel), *map(len, starts)), dtype=object)
    for item, channel, *place in itertools.product(*map(range, result.shape)):
        first = channel // (len(kernel) // op.groups) * kernel.shape[1]
        window = [
            slice(start[at], start[at] + span, step)
            for start, at, span, step in zip(starts, place, spans, op.dilation, strict=True)
        ]
        patch = padded[item, first : first + kernel.shape[1], *window]
        result[item, channel, *place] = MP.fdot(patch.flat, kernel[channel].flat)
    return result


def _softmax(op, x):
    keep = np.broadcast_to(True if op.keep is None else op.keep.numpy(), x.shape)
    top = np.where(keep, x, x.min()).max(-1, keepdims=True)
    terms = _each(_decay)(np.where(keep, x - top, 0)) * keep
    return terms / np.where(keep.any(-1, keepdims=True), terms.sum(-1, keepdims=True), 1)


def _log_softmax(op, x):
    x = x - x.max(-1, keepdims=True)
    others = np.sort(x, -1)[..., :-1]
    return x - _each(MP.log1p)(_each(_decay)(others).sum(-1, keepdims=True))


def _mean(x):
    return x.sum(-1, keepdims=True) / x.shape[-1]


RULES = {
    ops.Reshape: lambda op, x: x.reshape(op.shape),
    ops.Permute: lambda op, x: x.transpose(op.order),
    ops.Gather: lambda op, x: x.take(op.index.numpy(), op.axis),
    ops.Scatter: _scatter,
    ops.Sum: lambda op, x: x.sum(op.axis, keepdims=True),
    ops.Add: lambda op, x, y: x + y,
    ops.Shift: lambda op, x: x + _weight(op.offset),
    ops.Scale: lambda op, x: x * _weight(op.factor),
    ops.Dense: lambda op, x: x @ _weight(op.weight),
    ops.Centre: lambda op, x: x - _mean(x),
    ops.Conv: _convolve,
    ops.Multiply: lambda op, x, y: x * y,
    ops.MatMul: lambda op, x, y: x @ y,
    ops.Softmax: _softmax,
    ops.LogSoftmax: _log_softmax,
    ops.Normalize: lambda op, x: x / _each(MP.sqrt)(_mean(x * x) + op.eps),
    **{kind: lambda op, x: _each(CURVES[type(op)])(x) for kind in CURVES},
}


def evaluate(op, *inputs):
    """On exact inputs without a batch axis."""
    return np.asarray(RULES[type(op)](op, *inputs), dtype=object)


def trace(graph, point):
    """Every value of a graph, at one input of floats."""
    values = [exact(point)]
    for node in graph.nodes:
        values.append(evaluate(node.op, *(values[source] for source in node.inputs)))
    return values
