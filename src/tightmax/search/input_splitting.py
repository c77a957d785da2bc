"""Branch and bound on the input, for regions in which few entries move."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.batching import for_each
from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.rounding import TINY, gamma, round_down, round_up, term_size
from tightmax.core.sets import BoxSet, InputSet
from tightmax.engines.backward import Enclosure, Record, Transposed, lower_plane
from tightmax.engines.forward.propagation import enclose
from tightmax.engines.plan import EFFORTS
from tightmax.ops.elementwise import Elementwise
from tightmax.ops.nonlinear import unit_rows
from tightmax.search.frontier import Frontier, select
from tightmax.search.problem import MOST_POINTS, Progress

MAX_FREE_INPUTS = 16
# The work of one batch: rows times entries.
BATCH = 2**23


def suits(region: InputSet) -> bool:
    return 0 < len(region.splittable) <= MAX_FREE_INPUTS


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

    def __init__(self, root: Enclosure, rows: Tensor, options: Options, budget: Budget) -> None:
        self.root, self.rows, self.options, self.budget = root, rows, options, budget
        self.free, self.weights = root.region.splittable, unit_rows(rows, root.boxes[-1].lower)
        whole, nodes = root.region.box, root.graph.nodes
        self._fixed = torch.ones_like(whole.lower).flatten().index_fill(0, self.free, 0)
        curved = [v for v, r in enumerate(root.relaxations, 1) if not isinstance(r, Transposed)]
        work = root.entries * max([len(rows), *(root.boxes[v].lower.numel() for v in curved)])
        room = min(BATCH, budget.count(Use.ATTACK, 1))
        # Lines alone are the cheapest bound. Otherwise each box gets a forward pass, which is also
        # the cheaper way through wide layers.
        self.by_lines = 2 * work <= room and all(
            isinstance(nodes[v - 1].op, Elementwise) for v in curved
        )
        self.layers = curved if self.by_lines else []
        self.batch = (
            min(room // work, 256) if self.by_lines else max(1, budget.regions(root.graph) // 8)
        )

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
        if not self.by_lines:
            slope, offset = self._by_forward_passes(boxes)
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
        new_ends, causes = [], {}
        for value, lower, upper in zip(self.layers, ends[::2], ends[1::2], strict=True):
            self.budget.deadline.check()
            node = graph.nodes[value - 1]
            assert isinstance(node.op, Elementwise)
            enclosure = replace(self.root, relaxations=tuple(relaxations))
            known, chosen, slopes = self._layer_ranges(
                enclosure, value, Interval(lower, upper), boxes
            )
            lines = relaxations[value - 1] = node.op.lines(known, lower[0].numel())
            spans = slopes * width
            spans = spans / (spans.sum(-1, keepdim=True) + TINY)
            causes[value] = (
                chosen,
                spans * lines.gap(known).reshape(count, -1).gather(1, chosen).T[..., None],
            )
            new_ends += [known.lower, known.upper]
        record, rows = Record(), self.weights[:, None].expand(-1, len(width), -1)
        planes = self.planes(
            replace(self.root, relaxations=tuple(relaxations)), output, rows, record
        )
        slack = 1e-3 * planes.slope.abs() * width
        for value, (chosen, spans) in causes.items():
            weights = record.weights[value].reshape(*rows.shape[:2], -1).abs()
            weights = weights.gather(2, chosen.expand(len(rows), -1, -1))
            slack = slack + torch.einsum("rdk,kdf->rdf", weights, spans)
        return planes, slack, new_ends

    def _layer_ranges(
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

    def _by_forward_passes(self, boxes: Interval) -> tuple[Tensor, Tensor]:
        root, whole = self.root, self.root.region.box

        def planes(ends: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            lower, upper = ends[0][None], ends[1][None]
            box = Interval(self.inputs(lower, whole.lower)[0], self.inputs(upper, whole.upper)[0])
            region = BoxSet(box, box)
            own = enclose(EFFORTS[1], root.graph, region, self.options, self.budget, root.boxes)
            found = self.planes(own, len(root.graph.nodes), self.weights[:, None])
            flat = own.boxes[-1].lower[self.rows, None]
            sloped = found.least(Interval(lower, upper)) >= flat
            return found.slope.where(sloped[..., None], 0.0)[:, 0], found.offset.where(
                sloped, flat
            )[:, 0]

        items = list(zip(boxes.lower, boxes.upper, strict=True))
        slope = self.weights.new_empty(len(items), len(self.weights), len(self.free))
        offset = slope.new_empty(slope.shape[:2])
        for places, found in for_each(planes, items, self.budget.regions(root.graph)):
            slope[places], offset[places] = found
        return slope.movedim(0, 1), offset.T


class InputSplitting:
    """One search for the hardest open clauses, as many as fit. It can pause and go on."""

    def __init__(
        self, root: Enclosure, progress: Progress, options: Options, budget: Budget
    ) -> None:
        most = max(1, min(root.rows_within(budget), MOST_POINTS) // progress.members.shape[1])
        self.progress, self.options, self.clauses = progress, options, progress.open[:most]
        rows, self.members = progress.members[self.clauses].unique(return_inverse=True)
        self.parts = _Boxes(root, rows, options, budget)
        self.frontier = Frontier(budget)
        self.started = False

    @property
    def goal(self) -> float:
        return float(self.progress.goals[self.clauses].max())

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
        members, region = self.members, self.parts.root.region
        planes, slack, ends = self.parts.bound(boxes, ends)
        each, place = planes.least(boxes)[members].max(1)
        bounds, worst = each.min(0)
        bounds = torch.maximum(bounds, inherited)
        columns = torch.arange(len(bounds), device=bounds.device)
        row = members[worst, place[worst, columns]]
        if self.options.attack:
            corners = torch.where(planes.slope[row, columns] > 0, boxes.lower, boxes.upper)
            points = self.parts.inputs(torch.cat([corners, boxes.midpoint]), region.inner.lower)
            for piece in points.split(self.parts.budget.passes(Use.ATTACK, progress.problem.graph)):
                progress.try_points(region.project(piece))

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
