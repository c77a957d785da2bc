"""Blocks of noise symbols and their generators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core import ellipsoids
from tightmax.core.rounding import FLOOR, TINY, inflate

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

    def with_batch(self, batch: Tensor) -> Block:
        return replace(self, generators=batch.unflatten(0, self.generators.shape[:2]))

    def factors(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A mask and generators whose product is this packed block, unpacked."""
        own = labels == self.family.lane.reshape(-1, 1, *[1] * labels.dim())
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
                    (part.square().sum(1) for part in _pieces(groups, 1)), total.new_zeros(())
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
        pieces = _pieces(self.generators.movedim((1, axis), (-2, -1)), 0)
        root, missed = map(torch.cat, zip(*map(ellipsoids.around_points, pieces), strict=True))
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
            for part in _pieces(groups, 1):
                scaled = (part * sizes.rsqrt()).reshape(-1, *shapes.shape[:2]).movedim(0, 1)
                shapes.baddbmm_(scaled.mT, scaled)
        return total


def _pieces(generators: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Small enough that scratch copies stay in the cache."""
    return generators.split(max(1, _PIECE * generators.shape[axis] // generators.numel()), axis)


def row_ellipsoids(blocks: Sequence[Block], loose: Tensor, axis: int) -> Tensor:
    """`P = (Σ s)·Σ GGᵀ/s` over the groups of symbols, by Cauchy-Schwarz, as a factor."""
    rounded = [block.rounded(axis) for block in blocks]
    blocks = [block for block, _ in rounded]
    loose = sum((missed for _, missed in rounded), loose).movedim(axis, -1) + TINY
    total, shapes = (
        loose.sum(-1, keepdim=True),
        torch.diag_embed(loose.reshape(-1, loose.shape[-1])),
    )
    for block in blocks:
        total = total + block.add_row_shapes(axis, shapes)
    steps = 2 * sum(block.count for block in blocks) + loose.shape[-1] + 16
    return ellipsoids.factor(shapes.reshape(*loose.shape, -1).mul_(total[..., None]), steps)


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
    if layers == 1 and len(places) == labels.numel():
        stored = generators[None].contiguous()
    else:
        stored = generators.new_zeros(layers, slots, labels.numel())
        stored[layer[group], :, places] = generators.reshape(slots, -1)[:, places].T
        stored = stored.reshape(layers, slots, *shape)
    if dual == 1:  # a cube is a product of intervals
        layer = (layer[:, None] * slots + torch.arange(slots, device=lane.device)).flatten()
        lane, stored = lane.repeat_interleave(slots), stored.flatten(0, 1)[:, None]
    return Block(Family(dual, lane, layer, of_input), stored, packed)
