"""Branch and bound on the input, for regions in which few entries move."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.sets import InputSet
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, gamma, round_down, round_up, term_size
from tightmax.engines.backward import Enclosure, Record, Transposed, lower_plane
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.forward.propagation import Effort, enclose
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.nonlinear import unit_rows
from tightmax.search.frontier import Frontier, select
from tightmax.search.problem import Progress

MAX_FREE_INPUTS = 16
# The work of one batch, and the most for one box of a batch: rows times entries.
BATCH, MAX_BATCHED_WORK = 2**23, 2**22


def free_entries(region: InputSet) -> Tensor:
    return (region.inner.lower < region.inner.upper).flatten().nonzero()[:, 0]


def suits(region: InputSet) -> bool:
    return region.balls is None and 0 < len(free_entries(region)) <= MAX_FREE_INPUTS


@dataclass(frozen=True)
class _Planes:
    """`slope·x + offset` on F free entries, for R rows in D boxes: (R, D, F) and (R, D)."""

    slope: Tensor
    offset: Tensor

    def least(self, boxes: Interval) -> Tensor:
        terms = torch.minimum(self.slope * boxes.lower, self.slope * boxes.upper)
        sizes = term_size(self.slope, boxes.magnitude).sum(-1) + self.offset.abs()
        found = terms.sum(-1) + self.offset - gamma(terms.shape[-1] + 1) * sizes - TINY
        return torch.where(found.isfinite(), found, -math.inf)


class _Boxes:
    """Bounds on parts of the region, given as ranges (D, F) of its free entries."""

    def __init__(self, root: Enclosure, options: Options, deadline: Deadline) -> None:
        self.root, self.options, self.deadline = root, options, deadline
        self.free = free_entries(root.region)
        whole, nodes = root.region.box, root.graph.nodes
        self._fixed = torch.ones_like(whole.lower).flatten().index_fill(0, self.free, 0)
        self._lanes = Lanes.of(root.graph, self.free.device)
        curved = [v for v, r in enumerate(root.relaxations, 1) if not isinstance(r, Transposed)]
        widest = max((root.boxes[v].lower.numel() for v in curved), default=1)
        # Lines can be drawn for many boxes at once. Otherwise each box gets its own forward pass,
        # which is also the cheaper way through wide layers.
        self.batched = all(isinstance(nodes[v - 1].op, Elementwise) for v in curved)
        self.batched &= widest * root.entries <= MAX_BATCHED_WORK
        self.layers = curved if self.batched else []
        self.batch = max(2, min(BATCH // (widest * root.entries), 256)) if self.batched else 1

    def start(self) -> tuple[Tensor, ...]:
        """The ends of the whole box, and then those of each layer's argument."""
        box = self.root.region.box
        ranges = [self.root.boxes[self.root.graph.nodes[v - 1].inputs[0]] for v in self.layers]
        ends = (end[None] for known in ranges for end in (known.lower, known.upper))
        return box.lower.flatten()[None, self.free], box.upper.flatten()[None, self.free], *ends

    def inputs(self, points: Tensor, rest: Tensor) -> Tensor:
        full = rest.flatten().repeat(len(points), 1).index_copy(1, self.free, points)
        return full.reshape(len(points), *rest.shape)

    def planes(
        self, enclosure: Enclosure, value: int, rows: Tensor, record: Record | None = None
    ) -> _Planes:
        """For weights (R, D, ...) on one value."""
        slope, offset = lower_plane(enclosure, {value: rows.flatten(0, 1)}, None, record)
        slope = slope.reshape(len(slope), -1)
        if len(self.free) < slope.shape[1]:
            region = self.root.region
            rest = region.minimum((slope * self._fixed).reshape(-1, *region.centre.shape))
            slope, offset = slope[:, self.free], round_down(offset + rest)
        return _Planes(slope.unflatten(0, rows.shape[:2]), offset.reshape(rows.shape[:2]))

    def bound(self, boxes: Interval, ends: list[Tensor]) -> tuple[_Planes, Tensor, list[Tensor]]:
        """The output's planes, the slack (R, D, F) that each entry causes, and narrower `ends`."""
        graph, relaxations = self.root.graph, list(self.root.relaxations)
        output = len(graph.nodes)
        eye = torch.eye(graph.output_shape[0], dtype=torch.float64, device=self.free.device)
        if not self.batched:
            found = [self._alone(*pair, eye) for pair in zip(boxes.lower, boxes.upper, strict=True)]
            slope = torch.cat([plane.slope for plane in found], 1)
            offset = torch.cat([plane.offset for plane in found], 1)
            whole = self.start()
            width = boxes.upper - boxes.lower
            shares = width / (whole[1] - whole[0] + TINY)
            spans = slope.abs() * width
            return (
                _Planes(slope, offset),
                shares * (spans + spans.mean(-1, keepdim=True) + TINY),
                [],
            )
        width, count = boxes.upper - boxes.lower, len(boxes.lower)
        narrowed, causes = [], {}
        for value, lower, upper in zip(self.layers, ends[::2], ends[1::2], strict=True):
            self.deadline.check()
            node = graph.nodes[value - 1]
            assert isinstance(node.op, Elementwise)
            enclosure = replace(self.root, relaxations=tuple(relaxations))
            known, chosen, slopes = self._narrowed(enclosure, value, Interval(lower, upper), boxes)
            lines = relaxations[value - 1] = node.op.lines(known, lower[0].numel())
            spans = slopes * width
            spans = spans / (spans.sum(-1, keepdim=True) + TINY)
            causes[value] = (
                chosen,
                spans * lines.gap(known).reshape(count, -1).gather(1, chosen).T[..., None],
            )
            narrowed += [known.lower, known.upper]
        record, rows = Record(), eye[:, None].expand(-1, len(width), -1)
        planes = self.planes(
            replace(self.root, relaxations=tuple(relaxations)), output, rows, record
        )
        slack = 1e-3 * planes.slope.abs() * width
        for value, (chosen, spans) in causes.items():
            weights = record.weights[value].reshape(*rows.shape[:2], -1).abs()
            weights = weights.gather(2, chosen.expand(len(rows), -1, -1))
            slack = slack + torch.einsum("rdk,kdf->rdf", weights, spans)
        return planes, slack, narrowed

    def _narrowed(
        self, enclosure: Enclosure, value: int, known: Interval, boxes: Interval
    ) -> tuple[Interval, Tensor, Tensor]:
        """New ranges for the loosest entries of a layer; which those are (D, k); their slopes."""
        node = enclosure.graph.nodes[value - 1]
        assert isinstance(node.op, Elementwise)
        count = len(boxes.lower)
        gaps = node.op.lines(known, 1).gap(known).reshape(count, -1)
        # Most boxes get all of their inexact entries, and no few boxes set the size for all.
        counts = (gaps > 0).sum(1).double()
        chosen = gaps.topk(max(1, int(counts.quantile(0.9))), 1).indices
        rows = unit_rows(chosen.T.flatten(), known.lower[0]).unflatten(0, chosen.T.shape)
        planes = self.planes(enclosure, node.inputs[0], torch.cat([rows, -rows]))
        below, above = planes.least(boxes).chunk(2)
        lower = known.lower.reshape(count, -1).scatter_reduce(1, chosen, below.T, "amax")
        upper = known.upper.reshape(count, -1).scatter_reduce(1, chosen, -above.T, "amin")
        found = Interval(lower.reshape(known.lower.shape), upper.reshape(known.lower.shape))
        return found, chosen, planes.slope.abs().unflatten(0, (2, -1)).sum(0)

    def _alone(self, lower: Tensor, upper: Tensor, eye: Tensor) -> _Planes:
        root, whole = self.root, self.root.region.box
        box = Interval(
            self.inputs(lower[None], whole.lower)[0], self.inputs(upper[None], whole.upper)[0]
        )
        region = InputSet(box, box)
        own = enclose(
            root.graph, region, self.options, Effort(), self.deadline, self._lanes, root.boxes
        )
        planes = self.planes(own, len(root.graph.nodes), eye[:, None])
        flat = own.boxes[-1].lower[:, None]
        sloped = planes.least(Interval(lower, upper)) >= flat
        return _Planes(
            torch.where(sloped[..., None], planes.slope, 0.0),
            torch.where(sloped, planes.offset, flat),
        )


