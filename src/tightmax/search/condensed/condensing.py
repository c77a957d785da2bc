"""Turning a clause's tuned planes into a condensed problem.

Each row starts from its own backward bound. The units then give back the slack that the largest
relaxations gave up, as exact functions of one variable, which a search can split.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.rounding import TINY, gamma, inflate, term_size
from tightmax.core.sets import BoxSet, InputSet
from tightmax.core.tensors import total
from tightmax.engines.backward import ByValue, Enclosure, Record, lower_plane
from tightmax.ops.elementwise import Elementwise, Lines
from tightmax.ops.nonlinear import Planes, Relaxation, unit_rows
from tightmax.search.condensed.problem import Condensed, Stage, added, joined, residue_range


@dataclass(frozen=True, eq=False)
class _Opened(Relaxation):
    """Lines, but the `units` pass on `base·z` alone and leave their residue to the caller."""

    lines: Lines
    units: Tensor
    rounding: Tensor

    def lower(self, weights: Tensor, position: Tensor | None = None) -> Planes:
        slope, intercept = self.lines.pick(weights, position)
        slope = torch.where(self.units, self.lines.band[0], slope)
        offset = torch.where(self.units, -weights.abs() * self.rounding, weights * intercept)
        return Planes((weights * slope,), total(offset))


@dataclass(frozen=True)
class _Units:
    """The units of one node, whose arguments are `Σ forms[v]·value v + shift`."""

    op: Elementwise
    forms: dict[int, Tensor]
    shift: Tensor
    known: Interval
    base: Tensor
    weight: Tensor
    pull: Tensor
    gain: Tensor
    group_size: int = 0  # 0 for entries of an elementwise node, which later units may read


def condense(
    enclosure: Enclosure,
    objective: ByValue,
    positions: ByValue,
    most_units: int,
    budget: Budget,
) -> Condensed | None:
    """None if there is nothing to split."""
    record = Record()
    slope, offset = lower_plane(enclosure, objective, positions, record)
    # Each unit has a row of weights on the input, on its own value and on the other units.
    widest = max(
        enclosure.boxes[0].lower.numel(), *(w[0].numel() for w in record.weights.values()), 0
    )
    while most_units and not budget.allows(Use.UNITS, most_units * (widest + 2 * most_units)):
        most_units = most_units * 7 // 8
    chosen = _choose(enclosure, record, positions, most_units)
    if not chosen:
        return None
    relaxations, entries = list(enclosure.relaxations), {}
    neurons, terms = list[_Units](), list[_Units]()
    depths = _depths(enclosure, chosen)
    for value, picks in sorted(chosen.items(), key=lambda item: depths[item[0]]):
        relaxation, weights = relaxations[value - 1], record.weights[value]
        if isinstance(relaxation, Lines):
            neurons.append(_neurons(enclosure, value, weights, positions.get(value), picks))
            box = enclosure.boxes[enclosure.graph.nodes[value - 1].inputs[0]]
            rounding = gamma(box.lower.numel()) * term_size(relaxation.band[0], box.magnitude)
            relaxations[value - 1] = _Opened(
                relaxation, unit_rows(picks, box.lower).sum(0) > 0, rounding
            )
            entries[value] = picks
        else:
            terms.append(_terms(enclosure, value, weights, positions.get(value), picks))
    units = neurons + sorted(terms, key=lambda found: type(found.op).__name__)
    # Terms feed nothing, so they can all come last.
    stages, group = _stages(units, [depths[value] for value in entries] + [-1] * len(terms))

    opened = replace(enclosure, relaxations=tuple(relaxations))
    residues = joined(
        [residue_range(u.op, u.known, u.base) for u in neurons]
        or [Interval(offset[:0], offset[:0])]
    )
    forms = [_forms(opened, found, entries, residues, budget) for found in units]
    on_input, on_residues, shift, noise = (torch.cat(parts) for parts in zip(*forms, strict=True))
    problem = Condensed(
        region=enclosure.region,
        stages=stages,
        ranges=joined([found.known for found in units]),
        base=torch.cat([found.base for found in units]),
        shift=shift,
        noise=noise,
        group=group,
        on_input=on_input,
        on_residues=torch.nn.functional.pad(on_residues, (0, len(shift) - on_residues.shape[1])),
        slope=slope.reshape(len(slope), -1),
        offset=offset,
        weight=torch.cat([found.weight for found in units], 1),
        pull=torch.cat([found.pull for found in units], 1),
        gain=torch.cat([found.gain for found in units], 1),
    )
    return replace(problem, ranges=problem.implied_ranges(problem.ranges))


def _depths(enclosure: Enclosure, chosen: ByValue) -> list[int]:
    """For each value, the most chosen nodes on any path to it."""
    depths = [0]
    for value, node in enumerate(enclosure.graph.nodes, 1):
        depths.append(max(depths[source] for source in node.inputs) + (value in chosen))
    return depths


def _stages(units: list[_Units], depths: list[int]) -> tuple[tuple[Stage, ...], Tensor]:
    """Neighbours of one depth and one function share a stage. Also each unit's group."""
    stages, groups = list[Stage](), [units[0].shift.new_zeros(1, dtype=torch.long)]
    kinds = [(depth, type(found.op)) for found, depth in zip(units, depths, strict=True)]
    for index, found in enumerate(units):
        start, count = stages[-1].stop if stages else 0, len(found.shift)
        joins = index > 0 and kinds[index] == kinds[index - 1]
        stages.append(Stage(found.op, stages.pop().start if joins else start, start + count))
        numbers = torch.arange(count, device=found.shift.device) // max(found.group_size, 1)
        groups.append((groups[-1][-1] + 1 + numbers) * bool(found.group_size))
    return tuple(stages), torch.cat(groups[1:])


