"""The worst accuracy, negative log-likelihood or Brier score of an ensemble over one region.

With `d_k = z_k − z_label`, the label's probability is `1/Σ exp(d_k)` and another's is at most
`sigmoid(d_k)`. Both are made of functions of one variable, which the search can tighten and split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from tightmax.core.casting import cast
from tightmax.core.graph import Graph, Network
from tightmax.core.input_set import InputSet
from tightmax.core.options import Deadline, Options
from tightmax.core.regions import Ball, as_numbers, fitted
from tightmax.core.results import Verdict
from tightmax.core.rounding import LIBRARY_ULPS, inflate, round_down, round_up
from tightmax.errors import InputError
from tightmax.ops import (
    Exp,
    LogSoftmax,
    Reciprocal,
    Scale,
    Scatter,
    Sigmoid,
    Softmax,
    Sum,
)
from tightmax.search.problem import Problem
from tightmax.search.strategy import solve
from tightmax.tasks import questions
from tightmax.tasks.bounds import output_range
from tightmax.tasks.extending import Extension, exact, split_head
from tightmax.tasks.margins import differences
from tightmax.tasks.verify import verify

# The search stops once the bound is this close to the attack's score: a share of it, plus a floor.
SHARE, FLOOR = 0.02, 1e-4


@dataclass(frozen=True)
class ScoreBounds:
    """The worst score lies between `certified` and `attacked`. `clean` is that of the centre."""

    certified: float
    attacked: float
    clean: float


@torch.no_grad()
def worst_score(
    nets: Sequence[Network], region: Ball, label: int, score: str, *, timeout: float, **options: Any
) -> ScoreBounds:
    """The ensemble predicts the mean of its members' probabilities."""
    deadline, chosen = Deadline.after(timeout), questions.checked_options(**options)
    first = nets[0]
    for net in nets:
        if net.input_shape != first.input_shape or net.output_shape != first.output_shape:
            raise InputError(
                f"the members of an ensemble must have the same shapes: {first}, {net}"
            )
    inputs, label = questions.as_input_set(region, first), questions.as_label(label, first)
    centre = fitted(as_numbers(region.x, "x"), first.input_shape)
    gaps = _gaps(nets, label)
    if score == "accuracy":
        net = first if len(nets) == 1 else _as_network(nets, gaps)
        output = net.graph.evaluate(centre[None]).flatten()
        if int((output >= output[label]).sum()) != 1:
            return ScoreBounds(0.0, 0.0, 0.0)
        verdict = verify(net, region, label, timeout=max(deadline.remaining, 0), **options).verdict
        return ScoreBounds(float(verdict == Verdict.PROVED), float(verdict != Verdict.REFUTED), 1.0)

    graph, inputs = cast((gaps, inputs), torch.float64, chosen.device)
    least, worst = _least_probability(
        graph, inputs, chosen, deadline.share(0.9 if score == "nll" else 0.6)
    )
    if score == "nll":
        certified = float(round_up(-least.log(), LIBRARY_ULPS))
        if not certified < 20:  # the exponentials may have overflowed, but logarithms do not
            logs = LogSoftmax().interval(output_range(graph, inputs, 1, chosen, deadline))
            simple = math.log(len(nets)) - logs.lower[:, label].max()
            certified = min(certified, float(round_up(simple, LIBRARY_ULPS)))
    else:
        certified = _largest_brier(
            least, _rival_ceilings(graph, inputs, label, chosen, deadline.share(0.8))
        )

    def scores(points: Tensor) -> Tensor:
        return _scores(gaps.evaluate(points.cpu()), label, score)

    clean, attacked = scores(torch.stack([centre, inputs.project(worst[None])[0].cpu()])).tolist()
    return ScoreBounds(certified, max(attacked, clean), clean)


def _gaps(nets: Sequence[Network], label: int) -> Graph:
    """`d`, with a row for each member."""
    built, classes = Extension(nets[0].input_shape), math.prod(nets[0].output_shape)
    rows = []
    for index, net in enumerate(nets):
        own = built.forms(built.include(split_head(net.graph)[0]), differences(label, classes))
        rows.append(
            built.add(Scatter(0, torch.tensor([index]), len(nets)), built.reshape(own, 1, -1))
        )
    built.total(rows)
    return built.graph


def _mean(built: Extension, value: int) -> int:
    """Over the members."""
    members = built.graph.shape_of(value)[0]
    return built.add(Scale(exact([Fraction(1, members)])), built.add(Sum(0, members), value))


def _as_network(nets: Sequence[Network], gaps: Graph) -> Network:
    built = Extension(gaps.input_shape)
    _mean(built, built.add(Softmax(), built.include(gaps)))
    heads = [split_head(net.graph)[1] for net in nets]

    def original(x: Any) -> Any:
        outputs = (
            torch.tensor(net.original(x.astype(net.dtype))).double().flatten() for net in nets
        )
        each = [
            y if isinstance(h, Softmax) else y.softmax(0)
            for y, h in zip(outputs, heads, strict=True)
        ]
        return torch.stack(each).mean(0).numpy()

    return Network(built.graph, original, min(net.dtype for net in nets), "the ensemble")


def _scores(gaps: Tensor, label: int, score: str) -> Tensor:
    """For a batch (points, members, classes)."""
    logs = gaps.log_softmax(-1).logsumexp(1) - math.log(gaps.shape[1])
    if score == "nll":
        return -logs[:, label]
    errors = logs.exp()
    errors[:, label] -= 1
    return errors.square().sum(1)


def _least_probability(
    gaps: Graph, region: InputSet, options: Options, deadline: Deadline
) -> tuple[Tensor, Tensor]:
    """A lower bound on the label's mean probability, and the input at which it was least."""
    built = Extension(gaps.input_shape)
    total = built.add(Sum(1, gaps.output_shape[1]), built.add(Exp(), built.include(gaps)))
    built.reshape(_mean(built, built.add(Reciprocal(), total)), 1)

    def enough(probability: float) -> float:
        return max(probability, 0.0) ** (1 + SHARE) * (1 - FLOOR)

    graph = cast(built.graph, None, options.device)
    progress = solve(Problem(graph, region, ((0,),), enough=enough), options, deadline)
    return torch.tensor(progress.certified[0], dtype=torch.float64).relu(), progress.worst[0]


def _rival_ceilings(
    gaps: Graph, region: InputSet, label: int, options: Options, deadline: Deadline
) -> Tensor:
    """Upper bounds on the mean probability of each other class."""
    built = Extension(gaps.input_shape)
    _mean(built, built.add(Sigmoid(), built.include(gaps)))
    graph = cast(built.graph, None, options.device)
    upper = output_range(graph, region, 2, options, deadline).upper[0].cpu()
    return torch.cat([upper[:label], upper[label + 1 :]]).clamp(0, 1)


def _largest_brier(least: Tensor, ceilings: Tensor) -> float:
    """The others share at most `t = 1 − least`. Their squares are largest if few take all of it."""
    spare, ceilings = round_up(1 - least), ceilings.sort(descending=True).values
    before = round_down(ceilings.cumsum(0), len(ceilings)).roll(1)
    before[0] = 0
    shares = torch.minimum(ceilings, round_up(spare - before).relu())
    taken = torch.minimum(spare, shares.sum())
    return min(float(inflate(taken.square() + shares.square().sum(), 2 * len(shares))), 2.0)
