"""The domains that a branch-and-bound search has yet to settle."""

import math

import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use

# What is stored about a batch of domains: tensors with one leading axis.
Domains = tuple[Tensor, ...]


def select(domains: Domains, chosen: Tensor) -> Domains:
    return tuple(part[chosen] for part in domains)


def _checked(bounds: Tensor) -> Tensor:
    """NaN bounds nothing, and neither does +inf, which only overflow makes."""
    return bounds.nan_to_num(-math.inf, -math.inf, -math.inf)


class Frontier:
    """A priority queue within a memory budget. It hands out the lowest bounds first.

    Past half of the budget it hands out the newest instead, which closes domains about as fast as
    it opens them. Any that still do not fit are given up, and their bounds stay in `bound`.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget.at("the branching")
        self.dropped = math.inf  # the least bound of the domains that have left for good
        self.size = 0
        self._pushes = self._capacity = 0
        self._store: Domains = ()  # bounds, ages, then the domains' own parts

    @property
    def bound(self) -> float:
        """A lower bound over everything pushed, provided that what was popped has come back."""
        return (
            min(self.dropped, float(self._store[0][: self.size].min()))
            if self.size
            else self.dropped
        )

    def drop(self, bounds: Tensor) -> None:
        if len(bounds):
            self.dropped = min(self.dropped, float(_checked(bounds).min()))

    def push(self, bounds: Tensor, domains: Domains, goal: float) -> None:
        """Keep the domains whose bound is not above the goal."""
        bounds = _checked(bounds)
        left = ~(bounds > goal)
        self._pushes += 1
        parts = select((bounds, torch.full_like(bounds, self._pushes), *domains), left)
        each = sum(part[0].nbytes for part in (bounds, bounds, *domains)) / 8
        self._capacity = self.budget.count(Use.DOMAINS, each)
        self.budget.allows(Use.DOMAINS, each * (self.size + len(parts[0])))
        count = max(0, min(len(parts[0]), self._capacity - self.size))
        self.drop(torch.cat([bounds[~left], parts[0][count:]]))
        if not self._store or self.size + count > len(self._store[0]):
            length = min(max(2 * (self.size + count), 64), self._capacity)
            grown = tuple(part.new_empty(length, *part.shape[1:]) for part in parts)
            for new, old in zip(grown, self._store, strict=False):
                new[: self.size] = old[: self.size]
            self._store = grown
        for stored, part in zip(self._store, parts, strict=True):
            stored[self.size : self.size + count] = part[:count]
        self.size += count

    def pop(self, count: int) -> tuple[Tensor, Domains]:
        count = min(count, self.size)
        crowded = self.size > self._capacity / 2
        priority = self._store[1][: self.size] if crowded else -self._store[0][: self.size]
        taken = priority.topk(count).indices
        bounds, _, *domains = select(self._store, taken)
        # Fill the gaps with the last entries.
        staying = torch.ones(self.size, dtype=torch.bool, device=taken.device).index_fill(
            0, taken, False
        )
        self.size -= count
        gaps, movers = taken[taken < self.size], staying[self.size :].nonzero()[:, 0] + self.size
        for stored in self._store:
            stored[gaps] = stored[movers]
        return bounds, tuple(domains)
