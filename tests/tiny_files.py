"""Small ONNX and VNN-LIB files, and the command line as a process."""

import subprocess
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TIGHTMAX = [sys.executable, "-m", "tightmax"]


def tightmax(*arguments, **options):
    command = [*TIGHTMAX, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def write_model(path, size, *layers, **saving):
    """A chain of layers on a [1, size] input: operator names, or matrices to multiply by."""
    nodes, weights, width = [], [], size
    for index, layer in enumerate(layers):
        source, target = f"v{index}", f"v{index + 1}"
        if isinstance(layer, str):
            nodes.append(helper.make_node(layer, [source], [target]))
        else:
            weights.append(numpy_helper.from_array(np.array(layer, np.float32), f"w{index}"))
            nodes.append(helper.make_node("MatMul", [source, f"w{index}"], [target]))
            width = len(layer[0])
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, count])]
        for name, count in (("v0", size), (f"v{len(layers)}", width))
    ]
    graph = helper.make_graph(nodes, "tiny", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def query(box, outputs, assertions):
    """VNN-LIB 1.0. `box` has each input's range, or None to leave it to `assertions`."""
    lines = [f"(declare-const X_{i} Real)" for i in range(len(box))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, ends in enumerate(box):
        if ends:
            lines.append(f"(assert (>= X_{i} {ends[0]}))(assert (<= X_{i} {ends[1]}))")
    return "\n".join([*lines, assertions, ""])


def write_query(path, *parts):
    path.write_text(query(*parts))
    return path
