"""Choosing the positions of relaxations, by projected gradient ascent in float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.casting import cast
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.engines.backward import ByValue, Enclosure, Record, lower_bounds, lower_plane
from tightmax.ops.nonlinear import unit_rows


@dataclass
class Ascent:
    """Adam's steps (Kingma and Ba, 2015), with short memories that suit a piecewise linear goal."""

    rate: float
    decay: float
    steps: int = 0
    mean: Tensor | float = 0.0
    power: Tensor | float = 0.0

    def step(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        if isinstance(self.mean, Tensor) and isinstance(self.power, Tensor):
            self.mean.lerp_(gradient, 0.4)
            self.power.lerp_(gradient.square(), 0.1)
        else:
            self.mean, self.power = gradient.clone(), gradient.square()
        self.steps += 1
        rate = self.rate * self.decay ** (self.steps - 1)
        return (self.power + 1e-30).rsqrt_().mul_(self.mean).mul_(rate)


def starting_positions(enclosure: Enclosure, objective: ByValue) -> dict[int, Tensor]:
    record = Record()
    lower_plane(enclosure, objective, None, record)
    starts = {v: enclosure.relaxations[v - 1].start(w) for v, w in record.weights.items()}
    return {v: start for v, start in starts.items() if start is not None}


def tuned_positions(
    enclosure: Enclosure,
    objective: ByValue,
    steps: int,
    deadline: Deadline,
    goal: Tensor | float = math.inf,
    start: ByValue | None = None,
) -> dict[int, Tensor]:
    """For each item of the batch, the best float64 positions found. Stops once all pass `goal`."""
    rough, objective = cast((enclosure, dict(objective)), torch.float32)
    with torch.no_grad():
        start = start or starting_positions(rough, objective)
    if not start:
        return {}
    flat = torch.cat([p.reshape(len(p), -1) for p in start.values()], 1).float().nan_to_num(0.5)

    def unflattened(joined: Tensor) -> dict[int, Tensor]:
        parts = joined.split([position[0].numel() for position in start.values()], 1)
        return {v: part.reshape(start[v].shape) for v, part in zip(start, parts, strict=True)}

    best, chosen = flat.new_full((len(flat),), -math.inf), flat.clone()
    ascent = Ascent(0.4, 0.1 ** (1 / max(steps, 1)))
    for step in range(steps + 1):
        with torch.enable_grad():
            found = lower_bounds(rough, objective, unflattened(flat.requires_grad_()))
            score = found.sum()
        with torch.no_grad():
            chosen = torch.where((found > best)[:, None], flat, chosen)
            best = torch.maximum(best, found)
            if step == steps or (best > goal).all() or deadline.remaining <= 0:
                break
            flat = (flat + ascent.step(torch.autograd.grad(score, flat)[0])).clamp_(0, 1)
    return unflattened(chosen.double().clamp(0, 1))


def narrowed(
    enclosure: Enclosure,
    value: int,
    box: Interval,
    entries: Tensor,
    steps: int,
    options: Options,
    deadline: Deadline,
) -> Interval:
    """A value's `box`, met with backward bounds on as many of these flat entries as time allows."""
    lower, upper = box.lower.flatten(), box.upper.flatten()
    for chosen in entries.split(max(1, enclosure.rows_within(options) // 2)):
        if deadline.remaining <= 0:
            break
        rows = unit_rows(chosen, box.lower)
        objective = {value: torch.cat([rows, -rows])}
        positions = tuned_positions(enclosure, objective, steps, deadline) if steps else None
        below, above = lower_bounds(enclosure, objective, positions).chunk(2)
        lower = lower.scatter(0, chosen, torch.fmax(lower[chosen], below))
        upper = upper.scatter(0, chosen, torch.fmin(upper[chosen], -above))
    return Interval(lower.reshape(box.lower.shape), upper.reshape(box.lower.shape))
