"""Zonotopes through linear maps, with their symbols kept packed for as long as they can be."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tightmax.core.rounding import gamma
from tightmax.engines.forward.generators import Block, Family
from tightmax.engines.forward.packed_products import PackedProduct
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.ops import LinearOp
from tightmax.ops.nonlinear import Spread


@dataclass
class Image:
    """The sum of the maps of some zonotopes, without its centre and before rounding.

    `extent` bounds the blocks, the spreads and the loose error together. `labels` are its lanes.
    """

    labels: Tensor
    loose: Tensor
    extent: Tensor
    blocks: dict[Family, Block] = field(default_factory=dict)
    spreads: list[Spread] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        inputs: Sequence[Zonotope],
        maps: Sequence[LinearOp],
        kept: Sequence[bool],
        labels: Tensor,
        room: int,
    ) -> Image:
        """A packed family stays so if every edge that carries it keeps its lanes.

        Otherwise it is unpacked or, if that would pass `room`, loses its symbols on those edges.
        """
        dense, zero = _dense_families(inputs, kept, room), inputs[0].centre.new_zeros(())
        image = cls(labels, zero, zero)
        for value, linear, keeps in zip(inputs, maps, kept, strict=True):
            image._include(value, linear, keeps, dense)
        steps = 1 + gamma(2 * len(inputs))
        image.loose, image.extent = image.loose * steps, image.extent * steps
        return image

    def _include(self, value: Zonotope, linear: LinearOp, keeps: bool, dense: set[Family]) -> None:
        crossing = None
        if not keeps and any(block.packed for block in value.blocks):
            crossing = PackedProduct.of(linear, value.labels)
        lost = [block for block in value.blocks if block.family not in dense and not keeps]
        if lost and crossing is None:
            value = value.loosened(lost)
        elif lost and crossing is not None:
            if isinstance(found := crossing.without_symbols(lost), Spread):
                self.spreads.append(found)
            else:
                self.loose = self.loose + found
        loose, extent = linear.absolute(torch.stack([value.loose, value.extent]))
        self.loose, self.extent = self.loose + loose, self.extent + extent
        for block in value.blocks:
            if block in lost:
                continue
            if not (block.packed and block.family in dense):
                self._add(block.with_batch(linear.apply(block.batch)))
            elif keeps:
                image = block.with_batch(linear.apply(block.batch))
                self._add_product(block.family, *image.factors(self.labels))
            elif crossing is not None:
                self._add_product(block.family, *crossing.factors(block))
            else:
                block = Block(block.family, torch.mul(*block.factors(value.labels)), False)
                self._add(block.with_batch(linear.apply(block.batch)))

    def _add(self, block: Block) -> None:
        if earlier := self.blocks.get(block.family):
            block = Block(block.family, block.generators + earlier.generators, block.packed)
        self.blocks[block.family] = block

    def _add_product(self, family: Family, left: Tensor, right: Tensor) -> None:
        earlier = self.blocks.get(family)
        total = left * right if earlier is None else torch.addcmul(earlier.generators, left, right)
        self.blocks[family] = Block(family, total, False)


def _dense_families(inputs: Sequence[Zonotope], kept: Sequence[bool], room: int) -> set[Family]:
    """Those that are unpacked already, and those that must be and fit. The input's come first."""
    spread = {
        block.family: block.unpacked_count
        for value, keeps in zip(inputs, kept, strict=True)
        for block in value.blocks
        if not (block.packed and keeps)
    }
    dense = {block.family for value in inputs for block in value.blocks if not block.packed}
    room -= sum(spread[family] for family in dense)
    for family in sorted(spread, key=lambda family: not family.of_input):
        if family not in dense and spread[family] <= room:
            dense.add(family)
            room -= spread[family]
    return dense
