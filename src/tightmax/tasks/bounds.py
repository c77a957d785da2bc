"""Bounds on every output of a network over a region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightmax.core.batching import for_each
from tightmax.core.budget import Budget
from tightmax.core.options import Deadline, OutOfTime
from tightmax.core.regions import Ball
from tightmax.core.sets import InputSet
from tightmax.core.settings import standard_settings
from tightmax.core.tensors import cast
from tightmax.engines.bound import bound
from tightmax.engines.plan import EFFORTS
from tightmax.readers.agreement import check_region
from tightmax.tasks import questions


@dataclass(frozen=True)
class Bounds:
    """Every output lies in `[lower, upper]`, for every input of the region. Both are float64.

    `notes` say what made them looser than the effort allows, and what would help.
    """

    lower: Any
    upper: Any
    notes: tuple[str, ...] = ()


@standard_settings()
def bounds(
    net: Any, region: Any, *, effort: int = 2, timeout: float | None = None, **options: Any
) -> Bounds:
    """Bound each output of a network over a `Box` or a `Ball`, or over each of a list of them.

    For a list, the bounds have a leading axis. They are tensors if a region was given as tensors or
    the network is trainable, and NumPy arrays otherwise. `effort` runs from 0 (interval arithmetic)
    to 3. After `timeout` seconds the best bounds so far come back. An output that cannot be bounded
    gets infinite ends.
    """
    deadline, plan = Deadline.after(timeout), EFFORTS[questions.checked_effort(effort)]
    net, chosen = questions.as_network(net), questions.checked_options(**options)
    regions = region if (is_list := isinstance(region, list | tuple)) else [region]
    sets = [questions.as_input_set(each, net) for each in regions]
    budget, graph = Budget.of(net.graph, chosen.memory, deadline), net.graph
    graph = graph if chosen.device == "cpu" else cast(graph, None, chosen.device)
    obstacles = dict[str, None]()

    def ends(inputs: InputSet) -> tuple[Tensor, ...]:
        found = bound(plan, graph, inputs, chosen, budget)
        obstacles[found.obstacle or "the time ran out" * found.timed_out] = None
        return found.outputs.lower, found.outputs.upper

    upper = torch.full((len(sets), *net.output_shape), math.inf, dtype=torch.float64)
    lower, most = -upper, budget.regions(graph)
    try:
        for start in range(0, len(sets), most):
            batch = sets[start : start + most]
            check_region(net, *batch, deadline=deadline)
            for places, found in for_each(ends, cast(tuple(batch), None, chosen.device), most):
                places = [start + place for place in places]
                lower[places], upper[places] = (end.cpu() for end in found)
    except OutOfTime:
        obstacles["the time ran out"] = None
    notes = [f"{cause[0].upper()}{cause[1:]}." for cause in obstacles if cause]
    results = (_as_given(end if is_list else end[0], regions) for end in (lower, upper))
    return Bounds(*results, notes=(*budget.notes, *notes))  # type: ignore[misc]


def _as_given(end: Tensor, regions: Sequence[Any]) -> Any:
    given = (
        part for r in regions for part in ((r.x,) if isinstance(r, Ball) else (r.lower, r.upper))
    )
    if (tensor := next((part for part in given if isinstance(part, Tensor)), None)) is not None:
        return end.to(tensor.device)
    return end if end.requires_grad else end.numpy()
