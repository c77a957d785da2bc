"""A product of intervals."""

import torch
from torch import Tensor

from tightmax.core.sets.base import Generators, InputSet


class BoxSet(InputSet):
    @property
    def centre(self) -> Tensor:
        return self.box.midpoint

    @property
    def generators(self) -> Generators:
        moves = self.box.lower < self.box.upper
        places = torch.arange(moves.numel(), device=moves.device).reshape(moves.shape)
        return Generators(self.box.reach(self.centre), torch.where(moves, places, -1), 1)

    @property
    def splittable(self) -> Tensor:
        return (self.inner.lower < self.inner.upper).flatten().nonzero()[:, 0]

    def minimiser(self, slope: Tensor) -> Tensor:
        return torch.where(slope > 0, self.inner.lower, self.inner.upper)

    def steepest(self, slope: Tensor) -> Tensor:
        return slope.sign() * (self.inner.upper - self.inner.lower) / 2
