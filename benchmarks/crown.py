"""The baseline for transformers: untuned backward bounds, as in Shi et al. (ICLR 2020).

Every input of a nonlinear step gets a backward pass of its own, to the input. That is the paper's
tightest variant, and here each range is also met with its interval bound. Products take
McCormick's planes, softmax takes `shi` or `lin`, and LayerNorm is a square, a mean, an inverse
square root and a product. As in the paper, it runs in float32 and ignores rounding.

Ranges have a leading axis of length 1, and weights one of rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.tensors import cast
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.softmax import methods
from tightmax.ops.softmax.interval import probability_range
from tightmax.ops.softmax.ranges import ScoreRanges

DUALS = {1: math.inf, 2: 2, math.inf: 1}
# From weights on a value to the slopes on its inputs, and an offset.
Rule = Callable[[Tensor], tuple[tuple[Tensor, ...], Tensor | float]]


@dataclass(frozen=True)
class Region:
    """A ball around each of these tokens' embeddings, and the softmax bound to use on it."""

    tokens: tuple[int, ...]
    norm: float
    radius: float
    softmax: str


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return weights.flatten(1).mv(values.flatten())


def _lines(below: tuple[Tensor, Tensor], above: tuple[Tensor, Tensor]) -> Rule:
    """Weights that are equal along the last axis may have length 1 there."""
    slope, change = above[0], below[0] - above[0]
    intercepts = torch.stack([above[1], below[1] - above[1]])

    def rule(weights):
        positive = weights.relu()
        own, more = intercepts.sum(-1) if weights.shape[-1] == 1 else intercepts
        offset = _dot(weights, own) + _dot(positive, more)
        return ((weights * slope).addcmul_(positive, change),), offset

    return rule


def _chord(box: Interval, slope: Tensor, function: Callable) -> tuple[Tensor, Tensor]:
    return slope, function(box.lower) - slope * box.lower


