"""Zonotopes through linear maps, with their symbols kept packed for as long as they can be."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tightmax.core.rounding import gamma
from tightmax.core.row_balls import RowBalls
from tightmax.engines.forward.generators import Block, Family
from tightmax.engines.forward.packed_products import PackedProduct
from tightmax.engines.forward.room import Room
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.ops import LinearOp
from tightmax.ops.spreads import Spread


@dataclass
class Image:
    """The sum of the maps of some zonotopes, without its centre and before rounding.

    `extent` bounds all the rest together. `labels` are its parts.
    """

    labels: Tensor
    loose: Tensor
    extent: Tensor
    balls: RowBalls | None = None
    blocks: dict[Family, Block] = field(default_factory=dict)
    spreads: list[Spread] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        inputs: Sequence[Zonotope],
        maps: Sequence[LinearOp],
        kept: Sequence[bool],
        labels: Tensor,
        room: Room,
    ) -> Image:
        """A packed family stays so if every edge that carries it keeps its parts.

        Otherwise it is unpacked or, if there is no room, loses its symbols on those edges.
        """
        dense, zero = _dense_families(inputs, kept, room), inputs[0].centre.new_zeros(())
        image = cls(labels, zero, zero)
        for value, linear, keeps in zip(inputs, maps, kept, strict=True):
            image._include(value, linear, keeps, dense, room)
        steps = 1 + gamma(2 * len(inputs))
        image.loose, image.extent = image.loose * steps, image.extent * steps
        return image

    def _include(
        self, value: Zonotope, linear: LinearOp, keeps: bool, dense: set[Family], room: Room
    ) -> None:
        product = None
        if not keeps and any(block.packed for block in value.blocks):
            product = PackedProduct.of(linear, value.labels)
        if lost := [block for block in value.blocks if block.family not in dense and not keeps]:
            found = product.without_symbols(lost, self.labels, room.budget) if product else None
            if found is None:
                value = value.without_symbols(lost)
            elif isinstance(found, Spread):
                self.spreads.append(found)
            else:
                self.loose = self.loose + found
        loose, extent = linear.absolute(torch.stack([value.loose, value.extent]))
        self.loose, self.extent = self.loose + loose, self.extent + extent
        if value.balls is not None:
            box = linear.absolute(value.balls.box[None])[0]
            balls = linear.on_balls(value.balls, box)
            # A moving key's column of scores would spoil the ball of every query.
            if balls and (-1 in balls.axes or not linear.mixes):
                self.balls = balls.plus(self.balls)
            else:
                self.loose = self.loose + (balls.box if balls else box)
        for block in value.blocks:
            if block in lost:
                continue
            if not (block.packed and block.family in dense):
                self._add(block.mapped(linear))
            elif keeps:
                self._add_product(block.family, *block.mapped(linear).factors(self.labels))
            elif product is not None:
                self._add_product(block.family, *product.factors(block))
            else:
                unpacked = Block(block.family, torch.mul(*block.factors(value.labels)), False)
                self._add(unpacked.mapped(linear))

    def _add(self, block: Block) -> None:
        if earlier := self.blocks.get(block.family):
            block = Block(block.family, block.generators + earlier.generators, block.packed)
        self.blocks[block.family] = block

    def _add_product(self, family: Family, left: Tensor, right: Tensor) -> None:
        earlier = self.blocks.get(family)
        total = left * right if earlier is None else torch.addcmul(earlier.generators, left, right)
        self.blocks[family] = Block(family, total, False)


def _dense_families(inputs: Sequence[Zonotope], kept: Sequence[bool], room: Room) -> set[Family]:
    """Those that are unpacked already, and those that must be and fit. The input's come first."""
    spread = {
        block.family: block.unpacked_count
        for value, keeps in zip(inputs, kept, strict=True)
        for block in value.blocks
        if not (block.packed and keeps)
    }
    dense = {block.family for value in inputs for block in value.blocks if not block.packed}
    count = sum(spread[family] for family in dense)
    for family in sorted(spread, key=lambda family: not family.of_input):
        if family not in dense and room.allows(count + spread[family]):
            dense.add(family)
            count += spread[family]
    return dense
