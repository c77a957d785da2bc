"""What the search is asked, and what it has found so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tightmax.core.tensors import cast
from tightmax.core.graph import Graph
from tightmax.core.sets import InputSet
from tightmax.core.interval import Interval
from tightmax.engines.backward import Enclosure

# A float32 margin this far above zero may still be a violation on the original model.
NEARLY = 1e-5


@dataclass(frozen=True)
class Witness:
    """An input that broke the property when it was replayed on the original model."""

    input: np.ndarray
    output: np.ndarray


@dataclass(frozen=True, eq=False)
class Problem:
    """Show that on all of `region`, each clause has a row of `graph`'s output above zero.

    The output is a vector, and a clause is a tuple of its rows. A clause's margin at an input is
    its largest row. `replay` tries an input on the original model. With `enough`, the aim is to
    bracket each clause's least margin: it maps an attack's margin to the bound that would do.
    """

    graph: Graph
    region: InputSet
    clauses: tuple[tuple[int, ...], ...]
    replay: Callable[[Tensor], Witness | None] = lambda point: None
    enough: Callable[[float], float] | None = None
    known: tuple[Interval, ...] | None = None  # a range that holds each value of the graph

    @property
    def entries(self) -> int:
        return sum(math.prod(self.graph.shape_of(v)) for v in range(len(self.graph.nodes) + 1))


class Refuted(Exception):
    """Ends the search: `Progress.witness` is set."""


@dataclass
class Progress:
    """Each clause's least margin is between `certified` and `attacked`, which `worst` attains.

    It is updated in place, so that it still stands when time runs out.
    """

    problem: Problem
    witness: Witness | None = None
    enclosure: Enclosure | None = None  # the tightest so far
    domains: int = 0
    timed_out: bool = False
    obstacle: str = ""  # why the search could not go on, if not for lack of time
    certified: list[float] = field(init=False)
    attacked: Tensor = field(init=False)
    worst: Tensor = field(init=False)
    rough: Graph = field(init=False)
    members: Tensor = field(init=False)  # (clauses, most rows); short clauses repeat a row

    def __post_init__(self) -> None:
        clauses, centre = self.problem.clauses, self.problem.region.centre.detach()
        self.certified = [-math.inf] * len(clauses)
        self.attacked = centre.new_full((len(clauses),), math.inf)
        self.worst = centre.expand(len(clauses), *centre.shape).clone()
        self.rough = cast(self.problem.graph, torch.float32)
        longest = max(map(len, clauses))
        padded = [rows + rows[:1] * (longest - len(rows)) for rows in clauses]
        self.members = torch.tensor(padded, device=centre.device)

    def goal(self, clause: int) -> float:
        """A bound above this settles the clause."""
        enough = self.problem.enough
        return 0.0 if enough is None else enough(float(self.attacked[clause]))

    @property
    def open(self) -> list[int]:
        """The unsettled clauses, the least certain first."""
        left = [clause for clause in range(len(self.certified)) if not self.is_settled(clause)]
        return sorted(left, key=lambda clause: self.certified[clause])

    def is_settled(self, clause: int) -> bool:
        return self.certified[clause] > self.goal(clause)

    def certify(self, clause: int, bound: float) -> None:
        if self.certified[clause] < bound < math.inf:
            self.certified[clause] = bound

    def certify_rows(self, bounds: Tensor) -> None:
        """Take in a lower bound on every row."""
        bounds = torch.where(bounds.isfinite(), bounds, -math.inf)
        for clause, bound in enumerate(bounds[self.members].amax(1).tolist()):
            self.certify(clause, bound)

    def margins(self, points: Tensor) -> Tensor:
        """Of each clause at each point, in float32: (points, clauses)."""
        return self.rough.evaluate(points.float())[:, self.members].amax(2)

    @torch.no_grad()
    def try_points(self, points: Tensor, margins: Tensor | None = None) -> None:
        """Note how near these points of the region come, and replay any that may violate."""
        margins = self.margins(points) if margins is None else margins
        least, where = margins.double().nan_to_num(math.inf, math.inf, -math.inf).min(0)
        better = least < self.attacked
        self.attacked = torch.where(better, least, self.attacked)
        self.worst[better] = points[where[better]].double()
        if self.problem.enough is not None:
            return
        for index in where[better & (least <= NEARLY)].unique()[:8]:
            self.witness = self.problem.replay(points[index])
            if self.witness is not None:
                raise Refuted
