"""Interval arithmetic through the graph: the cheapest and loosest bounds."""

from collections.abc import Sequence

from tightmax.core.budget import Budget
from tightmax.core.graph import Graph, Node
from tightmax.core.interval import Interval
from tightmax.ops import NonlinearOp, Op


class Undefined(Exception):
    """The bounds cannot show that a layer stays in its domain, as with a divisor that may be 0."""


def check_domain(node: Node, boxes: Sequence[Interval]) -> None:
    if isinstance(node.op, NonlinearOp) and not node.op.is_defined_on(*boxes):
        kind = type(node.op).__name__
        raise Undefined(f"the input of layer {node.name!r} may leave the domain of its {kind}")


def interval_bounds(graph: Graph, box: Interval, budget: Budget | None = None) -> Interval:
    boxes = [box]
    for node in graph.nodes:
        assert isinstance(node.op, Op)
        inputs = [boxes[source] for source in node.inputs]
        check_domain(node, inputs)
        with (budget or Budget()).watch_pass(graph):
            boxes.append(node.op.interval(*inputs))
    return boxes[-1]
