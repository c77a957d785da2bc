"""Condensed problems drawn at random, and their meaning worked out from the definition alone.

They are so small that most bounds on them are nearly exact, and their noise, links and groups are
all large. A step that mishandles any part by a little then passes a true value.
"""

import itertools
import math
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from soundness.networks import NORMS, aim, chain, inside, pick, random_region, tensor

from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.interval import Interval
from tightmax.search.condensed import condensing
from tightmax.search.condensed.problem import Condensed, Stage
from tightmax.search.problem import Problem, Progress

KINDS = (ops.Relu, ops.Relu, ops.Square, ops.Square, ops.Exp, ops.Tanh, ops.Gelu)
# The units of each stage.
WIDTHS = ((1,), (1,), (2,), (3,), (1, 1), (1, 1), (2, 1), (2, 2), (1, 1, 1))
# Above the rounding of the floats that stand for true values here, and far below any other error.
HAIR = 1e-11


def random_problem(rng, norms=("box", *NORMS), rows=1, widths=None, shape=None, radius=None):
    widths, shape = widths or pick(rng, WIDTHS), shape or pick(rng, ((1,), (2,), (3,), (2, 2)))
    radius = radius or pick(rng, (0.05, 0.3, 1))
    region = random_region(rng, shape, pick(rng, norms), radius).input_set(shape)
    units, inputs = sum(widths), math.prod(shape)
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    stages = tuple(Stage(pick(rng, KINDS)(), *span) for span in edges)

    def normal(*size):
        return tensor(rng.normal(size=size))

    on_input, links, group = normal(units, inputs) / 2, normal(units, units) / 2, [0] * units
    for stage in stages:
        links[stage.span, stage.start :] = 0
    if rows == 1 and rng.random() < 0.3:
        group[stages[-1].span] = [1 + unit // 2 for unit in range(widths[-1])]
    endless = tensor([math.inf] * units)
    problem = Condensed(
        region=region,
        stages=stages,
        ranges=Interval(-endless, endless),
        base=normal(units) / 2,
        shift=radius * normal(units) / 3 - on_input @ region.centre.flatten(),
        noise=radius * pick(rng, (0, 0.1, 0.5, 0.5)) * tensor(rng.random(units)),
        group=torch.tensor(group),
        on_input=on_input,
        on_residues=links,
        slope=pick(rng, (0.1, 1)) * normal(rows, inputs),
        offset=normal(1) + normal(rows) * radius / 10,
        weight=normal(rows, units),
        pull=pick(rng, (0.1, 1)) * normal(rows, units),
        gain=normal(rows, units) * radius / 3,
    )
    return replace(problem, ranges=problem.implied_ranges())


def random_problems(count, **choices):
    """Each with the generator that drew it, which is seeded by its number."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        yield rng, random_problem(rng, **choices)


@dataclass(frozen=True, eq=False)
class States:
    """A batch of inputs `x`, each with a value of `shift ± noise` for every unit."""

    problem: Condensed
    x: torch.Tensor
    shifts: torch.Tensor

    @classmethod
    def at(cls, problem, shares):
        """Shares (batch, inputs + units) of each input's range and of each unit's noise."""
        ends, (own, noise) = problem.region.inner, shares.tensor_split([-problem.units], 1)
        x = ends.lower.lerp(ends.upper, own.reshape(-1, *ends.lower.shape))
        shifts = problem.shift + (2 * noise - 1) * problem.noise
        return cls(problem, inside(problem.region, x).flatten(1), shifts)

    def units(self):
        """The arguments and the residues."""
        problem = self.problem
        direct, z, e = self.x @ problem.on_input.T + self.shifts, self.x[:, :0], self.x[:, :0]
        for stage in problem.stages:
            own = direct[:, stage.span] + e @ problem.on_residues[stage.span, : stage.start].T
            residues = stage.op.evaluate(own) - problem.base[stage.span] * own
            z, e = torch.cat([z, own], 1), torch.cat([e, residues], 1)
        return z, e

    def least_margin(self, in_full=False):
        return self.least_rows(in_full).amax(1)

    def least_rows(self, in_full=False):
        """The most that the problem promises of each row: a group counts where it helps."""
        problem, (z, e) = self.problem, self.units()
        gains = problem.weight * e[:, None] + problem.pull * z[:, None] + problem.gain
        groups = gains @ torch.nn.functional.one_hot(problem.group).double()
        optional = groups[..., 1:] if in_full else groups[..., 1:].relu()
        return self.x @ problem.slope.T + problem.offset + groups[..., 0] + optional.sum(-1)


def random_shares(rng, problem, count):
    """At corners, at every distance from them, and in between."""
    shares = rng.random((count, problem.on_input.shape[1] + problem.units))
    reach = np.resize([0, 1, 1], (count, 1)) * 10 ** -rng.uniform(0, 4, shares.shape)
    reach[2::3] = 1
    return tensor(shares.round() + reach * (shares - shares.round()))


def random_states(rng, problem, count=1024):
    return States.at(problem, random_shares(rng, problem, count))


def least_value(rng, problem):
    """Found by random steps, so the true least value is at most this, and very near it."""
    shares = random_shares(rng, problem, 1024)
    for step in range(24):
        least, best = States.at(problem, shares).least_margin().min(0)
        moves = rng.normal(size=(128, shares.shape[1])) * (rng.random((128, shares.shape[1])) < 0.7)
        moves[0] = 0
        shares = (shares[best] + 0.6**step * tensor(moves)).clamp(0, 1)
    return float(least)


def holds(ranges, values, hair=HAIR):
    return bool(((ranges.lower <= values + hair) & (values - hair <= ranges.upper)).all())


def condensed_at(points, enclosure, objective, positions, units, budget=None):
    """A network's condensed problem, and its true inputs, arguments and rows at these points."""
    with mock.patch.object(condensing, "_forms", wraps=condensing._forms) as watched:
        problem = condensing.condense(enclosure, objective, positions, units, budget or Budget())
    if problem is None:
        return None
    values = [value.reshape(len(points), -1) for value in enclosure.graph.trace(points)]

    def combined(forms):
        return sum(values[v] @ form.reshape(len(form), -1).T for v, form in forms.items())

    arguments = [call.args[1].shift + combined(call.args[1].forms) for call in watched.mock_calls]
    z, read = torch.cat(arguments, 1), watched.call_args.args[3]
    # The noise was found with these ranges for the residues that other units read.
    assert holds(read, problem.residues(z)[:, : len(read.lower)], 1e-9)
    return problem, values[0], z, combined(objective)


def check_statements(problem, x, z, rows):
    """All that a condensed problem states, at true values. Returns what it promises of the rows."""
    shifts = z - x @ problem.on_input.T - problem.residues(z) @ problem.on_residues.T
    assert holds(problem.ranges, z, 1e-9)
    assert holds(Interval.around(problem.shift, problem.noise), shifts, 1e-9)
    for stage in problem.stages:
        assert not problem.on_residues[stage.span, stage.start :].any()
    promised = States(problem, x, shifts).least_rows()
    assert (promised <= rows + 1e-9).all()
    return promised


def progress_towards(goal, problem):
    """For a search on a condensed problem that stops at a bound above `goal`."""
    graph = chain(problem.region.centre.shape)
    return Progress(Problem(graph, problem.region, ((0,),), goal=aim(goal)))
