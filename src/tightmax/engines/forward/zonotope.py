"""The set in which a value lies during the forward pass."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tightmax.core.batching import anywhere
from tightmax.core.ellipsoids import row_lengths
from tightmax.core.interval import Interval
from tightmax.core.rounding import inflate
from tightmax.core.row_balls import RowBalls, length_of_runs
from tightmax.core.sets import InputSet
from tightmax.engines.forward.generators import Block, NewSymbols, ranks, row_ellipsoids
from tightmax.engines.forward.room import Room
from tightmax.ops import LinearOp
from tightmax.ops.spreads import AnySpread, Spread

# Loose error below this share of a value's radius is not worth a symbol.
NEGLIGIBLE = 2.0**-20


@dataclass(frozen=True, eq=False)
class Zonotope:
    """`value = centre + Σ blocks + e + b`, with `|e| ≤ loose` and `b` in `balls`; and in `known`.

    Neither `e` nor `b` has symbols, so they never cancel. `balls` hold what should have symbols,
    but found no room. `extent` is a cheap bound on all but the centre. `labels` gives each entry's
    part.
    """

    centre: Tensor
    blocks: tuple[Block, ...]
    loose: Tensor
    extent: Tensor
    known: Interval
    labels: Tensor
    balls: RowBalls | None = None

    @classmethod
    def of(cls, region: InputSet, labels: Tensor, room: Room) -> Zonotope:
        given = region.generators
        radius, group, moves = given.radius, given.group, given.group >= 0
        bare = cls(region.centre, (), radius, radius, region.box, labels)
        if given.dual == 1:  # intervals get their symbols once something needs them
            return bare
        bare, slot = replace(bare, loose=torch.zeros_like(radius)), ranks(group.flatten())
        slot = torch.where(moves, slot.reshape(group.shape), -1)
        slots = torch.arange(int(slot.max()) + 1, device=slot.device)
        new = NewSymbols.of(group, moves, labels, of_input=True, dual=given.dual)
        if new is None or not room.allows(new.layers * len(slots)):
            largest = torch.where(moves, radius.max(), 0.0)
            return replace(bare, balls=RowBalls.of(radius, length_of_runs(largest, group)))
        generators = (slot == slots.reshape(-1, *[1] * slot.dim())) * radius
        return replace(bare, blocks=(new.block(generators),))

    @property
    def count(self) -> int:
        return sum(block.count for block in self.blocks)

    @cached_property
    def radius(self) -> Tensor:
        return self._summed(self.blocks, self.symbol_free)

    @cached_property
    def box(self) -> Interval:
        return self.known.meet(Interval.around(self.centre, self.radius))

    @cached_property
    def magnitude(self) -> Tensor:
        return torch.fmax(inflate(self.centre.abs() + self.radius), self.box.magnitude)

    @property
    def symbol_free(self) -> Tensor:
        """Bound on `|e + b|`."""
        return self.loose if self.balls is None else inflate(self.loose + self.balls.box)

    def _summed(self, blocks: Iterable[Block], loose: Tensor) -> Tensor:
        return inflate(sum((block.radius() for block in blocks), loose), self.count + 4)

    def radius_of(self, row_map: LinearOp) -> Tensor:
        whole, rounding = self._in_rows(-1), row_map.rounding(self.radius)
        assert rounding is not None
        loose = row_map.absolute(whole.loose[None])[0] + 2 * rounding
        if self.balls is not None:
            box = row_map.absolute(self.balls.box[None])[0]
            balls = row_map.on_balls(self.balls, box)
            loose = loose + (balls.box if balls else box)
        return self._summed((block.mapped(row_map) for block in whole.blocks), loose)

    def ellipsoid(self, axis: int = -1) -> Tensor:
        whole = self._in_rows(axis)
        return row_ellipsoids(whole.blocks, whole.loose, self.balls, axis)

    def row_length(self, axis: int = -1) -> Tensor:
        whole = self._in_rows(axis)
        lengths = [row_lengths(b.generators, b.family.dual, axis) for b in whole.blocks]
        lengths += [self.balls.along(axis)] if self.balls else []
        found = inflate(sum(lengths, RowBalls.of(whole.loose, None, axis).radius), len(lengths))
        return RowBalls.of(self.radius, found, axis).radius

    def one_ball(self) -> tuple[Spread, Tensor] | None:
        if len(self.blocks) != 1 or len(self.blocks[0].generators) != 1 or self.balls:
            return None
        (block,) = self.blocks
        is_whole = self._in_rows(-1) is self
        return (Spread(block.batch, block.family.dual), self.loose) if is_whole else None

    def _in_rows(self, axis: int) -> Zonotope:
        """Without packed blocks if a row along `axis` has several parts."""
        packed = [block for block in self.blocks if block.packed]
        if not packed or (self.labels == self.labels.narrow(axis, 0, 1)).all():
            return self
        return replace(self, blocks=self._others(packed), loose=self._summed(packed, self.loose))

    def _others(self, blocks: Sequence[Block]) -> tuple[Block, ...]:
        return tuple(block for block in self.blocks if block not in blocks)

    def without_symbols(self, blocks: Sequence[Block]) -> Zonotope:
        """With only the lengths of these blocks' rows kept."""
        lost = replace(self, blocks=tuple(blocks), loose=torch.zeros_like(self.loose), balls=None)
        rest = replace(self, blocks=self._others(blocks))
        return rest._plus(lost.radius, lost.row_length() if self.centre.dim() else None)

    def _plus(self, box: Tensor, radius: Tensor | None = None) -> Zonotope:
        if not box.dim():
            return replace(self, loose=inflate(self.loose + box))
        return replace(self, balls=RowBalls.of(box, radius).plus(self.balls))

    def fitted(self, room: Room) -> Zonotope:
        """With the symbols that matter most, if not all fit. Nothing else may share them."""
        if room.allows(self.count):
            return self
        sizes = [block.sizes() * (1 + 2**10 * block.family.of_input) for block in self.blocks]
        costs = [torch.full_like(s, b.slots) for s, b in zip(sizes, self.blocks, strict=True)]
        order = torch.cat(sizes).argsort(descending=True)
        kept = (torch.cat(costs)[order].cumsum(0) <= room.count)[order.argsort()]
        pairs = list(zip(self.blocks, kept.split([*map(len, sizes)]), strict=True))
        lost = [block.selected(~mask) for block, mask in pairs if not mask.all()]
        blocks = tuple(block.selected(mask) for block, mask in pairs if mask.any())
        return replace(self, blocks=(*blocks, *lost), known=self.box).without_symbols(lost)

    def with_spread(self, spread: AnySpread, room: Room, of_input: bool = False) -> Zonotope:
        """Plus an error with symbols of its own, if they fit. Rows that barely move get none."""
        radius = spread.radius
        rows = torch.arange(radius[..., 0].numel(), device=radius.device)
        largest = radius.detach().amax(-1, keepdim=True)
        used = (largest > NEGLIGIBLE * largest.nan_to_num(0, 0).max()).expand(radius.shape)
        groups = rows.reshape(largest.shape).expand(radius.shape)
        new = NewSymbols.of(groups, used, self.labels, of_input, spread.dual)
        grown = replace(self, extent=inflate(self.extent + radius))
        if new is None:
            return replace(grown, loose=inflate(self.loose + radius))
        if not room.allows(self.count + new.layers * spread.slots):
            return replace(grown, balls=spread.balls.plus(self.balls))
        blocks = (*self.blocks, new.block(spread.generators))
        loose = inflate(self.loose + torch.where(used, 0.0, radius))
        return replace(grown, blocks=blocks, loose=loose)

    def promoted(self, room: Room) -> Zonotope:
        """With a symbol for each loose error that matters, the largest first if room is short."""
        loose, extent = self.loose.detach(), self.extent.detach()
        wanted = loose > NEGLIGIBLE * (extent + extent.mean())
        chosen = wanted = wanted & (loose > 2.0**-32 * self.centre.abs())
        if not anywhere(wanted):
            return self
        places = torch.arange(loose.numel(), device=loose.device).reshape(loose.shape)
        found = replace(self, loose=torch.where(wanted, 0.0, self.loose))
        while new := NewSymbols.of(places, chosen, self.labels, not self.blocks, 1):
            if room.allows(self.count + new.layers):
                found = replace(found, blocks=(*self.blocks, new.block(self.loose[None])))
                break
            share = max(room.count - self.count, 0) / new.layers
            rank = math.ceil((1 - 0.95 * share) * int(chosen.sum()))
            chosen = chosen & (loose > loose[chosen].kthvalue(rank).values)
        return found if chosen is wanted else found._plus(self.loose.where(wanted & ~chosen, 0.0))

    def with_sparse_rows_loose(self) -> Zonotope:
        """Few symbols hold such a row far better than its ball does."""
        if (balls := self.balls) is None:
            return self
        loose = inflate(self.loose + balls.box.where(balls.is_sparse, 0.0))
        return replace(self, loose=loose, balls=balls.without(balls.is_sparse))

    def merged(self, blocks: Sequence[Block], room: Room, of_input: bool) -> Zonotope:
        """With these blocks and all that has no symbols replaced by one ellipsoid for each row."""
        factors = replace(self, blocks=tuple(blocks)).ellipsoid()
        rest, zero = self._others(blocks), torch.zeros_like(self.loose)
        bare = Zonotope(self.centre, rest, zero, self._summed(rest, zero), self.box, self.labels)
        return bare.with_spread(Spread.of_ellipsoids(factors), room, of_input)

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
            balls=self.balls and self.balls.without(chosen),
        )
