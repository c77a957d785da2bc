"""What the search is asked, and what it has found so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.core.sets import InputSet
from tightmax.core.tensors import PIECE, cast
from tightmax.engines.backward import Enclosure

# A float32 margin this far above zero may still be a violation on the original model.
NEARLY = 1e-5
MOST_POINTS = 256


@dataclass(frozen=True)
class Witness:
    """An input that broke the property when it was replayed on the original model."""

    input: np.ndarray
    output: np.ndarray


@dataclass(frozen=True, eq=False)
class Problem:
    """Show that on all of `region`, each clause has a row of `graph`'s output above its goal.

    The output is a vector, and a clause is a tuple of its rows. A clause's margin at an input is
    its largest row.

    Attributes:
        replay: Tries an input on the original model. A witness ends the search.
        goal: From the least margins that attacks reached, to the bounds that would be close enough.
            Without it the goal is zero, and settling only some of the clauses is worth nothing.
        known: A range that holds each value of the graph.
    """

    graph: Graph
    region: InputSet
    clauses: tuple[tuple[int, ...], ...]
    replay: Callable[[Tensor], Witness | None] | None = None
    goal: Callable[[Tensor], Tensor] | None = None
    known: tuple[Interval, ...] | None = None

    @cached_property
    def members(self) -> Tensor:
        """The clauses as (clauses, most rows). Short ones repeat a row."""
        longest = max(map(len, self.clauses))
        padded = np.array([rows + rows[:1] * (longest - len(rows)) for rows in self.clauses])
        return torch.as_tensor(padded, device=self.region.centre.device)


class Refuted(Exception):
    """Ends the search: `Progress.witness` is set."""


class Progress:
    """Each clause's least margin is between `certified` and `attacked`.

    `points` are the worst inputs of the clauses that are nearest to holding, the nearest first, and
    `attacked` is the least margin at any of them. All this still stands when time runs out.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.members = problem, problem.members
        self.witness: Witness | None = None
        self.enclosure: Enclosure | None = None  # the tightest so far
        self.domains = 0
        self.timed_out = False
        self.obstacle = ""  # why the search could not go on, if not for lack of time
        self.points = problem.region.centre.detach()[None][:0]
        self.certified = self.points.new_full((len(self.members),), -math.inf)
        self.attacked = -self.certified
        self._at_points = self.attacked[None][:0]

    @cached_property
    def rough(self) -> Graph:
        return cast(self.problem.graph, torch.float32)

    @property
    def goals(self) -> Tensor:
        """A bound above its goal settles a clause."""
        return (self.problem.goal or torch.zeros_like)(self.attacked)

    def goal(self, clause: int) -> float:
        return float(self.goals[clause])

    @property
    def open(self) -> list[int]:
        """The unsettled clauses, the least certain first."""
        order = self.certified.argsort(stable=True)
        return order[~(self.certified > self.goals)[order]].tolist()

    def is_settled(self, clause: int) -> bool:
        return float(self.certified[clause]) > self.goal(clause)

    def certify(self, clause: int, bound: float) -> None:
        if self.certified[clause] < bound < math.inf:
            self.certified[clause] = bound

    def certify_rows(self, bounds: Tensor) -> None:
        """Take in a lower bound on every row."""
        bounds = torch.where(bounds.isfinite(), bounds, -math.inf)
        self.certified = torch.maximum(self.certified, bounds[self.members].amax(1))

    def row_goals(self, bounds: Tensor) -> Tensor:
        """Take in these bounds, and give the level at which each row would settle its clauses."""
        self.certify_rows(bounds)
        goals = self.goals.where(~(self.certified > self.goals), -math.inf)
        goals = goals[:, None].expand_as(self.members).flatten()
        nothing = torch.full_like(bounds, -math.inf)
        return nothing.scatter_reduce(0, self.members.flatten(), goals, "amax")

    def margins(self, points: Tensor) -> Tensor:
        """Of each clause at each point, in float32: (points, clauses)."""
        return self.rough.evaluate(points.float())[:, self.members].amax(2)

    def worst(self, clauses: Tensor) -> Tensor:
        """The worst input so far for each of these."""
        if not len(self.points):
            region = self.problem.region
            return region.project(region.centre.detach().expand(len(clauses), *region.centre.shape))
        return self.points[self._at_points[:, clauses].argmin(0)]

    @torch.no_grad()
    def try_points(self, points: Tensor, margins: Tensor | None = None) -> None:
        """Note how near these points of the region come, and replay any that may violate."""
        margins = self.margins(points) if margins is None else margins
        margins = margins.nan_to_num(math.inf, math.inf, -math.inf)
        least, where = margins.min(0)
        better = least < self.attacked
        if better.any():
            self._keep(points, margins)
        if self.problem.replay is not None:
            for index in where[better & (least <= NEARLY)].unique()[:8]:
                self.witness = self.problem.replay(points[index])
                if self.witness is not None:
                    raise Refuted

    def _keep(self, points: Tensor, margins: Tensor) -> None:
        most = max(4, min(MOST_POINTS, PIECE // 8 // max(points[0].numel(), len(self.members))))
        margins = torch.cat([self._at_points.to(margins), margins])
        least, where = margins.min(0)
        kept = [*dict.fromkeys(where[least.argsort()[:MOST_POINTS]].tolist())][:most]
        self.points = torch.cat([self.points, points.double()])[kept]
        self._at_points = margins[kept]
        self.attacked = self._at_points.amin(0).double()
