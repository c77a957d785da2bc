"""A graph written out as a PyTorch module or an ONNX file, for the readers to read back.

Both use plain calls, as a user's model would, and state exactly the same real function.
"""

import dataclasses
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant


def _settings(op):
    return {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}


def as_stored(graph, dtype):
    """With each weight rounded to this type, and then exact."""

    def stored(setting):
        if isinstance(setting, Constant):
            return Constant(setting.value.to(dtype).double())
        return torch.tensor(setting, dtype=dtype).item() if isinstance(setting, float) else setting

    def rounded(op):
        return replace(op, **{name: stored(setting) for name, setting in _settings(op).items()})

    return replace(graph, nodes=tuple(replace(node, op=rounded(node.op)) for node in graph.nodes))


def runs_in(graph, dtype, points):
    """Whether no value overflows this type at these points."""
    return all(values.to(dtype).isfinite().all() for values in graph.trace(points))


def read_back(graph, reader, example):
    """The model has the type of `example`."""
    if reader == "PyTorch":
        return tm.load(Module(graph, example.dtype), example)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(_OnnxWriter(example.numpy().dtype).model(graph), Path(folder) / "trial.onnx")
        return tm.load(Path(folder) / "trial.onnx", example.numpy())


def _hidden(keep):
    """A row without keys hides none, and is multiplied by 0 instead."""
    return ~keep & keep.any(-1, keepdim=True)


def _scatter_order(op):
    """Where each entry comes from, in the input with one zero after it."""
    count = len(op.index)
    return torch.full((op.size,), count).index_copy(0, op.index, torch.arange(count))


def _torch_softmax(op, x, gate=None):
    if op.keep is None:
        return x.softmax(-1)
    weights = x.masked_fill(_hidden(op.keep), -torch.inf).softmax(-1)
    return weights if gate is None else weights * gate


def _torch_scatter(op, x):
    padded = torch.cat([x, 0 * x.narrow(op.axis, 0, 1)], op.axis)
    return padded.index_select(op.axis, _scatter_order(op))


# Each takes the operator, its inputs, and then its weight if it has one.
TORCH_CALLS = {
    ops.Reshape: lambda op, x: x.reshape(op.shape),
    ops.Permute: lambda op, x: x.permute(op.order),
    ops.Gather: lambda op, x: x.index_select(op.axis, op.index),
    ops.Scatter: _torch_scatter,
    ops.Sum: lambda op, x: x.sum(op.axis, keepdim=True),
    ops.Add: lambda op, x, y: x + y,
    ops.Shift: lambda op, x, offset: x + offset,
    ops.Scale: lambda op, x, factor: factor * x,
    ops.Dense: lambda op, x, weight: x @ weight,
    ops.Centre: lambda op, x: x - x.mean(-1, keepdim=True),
    ops.Conv: lambda op, x, kernel: functional.conv1d(
        x, kernel, None, op.stride, op.padding, op.dilation, op.groups
    ),
    ops.Relu: lambda op, x: x.relu(),
    ops.Sigmoid: lambda op, x: x.sigmoid(),
    ops.Tanh: lambda op, x: x.tanh(),
    ops.Erf: lambda op, x: x.erf(),
    ops.Gelu: lambda op, x: functional.gelu(x),
    ops.GeluTanh: lambda op, x: functional.gelu(x, approximate="tanh"),
    ops.Silu: lambda op, x: functional.silu(x),
    ops.Softplus: lambda op, x: functional.softplus(x),
    ops.Exp: lambda op, x: x.exp(),
    ops.Log: lambda op, x: x.log(),
    ops.Sqrt: lambda op, x: x.sqrt(),
    ops.Reciprocal: lambda op, x: 1 / x,
    ops.Square: lambda op, x: x**2,
    ops.Multiply: lambda op, x, y: x * y,
    ops.MatMul: lambda op, x, y: x @ y,
    ops.Softmax: _torch_softmax,
    ops.LogSoftmax: lambda op, x: x.log_softmax(-1),
    ops.Normalize: lambda op, x: functional.rms_norm(x, x.shape[-1:], eps=op.eps),
}


