"""Packed symbols through the two products of attention, in which lanes meet.

Both are `M @ Y`, for a known `M`. In the scores each column of `Y` is a lane, and in the mixture of
values each row is. Knowing that saves unpacking `Y`, or saves most of what boxing it would lose.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.rounding import TINY, inflate
from tightmax.engines.forward.generators import Block, row_ellipsoids
from tightmax.ops import LinearOp
from tightmax.ops.nonlinear import Spread
from tightmax.ops.tangents import LEFT_PRODUCT, Contraction, has_room_for_matrices


@dataclass(frozen=True, eq=False)
class PackedProduct:
    """`labels` are the lanes of `Y`, with length 1 on the axis along which they are constant."""

    product: Contraction
    labels: Tensor
    by_column: bool

    @classmethod
    def of(cls, linear: LinearOp, labels: Tensor) -> PackedProduct | None:
        if not isinstance(linear, Contraction) or linear.letters != LEFT_PRODUCT:
            return None
        if (labels == labels[..., :1, :]).all():
            return cls(linear, labels[..., :1, :], True)
        rows = labels[..., :1]
        distinct = (rows[..., 0].sort().values.diff() > 0).all()
        if distinct and (labels == rows).all() and has_room_for_matrices(labels):
            return cls(linear, rows, False)
        return None

    def factors(self, block: Block) -> tuple[Tensor, Tensor]:
        """Two tensors whose product is the block's unpacked image."""
        if self.by_column:
            return block.with_batch(self.product.apply(block.batch)).factors(self.labels)
        own, generators = block.factors(self.labels)
        row = own.argmax(-2, keepdim=True)
        row = row.expand(-1, generators.shape[1], *row.shape[2:-1], generators.shape[-1])
        generators = generators.expand(len(row), *generators.shape[1:])
        return self.product.matrix @ own, generators.gather(-2, row)

    def without_symbols(self, blocks: list[Block]) -> Tensor | Spread:
        """Around the blocks' image: the radius of each entry, or an ellipsoid for each row."""
        if self.by_column:
            images = (block.with_batch(self.product.apply(block.batch)) for block in blocks)
            radii = torch.stack([image.radius() for image in images])
            return inflate(radii.sum(0), sum(block.count for block in blocks))
        factors = row_ellipsoids(blocks, torch.full_like(blocks[0].batch[0], TINY), -1)
        return Spread(ellipsoids.weighted_sum(self.product.matrix.abs(), factors).movedim(-1, 0), 2)
