"""Blocks of noise symbols and their generators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.batching import anywhere, largest, region_count
from tightmax.core.rounding import FLOOR, TINY, inflate
from tightmax.core.row_balls import RowBalls
from tightmax.core.tensors import PIECE, by_pieces, pieces
from tightmax.ops import LinearOp


@dataclass(frozen=True, eq=False)
class Family:
    """Groups of symbols that arose together. Its identity ties their uses in different values.

    Each group is a vector in a unit ball whose dual norm is `dual`; a group of one is an interval.
    While the family is packed, group `g` lives in `part[g]` and is stored in `layer[g]`. In a batch
    of regions, each has zero generators for the groups that are not `live` in it.
    """

    dual: float
    part: Tensor
    layer: Tensor
    live: Tensor
    of_input: bool


@dataclass(frozen=True, eq=False)
class NewSymbols:
    """A family for some entries, before it has generators. `stored_in` gives each one's layer."""

    family: Family
    stored_in: Tensor
    layers: int
    packed: bool

    @classmethod
    def of(
        cls, groups: Tensor, chosen: Tensor, labels: Tensor, of_input: bool, dual: float
    ) -> NewSymbols | None:
        """The `chosen` entries share symbols where `groups` gives them one number."""
        places = largest(chosen).flatten().nonzero()[:, 0]
        if not len(places):
            return None
        group, parts = groups.take(places).unique(return_inverse=True)[1], labels.take(places)
        part = parts.new_zeros(int(group.max()) + 1).scatter(0, group, parts)
        packed = bool((part[group] == parts).all() and part.min() < part.max())
        layer = ranks(part if packed else torch.zeros_like(part))
        live = torch.zeros_like(part).scatter(0, group, chosen.flatten()[places].long())
        stored_in = labels.new_zeros(labels.numel()).scatter(0, places, layer[group])
        stored_in = torch.where(chosen, stored_in.reshape(labels.shape), -1)
        family = Family(dual, part, layer, live, of_input)
        return cls(family, stored_in, int(layer.max()) + 1, packed)

    def block(self, generators: Tensor) -> Block:
        """For generators (slots, *shape)."""
        family, slots, device = self.family, len(generators), generators.device
        layers = torch.arange(self.layers, device=device).reshape(-1, *[1] * generators.dim())
        if self.layers == 1 and not anywhere(self.stored_in < 0):
            stored = generators[None].contiguous()
        else:
            stored = torch.where(self.stored_in == layers, generators, 0.0).contiguous()
        if family.dual == 1:  # a cube is a product of intervals
            layer = (family.layer[:, None] * slots + torch.arange(slots, device=device)).flatten()
            part, live = (own.repeat_interleave(slots) for own in (family.part, family.live))
            family = replace(family, part=part, layer=layer, live=live)
            stored = stored.flatten(0, 1)[:, None]
        return Block(family, stored, self.packed)


def ranks(numbers: Tensor) -> Tensor:
    """How many equal numbers come before each."""
    ordered, order = numbers.sort(stable=True)
    places = torch.arange(len(order), device=order.device)
    return places.scatter(0, order, places - torch.searchsorted(ordered, ordered))


