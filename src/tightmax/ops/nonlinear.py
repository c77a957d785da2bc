"""What a nonlinear operator must state: a relaxation, built from the ranges of its inputs.

A relaxation has two faces. Its linearisation carries a zonotope forward. Its planes carry the
weights of an objective backward, and may be tilted by a tunable `position`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import TINY, gamma, inflate, underflow
from tightmax.core.tensors import contract
from tightmax.ops.base import LinearOp, Op
from tightmax.ops.spreads import AnySpread, Spread


class Ranges(Protocol):
    """What an operator may ask about an input `x = centre + δ`."""

    @property
    def centre(self) -> Tensor: ...

    @property
    def box(self) -> Interval:
        """The range of each entry. It need not hold the centre."""

    @property
    def magnitude(self) -> Tensor:
        """Bounds `|centre|` plus everything that makes up `δ`: the scale of rounding errors."""

    def radius_of(self, row_map: LinearOp) -> Tensor:
        """Bound on `|row_map(δ)|`, for a map that acts on each row of the last axis alone."""

    def ellipsoid(self, axis: int = -1) -> Tensor:
        """Factors (..., n, n) of an ellipsoid around `δ`, for each row along `axis`."""

    def row_length(self, axis: int = -1) -> Tensor:
        """Bound on `‖δ‖₂` for each row along `axis`, which stays with length 1."""

    def one_ball(self) -> tuple[Spread, Tensor] | None:
        """A spread and a small `r`, if `δ` is in that spread to within `r` in each entry."""


@dataclass(frozen=True)
class Planes:
    """`weights·output ≥ Σ slopes[k]·inputs[k] + offset`, for each item of a batch of weights."""

    slopes: tuple[Tensor, ...]
    offset: Tensor


@dataclass(frozen=True)
class Terms:
    """Slack that one objective's planes gave up, as functions of one variable each.

    With `z = Σ forms[k]·inputs[k] + shift`, the slack is at least the sum over groups of
    `Σ (weight·op(z) + slope·z + gain)`, and no group's sum is negative. Tensors run over the terms;
    a group is `group_size` neighbours.
    """

    op: Op
    forms: tuple[Tensor, ...]
    shift: Tensor
    weight: Tensor
    slope: Tensor
    gain: Tensor
    group_size: int


class Relaxation(ABC):
    """A frozen dataclass of tensors, valid while the inputs stay in the ranges that built it."""

    @abstractmethod
    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        """Sound in float64, rounding included, for any `position` with entries in [0, 1]."""

    @property
    def scratch(self) -> int:
        """The numbers that `lower` makes for each item, if far more than the values have."""
        return 0

    def start(self, weights: Tensor) -> Tensor | None:
        """The position that `lower` takes by default, batch first. None if nothing can be tuned."""
        return None

    def openings(self, weights: Tensor, position: Tensor | None) -> tuple[Tensor, int] | None:
        """For a batch of one: the most slack that each group of `terms` holds, and their size."""
        return None

    def terms(self, weights: Tensor, position: Tensor | None, chosen: Tensor) -> Terms:
        """The groups at these flat indices of `openings`, for a search to split."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Linearisation(Relaxation):
    """`output = centre + Σ tangents[k](δ_k) + spreads + e`, with `|e| ≤ error`.

    The error also covers the rounding made in applying the tangents, forward or backward.
    `intercept` is the centre less the tangents' value at the inputs' centres.
    """

    centre: Tensor
    tangents: tuple[LinearOp, ...]
    intercept: Tensor
    error: Tensor
    spreads: tuple[AnySpread, ...]

    @classmethod
    def of(
        cls,
        inputs: Sequence[Ranges],
        centre: Tensor,
        tangents: tuple[LinearOp, ...],
        error: Tensor,
        spreads: tuple[AnySpread, ...] = (),
    ) -> Linearisation:
        """Adds all rounding, and allows the centre a few roundings of its own size."""
        intercept, sizes = centre, centre.abs() + error + sum(s.radius for s in spreads)
        for tangent, ranges in zip(tangents, inputs, strict=True):
            intercept = intercept - tangent.apply(ranges.centre[None])[0]
            # An unbounded entry spoils only the outputs that read it.
            lost = underflow(ranges.magnitude.nan_to_num(0, 0))
            sizes = sizes + tangent.term_sizes(ranges.magnitude[None])[0] + lost
        steps = 2 * max(
            centre.numel(), *(n for ranges in inputs for n in (1, *ranges.centre.shape))
        )
        steps += sum(ranges.centre.numel() for ranges in inputs)
        return cls(centre, tangents, intercept, error + gamma(steps) * sizes + TINY, spreads)

    @property
    def radius(self) -> Tensor:
        """Bound on the spreads and the error together."""
        return inflate(sum((spread.radius for spread in self.spreads), self.error), 4)

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        offset = contract(weights, self.intercept) - contract(weights.abs(), self.error)
        for spread in self.spreads:
            offset = offset - spread.radius_along(weights)
        return Planes(tuple(tangent.transpose(weights)[0] for tangent in self.tangents), offset)


@dataclass(frozen=True, eq=False)
class Relaxed:
    """The output's range, and the two faces of the relaxation. They may be one object."""

    box: Interval
    linearisation: Linearisation
    planes: Relaxation


class NonlinearOp(Op):
    @abstractmethod
    def relax(self, *inputs: Ranges, options: Options, budget: Budget) -> Relaxed: ...

    def is_defined_on(self, *inputs: Interval) -> bool:
        """Whether the operator has a real value everywhere in these boxes."""
        return True


def unit_rows(entries: Tensor, like: Tensor) -> Tensor:
    """A batch of weights, each of which picks one flat entry of a value shaped like `like`."""
    rows = entries[:, None] == torch.arange(like.numel(), device=entries.device)
    return rows.to(like.dtype).reshape(len(entries), *like.shape)


def affords_matrices(budget: Budget, rows: Tensor, axis: int = -1) -> bool:
    """Whether each row along `axis` can have a square matrix."""
    return budget.allows(Use.MATRICES, rows.numel() * rows.shape[axis])


def reach(ranges: Ranges) -> Tensor:
    """Bound on `|δ|`."""
    return ranges.box.reach(ranges.centre)
