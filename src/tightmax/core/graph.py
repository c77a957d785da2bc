"""The immutable graph that both readers produce and every engine walks."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from tightmax.core.tensors import numbers_in

Shape = tuple[int, ...]


class Operator(Protocol):
    """What the graph needs of an operator. `tightmax.ops` adds the ways to bound one."""

    # The memory that bounding it takes for each entry, against that of a usual operator.
    heft: ClassVar[int]

    def evaluate(self, *inputs: Tensor) -> Tensor:
        """The value, on inputs that carry one extra leading batch axis."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operator applied to earlier values. `name` is the layer in the user's model."""

    op: Operator
    inputs: tuple[int, ...]
    shape: Shape
    name: str


@dataclass(frozen=True)
class Size:
    """Counts of numbers. `work` estimates the multiplications of one evaluation."""

    entries: int
    heft: int  # the entries, each times its operator's heft
    largest_heft: int  # of one value
    weights: int
    largest_weight: int
    work: float


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of one tensor. Value 0 is the input, and `nodes[i]` makes value `i + 1`.

    The last value is the output. Every value depends on the input and feeds the output; constants
    live inside the operators.
    """

    input_shape: Shape
    nodes: tuple[Node, ...]

    @property
    def output_shape(self) -> Shape:
        return self.shape_of(len(self.nodes))

    def shape_of(self, value: int) -> Shape:
        return self.nodes[value - 1].shape if value else self.input_shape

    @cached_property
    def readers(self) -> list[list[int]]:
        """By value, the values that are made directly from it, in order."""
        found: list[list[int]] = [[] for _ in range(len(self.nodes) + 1)]
        for value, node in enumerate(self.nodes, 1):
            for source in node.inputs:
                found[source].append(value)
        return found

    @cached_property
    def size(self) -> Size:
        values = [math.prod(self.shape_of(value)) for value in range(len(self.nodes) + 1)]
        weights = [0, *(numbers_in(node.op) for node in self.nodes)]
        work = sum(value * (1 + weight**0.5) for value, weight in zip(values, weights, strict=True))
        hefts = [1, *(node.op.heft for node in self.nodes)]
        heavy = [value * heft for value, heft in zip(values, hefts, strict=True)]
        return Size(sum(values), sum(heavy), max(heavy), sum(weights), max(weights), work)

    def then(self, op: Operator, shape: Shape, name: str) -> Graph:
        """This graph with one more operator on its output."""
        node = Node(op, (len(self.nodes),), shape, name)
        return Graph(self.input_shape, (*self.nodes, node))

    def trace(self, batch: Tensor) -> list[Tensor]:
        """Every value, for a batch of inputs."""
        values = [batch]
        for node in self.nodes:
            values.append(node.op.evaluate(*(values[index] for index in node.inputs)))
        return values

    def evaluate(self, batch: Tensor) -> Tensor:
        """The output. No other value outlives its last reader."""
        values = {0: batch}
        for value, node in enumerate(self.nodes, 1):
            values[value] = node.op.evaluate(*(values[source] for source in node.inputs))
            for source in node.inputs:
                if self.readers[source][-1] == value:
                    values.pop(source, None)
        return values[len(self.nodes)]


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A loaded model: its graph, and the original on which counterexamples are replayed.

    `original` maps one input of `input_shape` and type `dtype` to the model's own output.
    `optimised` does the same with the runtime's graph optimisations, if it has any. To judge the
    original's rounding, `stepwise` is the graph before simplification, and `coarsest` the coarsest
    type that the model computes in.
    """

    graph: Graph
    original: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype
    name: str
    _: KW_ONLY
    optimised: Callable[[np.ndarray], np.ndarray] | None = None
    stepwise: Graph | None = None
    coarsest: torch.dtype = torch.float32

    @property
    def input_shape(self) -> Shape:
        return self.graph.input_shape

    @property
    def output_shape(self) -> Shape:
        return self.graph.output_shape

    def __repr__(self) -> str:
        return f"Network({self.name!r}, {list(self.input_shape)} -> {list(self.output_shape)})"
