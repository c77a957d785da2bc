"""One quick bound on the regions of many questions at once, which proves the easy ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, batched

import torch
from torch import Tensor

from tightmax.core.batching import for_each
from tightmax.core.budget import Budget
from tightmax.core.options import Options
from tightmax.core.sets import InputSet
from tightmax.core.tensors import cast
from tightmax.engines.bound import bound
from tightmax.readers import agreement
from tightmax.search.strategy import ROUNDS
from tightmax.tasks.questions import Question, as_problem

# The graph of a batch has the rows of all its questions.
MAX_CLAUSES = 2048


@torch.no_grad()
def proved_together(
    asked: Sequence[Question], options: Options, budget: Budget
) -> Iterator[tuple[int, Tensor]]:
    """The numbers of some questions that hold, each with its clauses' certified margins.

    All are about one network. `OutOfTime` may end this, and what came before it stands.
    """
    net, clauses = asked[0].net, max(len(question.clauses) for question in asked)
    most = min(budget.regions(net.graph), MAX_CLAUSES // max(clauses, 1))
    numbers = [number for number, question in enumerate(asked) if question.clauses]
    for batch in batched(numbers, most, strict=False) if most > 1 and len(numbers) > 1 else ():
        budget.deadline.check()
        found = _margins([asked[number] for number in batch], options, budget)
        points = [agreement.landmarks(asked[batch[place]].region) for place in found]
        differences = agreement.mismatches(net, points, budget.deadline) if found else ()
        for (place, margins), difference in zip(found.items(), differences, strict=True):
            if difference is None:
                yield batch[place], margins


def _margins(asked: list[Question], options: Options, budget: Budget) -> dict[int, Tensor]:
    everything = [clause for question in asked for clause in question.clauses]
    problem, rows = as_problem(replace(asked[0], clauses=everything), options)
    stops = [*accumulate(len(question.clauses) for question in asked)]
    members = problem.members.tensor_split(stops[:-1])
    nothing = problem.region.centre.new_full(problem.graph.output_shape, -math.inf)
    items = [
        (
            cast(question.region, torch.float64, options.device),
            nothing.index_fill(0, own.flatten(), 0),
        )
        for question, own in zip(asked, members, strict=True)
    ]

    def least(item: tuple[InputSet, Tensor]) -> tuple[Tensor]:
        region, goal = item
        found = bound(ROUNDS[0].plan, problem.graph, region, options, budget, goal=lambda _: goal)
        return (found.outputs.lower.nan_to_num(-math.inf, -math.inf, -math.inf),)

    proved = {}
    for places, (bounds,) in for_each(least, items, len(items)):
        for place, lower in zip(places, bounds, strict=True):
            if ((certified := lower[members[place]].amax(1)) > 0).all():
                proved[place] = rows.direct_bounds(certified, members[place], items[place][0], None)
    return proved
