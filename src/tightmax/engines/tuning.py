"""Backward bounds on chosen entries, with the relaxations' positions tuned in float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.ascent import Ascent
from tightmax.core.batching import anywhere, largest, with_gradient
from tightmax.core.budget import Budget
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline
from tightmax.core.tensors import cast
from tightmax.engines.backward import ByValue, Enclosure, Record, lower_bounds, lower_plane
from tightmax.ops.nonlinear import unit_rows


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
        found, gradient = with_gradient(
            lambda joined: lower_bounds(rough, objective, unflattened(joined)), flat
        )
        chosen = torch.where((found > best)[:, None], flat, chosen)
        best = torch.maximum(best, found)
        if step == steps or not anywhere(~(best > goal)) or deadline.remaining <= 0:
            break
        flat = (flat + ascent.step(gradient())).clamp(0, 1)
    return unflattened(chosen.double().clamp(0, 1))


@dataclass(frozen=True, eq=False)
class Tightened:
    """A range after one more batch of backward `rows`, and the positions that were tuned for them.

    Of `n` flat entries, row `i` is the lower end of entry `i`, and row `n + i` its upper end.
    """

    box: Interval
    rows: Tensor
    positions: dict[int, Tensor]


def tightened(
    enclosure: Enclosure,
    value: int,
    box: Interval,
    urgency: Tensor,
    most: int,
    steps: int,
    budget: Budget,
    goal: Tensor | None = None,
) -> Iterator[Tightened]:
    """Meet a value's `box` with backward bounds on the `most` rows of highest `urgency` above 0.

    Tuning stops once the rows of a batch pass their `goal`.
    """
    size, shape = box.lower.numel(), box.lower.shape
    ends = torch.cat([box.lower.flatten(), -box.upper.flatten()])
    count = min(most, int(largest((urgency > 0).sum())))
    order = urgency.argsort(descending=True, stable=True)[:count]
    for rows in order.split(enclosure.rows_within(budget)) if count else ():
        signs = torch.where(rows < size, 1, -1).reshape(-1, *[1] * len(shape))
        objective, positions = {value: unit_rows(rows % size, box.lower) * signs}, {}
        with budget.watch(len(rows) * enclosure.entries / 8):
            if steps:
                level = math.inf if goal is None else goal[rows]
                until = budget.deadline.share(0.8)
                positions = tuned_positions(enclosure, objective, steps, until, level)
            found = lower_bounds(enclosure, objective, positions)
        found = torch.where(urgency[rows] > 0, torch.fmax(ends[rows], found), ends[rows])
        ends = ends.scatter(0, rows, found)
        box = Interval(ends[:size].reshape(shape), -ends[size:].reshape(shape))
        yield Tightened(box, rows, positions)
