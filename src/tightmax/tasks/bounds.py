"""Bounds on every output of a network over a region."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightmax.core.tensors import cast
from tightmax.core.graph import Graph, Network
from tightmax.core.sets import InputSet
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.core.regions import Ball
from tightmax.core.settings import standard_settings
from tightmax.engines.backward import lower_bounds
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.forward.propagation import Effort, enclose
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.engines.tuning import narrowed, tuned_positions
from tightmax.errors import InputError
from tightmax.ops import Dense
from tightmax.ops.nonlinear import unit_rows
from tightmax.readers.agreement import check_region
from tightmax.tasks import questions

# For each `effort`: that of the forward pass, the steps of tuning, and the most work that the
# backward bounds may take, in rows times entries times steps.
EFFORTS = {
    1: (Effort(4e6), 0, 1e8),
    2: (Effort(1e8, 1e8), 15, 1e9),
    3: (Effort(1e9, 1e9, 10), 50, 1e11),
}


@dataclass(frozen=True)
class Bounds:
    """Every output lies in `[lower, upper]`, for every input of the region. Both are float64."""

    lower: Any
    upper: Any


@standard_settings()
def bounds(
    net: Any, region: Any, *, effort: int = 2, timeout: float | None = None, **options: Any
) -> Bounds:
    """Bound each output of a network over a `Box` or a `Ball`.

    The bounds are tensors if the region was given as tensors or the network is trainable, and NumPy
    arrays otherwise. `effort` runs from 0 (interval arithmetic) to 3. After `timeout` seconds the
    best bounds so far come back. An output that cannot be bounded gets infinite ends.
    """
    deadline = Deadline.after(timeout)
    effort, net = checked_effort(effort), questions.as_network(net)
    chosen = options_for(net, options)
    inputs = questions.as_input_set(region, net)
    check_region(net, inputs)
    graph, inputs = cast((net.graph, inputs), None, chosen.device)
    found = output_range(graph, inputs, effort, chosen, deadline)
    ends = found.lower.cpu(), found.upper.cpu()
    given = (region.x,) if isinstance(region, Ball) else (region.lower, region.upper)
    tensors = [part for part in given if isinstance(part, Tensor)]
    if tensors or any(end.requires_grad for end in ends):
        return Bounds(*(end.to(tensors[0].device) if tensors else end for end in ends))
    return Bounds(*(end.numpy() for end in ends))


def options_for(net: Network, options: dict[str, Any]) -> Options:
    """Unless `memory` is given, a large model gets 24 times its dense weights, up to 8 GB."""
    if options.get("memory") is None:
        weights = [node.op.weight.value for node in net.graph.nodes if isinstance(node.op, Dense)]
        wanted = 24e-9 * sum(weight.nbytes for weight in weights)
        options = options | {"memory": min(max(wanted, Options.memory), 8.0)}
    return questions.checked_options(**options)


def checked_effort(effort: int) -> int:
    if effort not in (0, *EFFORTS):
        raise InputError(f"effort must be 0, 1, 2 or 3, not {effort!r}")
    return effort


def least_outputs(
    graph: Graph, region: InputSet, effort: int, options: Options, deadline: Deadline, lanes: Lanes
) -> Tensor:
    """Lower bounds on a vector of margins. Work stops once they are all above zero."""
    if not effort:
        deadline.check()
        return interval_bounds(graph, region.box).lower
    forward, steps, _ = EFFORTS[effort]
    enclosure = enclose(graph, region, options, forward, deadline, lanes)
    least = enclosure.boxes[-1].lower.nan_to_num(-math.inf, -math.inf, -math.inf)
    for rows in least.argsort().split(enclosure.rows_within(options)):
        objective = {len(graph.nodes): unit_rows(rows, least)}
        least[rows] = torch.fmax(least[rows], lower_bounds(enclosure, objective))
        if steps and (least[rows] <= 0).any():
            positions = tuned_positions(enclosure, objective, steps, deadline)
            least[rows] = torch.fmax(least[rows], lower_bounds(enclosure, objective, positions))
    return least


def output_range(
    graph: Graph, region: InputSet, effort: int, options: Options, deadline: Deadline
) -> Interval:
    endless = region.centre.new_full(graph.output_shape, math.inf)
    found = Interval(-endless, endless)
    with contextlib.suppress(Undefined):
        found = found.meet(interval_bounds(graph, region.box))
    if effort:
        forward, steps, work = EFFORTS[effort]
        with contextlib.suppress(Undefined, OutOfTime):
            enclosure = enclose(graph, region, options, forward, deadline)
            found = found.meet(enclosure.boxes[-1])
            widths = (found.upper - found.lower).detach().flatten()
            affordable = int(work / enclosure.entries / 2)
            widest = widths.topk(min(len(widths), max(affordable, 2))).indices
            steps = min(steps, affordable // len(widths))
            found = narrowed(enclosure, len(graph.nodes), found, widest, steps, options, deadline)
    return found
