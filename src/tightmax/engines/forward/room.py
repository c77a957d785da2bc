"""How many generators the forward pass may hold at one place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.batching import agreed, largest
from tightmax.core.budget import Budget, Use


@dataclass(frozen=True)
class Room:
    """Each generator has `entries` numbers. Past `worthwhile` numbers, they cost too much time."""

    budget: Budget
    entries: int
    worthwhile: float

    @property
    def count(self) -> int:
        return self.budget.count(Use.GENERATORS, self.entries)

    def allows(self, count: int) -> bool:
        return self.budget.allows(Use.GENERATORS, count * self.entries)

    def is_crowded(self, count: Tensor | int) -> bool:
        """Whether so many should give way to fewer. Each region may have its own count."""
        if agreed(count * self.entries > self.worthwhile):
            return True
        return not self.allows(int(largest(torch.as_tensor(count))))
