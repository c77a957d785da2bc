"""The set in which a value lies during the forward pass."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import inflate
from tightmax.engines.forward.generators import Block, new_block, row_ellipsoids
from tightmax.ops import LinearOp
from tightmax.ops.nonlinear import Spread

# Loose error below this share of a value's radius is not worth a symbol.
NEGLIGIBLE = 2.0**-20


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
        whole = self._in_rows(axis)
        return row_ellipsoids(whole.blocks, whole.loose, axis)

    def vertices(self) -> tuple[Tensor, Tensor] | None:
        if len(self.blocks) != 1 or self._in_rows(-1) is not self:
            return None
        (block,) = self.blocks
        is_hull = block.family.dual == math.inf and len(block.generators) == 1
        return (block.batch, self.loose) if is_hull else None

    def _in_rows(self, axis: int) -> Zonotope:
        """Without packed blocks if a row along `axis` crosses lanes."""
        packed = [block for block in self.blocks if block.packed]
        if not packed or (self.labels == self.labels.narrow(axis, 0, 1)).all():
            return self
        return self.loosened(packed)

    def loosened(self, blocks: list[Block]) -> Zonotope:
        """With these blocks folded into the loose error."""
        rest = tuple(block for block in self.blocks if block not in blocks)
        return replace(self, blocks=rest, loose=self._summed(blocks, self.loose))

    def with_spread(self, spread: Spread, room: int, of_input: bool = False) -> Zonotope:
        """Plus an error with symbols of its own, or loose if they do not fit."""
        radius = spread.radius
        rows = torch.arange(radius[..., 0].numel(), device=radius.device)
        largest = radius.detach().amax(-1, keepdim=True)
        used = largest > NEGLIGIBLE * largest.nan_to_num(0, 0).max()
        groups = torch.where(used, rows.reshape(used.shape), -1).expand(radius.shape)
        room -= self.count
        block = new_block(spread.generators, groups, spread.dual, self.labels, room, of_input)
        grown = replace(self, extent=inflate(self.extent + radius))
        if block is None:
            return replace(grown, loose=inflate(self.loose + radius))
        loose = inflate(self.loose + torch.where(used, 0.0, radius))
        return replace(grown, blocks=(*self.blocks, block), loose=loose)

    def promoted(self, room: int) -> Zonotope:
        """With a symbol for each loose error that matters, the largest first if room is short."""
        loose, extent = self.loose.detach(), self.extent.detach()
        chosen = (loose > NEGLIGIBLE * (extent + extent.mean())) & (
            loose > 2.0**-32 * self.centre.abs()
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

    def merged(self, blocks: list[Block], room: int, of_input: bool) -> Zonotope:
        """With these blocks and the loose error replaced by one ellipsoid for each row."""
        factor = replace(self, blocks=tuple(blocks)).ellipsoid()
        rest = tuple(block for block in self.blocks if block not in blocks)
        zero = torch.zeros_like(self.loose)
        bare = replace(
            self, blocks=rest, loose=zero, extent=self._summed(rest, zero), known=self.box
        )
        return bare.with_spread(Spread(factor.movedim(-1, 0), 2), room, of_input)

    def reset(self, chosen: Tensor) -> Zonotope:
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
