"""The order in which the search tries things: cheap steps first, and each at rising effort."""

import math
from dataclasses import dataclass, replace

import torch

from tightmax.core.budget import Budget, Use
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.options import Options, OutOfTime
from tightmax.engines.backward import Enclosure
from tightmax.engines.bound import Bound, bound
from tightmax.engines.plan import EFFORTS, Plan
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
from tightmax.search.input_splitting import InputSplitting, suits
from tightmax.search.problem import Problem, Progress, Refuted


@dataclass(frozen=True, kw_only=True)
class Round:
    """A bound, an attack, and then the work on each clause that is still open.

    Attributes:
        units: The most in a clause's condensed problem.
        quick_units: Of a smaller one to try first, without splitting.
        certificate_steps: For the semidefinite bound on it.
        branching_seconds: Of the first spell of splitting. Each further spell is twice as long.
        only_if_monotone: Otherwise the next round's ranges are the better buy.
        decomposed: On the graph of `decomposed`, and skipped if there is none.
    """

    plan: Plan
    attack_starts: int = 0
    attack_steps: int = 0
    units: int = 0
    quick_units: int = 0
    certificate_steps: int = 0
    branching_seconds: float = 0.0
    only_if_monotone: bool = False
    decomposed: bool = False


_UNMERGED = replace(EFFORTS[2], symbols=math.inf, tuning_steps=20)
_ON_UNITS = Round(plan=_UNMERGED, attack_starts=1, attack_steps=8, units=1200, decomposed=True)
ROUNDS = (
    Round(
        plan=replace(EFFORTS[1], tuning_steps=4),
        attack_starts=1,
        attack_steps=6,
        units=500,
        quick_units=120,
        certificate_steps=12,
        branching_seconds=0.2,
        only_if_monotone=True,
    ),
    Round(
        plan=_UNMERGED,
        attack_starts=2,
        attack_steps=20,
        units=500,
        certificate_steps=30,
        branching_seconds=0.3,
    ),
    replace(
        _ON_UNITS, plan=replace(_UNMERGED, tightening_steps=5, least_gain=0), branching_seconds=0.5
    ),
    Round(
        plan=replace(EFFORTS[3], tightening_steps=5),
        attack_starts=8,
        attack_steps=40,
        units=1200,
        certificate_steps=40,
        branching_seconds=2,
    ),
    replace(_ON_UNITS, plan=replace(EFFORTS[3], tightening_steps=20), branching_seconds=10),
    Round(
        plan=Plan(tightening=1e10, tightening_steps=20, tuning_steps=100),
        attack_starts=32,
        attack_steps=100,
        units=2500,
        certificate_steps=60,
        branching_seconds=math.inf,
    ),
)
# How many rounds each `effort` has.
ROUNDS_BY_EFFORT = (0, 1, 3, len(ROUNDS))
# Splitting goes on while doubling its time closes this share of the gap.
WORTH_DOUBLING = 0.08
# A graph with more entries than this is attacked before it is bounded.
LARGE = 100_000
# An enclosure stays during the next pass if it takes at most this share of the memory.
KEPT = 1 / 8
# How an obstacle begins if an exception ended the search.
FAILED = "the search failed"


def solve(
    problem: Problem, options: Options, budget: Budget, rounds: tuple[Round, ...] = ROUNDS
) -> Progress:
    """Search until every clause is settled, one is refuted, or nothing more can be done."""
    progress = Progress(problem)
    try:
        with torch.no_grad():
            _Search(progress, problem.graph, problem.known, options, budget).run(rounds)
    except Refuted:
        pass
    except OutOfTime:
        progress.timed_out = True
    except Exception as error:  # what was certified before still stands, and nothing else does
        progress.obstacle = failure(error)
    return progress


def failure(error: Exception) -> str:
    return f"{FAILED} ({type(error).__name__}: {error})"


