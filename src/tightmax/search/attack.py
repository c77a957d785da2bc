"""Looking for counterexamples by projected gradient descent (Madry et al., 2018)."""

import math

import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.sets import InputSet
from tightmax.core.tensors import cast
from tightmax.search.problem import MOST_POINTS, Progress


def random_points(region: InputSet, count: int, generator: torch.Generator) -> Tensor:
    """Points of the region. About half of the entries sit at an end of their range."""
    lower, upper = region.inner.lower, region.inner.upper
    share = torch.rand(count, *lower.shape, generator=generator, dtype=torch.float32).to(lower)
    share[::2] = (3 * share[::2] - 1).clamp(0, 1)
    return region.project(lower.lerp(upper, share))


def attack(progress: Progress, starts: int, steps: int, budget: Budget, seed: int = 0) -> None:
    """Descend on each open clause from its worst point so far, and from `starts − 1` others.

    If not all of those fit, the clauses that are nearest to holding come first.
    """
    region = cast(progress.problem.region, torch.float32)
    room = min(budget.passes(Use.ATTACK, progress.problem.graph), MOST_POINTS if steps else 1)
    clauses = progress.members.new_tensor(progress.open)
    clauses = clauses[progress.attacked[clauses].argsort(stable=True)[:room]]
    if not len(clauses) or budget.deadline.remaining <= 0:
        return
    targets = clauses.repeat(starts)[:room]
    others = random_points(region, len(targets) - len(clauses), torch.Generator().manual_seed(seed))
    points = torch.cat([progress.worst(clauses).float(), others])
    heading = torch.zeros_like(points)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            margins = progress.margins(points.requires_grad_())
            loss = margins.gather(1, targets[:, None]).sum()
        progress.try_points(points.detach(), margins.detach())
        if step == steps or budget.deadline.remaining <= 0:
            return
        gradient = torch.autograd.grad(loss, points)[0].nan_to_num(0.0, 0.0, 0.0)
        heading = heading / 2 + _unit(gradient)
        # Steps shrink from across the region to a hundredth of it.
        length = 0.01 + (1 + math.cos(math.pi * step / steps)) ** 2 / 4
        points = region.project(points.detach() - length * region.steepest(heading))


def _unit(batch: Tensor) -> Tensor:
    size = batch.abs().reshape(len(batch), -1).amax(1).reshape(-1, *[1] * (batch.dim() - 1))
    return batch / torch.where(size > 0, size, 1.0)
