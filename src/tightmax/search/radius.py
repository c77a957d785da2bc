"""The largest radius at which the search proves a problem, and the least at which it is broken."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.options import Options
from tightmax.core.rounding import inflate
from tightmax.core.sets import InputSet
from tightmax.core.tensors import cast, total
from tightmax.engines.plan import EFFORTS
from tightmax.search.attack import attack
from tightmax.search.bracket import Bracket
from tightmax.search.problem import Problem, Progress, Witness
from tightmax.search.strategy import ROUNDS, ROUNDS_BY_EFFORT, Round, solve

MAX_PASSES = 40
ATTACK_ROUNDS, ATTACK_STARTS, ATTACK_STEPS = 12, 4, 10
# The clauses whose tangents are computed.
FOLLOWED = 16
# At one radius the whole search gets these seconds, or this share of the time if that is more.
PATIENCE, PATIENT_SHARE = 10.0, 1 / 30


class RadiusSearch:
    """Bounds and attacks on nested regions, which `region_of` gives by their radius.

    `problem` has the region of radius 1, and `replay` tries an input of a region. Every clause
    holds up to `certified`, and `witness` is `attacked` away from the `centre`.
    """

    @torch.no_grad()
    def __init__(
        self,
        problem: Problem,
        region_of: Callable[[float], InputSet],
        replay: Callable[[InputSet, Tensor], Witness | None],
        options: Options,
        budget: Budget,
    ) -> None:
        self.problem, self.region_of, self.replay = replace(problem, replay=None), region_of, replay
        self.options, self.budget, self.rough = options, budget, cast(problem.graph, torch.float32)
        self.centre = self._on_device(0).inner.lower
        self.certified, self.attacked, self.passes = 0.0, math.inf, 0
        self.witness: Witness | None = None
        self.worst = self.centre[None][:0]  # the attack's latest points
        self.margins, self.linear = self._first_order()
        # The radius of a region about as large as the entries that it moves.
        unit = problem.region
        sizes = self.centre.abs() * (unit.inner.upper > unit.inner.lower)
        typical = sizes[sizes > 0].mean() * unit.norm_of(sizes.sign())
        self.scale = float(typical) if typical > 0 else 1.0
        if not self.margins.min() > 0:
            self.try_point(self.centre, 0.0)

    def _on_device(self, radius: float) -> InputSet:
        return cast(self.region_of(radius), torch.float64, self.options.device)

    def _first_order(self) -> tuple[np.ndarray, np.ndarray]:
        """Each clause's margin at the centre, and the radius at which its tangent falls to zero."""
        problem, centre = self.problem, self.centre[None]
        with self.budget.watch_pass(problem.graph):
            margins = problem.graph.evaluate(centre)[0, problem.members].amax(1)
            near = margins.argsort()[: min(FOLLOWED, self.budget.passes(Use.ATTACK, problem.graph))]
            points = centre.repeat_interleave(len(near), 0).requires_grad_()
            with torch.enable_grad():
                own = (
                    self.rough.evaluate(points.float())
                    .gather(1, problem.members[near])
                    .amax(1)
                    .sum()
                )
            slope = torch.autograd.grad(own, points)[0]
        linear = torch.full_like(margins, math.inf)
        linear[near] = margins[near] / total(slope * (centre - problem.region.minimiser(slope)))
        is_known = (linear > 1e-100) & (linear < 1e100)
        return margins.cpu().numpy(), linear.where(is_known, math.inf).cpu().numpy()

    def prove(self, effort: int, tolerance: float, depth: int) -> bool:
        """Bracket the radius of one quick bound, then go on with the whole search.

        Bounds lose about half of their radius to each of `depth` layers of attention. Returns
        whether that ended in time.
        """
        start = min(self.linear.min(), self.attacked, self.scale) / 2 / 1.9**depth
        bracket = Bracket(self.margins, self.linear, start, tolerance, MAX_PASSES, self.attacked)
        # No bound meets this goal, so every clause gets its best one.
        hopeless = replace(self.problem, goal=lambda margins: torch.full_like(margins, math.inf))
        quick, options = (Round(plan=EFFORTS[1]),)[:effort], replace(self.options, attack=False)
        deadline, seconds = self.budget.deadline, 0.0
        while bracket.is_open:
            begun = time.monotonic()
            if deadline.remaining <= 0.8 * seconds:
                return False
            problem = replace(hopeless, region=self._on_device(bracket.radius))
            progress = self._solved(problem, options, self.budget, quick)
            if progress.timed_out and not (progress.certified > 0).all():
                return False
            bracket.record(progress.certified.cpu().numpy())
            self.certified, seconds = bracket.safe, time.monotonic() - begun
        rounds = ROUNDS[: ROUNDS_BY_EFFORT[effort]]
        return not (rounds and self.certified) or self._push(bracket, rounds, seconds)

    def _push(self, bracket: Bracket, rounds: tuple[Round, ...], quick_seconds: float) -> bool:
        """Bisect, starting where the quick bound failed. A proved clause needs no smaller try."""
        reached, radius, unsafe = bracket.reached, bracket.unsafe, self.attacked
        deadline = self.budget.deadline
        share = PATIENT_SHARE * deadline.remaining if deadline.remaining < math.inf else 0
        patience = max(PATIENCE, share, 4 * quick_seconds)
        while radius < unsafe > self.certified * (1 + bracket.tolerance):
            if deadline.remaining < 3 * quick_seconds or self.passes >= 2 * MAX_PASSES:
                return False
            (left,) = np.nonzero(reached < radius)
            problem = replace(
                self.problem,
                region=self._on_device(radius),
                clauses=tuple(self.problem.clauses[clause] for clause in left),
                replay=lambda point, radius=radius: self.try_point(point, radius),  # type: ignore[misc]
            )
            budget = self.budget.until(deadline.share(0.4).within(patience))
            progress = self._solved(problem, self.options, budget, rounds)
            self.worst = progress.points if len(progress.points) else self.worst
            if progress.witness is None:
                reached[left[(progress.certified > 0).cpu().numpy()]] = radius
            # The model's own rounding can break a clause where exact arithmetic does not.
            self.certified = min(float(reached.min()), self.attacked * (1 - 2.0**-20))
            unsafe = min(unsafe if self.certified >= radius else radius, self.attacked)
            radius = min(math.sqrt(self.certified * unsafe), 1.5 * self.certified)
        return True

    def _solved(
        self, problem: Problem, options: Options, budget: Budget, rounds: tuple[Round, ...]
    ) -> Progress:
        self.passes += 1
        self.budget.shortages.clear()  # those of the last try are the ones that set the radius
        return solve(problem, options, budget, rounds)

    @torch.no_grad()
    def attack(self, budget: Budget) -> None:
        """Each round starts from the worst inputs of the one before, scaled to its own radius."""
        rough = replace(self.problem, graph=self.rough)
        start, steps = min(self.linear.min(), self.scale), 0 * self.centre[None]
        if self.witness is not None and self.attacked:
            step = torch.as_tensor(self.witness.input).to(self.centre) - self.centre
            start, steps = self.attacked / 2, step[None] / self.attacked * 2
        margin, linear = self.margins.min(keepdims=True), self.linear.min(keepdims=True)
        bracket = Bracket(margin, linear, start, 0.01, ATTACK_ROUNDS, self.attacked)
        while bracket.is_open and budget.deadline.remaining > 0:
            radius = bracket.radius
            progress = Progress(replace(rough, region=self._on_device(radius)))
            points = self.centre + radius * steps[: budget.passes(Use.ATTACK, rough.graph)]
            progress.try_points(progress.problem.region.project(points))
            attack(progress, ATTACK_STARTS, ATTACK_STEPS, budget, len(bracket.outcomes))
            if not len(progress.points):
                return
            steps, self.worst = (progress.points - self.centre) / radius, progress.points
            least = progress.attacked.min(0, keepdim=True).values.cpu().numpy()
            broken = least[0] <= 0 and self._shorten(progress, radius)
            # A tie in float32 that the original model does not confirm breaks nothing.
            bracket.record(least if broken else np.maximum(least, 1e-9 * margin))

    def _shorten(self, progress: Progress, radius: float) -> bool:
        """Replay the nearest inputs on the way to the worst one that seem to break a clause."""
        for share in (0.125, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 1.0):
            point = self.centre.lerp(progress.points[0], share)
            if share < 1 and self.budget.deadline.remaining <= 0:
                continue
            seems_to = share == 1 or progress.margins(point[None]).min() <= 0
            if seems_to and self.try_point(point, radius):
                return True
        return False

    def try_point(self, point: Tensor, radius: float) -> Witness | None:
        """Replay an input of the region of that radius."""
        region = self.region_of(radius)
        if (witness := self.replay(region, point)) is not None:
            moves = region.inner.upper > region.inner.lower
            step = (torch.as_tensor(witness.input).double() - self.centre.cpu()) * moves
            distance = min(radius, float(inflate(region.norm_of(step), step.numel())))
            if distance < self.attacked:
                self.attacked, self.witness = distance, witness
        return witness
