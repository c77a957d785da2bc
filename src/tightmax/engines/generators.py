"""Blocks of noise symbols and their generators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.rounding import TINY

# Numbers in one piece of a block.
_PIECE = 2**20


@dataclass(frozen=True, eq=False)
class Family:
    """Groups of symbols that arose together. Its identity ties their uses in different values.

    Each group is a vector in a unit ball whose dual norm is `dual`; a group of one is an interval.
    While the family is packed, group `g` lives in lane `lane[g]` and is stored in `layer[g]`.
    """

    dual: float
    lane: Tensor
    layer: Tensor
    of_input: bool


@dataclass(frozen=True, eq=False)
class Block:
    """Generators (groups, slots, *shape) of a family; or (layers, slots, *shape) when packed."""

    family: Family
    generators: Tensor
    packed: bool

    @property
    def count(self) -> int:
        return self.generators.shape[0] * self.generators.shape[1]

    @property
    def unpacked_count(self) -> int:
        return len(self.family.lane) * self.generators.shape[1]

    @property
    def batch(self) -> Tensor:
        return self.generators.flatten(0, 1)

    def with_batch(self, batch: Tensor) -> "Block":
        return replace(self, generators=batch.unflatten(0, self.generators.shape[:2]))

    def factors(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A mask and generators whose product is this packed block, unpacked."""
        own = labels == self.family.lane.reshape(-1, 1, *[1] * labels.dim())
        layers = self.generators
        return own.to(layers.dtype), layers if len(layers) == 1 else layers[self.family.layer]

    def radius(self) -> Tensor:
        """Of each entry, before rounding."""
        if self.generators.shape[1] == 1:
            return sum((piece.abs().sum(0) for piece in self._pieces(self.batch)), self._zero)
        if self.family.dual == 2:
            norms = ((piece.square().sum(1) + TINY**2).sqrt() for piece in self._pieces())
        else:
            norms = (piece.abs().amax(1) for piece in self._pieces())
        return sum((piece.sum(0) for piece in norms), self._zero)

    @property
    def _zero(self) -> Tensor:
        return self.generators.new_zeros(())

    def _pieces(self, groups: Tensor | None = None) -> tuple[Tensor, ...]:
        """Whole groups, so few at a time that scratch copies stay small."""
        groups = self.generators if groups is None else groups
        return groups.split(max(1, _PIECE // groups[0].numel()))

    def row_shapes(self, axis: int) -> tuple[Tensor, Tensor]:
        """`Σ s` and `Σ GGᵀ/s` over the groups, for each row along `axis`, with `s = ‖G‖_F`."""
        total = shape = self._zero
        for piece in self._pieces():
            rows = piece.movedim(axis, -1)
            squares = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square()
            sizes = (squares.sum(1, keepdim=True) + TINY**2).sqrt()
            scaled = (rows * sizes.rsqrt()).flatten(0, 1).movedim(0, -2)
            total, shape = total + sizes.sum((0, 1)), shape + scaled.mT @ scaled
        return total, shape


def row_ellipsoids(blocks: Sequence[Block], loose: Tensor, axis: int) -> Tensor:
    """`P = (Σ s)·Σ GGᵀ/s` over the groups of symbols, by Cauchy-Schwarz, as a factor."""
    loose = loose.movedim(axis, -1) + TINY
    total, shape = loose.sum(-1, keepdim=True), torch.diag_embed(loose)
    for block in blocks:
        sizes, shapes = block.row_shapes(axis)
        total, shape = total + sizes, shape + shapes
    steps = 2 * sum(block.count for block in blocks) + loose.shape[-1] + 16
    return ellipsoids.factor(total[..., None] * shape, steps)


def new_block(
    generators: Tensor,
    groups: Tensor,
    dual: float,
    labels: Tensor,
    room: int,
    of_input: bool = False,
) -> Block | None:
    """Fresh symbols for generators (slots, *shape), packed by lane where they allow it.

    Entries share symbols when `groups`, shaped like them, gives them one number; −1 means none.
    Returns None if there are no symbols, or if they need more than `room` generators.
    """
    slots, shape = len(generators), labels.shape
    places = (groups.reshape(-1) >= 0).nonzero()[:, 0]
    if not len(places):
        return None
    group = groups.reshape(-1)[places].unique(return_inverse=True)[1]
    lanes = labels.reshape(-1)[places]
    lane = lanes.new_zeros(int(group.max()) + 1).scatter(0, group, lanes)
    layer = torch.arange(len(lane), device=lane.device)
    packed = bool((lane[group] == lanes).all() and lane.min() < lane.max())
    if packed:
        ordered, order = lane.sort(stable=True)
        layer = layer.scatter(0, order, layer - torch.searchsorted(ordered, ordered))
    layers = int(layer.max()) + 1
    if layers * slots > room:
        return None
    stored = generators.new_zeros(layers, slots, labels.numel())
    stored[layer[group], :, places] = generators.reshape(slots, -1)[:, places].T
    stored = stored.reshape(layers, slots, *shape)
    if dual == 1:  # a cube is a product of intervals
        layer = (layer[:, None] * slots + torch.arange(slots, device=lane.device)).flatten()
        lane, stored = lane.repeat_interleave(slots), stored.flatten(0, 1)[:, None]
    return Block(Family(dual, lane, layer, of_input), stored, packed)
