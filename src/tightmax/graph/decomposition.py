"""The same graph, with products, softmax and normalisation made of functions of one variable.

Its bounds start out looser than those of the whole operators. But every nonlinear step is then a
unit that can be split and that later units read, so branching closes any gap in the end.
"""

import math
from dataclasses import replace
from fractions import Fraction

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph, Node
from tightmax.core.interval import Interval
from tightmax.core.tensors import cast
from tightmax.graph.extension import Extension, exact
from tightmax.ops.elementwise import Elementwise

# Branching gets nowhere on more new units than this.
MAX_NEW_UNITS = 600


def decomposed(
    graph: Graph, ranges: tuple[Interval, ...]
) -> tuple[Graph, tuple[Interval, ...]] | None:
    """The graph and a range for each of its values. None if it is the same, or too large."""
    if not 0 < sum(_new_units(graph, node) for node in graph.nodes) <= MAX_NEW_UNITS:
        return None
    built, places = _Decomposer(graph.input_shape), [0]
    for node in graph.nodes:
        boxes = [cast(ranges[source], None, "cpu") for source in node.inputs]
        places.append(built.decompose(node, [places[source] for source in node.inputs], boxes))
    known = dict(zip(places, ranges, strict=True))
    centre = ranges[0].lower
    return cast(built.graph, None, str(centre.device)), built.known(known, centre)


def _new_units(graph: Graph, node: Node) -> int:
    if isinstance(node.op, ops.LinearOp | Elementwise):
        return 0
    inner = graph.shape_of(node.inputs[0])[-1] if isinstance(node.op, ops.MatMul) else 1
    return 2 * inner * math.prod(node.shape)


class _Decomposer(Extension):
    def decompose(self, node: Node, inputs: list[int], boxes: list[Interval]) -> int:
        op, widths = node.op, [box.upper - box.lower for box in boxes]
        if isinstance(op, ops.Multiply):
            return self._product(inputs[0], inputs[1], widths[1] / widths[0])
        if isinstance(op, ops.MatMul):
            return self._matrix_product(inputs, widths, node)
        if isinstance(op, ops.LogSoftmax):
            return self._log_softmax(inputs[0], boxes[0], None)
        if isinstance(op, ops.Softmax):
            keep = None if op.keep is None else op.keep.cpu()
            logs = self._log_softmax(inputs[0], boxes[0], keep)
            return self._kept(self.add(ops.Exp(), logs), keep)
        if isinstance(op, ops.Normalize):
            return self._normalised(inputs[0], boxes[0], op.eps)
        return self.append(replace(node, inputs=tuple(inputs)))

    def _product(self, a: int, b: int, ratio: Tensor) -> int:
        """`4ab = (s·a + b/s)² − (s·a − b/s)²`. A power of 2 near `√ratio` evens out the two."""
        power = (ratio.log2() / 2).round().nan_to_num(0.0).clamp(-20, 20).to(torch.int32)
        scale = torch.ldexp(torch.ones_like(ratio), power)
        a, b = self.scaled(a, scale / 2), self.scaled(b, 0.5 / scale)
        plus, minus = self.total([a, b]), self.minus(a, b)
        return self.minus(self.add(ops.Square(), plus), self.add(ops.Square(), minus))

    def _matrix_product(self, inputs: list[int], widths: list[Tensor], node: Node) -> int:
        left, right = (torch.arange(width.numel()).reshape(width.shape) for width in widths)
        indices = torch.broadcast_tensors(left[..., None], right[..., None, :, :])
        a, b = (self._picked(*pair) for pair in zip(inputs, indices, strict=True))
        ratio = widths[1].flatten()[indices[1]] / widths[0].flatten()[indices[0]]
        sums = self.add(ops.Sum(ratio.dim() - 2, ratio.shape[-2]), self._product(a, b, ratio))
        return self.reshape(sums, *node.shape)

    def _log_softmax(self, x: int, box: Interval, keep: Tensor | None) -> int:
        """Any shift of a row will do. That by its mean under the central weights moves least."""
        weights = ops.Softmax(keep).evaluate(box.midpoint[None])[0].nan_to_num(0.0)
        centred = self.minus(x, self._across(self._row_sum(self.scaled(x, weights)), x))
        total = self._row_sum(self._kept(self.add(ops.Exp(), centred), keep))
        return self.minus(centred, self._across(self.add(ops.Log(), total), x))

    def _normalised(self, x: int, box: Interval, eps: float) -> int:
        share = ops.Scale(exact([Fraction(1, box.lower.shape[-1])]))
        mean = self.add(share, self._row_sum(self.add(ops.Square(), x)))
        root = self.add(ops.Sqrt(), self.add(ops.Shift(exact([Fraction(eps)])), mean))
        factor = self._across(self.add(ops.Reciprocal(), root), x)
        return self._product(
            x, factor, (1 / box.magnitude.square().mean(-1, keepdim=True)).expand_as(box.lower)
        )

    def _kept(self, value: int, keep: Tensor | None) -> int:
        return value if keep is None else self.scaled(value, keep.double())

    def _row_sum(self, value: int) -> int:
        shape = self.graph.shape_of(value)
        return self.add(ops.Sum(len(shape) - 1, shape[-1]), value)

    def _across(self, column: int, like: int) -> int:
        shape = self.graph.shape_of(like)
        return self.add(
            ops.Gather(len(shape) - 1, torch.zeros(shape[-1], dtype=torch.long), 1), column
        )

    def _picked(self, value: int, index: Tensor) -> int:
        flat = self.reshape(value, -1)
        gather = ops.Gather(0, index.flatten(), self.graph.shape_of(flat)[0])
        return self.reshape(self.add(gather, flat), *index.shape)

    def scaled(self, value: int, factor: Tensor) -> int:
        return self.add(ops.Scale(Constant(factor)), value)

    def minus(self, first: int, second: int) -> int:
        return self.total([first, self.scaled(second, -torch.ones((), dtype=torch.float64))])
