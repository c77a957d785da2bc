"""Adding nodes to a graph, so that its output is the quantity to bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tightmax.core.constant import Constant
from tightmax.core.graph import Graph, Node, Shape
from tightmax.core.interval import Interval
from tightmax.core.properties import Exact
from tightmax.core.rounding import TINY, gamma
from tightmax.core.tensors import PIECE
from tightmax.errors import InputError
from tightmax.ops import Add, Dense, Gather, LogSoftmax, Op, Reshape, Scale, Softmax, Sum

# A linear form on flat entries, with exact weights.
Form = Mapping[int, Exact]
# Forms with more entries than this, as a matrix, are gathered term by term instead.
MAX_DENSE_ENTRIES = 2**20
NAME = "property"


def exact(numbers: Sequence[Exact], shape: Shape = (-1,)) -> Constant:
    try:
        value = torch.from_numpy(np.fromiter(map(float, numbers), np.float64)).reshape(shape)
    except OverflowError:
        raise InputError("the property has a number beyond the range of float64") from None
    if all(float(number) == number for number in {id(n): n for n in numbers}.values()):
        return Constant(value)
    return Constant(value, gamma(1) * value.abs() + TINY)


class Extension:
    """A graph under construction. Methods take and return the numbers of values."""

    def __init__(self, input_shape: Shape) -> None:
        self.graph = Graph(input_shape, ())

    def include(self, other: Graph, source: int = 0) -> int:
        """Another function of the input, or of the value `source`."""
        start = len(self.graph.nodes)
        for node in other.nodes:
            self.append(
                replace(node, inputs=tuple(v + start if v else source for v in node.inputs))
            )
        return len(self.graph.nodes) if other.nodes else source

    def add(self, op: Op, *inputs: int) -> int:
        zeros = (torch.zeros(0, *self.graph.shape_of(v), dtype=torch.float64) for v in inputs)
        return self.append(Node(op, inputs, tuple(op.evaluate(*zeros).shape[1:]), NAME))

    def append(self, node: Node) -> int:
        self.graph = replace(self.graph, nodes=(*self.graph.nodes, node))
        return len(self.graph.nodes)

    def known(self, ranges: Mapping[int, Interval], like: Tensor) -> tuple[Interval, ...]:
        """These ranges by value, and an endless one for each other value."""
        ends = (
            like.new_full(self.graph.shape_of(v), math.inf)
            for v in range(len(self.graph.nodes) + 1)
        )
        return tuple(ranges.get(value, Interval(-end, end)) for value, end in enumerate(ends))

    def reshape(self, value: int, *shape: int) -> int:
        source = self.graph.shape_of(value)
        target = tuple(torch.empty(source, device="meta").reshape(shape).shape)
        return value if source == target else self.add(Reshape(source, target), value)

    def total(self, values: Sequence[int]) -> int:
        first, *others = values
        for other in others:
            first = self.add(Add(), first, other)
        return first

    def forms(self, value: int, forms: Sequence[Form]) -> int:
        """The vector of these linear forms of a value's flat entries."""
        lengths = np.fromiter(map(len, forms), np.int64)
        given = torch.from_numpy(np.arange(lengths.max(initial=1)) < lengths[:, None])
        index = torch.from_numpy(np.fromiter(chain.from_iterable(forms), np.int64))
        found = exact([weight for form in forms for weight in form.values()])

        def padded(numbers: Tensor) -> Tensor:
            return numbers.new_zeros(given.shape).masked_scatter_(given, numbers)

        error = None if found.error is None else padded(found.error)
        return self.weighted(value, padded(index), Constant(padded(found.value), error))

    def weighted(self, value: int, index: Tensor, weights: Constant) -> int:
        """The same for forms in a table: each row has its flat entries and their weights."""
        flat, (forms, terms) = self.reshape(value, -1), index.shape
        (size,) = self.graph.shape_of(flat)
        if size * forms <= MAX_DENSE_ENTRIES:
            blank = torch.zeros(forms, size, dtype=torch.float64)
            parts = weights.value, weights.error
            matrix, error = (p if p is None else blank.scatter_add(1, index, p).T for p in parts)
            assert matrix is not None
            return self.add(Dense(Constant(matrix, error)), flat)
        picked = self.reshape(self.add(Gather(0, index.flatten(), size), flat), *index.shape)
        return self.reshape(self.add(Sum(1, terms), self.add(Scale(weights), picked)), -1)


def pieces(graph: Graph, points: Tensor) -> tuple[Tensor, ...]:
    """Points, or rows, in batches that take little memory on their way through `graph`."""
    return points.split(max(1, PIECE // graph.size.entries)) if len(points) else ()


def split_head(graph: Graph) -> tuple[Graph, Softmax | LogSoftmax | None]:
    """The graph of the logits, and the softmax over all of them in which it ends, if it does."""
    last = len(graph.nodes)
    while last and isinstance(graph.nodes[last - 1].op, Reshape):
        last = graph.nodes[last - 1].inputs[0]
    if last:
        node = graph.nodes[last - 1]
        plain = isinstance(node.op, LogSoftmax) or getattr(node.op, "keep", True) is None
        if plain and isinstance(node.op, Softmax | LogSoftmax) and set(node.shape[:-1]) <= {1}:
            return replace(graph, nodes=graph.nodes[: node.inputs[0]]), node.op
    return graph, None
