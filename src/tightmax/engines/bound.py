"""The one route to a bound: intervals, the forward pass, then backward bounds and their tuning."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightmax.core.batching import anywhere, largest
from tightmax.core.budget import Budget
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.options import Options, OutOfTime
from tightmax.core.sets import InputSet
from tightmax.engines.backward import Enclosure
from tightmax.engines.forward.propagation import enclose
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.engines.plan import Plan
from tightmax.engines.tuning import Tightened, tightened

# From lower bounds on the flat outputs to the level that each has yet to pass, or −inf for none.
type Goal = Callable[[Tensor], Tensor]

# So many rows get a backward bound on any plan.
FEWEST_ROWS = 16


@dataclass
class Bound:
    """What is known of a graph on a region. `ranges` has one for every value, if any."""

    outputs: Interval
    ranges: tuple[Interval, ...] | None = None
    enclosure: Enclosure | None = None  # of this plan, if its forward pass ended
    tuned: Tightened | None = None  # the rows that were furthest from their goal
    timed_out: bool = False
    obstacle: str = ""  # why the forward pass could not end, if not for lack of time


def bound(
    plan: Plan,
    graph: Graph,
    region: InputSet,
    options: Options,
    budget: Budget,
    earlier: Bound | None = None,
    goal: Goal | None = None,
) -> Bound:
    """Both ends of every output or, with a `goal`, the lower ends until they pass it.

    `earlier` holds on this region or a larger one. When time runs out, the best so far comes back.
    """
    endless = region.centre.new_full(graph.output_shape, math.inf)
    found = (
        Bound(earlier.outputs, earlier.ranges) if earlier else Bound(Interval(-endless, endless))
    )
    try:
        if earlier is None:
            with contextlib.suppress(Undefined):
                found.outputs = found.outputs.meet(interval_bounds(graph, region.box, budget))
        if plan.relaxes and anywhere(_urgency(found.outputs, goal)[0] > 0):
            found.enclosure = enclose(plan, graph, region, options, budget, found.ranges)
            found.ranges = found.enclosure.boxes
            found.outputs = found.outputs.meet(found.ranges[-1])
            _go_backward(found, found.enclosure, plan, budget, goal)
    except Undefined as error:
        found.obstacle = str(error)
    except OutOfTime:
        found.timed_out = True
    return found


def _go_backward(
    found: Bound, enclosure: Enclosure, plan: Plan, budget: Budget, goal: Goal | None
) -> None:
    """First without tuning, if that may be enough."""
    last, most = len(enclosure.graph.nodes), int(min(plan.outputs / enclosure.entries, 2**40))
    budget = budget.at("the output", enclosure.size)
    for tunes in (True,) if goal is None else (False, True)[: 1 + bool(plan.tuning_steps)]:
        urgency, levels = _urgency(found.outputs, goal)
        rows = max(1, int(largest((urgency > 0).sum())))
        steps = tunes * min(plan.tuning_steps, most // rows)
        for batch in tightened(
            enclosure, last, found.outputs, urgency, max(most, FEWEST_ROWS), steps, budget, levels
        ):
            found.outputs, found.tuned = batch.box, found.tuned or (batch if steps else None)


def _urgency(outputs: Interval, goal: Goal | None) -> tuple[Tensor, Tensor | None]:
    """For each row of `Tightened`, how far it is from done; and its goal."""
    lower, upper = outputs.lower.detach().flatten(), outputs.upper.detach().flatten()
    if goal is None:
        return (upper - lower).nan_to_num(math.inf).repeat(2), None
    levels = goal(lower)
    is_open = (levels > -math.inf) & ~((lower > levels) & (lower < math.inf))
    return torch.where(is_open, math.pi - lower.atan(), 0.0), levels
