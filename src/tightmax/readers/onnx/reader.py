"""A first ONNX reader, for feed-forward networks and exported transformers."""

import gzip
from pathlib import Path

import numpy as np
import onnx
import torch

from tightmax import ops
from tightmax.core.graph import Network
from tightmax.readers.builder import arithmetic as a
from tightmax.readers.builder import movement as m
from tightmax.readers.builder.constants import apply, weight
from tightmax.readers.builder.graphs import finish
from tightmax.readers.builder.products import einsum, matmul
from tightmax.readers.builder.values import Variable, label, rank_of, shape_of


def _unary(op, x):
    return apply(op, shape_of(x), x)


def _lower(kind, x, at):
    axes = lambda: at["axes"] if "axes" in at else x[1].tolist()
    match kind:
        case "Constant":
            return torch.tensor(onnx.numpy_helper.to_array(at["value"]))
        case "ConstantOfShape":
            return torch.tensor(onnx.numpy_helper.to_array(at["value"]))[0].expand(x[0].tolist())
        case "Shape":
            return torch.tensor(shape_of(x[0]))
        case "Gather":
            return m.gather(x[0], at.get("axis", 0), x[1])
        case "Slice":
            return m.narrow(x[0], at["axes"][0], slice(at["starts"][0], at["ends"][0]))
        case "Concat":
            return a.concatenate(x, at["axis"])
        case "Reshape":
            return m.reshape(x[0], [s or shape_of(x[0])[i] for i, s in enumerate(x[1].tolist())])
        case "Flatten":
            return m.reshape(x[0], [1, -1])
        case "Transpose":
            return m.permute(x[0], at["perm"])
        case "Unsqueeze":
            return m.unsqueeze(x[0], axes())
        case "Squeeze":
            return m.squeeze(x[0], axes())
        case "Dropout":
            return x[0]
        case "Add":
            return a.add(*x)
        case "Sub":
            return a.subtract(*x)
        case "Mul":
            return a.multiply(*x)
        case "MatMul":
            return matmul(*x)
        case "Einsum":
            return einsum(at["equation"].decode(), x)
        case "Max":
            return torch.maximum(*x)
        case "ReduceProd":
            return x[0].prod(0, bool(at.get("keepdims", 1)))
        case "ReduceMean":
            return a.mean(x[0], axes(), at.get("keepdims", 1))
        case "Relu" | "Sigmoid":
            return _unary(getattr(ops, kind)(), x[0])
        case "Softmax":
            axis = at.get("axis", -1)
            return m.move_axis(_unary(ops.Softmax(None), m.move_axis(x[0], axis, -1)), -1, axis)
        case "Clip":
            low = a.add(_unary(ops.Relu(), a.subtract(x[0], x[1])), x[1])
            return (
                a.subtract(x[2], _unary(ops.Relu(), a.subtract(x[2], low))) if len(x) > 2 else low
            )
        case "Gemm":
            y = matmul(
                *(m.swap_axes(v) if at.get(t) else v for v, t in zip(x, ["transA", "transB"]))
            )
            y = a.multiply(y, at.get("alpha", 1))
            return a.add(y, a.multiply(x[2], at.get("beta", 1))) if len(x) > 2 else y
        case "BatchNormalization":
            gain, bias, mean, variance = (v.reshape(-1, *[1] * (rank_of(x[0]) - 2)) for v in x[1:])
            factor = a.multiply(
                gain, a.reciprocal(_unary(ops.Sqrt(), a.add(variance, at.get("epsilon", 1e-5))))
            )
            return a.add(a.multiply(x[0], factor), a.subtract(bias, a.multiply(mean, factor)))
        case "Conv":
            op = ops.Conv(
                weight(x[1]),
                shape_of(x[0]),
                tuple(at.get("strides", (1, 1))),
                tuple(at.get("pads", (0, 0))[:2]),
                tuple(at.get("dilations", (1, 1))),
            )
            y = apply(op, tuple(op.evaluate(torch.zeros(1, *op.source).double()).shape[1:]), x[0])
            return a.add(y, x[2].reshape(-1, 1, 1))
    raise NotImplementedError(kind)


def load(path):
    import onnxruntime

    data = Path(path).read_bytes()
    data = gzip.decompress(data) if str(path).endswith(".gz") else data
    graph = onnx.load_from_string(data).graph
    values = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in graph.initializer}
    (info,) = (i for i in graph.input if i.name not in values)
    shape = tuple(d.dim_value or 1 for d in info.type.tensor_type.shape.dim)
    source = values[info.name] = Variable(None, (), shape, info.name)
    for node in graph.node:
        at = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        values[node.output[0]] = y = _lower(node.op_type, [values[i] for i in node.input if i], at)
        label(y, node.name or node.output[0])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options)
    original = lambda x: session.run(None, {info.name: x})[0]
    return Network(
        finish(source, values[graph.output[0].name]), original, np.dtype("float32"), Path(path).name
    )
