"""The baseline for transformers: untuned backward bounds, as in Shi et al. (ICLR 2020).

Every input of a nonlinear step gets a backward pass of its own, to the input. That is the paper's
tightest variant, and here each range is also met with its interval bound. Products take
McCormick's planes, softmax takes `shi` or `lin`, and LayerNorm is a square, a mean, an inverse
square root and a product. As in the paper, it runs in float32 and ignores rounding.

Ranges have a leading axis of problems, so that a GPU can bound several regions at once. Weights
are (problems, rows, *shape).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.casting import cast
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.ops.elementwise import Elementwise
from tightmax.relaxations import methods
from tightmax.relaxations.interval import probability_range
from tightmax.relaxations.ranges import ScoreRanges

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
    return (weights.flatten(2) @ values.flatten(1)[..., None])[..., 0]


def _lines(below: tuple[Tensor, Tensor], above: tuple[Tensor, Tensor]) -> Rule:
    def rule(weights):
        slope = weights * torch.where(weights > 0, below[0][:, None], above[0][:, None])
        return (slope,), _dot(weights.relu(), below[1] - above[1]) + _dot(weights, above[1])

    return rule


def _chord(box: Interval, slope: Tensor, function: Callable) -> tuple[Tensor, Tensor]:
    return slope, function(box.lower) - slope * box.lower


class Crown:
    def __init__(self, graph: Graph, centre: Tensor, regions: list[Region]) -> None:
        """`graph` and `centre`, (1, tokens, width), are float32."""
        self.centre, self.regions = centre, regions
        self.radii = centre.new_zeros(len(regions), 1, centre.shape[1])
        for number, region in enumerate(regions):
            self.radii[number, 0, list(region.tokens)] = region.radius
        self.duals = centre.new_tensor([DUALS[region.norm] for region in regions])[:, None, None]
        reach = self.radii[..., None]
        self.boxes = [Interval(centre - reach, centre + reach)]
        self.steps: list[tuple[tuple[int, ...], Rule]] = []
        self.piece = 2**28 if centre.is_cuda else 2**19  # numbers in one batch of weights
        values = [0]
        for node in graph.nodes:
            values.append(self._include(node.op, [values[source] for source in node.inputs]))
        self.margins = self._range(values[-1]).lower.flatten(1).amin(1)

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
        problems, *shape = box.lower.shape
        widest = max(known.lower.numel() for known in self.boxes)
        eye = torch.eye(math.prod(shape), device=self.centre.device)
        least = [
            self._least(value, rows.reshape(-1, *shape).expand(problems, -1, *shape))
            for rows in torch.cat([eye, -eye]).split(max(1, self.piece // widest))
        ]
        lower, negated = (end.reshape(box.lower.shape) for end in torch.cat(least, 1).chunk(2, 1))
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
        slope = pending[0][:, :, 0]
        lengths = sum(
            torch.linalg.vector_norm(slope, dual, -1) * (self.duals == dual)
            for dual in {DUALS[region.norm] for region in self.regions}
        )
        return offset + slope.flatten(2) @ self.centre.flatten() - (lengths * self.radii).sum(-1)

    def _linear(self, op: ops.LinearOp, *inputs: int) -> int:
        boxes = [self.boxes[source] for source in inputs]
        middle = op.evaluate(*(box.midpoint for box in boxes))
        radius = op.absolute(*((box.upper - box.lower) / 2 for box in boxes))
        bias = None if op.bias is None else op.bias.expand(middle.shape).contiguous()

        def rule(weights):
            slopes = op.transpose(weights.flatten(0, 1))
            offset = 0.0 if bias is None else _dot(weights, bias)
            return tuple(slope.unflatten(0, weights.shape[:2]) for slope in slopes), offset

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
        ranges, names = ScoreRanges(box, op.keep), [region.softmax for region in self.regions]
        eye = torch.eye(ranges.keys).to(box.lower).expand(*box.lower.shape, -1)
        found = {}
        for name in set(names):
            method = methods.relax(methods.parse_method(name), ranges)
            below, above = method.lower(eye), -method.lower(-eye)
            found[name] = below.slope, below.offset, above.slope, above.offset
        low, low_offset, high, high_offset = (
            torch.stack([found[name][part][n] for n, name in enumerate(names)]).float()
            for part in range(4)
        )

        def rule(weights):
            positive = weights.relu()
            slope = torch.einsum("pr...j,p...jk->pr...k", positive, low - high)
            slope = slope + torch.einsum("pr...j,p...jk->pr...k", weights, high)
            return (slope,), _dot(positive, low_offset - high_offset) + _dot(weights, high_offset)

        return self._add((source,), rule, cast(probability_range(ranges), torch.float32))

    def _matmul(self, op: ops.MatMul, left: int, right: int) -> int:
        """`x·y ≥ y̲·x + x̲·y − x̲·y̲` and `x·y ≤ ȳ·x + x̲·y − x̲·ȳ`."""
        x, y = self._range(left), self._range(right)
        middle, radius = y.midpoint, (y.upper - y.lower) / 2

        def rule(weights):
            on_x = torch.einsum("pr...ij,p...kj->pr...ik", weights, middle)
            on_x = on_x - torch.einsum("pr...ij,p...kj->pr...ik", weights.abs(), radius)
            on_y = torch.einsum("pr...ij,p...ik->pr...kj", weights, x.lower)
            return (on_x, on_y), -_dot(on_x, x.lower)

        return self._add((left, right), rule, op.interval(x, y))

    def _norm(self, op: ops.Normalize, source: int) -> int:
        x = self._range(source)
        # The tangent of x² lies as near the middle as keeps it above zero.
        touch = x.midpoint.clamp(2 * x.upper.clamp_max(0), 2 * x.lower.clamp_min(0))
        squares = Interval(touch.new_zeros(()).clamp(x.lower, x.upper) ** 2, x.magnitude**2)
        rule = _lines((2 * touch, -(touch**2)), _chord(x, x.lower + x.upper, torch.square))
        last, size = self._add((source,), rule, squares), x.lower.shape[-1]
        total = self._range(self._linear(ops.Sum(x.lower.dim() - 2, size), last))

        def scale(total):
            return (total / size + op.eps).rsqrt()

        s, middle = Interval(scale(total.upper), scale(total.lower)), scale(total.midpoint)
        tangent = -(middle**3) / (2 * size)
        chord = -((s.lower * s.upper) ** 2) / (s.lower + s.upper) / size
        rule = _lines((tangent, middle - tangent * total.midpoint), _chord(total, chord, scale))
        factor = self._add((len(self.steps),), rule, s)

        def product(weights):
            on_x = weights * torch.where(weights > 0, s.lower[:, None], s.upper[:, None])
            return (on_x, (weights * x.lower[:, None]).sum(-1, keepdim=True)), -_dot(on_x, x.lower)

        return self._add((source, factor), product, ops.Multiply().interval(x, s))