class InputSplitting:
    """One search for all the clauses that are open when it starts. It can pause and go on."""

    def __init__(
        self, root: Enclosure, progress: Progress, options: Options, deadline: Deadline
    ) -> None:
        self.progress, self.options, self.clauses = progress, options, progress.open
        self.parts = _Boxes(root, options, deadline)
        self.frontier = Frontier(options.memory * 1e9 / 4)
        self.started = False

    @property
    def goal(self) -> float:
        return max(map(self.progress.goal, self.clauses))

    def run(self, pause: Deadline) -> None:
        """Raise the clauses' bounds until they pass their goals. After an error it cannot go on."""
        if not self.started:
            self.started = True
            lower, upper, *ends = self.parts.start()
            self._visit(Interval(lower, upper), ends, lower.new_full((1,), -math.inf))
        while self.frontier.size and not self.frontier.bound > self.goal and pause.remaining > 0:
            inherited, (entry, lower, upper, *ends) = self.frontier.pop(self.parts.batch)
            cut = Interval(lower, upper).midpoint.gather(1, entry[:, None])
            halves = Interval(
                torch.cat([lower, lower.scatter(1, entry[:, None], cut)]),
                torch.cat([upper.scatter(1, entry[:, None], cut), upper]),
            )
            self._visit(halves, [torch.cat([end, end]) for end in ends], inherited.repeat(2))

    def _visit(self, boxes: Interval, ends: list[Tensor], inherited: Tensor) -> None:
        """Bound the boxes, and queue what is left of them with the entry to split next."""
        progress, frontier, goal = self.progress, self.frontier, self.goal
        members, region = progress.members[self.clauses], self.parts.root.region
        planes, slack, ends = self.parts.bound(boxes, ends)
        each, place = planes.least(boxes)[members].max(1)
        bounds, worst = each.min(0)
        bounds = torch.maximum(bounds, inherited)
        columns = torch.arange(len(bounds), device=bounds.device)
        row = members[worst, place[worst, columns]]
        if self.options.attack:
            corners = torch.where(planes.slope[row, columns] > 0, boxes.lower, boxes.upper)
            points = self.parts.inputs(torch.cat([corners, boxes.midpoint]), region.inner.lower)
            progress.try_points(region.project(points))

        level = goal + 1e-9 * (1 + abs(goal))
        left = _clipped(_Planes(planes.slope[members], planes.offset[members]), boxes, level)
        clipped = ((left.lower > boxes.lower) | (left.upper < boxes.upper)).any(1)
        frontier.drop(bounds[clipped].clamp_min(level))
        bounds = torch.where((left.lower > left.upper).any(1), bounds.clamp_min(level), bounds)
        shrunk = (left.upper - left.lower) / (boxes.upper - boxes.lower + TINY)
        splittable = (left.lower < left.midpoint) & (left.midpoint < left.upper)
        worth, entry = ((slack[row, columns].nan_to_num(0) * shrunk + TINY) * splittable).max(1)
        stuck = ~(worth > 0)
        frontier.drop(bounds[stuck])
        if not stuck.all():
            domains = select((entry, left.lower, left.upper, *ends), ~stuck)
            frontier.push(bounds[~stuck], domains, goal)
        progress.domains += len(bounds)
        for clause in self.clauses:
            progress.certify(clause, frontier.bound)


