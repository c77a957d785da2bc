"""One forward pass of a zonotope, which gives every range and every relaxation."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.graph import Graph, Node
from tightmax.core.input_set import DUAL_NORM, InputSet
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, inflate
from tightmax.engines.backward import Enclosure, Transposed
from tightmax.engines.generators import new_block
from tightmax.engines.intervals import check_domain
from tightmax.engines.lanes import Lanes
from tightmax.engines.tuning import narrowed
from tightmax.engines.zonotope import Zonotope, from_range, mapped
from tightmax.ops import LinearOp, NonlinearOp
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.nonlinear import Relaxation
from tightmax.ops.tangents import has_room_for_matrices

# Bytes of the memory budget per stored number: its own 8, and scratch copies.
BYTES_PER_NUMBER = 24


@dataclass(frozen=True)
class Effort:
    """How hard a pass tries. Work is counted in numbers: generators or rows, times entries.

    Past `symbols`, errors are merged into ellipsoids. Up to `tightening` goes into backward bounds
    on the entries whose relaxations lose most, tuned for `steps` steps.
    """

    symbols: float = 4e6
    tightening: float = 0.0
    steps: int = 0


def enclose(
    graph: Graph,
    region: InputSet,
    options: Options,
    effort: Effort,
    deadline: Deadline,
    lanes: Lanes | None = None,
    known: tuple[Interval, ...] | None = None,
) -> Enclosure:
    """`known` holds ranges from an earlier pass over the same region or a larger one."""
    lanes = lanes or Lanes.of(graph, region.centre.device)

    def room(value: int, numbers: float = math.inf) -> int:
        numbers = min(numbers, options.memory * 1e9 / BYTES_PER_NUMBER)
        return int(numbers / lanes.widest_ahead[value])

    values = {0: _from_region(region, lanes.labels[0], room(0))}
    boxes, relaxations = [region.box], list[Relaxation]()
    for value, node in enumerate(graph.nodes, 1):
        deadline.check()
        last = value - 1
        if _needs_symbols(graph, lanes, last):
            values[last] = values[last].promoted(room(last))
        if lanes.is_cut[last]:
            values[last] = _reduced(
                values[last], lanes.mixes_ahead[last], room(last, effort.symbols), room(last)
            )
        inputs = [values[source] for source in node.inputs]
        if isinstance(node.op, LinearOp):
            result, relaxation = _linear(node.op, inputs, lanes, value, room(last))
        else:
            if isinstance(node.op, Elementwise) and effort.tightening:
                so_far = Enclosure(graph, region, tuple(boxes), tuple(relaxations))
                box = _tightened(so_far, node, inputs[0].box, effort, options, deadline)
                inputs = [replace(inputs[0], known=box)]
            for source, ranges in zip(node.inputs, inputs, strict=True):
                boxes[source] = ranges.box
            result, relaxation = _nonlinear(node, inputs, lanes, value, room(last), options)
        values[value] = (
            result if known is None else replace(result, known=result.known.meet(known[value]))
        )
        boxes.append(values[value].known)
        relaxations.append(relaxation)
        for source in set(node.inputs):
            if lanes.readers[source][-1] == value:
                del values[source]
    boxes[-1] = values[len(graph.nodes)].box
    return Enclosure(graph, region, tuple(boxes), tuple(relaxations))


def _from_region(region: InputSet, labels: Tensor, room: int) -> Zonotope:
    balls, start = region.balls, from_range(region.box, labels)
    if balls is None:
        return start
    # Number the free entries within each ball, and the balls themselves.
    ends = tuple(range(-len(balls.axes), 0))
    free = balls.free.movedim(balls.axes, ends)
    rows = free.flatten(ends[0])
    slot = (rows.cumsum(-1) - 1).reshape(free.shape).movedim(ends, balls.axes)
    ball = torch.arange(rows[..., 0].numel(), device=rows.device).reshape(*rows.shape[:-1], 1)
    groups = torch.where(rows, ball, -1).reshape(free.shape).movedim(ends, balls.axes)
    slots = torch.arange(int(slot.max()) + 1, device=rows.device)
    if len(slots) > room:
        return start
    radius = balls.radius * balls.free.double()
    generators = (slot == slots.reshape(-1, *[1] * slot.dim())) * radius
    block = new_block(generators, groups, DUAL_NORM[balls.norm], labels, room, of_input=True)
    if block is None:
        return start
    return Zonotope(balls.centre, (block,), torch.zeros_like(radius), radius, region.box, labels)


def _needs_symbols(graph: Graph, lanes: Lanes, value: int) -> bool:
    """Whether loose error could cancel, or grow, in what reads this value."""
    readers = lanes.readers[value]
    if len(readers) != 1:
        return True
    node = graph.nodes[readers[0] - 1]
    assert isinstance(node.op, LinearOp | NonlinearOp)
    return node.op.mixes or math.prod(node.shape) > math.prod(graph.shape_of(value))


def _reduced(value: Zonotope, mixes_ahead: bool, wanted: int, room: int) -> Zonotope:
    """With fewer generators if there are more than `wanted`. The input's own go last."""
    if not value.centre.dim() or not has_room_for_matrices(value.centre):
        return value
    merged_count = value.centre.numel() if mixes_ahead else value.centre.shape[-1]
    for of_input in (False, True):
        costs = {b: b.unpacked_count if mixes_ahead else b.count for b in value.blocks}
        # Unpacked, the input's symbols are all that ties the lanes together.
        blocks = [b for b in costs if b.family.of_input == of_input and (b.packed or not of_input)]
        if sum(costs.values()) > wanted and sum(costs[b] for b in blocks) > 1.25 * merged_count:
            value = value.merged(blocks, room, of_input)
    return value


