"""The order in which the search tries things: cheap steps first, and each at rising effort."""

import contextlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.engines.backward import Enclosure, lower_bounds
from tightmax.engines.forward.independent_parts import Lanes
from tightmax.engines.forward.propagation import Effort, enclose
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.engines.tuning import tuned_positions
from tightmax.graph.decomposition import decomposed
from tightmax.ops.nonlinear import unit_rows
from tightmax.search.attack import attack
from tightmax.search.condensed.certificate_choice import choose_certificate
from tightmax.search.condensed.condensing import condense
from tightmax.search.condensed.monotone import fix_monotone_inputs
from tightmax.search.condensed.problem import Condensed
from tightmax.search.condensed.semidefinite import Lifted, certified_bound
from tightmax.search.condensed.unit_splitting import UnitSplitting
from tightmax.search.input_splitting import InputSplitting, free_entries, suits
from tightmax.search.problem import Problem, Progress, Refuted


@dataclass(frozen=True)
class Round:
    """One pass of every step: ranges, attack, tuning, and then each clause's condensed problem."""

    effort: Effort
    tuning_steps: int
    attack_starts: int
    attack_steps: int
    units: int
    certificate_steps: int
    branching_seconds: float
    quick_units: int = 0  # a smaller condensed problem to try first, without splitting
    only_if_monotone: bool = False  # otherwise the next round's ranges are the better buy
    decomposed: bool = False  # on the graph of `decomposed`, and skipped if there is none


ROUNDS = (
    Round(Effort(1e6), 4, 1, 6, 500, 12, 0.2, quick_units=120, only_if_monotone=True),
    Round(Effort(1e9, 1e8), 20, 2, 20, 500, 30, 0.3),
    Round(Effort(1e9, 1e8, 5), 20, 1, 8, 1200, 0, 0.5, decomposed=True),
    Round(Effort(1e9, 1e9, 5), 40, 8, 40, 1200, 40, 2),
    Round(Effort(1e9, 1e9, 20), 40, 1, 8, 1200, 0, 10, decomposed=True),
    Round(Effort(1e9, 1e10, 20), 100, 32, 100, 2500, 60, float("inf")),
)
# Splitting goes on while doubling its time closes this share of the gap.
WORTH_DOUBLING = 0.08
# A graph with more entries than this is attacked before it is bounded.
LARGE = 100_000


def solve(
    problem: Problem, options: Options, deadline: Deadline, rounds: tuple[Round, ...] = ROUNDS
) -> Progress:
    """Search until every clause is settled, one is refuted, or nothing more can be done."""
    progress = Progress(problem)
    try:
        with torch.no_grad():
            _Search(progress, problem.graph, problem.known, options, deadline).run(rounds)
    except Refuted:
        pass
    except OutOfTime:
        progress.timed_out = True
    except Exception as error:  # what was certified before still stands, and nothing else does
        progress.obstacle = failure(error)
    return progress


def failure(error: Exception) -> str:
    return f"the search failed ({type(error).__name__}: {error})"


