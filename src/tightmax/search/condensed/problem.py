"""A clause as a small dense problem: linear in the input, but for a few scalar functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.interval import Interval
from tightmax.core.rounding import gamma, inflate, round_down, round_up, term_size, underflow
from tightmax.core.sets import BoxSet, InputSet
from tightmax.ops.elementwise import Elementwise, Lines


@dataclass(frozen=True)
class Stage:
    """Units `start` to `stop`, which share a function and depend on earlier units alone."""

    op: Elementwise
    start: int
    stop: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True, eq=False)
class Condensed:
    """U units, each with an argument `z` and a residue `e = op(z) − base·z`; and R rows.

        z = on_input·x + on_residues·e + shift ± noise,   z in `ranges`,   x in `region` (n entries)
        row ≥ slope·x + offset + Σ_groups ω·Σ_units (weight·e + pull·z + gain)

    This holds for any share ω in [0, 1] of each group. Units of group 0 always count in full.
    """

    region: InputSet
    stages: tuple[Stage, ...]
    ranges: Interval  # (U,), as are the next four
    base: Tensor
    shift: Tensor
    noise: Tensor
    group: Tensor
    on_input: Tensor  # (U, n)
    on_residues: Tensor  # (U, U), zero but for earlier stages
    slope: Tensor  # (R, n)
    offset: Tensor  # (R,)
    weight: Tensor  # (R, U), as are the next two
    pull: Tensor
    gain: Tensor

    @property
    def units(self) -> int:
        return len(self.base)

    def lines(self, ranges: Interval) -> list[Lines]:
        """For each stage, on ranges (..., U)."""
        return [stage.op.lines(part(ranges, stage.span), self.units) for stage in self.stages]

    def residues(self, arguments: Tensor) -> Tensor:
        values = [stage.op.evaluate(arguments[..., stage.span]) for stage in self.stages]
        return torch.cat(values, -1) - self.base * arguments

    def split_points(self, ranges: Interval) -> Tensor:
        return torch.cat([s.op.split_point(part(ranges, s.span)) for s in self.stages], -1)

    def shares(self, of_groups: Tensor) -> Tensor:
        """Each unit's ω, from those of groups 1 and up."""
        return torch.nn.functional.pad(of_groups, (1, 0), value=1.0)[..., self.group]

    def residue_ranges(self, ranges: Interval) -> Interval:
        found = [residue_range(s.op, part(ranges, s.span), self.base[s.span]) for s in self.stages]
        return joined(found)

    def sizes(self) -> tuple[Tensor, Tensor]:
        """Bounds on all the terms that make up each `z`, and on each `|e|`: scales of rounding."""
        residues = self.residue_ranges(self.ranges).magnitude
        inputs = self.region.box.magnitude.flatten()
        terms = self.on_input.abs() @ inputs + self.on_residues.abs() @ residues
        terms = terms + underflow(inputs) + underflow(residues)
        return terms + self.shift.abs() + self.noise + self.ranges.magnitude, residues

    def row_sizes(self, argument_sizes: Tensor, residue_sizes: Tensor) -> Tensor:
        """Bound on all the terms that make up each row, given `sizes()`."""
        inputs = self.region.box.magnitude.flatten()
        own = self.slope.abs() @ inputs + self.offset.abs()
        units = self.weight.abs() @ residue_sizes + self.pull.abs() @ argument_sizes
        lost = underflow(torch.cat([inputs, argument_sizes, residue_sizes]))
        return own + units + self.gain.abs().sum(1) + lost

    def without_fixed_inputs(self) -> tuple[Condensed, Callable[[Tensor], Tensor]]:
        """The same problem on the inputs that still move, and the map back from its points."""
        whole = self.region
        lower, upper = whole.box.lower.flatten(), whole.box.upper.flatten()
        free = lower < upper
        if not len(whole.splittable) or free.all():
            return self, lambda points: points
        fixed, steps = torch.where(free, 0.0, lower), len(lower) + 2
        sizes = fixed.abs()
        shift_error, offset_error = (
            gamma(steps) * (rows.abs() @ sizes + constant.abs()) + underflow(sizes)
            for rows, constant in ((self.on_input, self.shift), (self.slope, self.offset))
        )
        box, inner = (
            Interval(ends.lower.flatten()[free], ends.upper.flatten()[free])
            for ends in (whole.box, whole.inner)
        )

        def expand(points: Tensor) -> Tensor:
            full = whole.inner.lower.flatten().repeat(len(points), 1)
            full[:, free] = points.to(full)
            return full.reshape(len(points), *whole.centre.shape)

        return replace(
            self,
            region=BoxSet(box, inner),
            on_input=self.on_input[:, free],
            shift=self.shift + self.on_input @ fixed,
            noise=inflate(self.noise + shift_error),
            slope=self.slope[:, free],
            offset=round_down(self.offset + self.slope @ fixed - offset_error),
        ), expand

    def implied_ranges(self, within: Interval | None = None) -> Interval:
        """Ranges of `z` for every `x` and every noise, from the equations and `within` alone."""
        rows = self.on_input.reshape(self.units, *self.region.centre.shape)
        lower, upper = self.region.minimum(rows), -self.region.minimum(-rows)
        linear = Interval.around(self.shift, self.noise)
        ranges, residues = list[Interval](), [Interval(lower[:0], lower[:0])]
        for stage in self.stages:
            span, earlier = stage.span, joined(residues)
            links, middle = self.on_residues[span, : stage.start], earlier.midpoint
            radius = links.abs() @ (earlier.reach(middle) + gamma(self.units) * earlier.magnitude)
            radius = radius + underflow(earlier.magnitude)
            parts = part(Interval(lower, upper), span), part(linear, span)
            ranges.append(
                added(*parts, Interval.around(links @ middle, inflate(radius, self.units)))
            )
            if within is not None:
                ranges[-1] = ranges[-1].meet(part(within, span))
            residues.append(residue_range(stage.op, ranges[-1], self.base[span]))
        return joined(ranges)


def part(ranges: Interval, span: slice | Tensor) -> Interval:
    return Interval(ranges.lower[..., span], ranges.upper[..., span])


def joined(parts: list[Interval]) -> Interval:
    return Interval(
        torch.cat([p.lower for p in parts], -1), torch.cat([p.upper for p in parts], -1)
    )


def added(first: Interval, *others: Interval) -> Interval:
    for other in others:
        first = Interval(round_down(first.lower + other.lower), round_up(first.upper + other.upper))
    return first


def pieces(op: Elementwise, box: Interval, halvings: int) -> Interval:
    """The range cut where a search would cut it: (2^halvings, ...)."""
    box = Interval(box.lower[None], box.upper[None])
    for _ in range(halvings):
        cut = op.split_point(box)
        box = Interval(torch.cat([box.lower, cut]), torch.cat([cut, box.upper]))
    return box


def residue_range(op: Elementwise, box: Interval, base: Tensor) -> Interval:
    """Range of `op(z) − base·z`."""
    cut = pieces(op, box, 1)
    slope, gap = op.lines(cut, 1).band
    ends = torch.stack([(slope - base) * cut.lower, (slope - base) * cut.upper])
    error = gamma(4) * (term_size(slope - base, cut.magnitude) + gap.magnitude)
    lower, upper = ends.amin(0) + gap.lower - error, ends.amax(0) + gap.upper + error
    return Interval(lower.amin(0), upper.amax(0))
