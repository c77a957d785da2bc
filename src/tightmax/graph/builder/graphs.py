"""From a model's output value to the finished graph."""

import math

import torch

from tightmax import ops
from tightmax.core.graph import Graph, Node
from tightmax.errors import UnsupportedError
from tightmax.graph.builder.arithmetic import add, multiply
from tightmax.graph.builder.movement import take
from tightmax.graph.builder.pruning import prune
from tightmax.graph.builder.simplify import simplify
from tightmax.graph.builder.values import (
    Value,
    Variable,
    check_total,
    in_order,
    label,
    nan_entries,
    shape_of,
    unmasked,
)


def finish(source: Variable, output: Value) -> tuple[Graph, Graph]:
    """`output` as a function of `source`: simplified, and step by step as the model has it."""
    shape = shape_of(output)
    output, keep = unmasked(output)
    if not keep.all():
        raise UnsupportedError("the output holds -inf from a mask, and outputs must be finite")
    if isinstance(output, Variable) and nan_entries(output).any():
        layer = next(x.name for x in in_order(output) if x.makes_nan is not None)
        raise UnsupportedError(
            f"the model's output is NaN: the mask of {layer!r} hides a whole row"
        )
    if not math.prod(shape):
        raise UnsupportedError(f"the output is empty: its shape is {list(shape)}")
    if not isinstance(output, Variable):
        output = add(multiply(take(source, torch.zeros(shape, dtype=torch.long)), 0), output)
    assert isinstance(output, Variable)
    label(output, "output")
    check_total(sum(math.prod(variable.shape) for variable in in_order(output)))
    simplified = simplify(output)
    if (pruned := prune(simplified)) is not simplified:
        simplified = simplify(pruned)
    return _numbered(source, simplified), _numbered(source, output)


def _numbered(source: Variable, output: Variable) -> Graph:
    numbers = {source: 0}
    nodes = []
    for variable in in_order(output):
        if variable.op is not None:
            inputs = tuple(numbers[x] for x in variable.inputs)
            nodes.append(Node(variable.op, inputs, variable.shape, variable.name))
            numbers[variable] = len(nodes)
    if not nodes:
        nodes.append(Node(ops.Reshape(source.shape, source.shape), (0,), source.shape, "output"))
    return Graph(source.shape, tuple(nodes))
