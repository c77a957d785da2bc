"""The worst accuracy, negative log-likelihood or Brier score of an ensemble over one region.

Probabilities are written with functions of one variable, which the search can tighten and split:
with `d_k = z_k − z_label` and `S = Σ exp(d_k)`, `p_label = 1/S` and `p_k = exp(d_k − log S)`.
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
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options
from tightmax.core.regions import Ball, as_numbers, fitted
from tightmax.core.results import Verdict
from tightmax.core.rounding import LIBRARY_ULPS, gamma, round_up
from tightmax.errors import InputError
from tightmax.ops import (
    Dense,
    Exp,
    Log,
    LogSoftmax,
    Reciprocal,
    Scale,
    Scatter,
    Shift,
    Softmax,
    Square,
    Sum,
)
from tightmax.search.problem import Problem
from tightmax.search.strategy import solve
from tightmax.tasks import questions
from tightmax.tasks.bounds import output_range
from tightmax.tasks.extending import Extension, exact, split_head
from tightmax.tasks.margins import ONE, differences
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

    def reached(point: Tensor) -> float:
        logs = gaps.evaluate(point.cpu()[None])[0].log_softmax(-1)
        return _score_over(Interval(logs, logs), label, score)

    certified, worst = _search(gaps, inputs, label, score, chosen, deadline.share(0.95))
    if not certified < (1.0 if score == "brier" else 20.0):  # exponentials of wide ranges are loose
        box = output_range(gaps, inputs, 1, Options(memory=chosen.memory), deadline)
        noise = gamma(box.lower.numel() + 4 * LIBRARY_ULPS)
        simple = _score_over(LogSoftmax().interval(box), label, score)
        certified = min(certified, simple + noise * (4 + abs(simple)))
    clean = reached(centre)
    ceiling = 2.0 if score == "brier" else math.inf
    return ScoreBounds(min(ceiling, certified), max(reached(worst), clean), clean)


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


def _score_over(logs: Interval, label: int, score: str) -> float:
    """The largest score, before rounding, for log-probabilities (members, classes) in these ranges."""
    if score == "nll":
        return float(math.log(len(logs.lower)) - logs.lower[:, label].logsumexp(0))
    errors = logs.upper.exp().mean(0)
    errors[label] = 1 - logs.lower[:, label].exp().mean()
    return float(errors.square().sum())


def _search(
    gaps: Graph, region: InputSet, label: int, score: str, options: Options, deadline: Deadline
) -> tuple[float, Tensor]:
    """An upper bound on the score, and the worst input found."""
    built, classes = Extension(gaps.input_shape), gaps.output_shape[1]
    d = built.include(gaps)
    total = built.add(Sum(1, classes), built.add(Exp(), d))
    own = built.add(Reciprocal(), total)
    if score == "nll":
        built.reshape(_mean(built, own), 1)

        def enough(probability: float) -> float:
            return max(probability, 0.0) ** (1 + SHARE) * (1 - FLOOR)
    else:
        spread = built.add(Dense(exact([-ONE] * classes, (1, -1))), built.add(Log(), total))
        others = built.add(Exp(), built.total([d, spread]))
        others = built.add(Scale(exact([Fraction(k != label) for k in range(classes)])), others)
        missing = built.add(Shift(exact([-ONE])), own)
        errors = built.total(
            [others, built.add(Scatter(1, torch.tensor([label]), classes), missing)]
        )
        built.forms(
            built.add(Square(), _mean(built, errors)), [dict.fromkeys(range(classes), -ONE)]
        )

        def enough(negated: float) -> float:
            return negated * (1 + SHARE) - FLOOR

    graph, region = cast((built.graph, region), torch.float64, options.device)
    progress = solve(Problem(graph, region, ((0,),), enough=enough), options, deadline)
    bound = torch.tensor(progress.certified[0], dtype=torch.float64)
    found = round_up(-bound.relu().log(), LIBRARY_ULPS) if score == "nll" else -bound
    return float(found), progress.worst[0]
