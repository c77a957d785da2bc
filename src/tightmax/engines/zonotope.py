"""The set in which a value lies during the forward pass."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY, gamma, inflate
from tightmax.engines.generators import Block, new_block
from tightmax.ops import LinearOp
from tightmax.ops.nonlinear import Spread

# Loose error below this share of a value's radius is not worth a symbol.
NEGLIGIBLE = 2.0**-26


@dataclass(frozen=True, eq=False)
class Zonotope:
    """`value = centre + Σ blocks + e` with `|e| ≤ loose`; and `value` is in `known`.

    Loose error has no symbols, so it never cancels. `extent` is a cheap bound on the blocks and
    the loose error together. `labels` gives each entry's lane.
    """

    centre: Tensor
    blocks: tuple[Block, ...]
    loose: Tensor
    extent: Tensor
    known: Interval
    labels: Tensor

    @property
    def count(self) -> int:
        return sum(block.count for block in self.blocks)

    @cached_property
    def radius(self) -> Tensor:
        return self._summed(self.blocks, self.loose)

    @cached_property
    def box(self) -> Interval:
        return self.known.meet(Interval.around(self.centre, self.radius))

    @cached_property
    def magnitude(self) -> Tensor:
        return torch.fmax(inflate(self.centre.abs() + self.radius), self.box.magnitude)

    def _summed(self, blocks: Iterable[Block], loose: Tensor) -> Tensor:
        return inflate(sum((block.radius() for block in blocks), loose), self.count + 4)

    def radius_of(self, row_map: LinearOp) -> Tensor:
        whole = self._in_rows(-1)
        moved = (block.with_batch(row_map.apply(block.batch)) for block in whole.blocks)
        rounding = row_map.rounding(self.radius)
        assert rounding is not None
        return self._summed(moved, row_map.absolute(whole.loose[None])[0] + 2 * rounding)

    def ellipsoid(self, axis: int = -1) -> Tensor:
        """`P = (Σ s)·Σ GGᵀ/s` over the groups of symbols, by Cauchy-Schwarz, as a factor."""
        whole = self._in_rows(axis)
        loose = whole.loose.movedim(axis, -1) + TINY
        total, shape = loose.sum(-1, keepdim=True), torch.diag_embed(loose)
        for block in whole.blocks:
            sizes, shapes = block.row_shapes(axis)
            total, shape = total + sizes, shape + shapes
        return ellipsoids.factor(total[..., None] * shape, 2 * self.count + loose.shape[-1] + 16)

    def _in_rows(self, axis: int) -> "Zonotope":
        """Without packed blocks if a row along `axis` crosses lanes."""
        packed = [block for block in self.blocks if block.packed]
        if not packed or (self.labels == self.labels.narrow(axis, 0, 1)).all():
            return self
        return self.loosened(packed)

    def loosened(self, blocks: list[Block]) -> "Zonotope":
        """With these blocks folded into the loose error."""
        rest = tuple(block for block in self.blocks if block not in blocks)
        return replace(self, blocks=rest, loose=self._summed(blocks, self.loose))

    def with_spread(self, spread: Spread, room: int, of_input: bool = False) -> "Zonotope":
        """Plus an error with symbols of its own, or loose if they do not fit."""
        radius = spread.radius
        rows = torch.arange(radius[..., 0].numel(), device=radius.device)
        used = spread.generators.any(0).any(-1, keepdim=True)
        groups = torch.where(used, rows.reshape(used.shape), -1).expand(radius.shape)
        room -= self.count
        block = new_block(spread.generators, groups, spread.dual, self.labels, room, of_input)
        grown = replace(self, extent=inflate(self.extent + radius))
        if block is None:
            return replace(grown, loose=inflate(self.loose + radius))
        return replace(grown, blocks=(*self.blocks, block))

    def promoted(self, room: int) -> "Zonotope":
        """With a symbol for each loose error that matters, the largest first if room is short."""
        loose, extent = self.loose.detach(), self.extent.detach()
        chosen = (loose > NEGLIGIBLE * (extent + extent.mean())) & (
            loose > 2.0**-40 * self.centre.abs()
        )
        places = torch.arange(loose.numel(), device=loose.device).reshape(loose.shape)
        room -= self.count
        while room > 0 and chosen.any():
            groups = torch.where(chosen, places, -1)
            block = new_block(self.loose[None], groups, 1, self.labels, room, not self.blocks)
            if block is not None:
                rest = torch.where(chosen, 0.0, self.loose)
                return replace(self, blocks=(*self.blocks, block), loose=rest)
            chosen &= loose > loose[chosen].median()
        return self

    def merged(self, blocks: list[Block], room: int, of_input: bool) -> "Zonotope":
        """With these blocks and the loose error replaced by one ellipsoid for each row."""
        factor = replace(self, blocks=tuple(blocks)).ellipsoid()
        rest = tuple(block for block in self.blocks if block not in blocks)
        zero = torch.zeros_like(self.loose)
        bare = replace(
            self, blocks=rest, loose=zero, extent=self._summed(rest, zero), known=self.box
        )
        return bare.with_spread(Spread(factor.movedim(-1, 0), 2), room, of_input)

    def reset(self, chosen: Tensor) -> "Zonotope":
        """With the chosen entries replaced by their known range."""
        middle = self.known.midpoint
        radius = self.known.reach(middle)
        blocks = (b.with_batch(torch.where(chosen, 0.0, b.batch)) for b in self.blocks)
        return replace(
            self,
            centre=torch.where(chosen, middle, self.centre),
            blocks=tuple(blocks),
            loose=torch.where(chosen, radius, self.loose),
            extent=torch.where(chosen, radius, self.extent),
        )


def from_range(known: Interval, labels: Tensor) -> Zonotope:
    centre = known.midpoint
    radius = known.reach(centre)
    return Zonotope(centre, (), radius, radius, known, labels)


def mapped(
    inputs: list[Zonotope], maps: Iterable[LinearOp], kept: tuple[bool, ...], room: int
) -> tuple[tuple[Block, ...], Tensor, Tensor]:
    """Blocks, loose error and extent of the sum of the maps of the inputs, before rounding.

    A packed family stays so if every edge that carries it keeps its lanes. Otherwise it is
    unpacked or, if that would pass `room`, folded into the loose error of those edges alone.
    """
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

    blocks: dict[object, Block] = {}
    looses, extents = [], []
    for value, linear, keeps in zip(inputs, maps, kept, strict=True):
        lost = [block for block in value.blocks if block.family not in dense and not keeps]
        value = value.loosened(lost) if lost else value
        loose, extent = linear.absolute(torch.stack([value.loose, value.extent]))
        looses.append(loose)
        extents.append(extent)
        for block in value.blocks:
            block = block.unpacked(value.labels) if block.family in dense else block
            batch = linear.apply(block.batch)
            if block.family in blocks:
                batch = batch + blocks[block.family].batch
            blocks[block.family] = block.with_batch(batch)
    steps = 1 + gamma(len(inputs))
    return (
        tuple(blocks.values()),
        sum(looses[1:], looses[0]) * steps,
        sum(extents[1:], extents[0]) * steps,
    )