class _Search:
    """The work on one graph: the problem's own, or another form of it."""

    def __init__(
        self,
        progress: Progress,
        graph: Graph,
        known: tuple[Interval, ...] | None,
        options: Options,
        deadline: Deadline,
    ) -> None:
        self.progress, self.options, self.deadline = progress, options, deadline
        self.graph, self.region, self.known = graph, progress.problem.region, known
        self.enclosure: Enclosure | None = None
        self.lanes = Lanes.of(self.graph, self.region.centre.device)
        self.splitting: InputSplitting | None = None
        self.tuned: tuple[Tensor, dict[int, Tensor]]  # the latest rows, and their positions

    def run(self, rounds: tuple[Round, ...]) -> None:
        progress, options = self.progress, self.options
        self.deadline.check()
        if options.attack or progress.problem.enough:
            progress.try_points(self.region.project(self.region.centre[None]))
        with contextlib.suppress(Undefined):
            progress.certify_rows(interval_bounds(self.graph, self.region.box).lower)
        if progress.problem.entries > LARGE:
            self._attack(rounds[0], len(rounds))
        for number, plan in enumerate(rounds):
            if not progress.open:
                return
            if not plan.decomposed:
                progress.obstacle = self._round(plan, number)
            elif options.branch and self.enclosure and (spelt := decomposed(self.enclosure)):
                _Search(progress, *spelt, options, self.deadline)._round(plan, number)
        if progress.open:
            self.deadline.check()

    def _round(self, plan: Round, number: int) -> str:
        """Returns why there are no bounds, if there are none."""
        obstacle = ""
        try:
            self._enclose(plan)
        except Undefined as error:
            obstacle = str(error)
        self._attack(plan, number)
        if self.enclosure is not None:
            self._tune(self.enclosure, plan)
            if self.options.branch and self.progress.open:
                self._branch(self.enclosure, plan)
        return obstacle

    def _attack(self, plan: Round, seed: int) -> None:
        if self.options.attack:
            room = int(self.options.memory * 1e9 / 50 / self.progress.problem.entries)
            deadline = self.deadline.share(0.2)
            attack(self.progress, plan.attack_starts, plan.attack_steps, deadline, seed, room)

    def _branch(self, enclosure: Enclosure, plan: Round) -> None:
        if plan.branching_seconds and not plan.only_if_monotone and suits(self.region):
            self._split_inputs(enclosure, plan)
        for clause in self.progress.open:
            if not self._refine(enclosure, clause, plan) and self.progress.problem.enough is None:
                return  # the hardest clause needs a later round, which will serve them all

    def _enclose(self, plan: Round) -> None:
        found = enclose(
            self.graph,
            self.region,
            self.options,
            plan.effort,
            self.deadline,
            self.lanes,
            self.known,
        )
        self.enclosure, self.known = found, found.boxes
        if not plan.decomposed:
            self.progress.enclosure = found
        self.progress.certify_rows(found.boxes[-1].lower)
        for rows in self._open_rows(found):
            self._certify(rows, lower_bounds(found, self._objective(rows)))

    def _tune(self, enclosure: Enclosure, plan: Round) -> None:
        progress = self.progress
        for rows in self._open_rows(enclosure):
            goal = max(map(progress.goal, progress.open), default=0.0)
            objective = self._objective(rows)
            positions = tuned_positions(
                enclosure, objective, plan.tuning_steps, self.deadline, goal
            )
            self._certify(rows, lower_bounds(enclosure, objective, positions))
            self.tuned = rows, positions

    def _open_rows(self, enclosure: Enclosure) -> list[Tensor]:
        """In batches that fit in memory."""
        rows = self.progress.members[self.progress.open].unique()
        return list(rows.split(enclosure.rows_within(self.options))) if len(rows) else []

    def _objective(self, rows: Tensor) -> dict[int, Tensor]:
        like = self.region.centre.new_zeros(self.graph.output_shape)
        return {len(self.graph.nodes): unit_rows(rows, like)}

    def _certify(self, rows: Tensor, bounds: Tensor) -> None:
        everything = bounds.new_full(self.graph.output_shape, -torch.inf)
        self.progress.certify_rows(everything.index_copy(0, rows, bounds))
        if self.progress.open:
            self.deadline.check()

    def _split_inputs(self, enclosure: Enclosure, plan: Round) -> None:
        """Where boxes are cheap this is the best method by far, and it gets most of the time."""
        self.splitting = self.splitting or InputSplitting(
            enclosure, self.progress, self.options, self.deadline
        )
        seconds = plan.branching_seconds * (10 if self.splitting.parts.batched else 2)
        self.splitting.run(self.deadline.share(0.9).within(seconds))

    def _refine(self, enclosure: Enclosure, clause: int, plan: Round) -> bool:
        """Work on one clause's condensed problems. Returns whether that settled it."""
        self.deadline.check()
        rows = self.progress.members[clause].unique()
        objective = self._objective(rows)
        tuned_rows, positions = self.tuned
        if torch.isin(rows, tuned_rows).all():
            places = torch.searchsorted(tuned_rows, rows)
            positions = {value: position[places] for value, position in positions.items()}
        else:
            positions = tuned_positions(enclosure, objective, plan.tuning_steps, self.deadline)
        room = int(self.options.memory * 1e9 / 100 / self.region.centre.numel())
        quick = replace(plan, units=plan.quick_units, branching_seconds=0)
        for step in (quick, plan) if quick.units else (plan,):
            units = min(step.units, room)
            problem = condense(enclosure, objective, positions, units, self.deadline)
            fixed = problem and _mostly_fixed(problem)
            if problem is None or (fixed is None and plan.only_if_monotone):
                return False
            self._bound(fixed or problem, clause, step)
            if self.progress.is_settled(clause):
                return True
        return False

    def _bound(self, whole: Condensed, clause: int, plan: Round) -> None:
        progress, (problem, expand) = self.progress, whole.without_fixed_inputs()
        if len(problem.offset) == 1 and plan.certificate_steps:
            lifted = Lifted.of(problem)
            choice = choose_certificate(lifted, plan.certificate_steps, self.deadline)
            progress.certify(clause, certified_bound(lifted, choice, self.deadline))
        if plan.branching_seconds and not progress.is_settled(clause):
            self.deadline.check()
            self._split_units(UnitSplitting(problem, expand, progress, clause, self.options), plan)

    def _split_units(self, search: UnitSplitting, plan: Round) -> None:
        progress, clause, seconds = self.progress, search.clause, plan.branching_seconds
        while search.frontier.size and not progress.is_settled(clause):
            self.deadline.check()
            before = progress.certified[clause]
            search.run(self.deadline.within(seconds))
            gained, needed = progress.certified[clause] - before, progress.goal(clause) - before
            if not gained > WORTH_DOUBLING * needed:
                return
            seconds *= 2


def _mostly_fixed(problem: Condensed) -> Condensed | None:
    """With its monotone inputs fixed, if that is most of them. Otherwise the ranges suffer."""
    if len(problem.offset) > 1 or problem.region.balls is not None:
        return None
    fixed = fix_monotone_inputs(problem)
    before, after = (len(free_entries(p.region)) for p in (problem, fixed))
    return fixed if after < before / 2 else None