class Crown:
    def __init__(self, graph: Graph, centre: Tensor, region: Region) -> None:
        """`graph` and `centre`, (1, tokens, width), are float32."""
        self.centre, self.region = centre, region
        reach = torch.zeros_like(centre)[None]
        reach[..., list(region.tokens), :] = region.radius
        self.boxes = [Interval(centre - reach, centre + reach)]
        self.steps: list[tuple[tuple[int, ...], Rule]] = []
        self.piece = 2**28 if centre.is_cuda else 2**20  # numbers in one batch of weights
        values = [0]
        for node in graph.nodes:
            values.append(self._include(node.op, [values[source] for source in node.inputs]))
        self.margin = float(self._range(values[-1]).lower.min())

    def _add(self, inputs: tuple[int, ...], rule: Rule, box: Interval) -> int:
        self.steps.append((inputs, rule))
        self.boxes.append(box)
        return len(self.steps)

    def _include(self, op: ops.Op, inputs: list[int]) -> int:
        if isinstance(op, ops.LinearOp):
            return self._linear(op, *inputs)
        if isinstance(op, Elementwise):
            return self._curve(op, *inputs)
        rules = {ops.MatMul: self._matmul, ops.Softmax: self._softmax, ops.Normalize: self._norm}
        return rules[type(op)](op, *inputs)

    def _range(self, value: int) -> Interval:
        box = self.boxes[value]
        shape = box.lower.shape[1:]
        widest = max(known.lower.numel() for known in self.boxes)
        eye = torch.eye(math.prod(shape), device=self.centre.device)
        least = [
            self._least(value, rows.reshape(-1, *shape))
            for rows in torch.cat([eye, -eye]).split(max(1, self.piece // widest))
        ]
        lower, negated = (end.reshape(box.lower.shape) for end in torch.cat(least).chunk(2))
        self.boxes[value] = box.meet(Interval(lower, -negated))
        return self.boxes[value]

    def _least(self, value: int, weights: Tensor) -> Tensor:
        pending, offset = {value: weights}, 0.0
        while current := max(pending):
            inputs, rule = self.steps[current - 1]
            slopes, gained = rule(pending.pop(current))
            offset = offset + gained
            for source, slope in zip(inputs, slopes, strict=True):
                pending[source] = pending[source] + slope if source in pending else slope
        moved = pending[0][:, 0, list(self.region.tokens)]
        lengths = torch.linalg.vector_norm(moved, DUALS[self.region.norm], -1)
        return offset + _dot(pending[0], self.centre) - self.region.radius * lengths.sum(-1)

    def _linear(self, op: ops.LinearOp, *inputs: int) -> int:
        boxes = [self.boxes[source] for source in inputs]
        middle = op.evaluate(*(box.midpoint for box in boxes))
        radius = op.absolute(*((box.upper - box.lower) / 2 for box in boxes))
        bias = None if op.bias is None else op.bias.expand(middle.shape).contiguous()

        def rule(weights):
            return op.transpose(weights), 0.0 if bias is None else _dot(weights, bias)

        return self._add(inputs, rule, Interval(middle - radius, middle + radius))

    def _curve(self, op: Elementwise, source: int) -> int:
        box = cast(self._range(source), torch.float64)
        lines, ones = op.lines(box, 1), torch.ones_like(box.lower)
        below, above, box = cast(
            (lines.pick(ones, None), lines.pick(-ones, None), op.interval(box)), torch.float32
        )
        return self._add((source,), _lines(below, above), box)

    def _softmax(self, op: ops.Softmax, source: int) -> int:
        box = cast(self._range(source), torch.float64)
        ranges = ScoreRanges(box, op.keep)
        eye = torch.eye(ranges.keys).to(box.lower).expand(*box.lower.shape, -1)
        method = methods.relax(methods.parse_method(self.region.softmax), ranges)
        below, above = cast((method.lower(eye), -method.lower(-eye)), torch.float32)
        low, low_offset, high, high_offset = below.slope, below.offset, above.slope, above.offset

        def rule(weights):
            positive = weights.relu()
            slope = torch.einsum("r...j,p...jk->r...k", positive, low - high)
            slope = slope + torch.einsum("r...j,p...jk->r...k", weights, high)
            return (slope,), _dot(positive, low_offset - high_offset) + _dot(weights, high_offset)

        return self._add((source,), rule, cast(probability_range(ranges), torch.float32))

    def _matmul(self, op: ops.MatMul, left: int, right: int) -> int:
        """`x·y ≥ y̲·x + x̲·y − x̲·y̲` and `x·y ≤ ȳ·x + x̲·y − x̲·ȳ`."""
        x, y = self._range(left), self._range(right)
        middle, radius = y.midpoint, (y.upper - y.lower) / 2

        def rule(weights):
            on_x = torch.einsum("r...ij,p...kj->r...ik", weights, middle)
            on_x = on_x - torch.einsum("r...ij,p...kj->r...ik", weights.abs(), radius)
            on_y = torch.einsum("r...ij,p...ik->r...kj", weights, x.lower)
            return (on_x, on_y), -_dot(on_x, x.lower)

        return self._add((left, right), rule, op.interval(x, y))

    def _norm(self, op: ops.Normalize, source: int) -> int:
        x = self._range(source)
        # The tangent of x² lies as near the middle as keeps it above zero.
        touch = x.midpoint.clamp(2 * x.upper.clamp_max(0), 2 * x.lower.clamp_min(0))
        squares = Interval(touch.new_zeros(()).clamp(x.lower, x.upper) ** 2, x.magnitude**2)
        rule = _lines((2 * touch, -(touch**2)), _chord(x, x.lower + x.upper, torch.square))
        last, size = self._add((source,), rule, squares), x.lower.shape[-1]
        sums = Interval(*(end.sum(-1, keepdim=True) for end in (squares.lower, squares.upper)))
        total = self._range(self._add((last,), lambda weights: ((weights,), 0.0), sums))

        def scale(total):
            return (total / size + op.eps).rsqrt()

        s, middle = Interval(scale(total.upper), scale(total.lower)), scale(total.midpoint)
        tangent = -(middle**3) / (2 * size)
        chord = -((s.lower * s.upper) ** 2) / (s.lower + s.upper) / size
        rule = _lines((tangent, middle - tangent * total.midpoint), _chord(total, chord, scale))
        factor = self._add((len(self.steps),), rule, s)

        def product(weights):
            on_x = (weights * s.upper).addcmul_(weights.relu(), s.lower - s.upper)
            return (on_x, (weights * x.lower).sum(-1, keepdim=True)), -_dot(on_x, x.lower)

        return self._add((source, factor), product, ops.Multiply().interval(x, s))
