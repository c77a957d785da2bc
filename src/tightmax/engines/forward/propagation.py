"""One forward pass of a zonotope, which gives every range and every relaxation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from tightmax.core.batching import agreed, anywhere
from tightmax.core.budget import Budget
from tightmax.core.graph import Graph, Node
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.rounding import TINY, inflate
from tightmax.core.sets import InputSet
from tightmax.core.tensors import numbers_in
from tightmax.engines.backward import Enclosure, Transposed
from tightmax.engines.forward.images import Image
from tightmax.engines.forward.independent_parts import IndependentParts
from tightmax.engines.forward.room import Room
from tightmax.engines.forward.zonotope import NEGLIGIBLE, Zonotope
from tightmax.engines.intervals import check_domain
from tightmax.engines.plan import Plan
from tightmax.engines.tuning import tightened
from tightmax.graph.fusion import Fusion
from tightmax.ops import LinearOp, NonlinearOp, deferred_errors
from tightmax.ops.deferred_errors import DeferredError
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.nonlinear import Linearisation, Relaxation, affords_matrices
from tightmax.ops.spreads import Spread

# The backward rows that show whether more are worthwhile.
SAMPLED_ROWS = 8
# These depend on the graph alone, and a search makes many passes over one.
_PARTS: WeakKeyDictionary[Graph, IndependentParts] = WeakKeyDictionary()


def enclose(
    plan: Plan,
    graph: Graph,
    region: InputSet,
    options: Options,
    budget: Budget,
    known: tuple[Interval, ...] | None = None,
) -> Enclosure:
    """`known` holds ranges from an earlier pass over the same region or a larger one."""
    device = region.centre.device
    if graph not in _PARTS or _PARTS[graph].labels[0].device != device:
        with budget.watch_pass(graph):
            _PARTS[graph] = IndependentParts.of(graph, device)
    return _Pass(plan, graph, region, options, budget, _PARTS[graph], Fusion.of(graph)).run(known)


@dataclass
class _Pass:
    """The dictionaries hold, by value, what some later node has yet to read."""

    plan: Plan
    graph: Graph
    region: InputSet
    options: Options
    budget: Budget  # less what the pass has stored so far
    parts: IndependentParts
    fusion: Fusion
    values: dict[int, Zonotope] = field(default_factory=dict)
    outlines: dict[int, Zonotope] = field(default_factory=dict)
    deferred: dict[int, Spread] = field(default_factory=dict)  # errors to add after the one reader
    boxes: list[Interval] = field(default_factory=list)
    relaxations: list[Relaxation] = field(default_factory=list)
    stored: int = 0

    def run(self, known: tuple[Interval, ...] | None) -> Enclosure:
        values, start = self.values, self.budget
        values[0] = Zonotope.of(self.region, self.parts.labels[0], self._room(0))
        self.boxes.append(self.region.box)
        for value, node in enumerate(self.graph.nodes, 1):
            self.budget = start.at(f"layer {node.name!r}", self.stored)
            generators = values[value - 1].count + max(node.shape[-1:], default=1) + 64
            with self.budget.watch(generators * self.parts.widest_ahead[value - 1]):
                self._tidy(value - 1)
                step = self._linear if isinstance(node.op, LinearOp) else self._nonlinear
                values[value] = step(node, value)
            if known is not None:
                values[value] = replace(values[value], known=values[value].known.meet(known[value]))
            self.boxes.append(values[value].known)
            self.stored += 5 * math.prod(node.shape)
            for source in set(node.inputs):
                if self.graph.readers[source][-1] == value:
                    del values[source]
        self.boxes[-1] = values[len(self.graph.nodes)].box
        return self._so_far()

    def _so_far(self) -> Enclosure:
        found = tuple(self.boxes), tuple(self.relaxations)
        return Enclosure(self.graph, self.region, *found, self.stored)

    def _room(self, value: int) -> Room:
        return Room(self.budget, self.parts.widest_ahead[value], self.plan.symbols)

    def _tidy(self, value: int) -> None:
        """Give symbols to errors that need them, and merge or shed those that are too many."""
        if value in self.deferred:
            return
        found, room = self.values.pop(value), self._room(value)
        if _needs_symbols(self.graph, value):
            found = found.with_sparse_rows_loose().promoted(room)
        if self.parts.is_cut[value]:
            found = _reduced(found, self.parts.mixes_ahead[value], room).fitted(room)
        self.values[value] = found

    def _linear(self, node: Node, value: int) -> Zonotope:
        inputs, source = [self.values[source] for source in node.inputs], node.inputs[0]
        result, relaxation = self._through(node, inputs, value)
        self.relaxations.append(relaxation)
        if source in self.deferred:
            result = result.with_spread(self.deferred.pop(source), self._room(value))
        if value in self.fusion.outlined and (outline := self._outline(node, value, result)):
            self.outlines[value] = outline
        return result

    def _outline(self, node: Node, value: int, result: Zonotope) -> Zonotope | None:
        """See `Fusion`."""
        outline = self.outlines.pop(node.inputs[0], None)
        if (around := self.fusion.outlined[value]) is not None:
            narrow = result if around == value else self.values[around]
            if not affords_matrices(self.budget, narrow.centre):
                return None
            outline = narrow.merged(narrow.blocks, self._room(value - 1), False)
        return outline if around == value else outline and self._through(node, [outline], value)[0]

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
        result = Zonotope(centre, blocks, loose, extent, known, image.labels, image.balls)
        return result, Transposed.of(op, error)

    def _image(self, inputs: list[Zonotope], maps: Sequence[LinearOp], value: int) -> Image:
        parts = self.parts
        return Image.of(inputs, maps, parts.kept[value], parts.labels[value], self._room(value - 1))

    def _nonlinear(self, node: Node, value: int) -> Zonotope:
        assert isinstance(node.op, NonlinearOp)
        inputs = [self.values[source] for source in node.inputs]
        if isinstance(node.op, Elementwise) and self.plan.tightening:
            inputs = [replace(inputs[0], known=self._tightened(node.op, node.inputs[0]))]
        for source, ranges in zip(node.inputs, inputs, strict=True):
            self.boxes[source] = ranges.box
        check_domain(node, [x.box for x in inputs])
        relaxed = node.op.relax(*inputs, options=self.options, budget=self.budget)
        self.relaxations.append(relaxed.planes)
        self.stored += numbers_in(relaxed.planes)
        box, linear = relaxed.box, relaxed.linearisation
        if error := self._deferred(node, value, inputs, linear):
            self.deferred[value] = error.spread
            result = self._linearised(inputs, error.linearisation, box, value)
            return replace(result, extent=inflate(result.extent + error.radius))
        result = self._linearised(inputs, linear, box, value)
        # The comparison is false for NaN, which therefore goes too.
        useful = linear.radius <= 2 * (box.upper - box.lower) + 2.0**-20 * (1 + box.magnitude)
        useful = useful & result.extent.isfinite() & result.centre.isfinite()
        return result.reset(~useful) if anywhere(~useful) else result

    def _tightened(self, op: Elementwise, source: int) -> Interval:
        """The source's range, met with backward bounds where the lines are furthest apart."""
        box = self.values[source].box
        loss = op.lines(box, 1).gap(box).flatten()
        entries = sum(known.lower.numel() for known in self.boxes[: source + 1])
        most, steps = 2 * int(self.plan.tightening / entries / 2), self.plan.tightening_steps
        # The backward rows share the memory with the generators.
        budget = self.budget.at(self.budget.place, self.budget.free / 16)
        so_far, urgency, found = self._so_far(), loss.repeat(2), box
        if self.plan.least_gain and most > 4 * SAMPLED_ROWS:
            for batch in tightened(so_far, source, box, urgency, SAMPLED_ROWS, steps, budget):
                found = batch.box
            sample = loss.argsort(descending=True, stable=True)[: SAMPLED_ROWS // 2]
            before, after = ((b.upper - b.lower).flatten()[sample].sum() for b in (box, found))
            urgency = urgency * ~(after > (1 - self.plan.least_gain) * before)
        for batch in tightened(so_far, source, found, urgency, most, steps, budget):
            found = batch.box
        return found

    def _linearised(
        self, inputs: list[Zonotope], linear: Linearisation, box: Interval, value: int
    ) -> Zonotope:
        image = self._image([replace(x, extent=x.radius) for x in inputs], linear.tangents, value)
        loose = inflate(image.loose + linear.error)
        extent, blocks = inflate(image.extent + 2 * linear.error), tuple(image.blocks.values())
        result = Zonotope(linear.centre, blocks, loose, extent, box, image.labels, image.balls)
        for spread in (*linear.spreads, *image.spreads):
            result = result.with_spread(spread, self._room(value - 1))
        return result

    def _deferred(
        self, node: Node, value: int, inputs: list[Zonotope], band: Linearisation
    ) -> DeferredError | None:
        matrix, outline = self.fusion.matrices.get(value), self.outlines.pop(node.inputs[0], None)
        if matrix is None:
            return None
        if not agreed(sum((x.radius for x in inputs), band.error + band.centre).isfinite().all()):
            return None
        x, width = inputs[0], matrix.shape[1]
        if outline is not None and len(outline.blocks) == 1:
            ball, loose = Spread(outline.blocks[0].batch, 2), outline.symbol_free
            found = deferred_errors.by_parabolas(node.op, x, ball, loose, band, matrix)
            if found is not None:
                return found
        needed = (band.error > NEGLIGIBLE * x.radius).sum(-1).max()
        count = sum(block.live_count(False) for block in x.blocks) + needed
        if not self._room(value - 1).is_crowded(count * (needed > 2 * width)):
            return None
        fits = affords_matrices(self.budget, band.centre[..., :width])
        return deferred_errors.by_band(inputs, band, matrix) if fits else None


def _needs_symbols(graph: Graph, value: int) -> bool:
    """Whether loose error could cancel, or grow, in what reads this value."""
    readers = graph.readers[value]
    if len(readers) != 1:
        return True
    node = graph.nodes[readers[0] - 1]
    assert isinstance(node.op, LinearOp | NonlinearOp)
    return node.op.mixes or math.prod(node.shape) > math.prod(graph.shape_of(value))


def _reduced(value: Zonotope, mixes_ahead: bool, room: Room) -> Zonotope:
    """With fewer generators if they crowd the room. The input's own go last."""
    if not value.centre.dim():
        return value
    merged_count = value.centre.numel() if mixes_ahead else value.centre.shape[-1]
    for of_input in (False, True):
        costs = {block: block.live_count(mixes_ahead) for block in value.blocks}
        # Unpacked, the input's symbols are all that ties the parts together.
        blocks = [b for b in costs if b.family.of_input == of_input and (b.packed or not of_input)]
        saves = sum(costs[block] for block in blocks) > 1.25 * merged_count
        if room.is_crowded(saves * sum(costs.values())) and affords_matrices(
            room.budget, value.centre
        ):
            value = value.merged(blocks, room, of_input)
    return value
