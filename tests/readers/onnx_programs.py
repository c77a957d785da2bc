"""Random ONNX graphs, with constants of mixed types and masks. onnxruntime runs each of them."""

import random

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

# No arithmetic is in float16, where onnxruntime skips some of the roundings that the file states.
TYPES = ("float32", "float64", "bool", "uint8", "int8", "int32", "int64", "uint32")
SHAPE = (2, 3, 4)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Program(random.Random):
    """`pool` has the name and shape of each perturbed tensor, and the output joins them all."""

    def __init__(self, seed, length=6):
        super().__init__(seed)
        self.numbers, self.opset = np.random.default_rng(seed), self.choice([18, 19, 21])
        self.nodes, self.weights, self.pool = [], [], [("x", SHAPE)]
        self.example = self.numbers.normal(size=SHAPE).astype(np.float32)
        while len(self.pool) <= length:
            nodes, weights = len(self.nodes), len(self.weights)
            name = self.choice(LINES)(self, *self.choice(self.pool[-3:]))
            if (shape := self._shape_if_it_runs(name)) is None:
                del self.nodes[nodes:], self.weights[weights:]
            else:
                self.pool.append((name, shape))
        flat = [self.op("Reshape", name, self.ints(-1)) for name, _ in self.pool]
        self.model = self._model(self.op("Concat", *flat, axis=0))

    def _model(self, output):
        x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in (("x", SHAPE), (output, None)))
        graph = helper.make_graph(self.nodes, "random", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _shape_if_it_runs(self, name):
        try:
            y = run(self._model(name), [self.example])[0]
        except Exception:
            return None
        return y.shape if y.ndim and 0 < y.size < 400 and (np.abs(y) < 1e6).all() else None

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def stored(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, *numbers):
        return self.stored(np.array(numbers, np.int64))

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def constant(self, shape, dtype="float32", depth=2):
        """Of this type, by way of others."""
        if depth and self.random() < 0.8:
            inner = self.choice([dtype, *TYPES])
            a, b = (self.constant(shape, inner, depth - 1) for _ in "ab")
            lines = LOGIC if inner == "bool" else ARITHMETIC
            return self.op("Cast", self.choice(lines)(self, a, b, shape), to=code(dtype))
        if np.dtype(dtype).kind == "f":
            edges = self.numbers.choice([0.1, 0.3, 0.7, 1, 1 / 3, 2.5], shape)
            values = np.where(self.numbers.random(shape) < 0.5, edges, self.numbers.random(shape))
        else:
            values = self.numbers.integers(self.choice([2, 3, 256]), size=shape)
        return self.stored(values.astype(dtype))

    def mask(self, shape):
        return self.constant(shape, "bool")

    def real(self, *shape):
        return self.stored(self.numbers.normal(size=shape).astype(np.float32))

    def scalar(self, value):
        return self.stored(np.float32(value))

    def other(self, shape):
        same = [name for name, own in self.pool if own == shape]
        return self.choice(same) if self.random() < 0.3 else self.constant(shape)


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # which fails where onnxruntime infers a wrong shape
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, {"x": x})[0] for x in inputs]


MOVES = (
    lambda p, a, b, shape: p.op("Trilu", a, upper=p.randint(0, 1)),
    lambda p, a, b, shape: p.op("Where", p.mask(shape[-1:]), a, b),
    lambda p, a, b, shape: p.op("Pad", a, p.ints(1, -1), "", p.ints(-1)),
    lambda p, a, b, shape: p.op("ReduceMax", a, p.ints(-1)),
)
LOGIC = (
    *MOVES,
    lambda p, a, b, shape: p.op("Not", p.op("Trilu", a)),
    lambda p, a, b, shape: p.op(p.choice(["And", "Or", "Xor", "Equal"]), a, b),
)
ARITHMETIC = (
    *MOVES,
    *[lambda p, a, b, shape: p.op(p.choice(["Add", "Sub", "Mul", "Max", "Min"]), a, b)] * 3,
    lambda p, a, b, shape: p.op(p.choice(["Div", "Mod"]), a, b),
    lambda p, a, b, shape: p.op(p.choice(["Neg", "Abs", "Sign", "Floor", "Round", "Sqrt"]), a),
    lambda p, a, b, shape: p.op(p.choice(["Greater", "LessOrEqual", "Equal"]), a, b),
    lambda p, a, b, shape: p.op("Less", p.op("Sub", p.op("Add", a, b), b), a),
    lambda p, a, b, shape: p.op(p.choice(["ReduceSum", "ReduceMean", "ReduceL2"]), a, p.ints(-1)),
    lambda p, a, b, shape: p.op("CumSum", a, p.stored(np.int64(-1)), reverse=p.randint(0, 1)),
    lambda p, a, b, shape: p.op("Cast", a, to=code("float16")),
    lambda p, a, b, shape: p.op("CastLike", p.real(*shape), a),
)


