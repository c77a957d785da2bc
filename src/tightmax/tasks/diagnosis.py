"""Where the distance between a bound and the truth comes from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tightmax.core.input_set import total
from tightmax.core.options import Deadline
from tightmax.engines.backward import Enclosure, Record, lower_plane
from tightmax.engines.tuning import tuned_positions
from tightmax.ops import Softmax
from tightmax.ops.nonlinear import unit_rows
from tightmax.search.strategy import ROUNDS, solve
from tightmax.tasks import questions
from tightmax.tasks.verify import as_problem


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
class Diagnosis:
    """`slack` is for the hardest clause, before branching, at the input where its bound is least.

    Both tuples are empty if no pass finished in time.
    """

    centre: np.ndarray
    slack: tuple[Slack, ...] = ()
    attention: tuple[AttentionRange, ...] = ()

    def _repr_html_(self) -> str:
        from tightmax.visual.report import display

        return display(self)


@torch.no_grad()
def diagnose(
    net: Any, spec: Any, label: Any = None, *, timeout: float | None = 20, **options: Any
) -> Diagnosis:
    """Takes what `verify` takes. Of a file with several regions, it looks at the first."""
    deadline, net = Deadline.after(timeout), questions.as_network(net)
    chosen = replace(questions.checked_options(**options), branch=False, attack=False)
    stated = questions.as_property(spec, label)
    if stated is None:
        question = questions.about_label(net, spec, label)
    elif stated.cases:
        question = next(questions.about_property(net, stated))
    else:
        return Diagnosis(np.full(net.input_shape, np.nan))
    problem, _ = as_problem(question, chosen)
    # An aim that no bound meets makes the search tighten even what is already proved.
    progress = solve(
        replace(problem, enough=lambda _: np.inf), chosen, deadline.share(0.7), ROUNDS[:2]
    )
    centre, enclosure = question.region.centre.numpy(), progress.enclosure
    if enclosure is None:
        return Diagnosis(centre)
    attention = tuple(
        AttentionRange(node.name, box.lower.cpu().numpy(), box.upper.cpu().numpy())
        for node, box in zip(enclosure.graph.nodes, enclosure.boxes[1:], strict=True)
        if isinstance(node.op, Softmax)
    )
    return Diagnosis(
        centre, _slack(enclosure, progress.members[progress.open[0]], deadline), attention
    )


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
