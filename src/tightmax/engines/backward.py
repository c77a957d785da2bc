"""Linear lower bounds, by carrying an objective's weights back to the input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.rounding import FLOOR, TINY, gamma
from tightmax.core.sets import InputSet
from tightmax.core.tensors import contract
from tightmax.ops import LinearOp
from tightmax.ops.nonlinear import Planes, Relaxation

# Weights on values, or positions of relaxations, by value. Each has a leading batch axis.
ByValue = Mapping[int, Tensor]


@dataclass(frozen=True, eq=False)
class Transposed(Relaxation):
    """A linear operator's own planes: exact but for rounding, which only float64 pays for."""

    op: LinearOp
    bias: Tensor | None
    error: Tensor | None

    @classmethod
    def of(cls, op: LinearOp, error: Tensor | None) -> Transposed:
        if error is None:
            return cls(op, None, None)
        error = error + FLOOR  # it may have underflowed, and will meet weights of any size
        if op.bias is None:
            return cls(op, None, error)
        bias = op.bias.expand(error.shape).contiguous()
        return cls(op, bias, error + gamma(bias.numel()) * bias.abs())

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        offset = weights.new_zeros(()) if self.bias is None else contract(weights, self.bias)
        if self.error is not None and weights.dtype == torch.float64:
            offset = offset - contract(weights.abs(), self.error) * (1 + gamma(self.error.numel()))
        return Planes(self.op.transpose(weights), offset)


@dataclass(frozen=True, eq=False)
class Enclosure:
    """A range for each value and a relaxation for each node, valid on `region`.

    `relaxations[v − 1]` belongs to the node that makes value `v`. They may cover only the first
    nodes of the graph.
    """

    graph: Graph
    region: InputSet
    boxes: tuple[Interval, ...]
    relaxations: tuple[Relaxation, ...]
    size: int  # the numbers that they hold

    @cached_property
    def entries(self) -> int:
        """The numbers that one row of weights passes through on its way back."""
        scratch = sum(relaxation.scratch for relaxation in self.relaxations)
        return sum(box.lower.numel() for box in self.boxes) + scratch // 8

    @cached_property
    def underflow(self) -> Tensor:
        """By value, what a row on it can lose to weights that underflow and meet huge values.

        A value that is truly past the largest float has an infinite error in its own planes.
        """
        ends = torch.cat([end.flatten() for box in self.boxes for end in (box.lower, box.upper)])
        sizes = ends.detach().abs().nan_to_num(torch.finfo(ends.dtype).max)
        stops = accumulate(2 * box.lower.numel() for box in self.boxes)
        return sizes.mul_(FLOOR).cumsum(0)[[stop - 1 for stop in stops]] + TINY

    def rows_within(self, budget: Budget) -> int:
        """How many rows of weights to carry back at once."""
        return (
            min(budget.passes(Use.BACKWARD, self.graph), budget.count(Use.BACKWARD, self.entries))
            or 1
        )


@dataclass
class Record:
    """What a backward pass met at each nonlinear node, by value."""

    weights: dict[int, Tensor] = field(default_factory=dict)
    planes: dict[int, Planes] = field(default_factory=dict)


def lower_plane(
    enclosure: Enclosure,
    objective: ByValue,
    positions: ByValue | None = None,
    record: Record | None = None,
) -> tuple[Tensor, Tensor]:
    """`(slope, offset)` with `Σ objective[v]·value v ≥ slope·input + offset`, for each item."""
    pending, value = dict(objective), max(objective)
    weights = objective[value]
    offsets = [weights.new_zeros(len(weights))]
    rigorous = weights.dtype == torch.float64
    for current in range(value, 0, -1):
        if current not in pending:
            continue
        relaxation, carried = enclosure.relaxations[current - 1], pending.pop(current)
        planes = relaxation.lower(carried, (positions or {}).get(current))
        if record is not None and not isinstance(relaxation, Transposed):
            record.weights[current], record.planes[current] = carried, planes
        if planes.offset.dim():
            offsets.append(planes.offset)
        sources = enclosure.graph.nodes[current - 1].inputs
        for source, slope in zip(sources, planes.slopes, strict=True):
            if source in pending:
                slope = slope + pending[source]
                if rigorous:
                    offsets.append(
                        -gamma(1) * contract(slope.abs(), enclosure.boxes[source].magnitude)
                    )
            pending[source] = slope
    terms = torch.stack(offsets)
    offset = terms.sum(0)
    if rigorous:
        rounding = gamma(len(terms)) * terms.detach().abs().sum(0)
        offset = offset - rounding - enclosure.underflow[value]
    return pending[0], offset


def minimum(region: InputSet, slope: Tensor, offset: Tensor) -> Tensor:
    """Lower bound on a plane over the region. NaN becomes −inf."""
    least = region.minimum(slope)
    found = least + offset - gamma(1) * (least.abs() + offset.abs()).detach()
    return torch.where(found.isfinite(), found, -torch.inf)


def lower_bounds(
    enclosure: Enclosure, objective: ByValue, positions: ByValue | None = None
) -> Tensor:
    return minimum(enclosure.region, *lower_plane(enclosure, objective, positions))