class _Search:
    """The work on one graph: the problem's own, or another form of it."""

    def __init__(
        self,
        progress: Progress,
        graph: Graph,
        known: tuple[Interval, ...] | None,
        options: Options,
        budget: Budget,
    ) -> None:
        self.progress, self.graph, self.region = progress, graph, progress.problem.region
        self.options, self.whole_budget, self.deadline = options, budget, budget.deadline
        self.latest = Bound(known[-1], known) if known else None
        self.splitting: InputSplitting | None = None

    @property
    def budget(self) -> Budget:
        """Less the enclosure that is kept."""
        kept = self.progress.enclosure
        return self.whole_budget.at(self.whole_budget.place, kept.size if kept else 0)

    def run(self, rounds: tuple[Round, ...]) -> None:
        progress, options = self.progress, self.options
        if options.attack or progress.problem.goal:
            attack(progress, 1, 0, self.budget)
        if self.latest is None:
            self._bound(EFFORTS[0])
        if rounds and self.graph.size.entries > LARGE:
            self._attack(rounds[0], len(rounds))
        for number, step in enumerate(rounds):
            if not progress.open:
                return
            if not step.decomposed:
                progress.obstacle = self._round(step, number)
            elif options.branch and (form := self._decomposed()):
                _Search(progress, *form, options, self.whole_budget)._round(step, number)
        if progress.open:
            self.deadline.check()

    def _decomposed(self) -> tuple[Graph, tuple[Interval, ...]] | None:
        kept = self.progress.enclosure
        return decomposed(kept.graph, kept.boxes) if kept else None

    def _round(self, step: Round, number: int) -> str:
        """Returns why there are no bounds, if there are none."""
        found = self._bound(step.plan)
        self._attack(step, number)
        if found.enclosure and step.units and self.options.branch and self.progress.open:
            self._branch(found, found.enclosure, step)
        return found.obstacle

    def _bound(self, plan: Plan) -> Bound:
        progress, latest = self.progress, self.latest
        # A large enclosure makes room for the next, which starts from its ranges.
        if latest and latest.enclosure and 8 * latest.enclosure.size > KEPT * self.budget.memory:
            progress.enclosure = latest.enclosure = latest.tuned = self.splitting = None
        found = self.latest = bound(
            plan,
            self.graph,
            self.region,
            self.options,
            self.budget,
            self.latest,
            progress.row_goals,
        )
        progress.certify_rows(found.outputs.lower)
        if found.enclosure and self.graph is progress.problem.graph:
            progress.enclosure = found.enclosure
        if progress.open:
            self.deadline.check()
        return found

    def _attack(self, step: Round, seed: int) -> None:
        if self.options.attack and step.attack_starts:
            budget = self.budget.until(self.deadline.share(0.2))
            attack(self.progress, step.attack_starts, step.attack_steps, budget, seed)

    def _branch(self, found: Bound, enclosure: Enclosure, step: Round) -> None:
        if step.branching_seconds and not step.only_if_monotone and suits(self.region):
            self._split_inputs(enclosure, step)
        for clause in self.progress.open:
            if not self._refine(found, enclosure, clause, step) and not self.progress.problem.goal:
                return  # the hardest clause needs a later round, which will serve them all

    def _split_inputs(self, enclosure: Enclosure, step: Round) -> None:
        """Where boxes are cheap this is the best method by far, and it gets most of the time."""
        if self.splitting is None or all(map(self.progress.is_settled, self.splitting.clauses)):
            self.splitting = InputSplitting(enclosure, self.progress, self.options, self.budget)
        seconds = step.branching_seconds * (10 if self.splitting.parts.by_lines else 2)
        self.splitting.run(self.deadline.share(0.9).within(seconds))

    def _refine(self, found: Bound, enclosure: Enclosure, clause: int, step: Round) -> bool:
        """Work on one clause's condensed problems. Returns whether that settled it."""
        rows, budget = self.progress.members[clause].unique(), self.budget.at("the branching")
        if len(rows) > enclosure.rows_within(budget) and not budget.allows(
            Use.BACKWARD, len(rows) * enclosure.entries
        ):
            return False
        objective = {len(self.graph.nodes): unit_rows(rows, found.outputs.lower)}
        if found.tuned and torch.isin(rows, found.tuned.rows).all():
            places = (rows[:, None] == found.tuned.rows).long().argmax(1)
            positions = {value: tuned[places] for value, tuned in found.tuned.positions.items()}
        else:
            with budget.watch(len(rows) * enclosure.entries):
                positions = tuned_positions(
                    enclosure, objective, step.plan.tuning_steps, self.deadline
                )
        quick = replace(step, units=step.quick_units, branching_seconds=0)
        for attempt in (quick, step) if quick.units else (step,):
            with budget.watch(attempt.units * enclosure.entries / 64):
                problem = condense(enclosure, objective, positions, attempt.units, budget)
                fixed = problem and _mostly_fixed(problem)
            if problem is None or (fixed is None and step.only_if_monotone):
                return False
            self._settle(fixed or problem, clause, attempt)
            if self.progress.is_settled(clause):
                return True
        return False

    def _settle(self, whole: Condensed, clause: int, step: Round) -> None:
        progress, (problem, expand) = self.progress, whole.without_fixed_inputs()
        if len(problem.offset) == 1 and step.certificate_steps:
            with self.budget.watch(problem.units * (problem.on_input.shape[1] + 2 * problem.units)):
                lifted = Lifted.of(problem)
                choice = choose_certificate(lifted, step.certificate_steps, self.deadline)
                least = certified_bound(lifted, choice)
            progress.certify(clause, least)
        if step.branching_seconds and not progress.is_settled(clause):
            self.deadline.check()
            search = UnitSplitting(problem, expand, progress, clause, self.options, self.budget)
            self._split_units(search, step.branching_seconds)

    def _split_units(self, search: UnitSplitting, seconds: float) -> None:
        progress, clause = self.progress, search.clause
        while search.frontier.size and not progress.is_settled(clause):
            self.deadline.check()
            before = float(progress.certified[clause])
            search.run(self.deadline.within(seconds))
            gained, needed = progress.certified[clause] - before, progress.goal(clause) - before
            if not gained > WORTH_DOUBLING * needed:
                return
            seconds *= 2


def _mostly_fixed(problem: Condensed) -> Condensed | None:
    """With its monotone inputs fixed, if that is most of them. Otherwise the ranges suffer."""
    if len(problem.offset) > 1 or not (before := len(problem.region.splittable)):
        return None
    fixed = fix_monotone_inputs(problem)
    return fixed if len(fixed.region.splittable) < before / 2 else None