@dataclass(frozen=True, eq=False)
class Block:
    """Generators (groups, slots, *shape) of a family; or (layers, slots, *shape) when packed."""

    family: Family
    generators: Tensor
    packed: bool

    @property
    def slots(self) -> int:
        return self.generators.shape[1]

    @property
    def count(self) -> int:
        return len(self.generators) * self.slots

    @property
    def unpacked_count(self) -> int:
        return len(self.family.part) * self.slots

    def live_count(self, unpacked: bool) -> Tensor | int:
        """`count` or `unpacked_count`, as each region would have it alone."""
        part, live = self.family.part, self.family.live
        if region_count() == 1:
            return self.unpacked_count if unpacked else self.count
        if unpacked or not self.packed:
            return live.sum() * self.slots
        return live.new_zeros(int(part.max()) + 1).index_add(0, part, live).max() * self.slots

    @property
    def batch(self) -> Tensor:
        return self.generators.flatten(0, 1)

    def with_batch(self, batch: Tensor) -> Block:
        return replace(self, generators=batch.unflatten(0, self.generators.shape[:2]))

    def mapped(self, linear: LinearOp) -> Block:
        """Maps that only move or scale are quick, and many of them need no copy."""
        numbers = PIECE if linear.mixes else math.inf
        return self.with_batch(by_pieces(linear.apply, self.batch, numbers))

    def sizes(self) -> Tensor:
        """Of each stored group or layer, for each of its slots."""
        return torch.linalg.vector_norm(self.generators.detach().flatten(1), 1, 1) / self.slots

    def selected(self, kept: Tensor) -> Block:
        """A new family of the stored groups or layers that are `kept`."""
        family = self.family
        own = kept[family.layer] if self.packed else kept
        layer = (kept.cumsum(0) - 1)[family.layer][own] if self.packed else family.layer[own]
        family = replace(family, part=family.part[own], layer=layer, live=family.live[own])
        return Block(family, self.generators if kept.all() else self.generators[kept], self.packed)

    def factors(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A mask and generators whose product is this packed block, unpacked."""
        own = labels == self.family.part.reshape(-1, 1, *[1] * labels.dim())
        layers = self.generators
        return own.to(layers.dtype), layers if len(layers) == 1 else layers[self.family.layer]

    def radius(self) -> Tensor:
        """Of each entry, before rounding."""
        total = self.generators.new_zeros(())
        for groups in _pieces(self.generators, 0):
            if groups.shape[1] == 1:
                norms = groups[:, 0].abs()
            elif self.family.dual == 2:
                norms = sum(
                    (slots.square().sum(1) for slots in _pieces(groups, 1)), total.new_zeros(())
                )
                norms = (norms + FLOOR).sqrt()
            else:
                norms = torch.maximum(groups.amax(1), -groups.amin(1))
            total = total + norms.sum(0)
        return total

    def rounded(self, axis: int) -> tuple[Block, Tensor]:
        """A block whose ℓ2 balls hold each row of this one, to within the error returned.

        An ℓ1 ball has only its vertices to cover, which takes far less than the ℓ2 ball around it.
        """
        if self.family.dual != math.inf or self.generators.shape[1] < self.generators.shape[axis]:
            return self, self.generators.new_zeros(())
        points = _pieces(self.generators.movedim((1, axis), (-2, -1)), 0)
        root, missed = map(torch.cat, zip(*map(ellipsoids.around_points, points), strict=True))
        block = replace(self, generators=root.movedim((-1, -2), (1, axis)))
        return block, inflate(missed.sum(0), len(missed)).movedim(-1, axis)

    def add_row_shapes(self, axis: int, shapes: Tensor) -> Tensor:
        """Add `Σ GGᵀ/s` over the groups to `shapes` (rows, n, n) and return `Σ s`, for `s = ‖G‖_F`.

        The rows run along `axis`.
        """
        total = self.generators.new_zeros(())
        for groups in _pieces(self.generators.movedim(axis, -1), 0):
            squares = torch.linalg.vector_norm(groups, dim=-1, keepdim=True).square()
            sizes = (squares.sum(1, keepdim=True) + FLOOR).sqrt()
            total = total + sizes.sum((0, 1))
            for slots in _pieces(groups, 1):
                scaled = (slots * sizes.rsqrt()).reshape(-1, *shapes.shape[:2]).movedim(0, 1)
                if region_count() == 1:
                    shapes.baddbmm_(scaled.mT, scaled)
                else:  # vmap has no form of that in place
                    shapes.add_(scaled.mT @ scaled)
        return total


def _pieces(generators: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Small enough that scratch copies stay in the cache."""
    return pieces(generators, axis, PIECE / 4)


def row_ellipsoids(
    blocks: Sequence[Block], loose: Tensor, balls: RowBalls | None, axis: int
) -> Tensor:
    """`P = (Σ s)·Σ GGᵀ/s` over the groups of symbols, by Cauchy-Schwarz, as a factor.

    A ball of radius `ρ` counts as a box of `ρ/√n` in each entry does, if that is less than its own.
    """
    rounded = [block.rounded(axis) for block in blocks]
    blocks = [block for block, _ in rounded]
    loose = sum((missed for _, missed in rounded), loose)
    if balls is not None:
        even = inflate(balls.along(axis) * loose.shape[axis] ** -0.5, 4)
        loose = loose + torch.where(even < balls.box.mean(axis, keepdim=True), even, balls.box)
    loose = loose.movedim(axis, -1) + TINY
    total = loose.sum(-1, keepdim=True)
    shapes = torch.diag_embed(loose.reshape(-1, loose.shape[-1]))
    for block in blocks:
        total = total + block.add_row_shapes(axis, shapes)
    steps = 2 * sum(block.count for block in blocks) + loose.shape[-1] + 16
    return ellipsoids.factor(shapes.reshape(*loose.shape, -1).mul_(total[..., None]), steps)
