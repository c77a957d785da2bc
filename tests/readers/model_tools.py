"""Small models and checks that the model readers' tests share."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from tightmax.core.interval import Interval

node = helper.make_node


def onnx_model(nodes, inputs, weights=None, opset=17, dtype=TensorProto.FLOAT, outputs=("y",)):
    """`inputs` maps each name to a shape, or to a pair of type and shape."""
    typed = {k: v if isinstance(v, tuple) else (dtype, v) for k, v in inputs.items()}
    stored = {k: np.asarray(v) for k, v in (weights or {}).items()}
    floating = helper.tensor_dtype_to_np_dtype(dtype)
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *entry) for name, entry in typed.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        [
            numpy_helper.from_array(x.astype(floating) if x.dtype.kind == "f" else x, name)
            for name, x in stored.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def evaluate(net, x):
    return net.graph.evaluate(torch.as_tensor(x).double()[None])[0]


def interval(net, lower, upper):
    """The output's range by each operator's own interval rule."""
    ends = (
        torch.as_tensor(end, dtype=torch.float64).expand(net.input_shape) for end in (lower, upper)
    )
    boxes = [Interval(*ends)]
    for step in net.graph.nodes:
        boxes.append(step.op.interval(*(boxes[index] for index in step.inputs)))
    return boxes[-1]


def kinds(net):
    return [type(step.op).__name__ for step in net.graph.nodes]


def assert_matches_original(net, tolerance=2e-5):
    x = np.random.default_rng(1).normal(size=net.input_shape).astype(net.dtype)
    np.testing.assert_allclose(evaluate(net, x).detach(), net.original(x), tolerance, tolerance)


class Function(torch.nn.Module):
    """`function(x, ...)`, which may also take the given layers by name."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(*inputs, **self.layers)