def _linear(
    op: LinearOp, inputs: list[Zonotope], lanes: Lanes, value: int, room: int
) -> tuple[Zonotope, Relaxation]:
    blocks, loose, extent = mapped(inputs, [op] * len(inputs), lanes.kept[value], room)
    centre = op.evaluate(*(x.centre[None] for x in inputs))[0]
    error = op.rounding(*(inflate(x.centre.abs() + x.extent) for x in inputs))
    if error is not None:
        # One `error` for the map itself, and one for the rounding of `loose` and `extent`.
        loose, extent = loose + 2 * error + TINY, extent + 4 * error + TINY
    known = op.interval(*(x.known for x in inputs))
    result = Zonotope(centre, blocks, loose, extent, known, lanes.labels[value])
    return result, Transposed.of(op, error)


def _nonlinear(
    node: Node, inputs: list[Zonotope], lanes: Lanes, value: int, room: int, options: Options
) -> tuple[Zonotope, Relaxation]:
    assert isinstance(node.op, NonlinearOp)
    check_domain(node, [x.box for x in inputs])
    relaxed = node.op.relax(*inputs, options=options)
    box, linear, labels = relaxed.box, relaxed.linearisation, lanes.labels[value]
    if linear is None:
        return from_range(box, labels), relaxed.planes
    inputs = [replace(x, extent=x.radius) for x in inputs]
    blocks, loose, extent = mapped(inputs, linear.tangents, lanes.kept[value], room)
    loose, extent = inflate(loose + linear.error), inflate(extent + 2 * linear.error)
    result = Zonotope(linear.centre, blocks, loose, extent, box, labels)
    for spread in linear.spreads:
        result = result.with_spread(spread, room)
    # The comparison is false for NaN, which therefore goes too.
    useful = linear.radius <= 2 * (box.upper - box.lower) + 2.0**-20 * (1 + box.magnitude)
    useful &= result.extent.isfinite() & result.centre.isfinite()
    return (result if useful.all() else result.reset(~useful)), relaxed.planes


def _tightened(
    so_far: Enclosure,
    node: Node,
    box: Interval,
    effort: Effort,
    options: Options,
    deadline: Deadline,
) -> Interval:
    """`box`, met with backward bounds on the entries whose lines are furthest apart."""
    assert isinstance(node.op, Elementwise)
    (source,) = node.inputs
    loss = node.op.lines(box, 1).gap(box).flatten()
    entries = sum(known.lower.numel() for known in so_far.boxes[: source + 1])
    count = min(int((loss > 0).sum()), int(effort.tightening / entries / 2))
    if not count:
        return box
    return narrowed(so_far, source, box, loss.topk(count).indices, effort.steps, options, deadline)