def _weights(op):
    if isinstance(op, ops.Softmax) and op.keep is not None and not op.keep.any(-1).all():
        return [op.keep.double()]
    return [setting.value for setting in _settings(op).values() if isinstance(setting, Constant)]


class Module(torch.nn.Module):
    def __init__(self, graph, dtype):
        super().__init__()
        self.steps = [(node.op, node.inputs) for node in graph.nodes]
        self.weights = torch.nn.ModuleList(
            torch.nn.ParameterList(weight.to(dtype, copy=True) for weight in _weights(node.op))
            for node in graph.nodes
        )

    def forward(self, x):
        values = [x]
        for (op, sources), weights in zip(self.steps, self.weights, strict=True):
            values.append(TORCH_CALLS[type(op)](op, *(values[v] for v in sources), *weights))
        return values[-1]


# The operators whose names in ONNX differ from ours, though they take the same operands.
ONNX_NAMES = {ops.Shift: "Add", ops.Scale: "Mul", ops.Dense: "MatMul", ops.Multiply: "Mul"}


class _OnnxWriter:
    def __init__(self, dtype):
        self.dtype, self.nodes, self.stored = dtype, [], []
        self.names = (f"v{number}" for number in itertools.count())

    def model(self, graph):
        values, kind = ["x"], helper.np_dtype_to_tensor_dtype(self.dtype)
        for node in graph.nodes:
            values.append(self._write(node.op, *(values[v] for v in node.inputs)))
        ends = ("x", graph.input_shape), (values[-1], graph.output_shape)
        inputs, outputs = ([helper.make_tensor_value_info(n, kind, shape)] for n, shape in ends)
        written = helper.make_graph(self.nodes, "trial", inputs, outputs, self.stored)
        return helper.make_model(
            written, opset_imports=[helper.make_opsetid("", 20)], ir_version=10
        )

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.stored.append(numpy_helper.from_array(array, next(self.names)))
        return self.stored[-1].name

    def _call(self, kind, *operands, **attributes):
        inputs, output = list(map(self._name, operands)), next(self.names)
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _write(self, op, x, *others):
        call = self._call
        match op:
            case ops.Reshape():
                return call("Reshape", x, np.array(op.shape, np.int64))
            case ops.Permute():
                return call("Transpose", x, perm=op.order)
            case ops.Gather():
                return call("Gather", x, op.index, axis=op.axis)
            case ops.Scatter():
                padded = call("Pad", x, [0, 1], "", [op.axis])
                return call("Gather", padded, _scatter_order(op), axis=op.axis)
            case ops.Sum():
                return call("ReduceSum", x, [op.axis])
            case ops.Centre():
                return call("Sub", x, call("ReduceMean", x, [-1]))
            case ops.Conv():
                steps = {"strides": op.stride, "dilations": op.dilation, "pads": 2 * op.padding}
                return call("Conv", x, op.weight.value, group=op.groups, **steps)
            case ops.GeluTanh():
                return call("Gelu", x, approximate="tanh")
            case ops.Silu():
                return call("Mul", x, call("Sigmoid", x))
            case ops.Square():
                return call("Pow", x, 2.0)
            case ops.Softmax(keep=torch.Tensor() as keep):
                weights = call("Softmax", call("Where", _hidden(keep), -np.inf, x))
                return call("Mul", weights, *_weights(op)) if _weights(op) else weights
            case ops.Normalize():
                energy = call("ReduceMean", call("Mul", x, x), [-1])
                return call("Div", x, call("Sqrt", call("Add", energy, op.eps)))
        return call(ONNX_NAMES.get(type(op), type(op).__name__), x, *others, *_weights(op))
