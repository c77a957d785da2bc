"""Where the distance between a bound and the truth comes from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tightmax.core.budget import Budget
from tightmax.core.display import Displayed
from tightmax.core.options import Deadline
from tightmax.core.regions import Ball, as_numbers, fitted
from tightmax.core.sets import BallSet, InputSet
from tightmax.core.settings import standard_settings
from tightmax.core.tensors import total
from tightmax.engines.backward import Enclosure, Record, lower_plane
from tightmax.engines.tuning import tuned_positions
from tightmax.ops import Softmax
from tightmax.ops.nonlinear import unit_rows
from tightmax.search.strategy import ROUNDS, solve
from tightmax.tasks import questions


@dataclass(frozen=True)
class Slack:
    """What one layer's relaxation gives up. The amounts add up to the margin less its bound."""

    layer: str
    operator: str
    amount: float


@dataclass(frozen=True, eq=False)
class AttentionRange:
    """The certified range of one softmax's output, (..., queries, keys)."""

    layer: str
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True, eq=False)
class Origin:
    """What changes are measured from: the input of a ball, which has a `norm`, or a box's midpoint.

    The norm runs over `axes`, or over all if that is None.
    """

    point: np.ndarray
    norm: float | None = None
    axes: tuple[int, ...] | None = None

    def distance(self, x: np.ndarray) -> float:
        """In the ball's norm, or else the largest change. Of several balls, the greatest."""
        change = torch.tensor(x.astype(np.float64).reshape(self.point.shape) - self.point)
        return float(torch.linalg.vector_norm(change, self.norm or np.inf, self.axes).max())


@dataclass(frozen=True, eq=False)
class Diagnosis(Displayed):
    """`slack` is for the hardest clause, before branching, at the input where its bound is least.

    Both tuples are empty if no pass finished in time. `origin` is None unless there is one region.
    """

    origin: Origin | None
    slack: tuple[Slack, ...] = ()
    attention: tuple[AttentionRange, ...] = ()


@standard_settings()
@torch.no_grad()
def diagnose(
    net: Any, spec: Any, label: Any = None, *, timeout: float | None = 20, **options: Any
) -> Diagnosis:
    """Takes what `verify` takes. Of a file with several regions, it looks at the first."""
    deadline, stated = Deadline.after(timeout), questions.as_property(spec, label)
    net = questions.as_network(net, stated)
    chosen = replace(questions.checked_options(**options), branch=False, attack=False)
    if stated is None:
        question = questions.about_label(net, spec, label)
    elif stated.cases:
        question = next(questions.about_property(net, stated))
    else:
        return Diagnosis(None)
    problem, _ = questions.as_problem(question, chosen)
    # An aim that no bound meets makes the search tighten even what is already proved.
    problem = replace(problem, replay=None, goal=lambda margins: torch.full_like(margins, np.inf))
    progress = solve(
        problem, chosen, Budget.of(net.graph, chosen.memory, deadline.share(0.7)), ROUNDS[:2]
    )
    # A counterexample may lie in any of several regions.
    origin = None if stated and len(stated.cases) > 1 else _origin(spec, question.region)
    if (enclosure := progress.enclosure) is None:
        return Diagnosis(origin)
    attention = tuple(
        AttentionRange(node.name, box.lower.cpu().numpy(), box.upper.cpu().numpy())
        for node, box in zip(enclosure.graph.nodes, enclosure.boxes[1:], strict=True)
        if isinstance(node.op, Softmax)
    )
    return Diagnosis(
        origin, _slack(enclosure, progress.members[progress.open[0]], deadline), attention
    )


def _origin(spec: Any, region: InputSet) -> Origin:
    if not isinstance(spec, Ball):
        return Origin(region.centre.numpy())
    x = fitted(torch.atleast_1d(as_numbers(spec.x, "x")), tuple(region.centre.shape))
    return Origin(x.numpy(), float(spec.norm), region.axes if isinstance(region, BallSet) else None)


def _slack(enclosure: Enclosure, rows: torch.Tensor, deadline: Deadline) -> tuple[Slack, ...]:
    graph, record = enclosure.graph, Record()
    objective = {len(graph.nodes): unit_rows(rows, enclosure.boxes[-1].lower)}
    positions = tuned_positions(enclosure, objective, 20, deadline)
    slope, offset = lower_plane(enclosure, objective, positions, record)
    best = int((enclosure.region.minimum(slope) + offset).nan_to_num(-np.inf).argmax())
    values, found = graph.trace(enclosure.region.minimiser(slope)), []
    for value, planes in sorted(record.planes.items()):
        node = graph.nodes[value - 1]
        pairs = zip(planes.slopes, node.inputs, strict=True)
        below = planes.offset + sum(total(own * values[source]) for own, source in pairs)
        amount = total(record.weights[value] * values[value]) - below
        found.append(Slack(node.name, type(node.op).__name__, float(amount[best])))
    return tuple(found)