def masked_softmax(p, x, shape):
    scores = p.op("Where", p.mask(shape), x, p.scalar(-np.inf))
    weights = p.op("Softmax", scores, axis=p.axis(shape))
    return p.op("Where", p.op("IsNaN", weights), p.scalar(p.choice([0, 0.5])), weights)


def padded(p, x, shape):
    pads, mode = p.ints(p.randint(-2, 3), p.randint(-2, 3)), p.choice(["reflect", "edge", "wrap"])
    return p.op(
        "Pad", x, pads, p.scalar(2), p.ints(p.axis(shape)), mode=p.choice([mode, "constant"])
    )


def window(p):
    settings = {"strides": [p.randint(1, 3)]}
    if p.random() < 0.5:
        return settings | {"auto_pad": p.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return settings | {"pads": [p.randint(0, 2), p.randint(0, 2)], "dilations": [p.randint(1, 2)]}


def transposed(p, x, shape):
    settings = window(p) | {"output_padding": [p.randint(0, 1)]}
    if p.random() < 0.6:
        settings["output_shape"] = [shape[-1] * settings["strides"][0] + p.randint(-2, 3)]
    return p.op("ConvTranspose", x, p.real(*shape[1:2], 2, p.randint(1, 3)), **settings)


def pooled(p, x, shape):
    settings = window(p) | {"kernel_shape": [p.randint(1, 3)], "ceil_mode": p.randint(0, 1)}
    if p.random() < 0.5:
        return p.op("MaxPool", x, **settings)
    return p.op("AveragePool", x, count_include_pad=p.randint(0, 1), **settings)


def sliced(p, x, shape):
    ends = (p.ints(p.choice([-(2**63), -9, -2, -1, 0, 1, 2, 9, 2**62])) for _ in "ab")
    return p.op("Slice", x, *ends, p.ints(p.axis(shape)), p.ints(p.choice([1, 2, -1, -2])))


def reduced(p, x, shape):
    kind = p.choice(["Sum", "Mean", "Max", "Min", "L1", "LogSumExp", "SumSquare"])
    axes = p.choice([p.ints(p.axis(shape)), p.ints(0, -1), p.ints()])
    flags = {"keepdims": p.randint(0, 1), "noop_with_empty_axes": p.randint(0, 1)}
    return p.op(f"Reduce{kind}", x, axes, **flags)


LINES = (
    *[lambda p, x, s: p.op(p.choice(["Add", "Sub", "Max", "Min"]), x, p.other(s))] * 4,
    *[lambda p, x, s: p.op("Mul", p.other(s), p.op("Tanh", x))] * 2,
    *[lambda p, x, s: p.op("Where", p.mask(s), x, p.other(s))] * 3,
    lambda p, x, s: p.op("Add", x, p.op("CastLike", p.constant(s, p.choice(TYPES)), x)),
    lambda p, x, s: p.op(p.choice(["Relu", "Elu", "HardSwish", "Softsign", "Selu", "Abs"]), x),
    lambda p, x, s: p.op("PRelu", x, p.constant(s[-1:])),
    lambda p, x, s: p.op("Clip", x, p.scalar(p.uniform(-1, 1)), p.scalar(p.uniform(-1, 1))),
    lambda p, x, s: p.op("Trilu", x, p.stored(np.int64(p.randint(-2, 2))), upper=p.randint(0, 1)),
    lambda p, x, s: p.op("Transpose", x, perm=p.sample(range(len(s)), len(s))),
    lambda p, x, s: p.op("Gather", x, p.constant((2,), "int64"), axis=p.axis(s)),
    lambda p, x, s: p.op("GatherElements", x, p.op("Cast", p.mask(s), to=7), axis=p.axis(s)),
    lambda p, x, s: p.op("CumSum", x, p.ints(p.axis(s)), exclusive=1, reverse=p.randint(0, 1)),
    lambda p, x, s: p.op("MatMul", x, p.constant((s[-1], 3))),
    lambda p, x, s: p.op("LayerNormalization", x, p.real(s[-1]), epsilon=0.1),
    lambda p, x, s: p.op("Conv", x, p.real(2, *s[1:2], p.randint(1, 3)), **window(p)),
    *[masked_softmax, padded, transposed, pooled, sliced] * 2,
    reduced,
)
