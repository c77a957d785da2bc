"""Packed symbols through a product `M @ Y`, in which the parts of `Y` meet.

In the scores of attention each column of `Y` is a part, and in its mixture of values each row is.
Knowing that saves unpacking `Y`, or saves most of what boxing it would lose.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.budget import Budget, Use
from tightmax.core.rounding import TINY, inflate
from tightmax.engines.forward.generators import Block, row_ellipsoids
from tightmax.ops import LinearOp
from tightmax.ops.spreads import Spread


@dataclass(frozen=True, eq=False)
class PackedProduct:
    """`labels` are the parts of `Y`, with length 1 on the axis along which they are constant."""

    linear: LinearOp
    matrix: Tensor
    labels: Tensor
    by_column: bool

    @classmethod
    def of(cls, linear: LinearOp, labels: Tensor) -> PackedProduct | None:
        if (matrix := linear.left_factor) is None:
            return None
        if (labels == labels[..., :1, :]).all():
            return cls(linear, matrix, labels[..., :1, :], True)
        rows = labels[..., :1]
        distinct = (rows[..., 0].sort().values.diff() > 0).all()
        return cls(linear, matrix, rows, False) if distinct and (labels == rows).all() else None

    def factors(self, block: Block) -> tuple[Tensor, Tensor]:
        """Two tensors whose product is the block's unpacked image."""
        if self.by_column:
            return block.mapped(self.linear).factors(self.labels)
        own, generators = block.factors(self.labels)
        row = own.argmax(-2, keepdim=True)
        row = row.expand(-1, generators.shape[1], *row.shape[2:-1], generators.shape[-1])
        generators = generators.expand(len(row), *generators.shape[1:])
        return self.matrix @ own, generators.gather(-2, row)

    def without_symbols(
        self, blocks: list[Block], image: Tensor, budget: Budget
    ) -> Tensor | Spread | None:
        """Around the blocks' image: the radius of each entry, or an ellipsoid for each row."""
        if self.by_column:
            radii = torch.stack([block.mapped(self.linear).radius() for block in blocks])
            return inflate(radii.sum(0), sum(block.count for block in blocks))
        like = blocks[0].batch[0]
        if not budget.allows(Use.MATRICES, max(like.numel(), image.numel()) * like.shape[-1]):
            return None
        factors = row_ellipsoids(blocks, torch.full_like(like, TINY), None, -1)
        return Spread.of_ellipsoids(ellipsoids.weighted_sum(self.matrix.abs(), factors))
