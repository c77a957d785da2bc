"""One forward pass of a zonotope, which gives every range and every relaxation."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tightmax.core.graph import Graph, Node
from tightmax.core.input_set import DUAL_NORM, InputSet
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, inflate
from tightmax.engines.backward import Enclosure, Transposed
from tightmax.engines.forward.generators import new_block
from tightmax.engines.forward.images import Image
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.forward.zonotope import NEGLIGIBLE, Zonotope, from_range
from tightmax.engines.heap import reused_heap
from tightmax.engines.intervals import check_domain
from tightmax.engines.tuning import narrowed
from tightmax.ops import Dense, LinearOp, NonlinearOp
from tightmax.ops import deferred_errors as folding
from tightmax.ops.curves import Curve
from tightmax.ops.deferred_errors import Folded
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.nonlinear import Linearisation, Relaxation, Spread
from tightmax.ops.tangents import has_room_for_matrices

# Bytes of the memory budget per stored number: its own 8, and scratch copies.
BYTES_PER_NUMBER = 24
# A budget of this many gigabytes has room for the gaps in a heap that is never given back.
ROOMY = 4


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
    with reused_heap() if options.memory >= ROOMY else contextlib.nullcontext():
        return _Pass(graph, region, options, effort, deadline, lanes).run(known)


@dataclass
class _Pass:
    """The dictionaries hold, by value, what some later node has yet to read."""

    graph: Graph
    region: InputSet
    options: Options
    effort: Effort
    deadline: Deadline
    lanes: Lanes
    values: dict[int, Zonotope] = field(default_factory=dict)
    outlines: dict[int, Zonotope] = field(default_factory=dict)  # see `folding.by_parabolas`
    folds: dict[int, Spread] = field(default_factory=dict)  # errors to add after the one reader
    boxes: list[Interval] = field(default_factory=list)
    relaxations: list[Relaxation] = field(default_factory=list)

    def run(self, known: tuple[Interval, ...] | None) -> Enclosure:
        values = self.values
        values[0] = _from_region(self.region, self.lanes.labels[0], self._room(0))
        self.boxes.append(self.region.box)
        for value, node in enumerate(self.graph.nodes, 1):
            self.deadline.check()
            self._tidy(value - 1)
            step = self._linear if isinstance(node.op, LinearOp) else self._nonlinear
            values[value] = step(node, value)
            if known is not None:
                values[value] = replace(values[value], known=values[value].known.meet(known[value]))
            self.boxes.append(values[value].known)
            for source in set(node.inputs):
                if self.lanes.readers[source][-1] == value:
                    del values[source]
        self.boxes[-1] = values[len(self.graph.nodes)].box
        return self._so_far()

    def _so_far(self) -> Enclosure:
        return Enclosure(self.graph, self.region, tuple(self.boxes), tuple(self.relaxations))

    def _room(self, value: int, numbers: float = math.inf) -> int:
        """How many generators fit in the memory budget, and in `numbers`."""
        numbers = min(numbers, self.options.memory * 1e9 / BYTES_PER_NUMBER)
        return int(numbers / self.lanes.widest_ahead[value])

    def _tidy(self, value: int) -> None:
        """Give symbols to errors that need them, and merge symbols where there are too many."""
        if value in self.folds:
            return
        found, room = self.values.pop(value), self._room(value)
        if _needs_symbols(self.graph, self.lanes, value):
            found = found.promoted(room)
        if self.lanes.is_cut[value]:
            wanted = self._room(value, self.effort.symbols)
            found = _reduced(found, self.lanes.mixes_ahead[value], wanted, room)
        self.values[value] = found

    def _linear(self, node: Node, value: int) -> Zonotope:
        inputs, source = [self.values[source] for source in node.inputs], node.inputs[0]
        result, relaxation = self._through(node, inputs, value)
        self.relaxations.append(relaxation)
        if source in self.folds:
            result = result.with_spread(self.folds.pop(source), self._room(value))
        if folding.leads_to_parabolas(self.graph, self.lanes, value):
            self._outline(node, value, result)
        return result

    def _outline(self, node: Node, value: int, result: Zonotope) -> None:
        """Start an outline on the narrow side of a dense layer, or carry one on."""
        source = node.inputs[0]
        outline = self.outlines.pop(source, None)
        if isinstance(node.op, Dense):
            # Only a layer that narrows can have had a fold, which its input lacks.
            narrows = node.shape[-1] < self.graph.shape_of(source)[-1]
            narrow = result if narrows else self.values[source]
            if not has_room_for_matrices(narrow.centre):
                return
            outline = narrow.merged(list(narrow.blocks), self._room(value - 1), False)
            if narrows:
                self.outlines[value] = outline
                return
        if outline is not None:
            self.outlines[value] = self._through(node, [outline], value)[0]

    def _through(
        self, node: Node, inputs: list[Zonotope], value: int
    ) -> tuple[Zonotope, Relaxation]:
        op = node.op
        assert isinstance(op, LinearOp)
        image = self._image(inputs, [op] * len(inputs), value)
        centre = op.evaluate(*(x.centre[None] for x in inputs))[0]
        error = op.rounding(*(inflate(x.centre.abs() + x.extent) for x in inputs))
        loose, extent = image.loose, image.extent
        if error is not None:
            # One `error` for the map itself, and one for the rounding of `loose` and `extent`.
            loose, extent = loose + 2 * error + TINY, extent + 4 * error + TINY
        known, blocks = op.interval(*(x.known for x in inputs)), tuple(image.blocks.values())
        result = Zonotope(centre, blocks, loose, extent, known, image.labels)
        return result, Transposed.of(op, error)

    def _image(self, inputs: list[Zonotope], maps: Sequence[LinearOp], value: int) -> Image:
        lanes = self.lanes
        return Image.of(inputs, maps, lanes.kept[value], lanes.labels[value], self._room(value - 1))

    def _nonlinear(self, node: Node, value: int) -> Zonotope:
        assert isinstance(node.op, NonlinearOp)
        inputs = [self.values[source] for source in node.inputs]
        if isinstance(node.op, Elementwise) and self.effort.tightening:
            box = _tightened(
                self._so_far(), node, inputs[0].box, self.effort, self.options, self.deadline
            )
            inputs = [replace(inputs[0], known=box)]
        for source, ranges in zip(node.inputs, inputs, strict=True):
            self.boxes[source] = ranges.box
        check_domain(node, [x.box for x in inputs])
        relaxed = node.op.relax(*inputs, options=self.options)
        self.relaxations.append(relaxed.planes)
        box, linear = relaxed.box, relaxed.linearisation
        if linear is None:
            return from_range(box, self.lanes.labels[value])
        if fold := self._folded(node, value, inputs[0], linear):
            self.folds[value] = fold.spread
            result = self._linearised(inputs, fold.linearisation, box, value)
            return replace(result, extent=inflate(result.extent + fold.radius))
        result = self._linearised(inputs, linear, box, value)
        # The comparison is false for NaN, which therefore goes too.
        useful = linear.radius <= 2 * (box.upper - box.lower) + 2.0**-20 * (1 + box.magnitude)
        useful &= result.extent.isfinite() & result.centre.isfinite()
        return result if useful.all() else result.reset(~useful)

    def _linearised(
        self, inputs: list[Zonotope], linear: Linearisation, box: Interval, value: int
    ) -> Zonotope:
        image = self._image([replace(x, extent=x.radius) for x in inputs], linear.tangents, value)
        loose = inflate(image.loose + linear.error)
        extent, blocks = inflate(image.extent + 2 * linear.error), tuple(image.blocks.values())
        result = Zonotope(linear.centre, blocks, loose, extent, box, image.labels)
        for spread in (*linear.spreads, *image.spreads):
            result = result.with_spread(spread, self._room(value - 1))
        return result

    def _folded(self, node: Node, value: int, x: Zonotope, band: Linearisation) -> Folded | None:
        matrix = folding.reading_matrix(self.graph, self.lanes, value)
        outline = self.outlines.pop(node.inputs[0], None)
        if not isinstance(node.op, Elementwise) or matrix is None:
            return None
        if not (band.error + band.centre + x.radius).isfinite().all():
            return None
        if isinstance(node.op, Curve) and outline is not None:
            found = folding.by_parabolas(node.op, x, outline, band, matrix, self.deadline)
            if found is not None:
                return found
        needed = int((band.error > NEGLIGIBLE * x.radius).sum(-1).max())
        crowded = x.count + needed > self._room(value - 1, self.effort.symbols)
        worthwhile = crowded and needed > 2 * matrix.shape[1]
        return folding.by_band(x, band, matrix) if worthwhile else None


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