def _clipped(planes: _Planes, boxes: Interval, level: float) -> Interval:
    """Smaller boxes, outside which every clause has a plane (clauses, rows, D) above `level`.

    A box that holds no other point comes back with a lower end above its upper end.
    """
    clauses = len(planes.slope)
    lower, upper = boxes.lower.repeat(clauses, 1, 1, 1), boxes.upper.repeat(clauses, 1, 1, 1)
    empty = torch.zeros_like(lower[..., :1], dtype=torch.bool)
    for _ in range(1 if planes.slope.shape[1] == 1 else 3):
        room = round_up(level - planes.least(Interval(lower, upper)))[..., None]
        empty = empty | (room < 0).any(1, keepdim=True)
        # From the plane's lowest corner, one entry alone can use up the room.
        reach = round_up(room / planes.slope.abs())
        top = torch.where(planes.slope > 0, round_up(lower + reach), math.inf)
        bottom = torch.where(planes.slope < 0, round_down(upper - reach), -math.inf)
        lower = torch.fmax(lower, bottom.amax(1, keepdim=True))
        upper = torch.fmin(upper, top.amin(1, keepdim=True))
        empty = empty | (lower > upper).any(-1, keepdim=True)
    lower, upper = lower.masked_fill(empty, math.inf), upper.masked_fill(empty, -math.inf)
    return Interval(lower.amin((0, 1)), upper.amax((0, 1)))