def _choose(
    enclosure: Enclosure, record: Record, positions: ByValue, most_units: int
) -> dict[int, Tensor]:
    """By value, the flat indices of the groups that hold the most slack for their size."""
    offers = {}
    for value, weights in record.weights.items():
        relaxation = enclosure.relaxations[value - 1]
        if isinstance(relaxation, Lines):
            height = relaxation.gap(enclosure.boxes[enclosure.graph.nodes[value - 1].inputs[0]])
            # A split elsewhere can give weight to an entry that has none now.
            sizes = weights.abs().amax(0)
            offers[value] = 4 * (sizes + sizes.mean() / 8 + TINY) * height, 1
        elif len(weights) == 1 and (offer := relaxation.openings(weights, positions.get(value))):
            offers[value] = offer
    if not offers:
        return {}
    worth = [(slack / size).flatten().nan_to_num(0, 0) for slack, size in offers.values()]
    costs = torch.cat(
        [torch.full_like(w, size) for w, (_, size) in zip(worth, offers.values(), strict=True)]
    )
    ordered, order = torch.cat(worth).sort(descending=True)
    taken = order[(costs[order].cumsum(0) <= most_units) & (ordered > 1e-7 * ordered[0])]
    marks = torch.zeros_like(costs).index_fill(0, taken, 1).split([len(w) for w in worth])
    return {
        value: mark.nonzero()[:, 0] for value, mark in zip(offers, marks, strict=True) if mark.any()
    }


def _neurons(
    enclosure: Enclosure, value: int, weights: Tensor, position: Tensor | None, picks: Tensor
) -> _Units:
    """An entry's slack is `w·(op(z) − slope·z − intercept)`, for the line that the row took."""
    node, lines = enclosure.graph.nodes[value - 1], enclosure.relaxations[value - 1]
    assert isinstance(node.op, Elementwise) and isinstance(lines, Lines)
    box = enclosure.boxes[node.inputs[0]]
    known = Interval(box.lower.flatten()[picks], box.upper.flatten()[picks])
    parts = torch.broadcast_tensors(weights, *lines.pick(weights, position))
    weight, slope, intercept = (part.reshape(len(weights), -1)[:, picks] for part in parts)
    base = lines.band[0].flatten()[picks]
    sizes = intercept.abs() + term_size(slope.abs() + base.abs(), known.magnitude)
    gain = -weight * intercept - gamma(box.lower.numel() + 8) * weight.abs() * sizes
    forms = {node.inputs[0]: unit_rows(picks, box.lower)}
    return _Units(
        node.op, forms, torch.zeros_like(base), known, base, weight, weight * (base - slope), gain
    )


def _terms(
    enclosure: Enclosure, value: int, weights: Tensor, position: Tensor | None, picks: Tensor
) -> _Units:
    terms = enclosure.relaxations[value - 1].terms(weights, position, picks)
    assert isinstance(terms.op, Elementwise)
    forms: dict[int, Tensor] = {}
    known = Interval(terms.shift, terms.shift)
    for source, form in zip(enclosure.graph.nodes[value - 1].inputs, terms.forms, strict=True):
        forms[source] = forms[source] + form if source in forms else form
        values = BoxSet(enclosure.boxes[source], enclosure.boxes[source])
        known = added(known, Interval(values.minimum(form), -values.minimum(-form)))
    rows = terms.weight[None], terms.slope[None], terms.gain[None]
    return _Units(
        terms.op, forms, terms.shift, known, torch.zeros_like(terms.shift), *rows, terms.group_size
    )


def _forms(
    opened: Enclosure,
    units: _Units,
    entries: dict[int, Tensor],
    residues: Interval,
    budget: Budget,
) -> tuple[Tensor, ...]:
    """`(on_input, on_residues, shift, noise)`: the mean of each argument's two planes."""
    piece = max(1, opened.rows_within(budget) // 4)
    others, found = BoxSet(residues, residues), []
    for start in range(0, len(units.shift), piece):
        budget.deadline.check()
        span, record = slice(start, start + piece), Record()
        both = {value: torch.cat([form[span], -form[span]]) for value, form in units.forms.items()}
        slope, offset = lower_plane(opened, both, None, record)
        links = [
            record.weights[value].reshape(len(offset), -1)[:, picks]
            if value in record.weights
            else offset.new_zeros(len(offset), len(picks))
            for value, picks in entries.items()
        ]
        on_input, input_stray = _shared(slope, opened.region)
        on_residues, residue_stray = _shared(torch.cat([offset[:, None][:, :0], *links], 1), others)
        low, high = offset.chunk(2)
        shift = units.shift[span]
        rest = added(Interval(low, -high), input_stray, residue_stray, Interval(shift, shift))
        found.append(
            (on_input.reshape(len(low), -1), on_residues, rest.midpoint, rest.reach(rest.midpoint))
        )
    return tuple(torch.cat(parts) for parts in zip(*found, strict=True))


def _shared(slopes: Tensor, region: InputSet) -> tuple[Tensor, Interval]:
    """The mean of lower slopes and negated upper ones, and what the planes add to it."""
    below, above = slopes.chunk(2)
    mean = (below - above) / 2
    if not mean.numel():
        return mean, Interval(mean.sum(1), mean.sum(1))
    error = inflate(gamma(2) * total((below.abs() + above.abs()) * region.box.magnitude))
    stray = Interval(region.minimum(below - mean), -region.minimum(above + mean))
    return mean, added(stray, Interval(-error, error))
