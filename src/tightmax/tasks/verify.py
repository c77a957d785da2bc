"""Deciding one property of one network."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightmax.core import numbers
from tightmax.core.budget import Budget
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.core.properties import Rivals
from tightmax.core.results import Margin, Result, Verdict
from tightmax.core.settings import standard_settings
from tightmax.engines.intervals import Undefined, interval_bounds
from tightmax.errors import InputError
from tightmax.readers import agreement
from tightmax.search.problem import Witness
from tightmax.search.strategy import ROUNDS, Round, failure, solve
from tightmax.tasks import questions
from tightmax.tasks.margins import is_impossible
from tightmax.tasks.questions import Question, as_problem
from tightmax.tasks.screening import proved_together

# The graph is compared with the original at this many of the attack's worst points.
WORST_POINTS = 4
# Seconds past the deadline in which that comparison, and the margins' conversion, may go on.
GRACE = 0.4


@dataclass(frozen=True)
class Answer:
    """What the search made of one question."""

    proved: bool
    margins: tuple[Margin, ...]
    witness: Witness | None = None
    timed_out: bool = False
    obstacle: str = ""


@standard_settings()
def verify(
    net: Any,
    spec: Any,
    label: Any = None,
    *,
    at_least: float | None = None,
    timeout: float | None = 60,
    **options: Any,
) -> Result:
    """Prove a property for every input of a region, or find an input that breaks it.

    Args:
        net: A network from `load`, or the path of an ONNX file.
        spec: A `Box` or a `Ball`, with a `label`; or the path of a VNN-LIB file.
        label: The class whose output must stay above all others.
        at_least: Check instead that the label's output, such as its probability, keeps this value.
            A model with one output needs no label.
        timeout: Seconds after which the verdict is `unknown`.
        options: `softmax`, `attack`, `branch`, `device` and `memory`.
    """
    started, deadline = time.monotonic(), Deadline.after(timeout)
    chosen = questions.checked_options(**options)
    stated = questions.as_property(spec, label if at_least is None else at_least)
    net = questions.as_network(net, stated)
    if stated is None:
        asked = [questions.about_label(net, spec, label, at_least)]
    else:
        asked = list(questions.about_property(net, stated))
    budget = Budget.of(net.graph, chosen.memory, deadline)
    result = _result(asked, _answers(asked, chosen, budget))
    notes = stated.notes if stated else ()
    if result.verdict == Verdict.UNKNOWN and budget.notes:
        reason = f"The memory budget loosened the bounds, and more would help. {result.reason}"
        result, notes = replace(result, reason=reason), (*notes, *budget.notes)
    return replace(result, seconds=time.monotonic() - started, notes=notes)


def _answers(asked: Sequence[Question], options: Options, budget: Budget) -> list[Answer]:
    """With several regions, a quick look at each comes before the hard work on any."""
    answers = [Answer(False, _blank(question), timed_out=True) for question in asked]
    # Whatever goes wrong with a batch, its questions still get their own turn, and their own cause.
    with contextlib.suppress(Exception):
        first_half = budget.until(budget.deadline.share(0.5))
        for index, ends in proved_together(asked, options, first_half) if len(asked) > 1 else ():
            named = zip(asked[index].names, ends.tolist(), strict=True)
            answers[index] = Answer(True, tuple(Margin(*pair, math.inf) for pair in named))
    for rounds in (ROUNDS[:1], ROUNDS) if len(asked) > 1 else (ROUNDS,):
        for index, question in enumerate(asked):
            if answers[index].proved:
                continue
            if budget.deadline.remaining <= 0:
                answers[index] = replace(answers[index], timed_out=True)
                return answers
            try:
                answers[index] = _answer(question, options, budget, rounds)
            except InputError:
                raise
            except Exception as error:
                answers[index] = Answer(False, _blank(question), obstacle=failure(error))
            if answers[index].witness is not None:
                return answers
    return answers


def _blank(question: Question) -> tuple[Margin, ...]:
    return tuple(Margin(name, -math.inf, math.inf) for name in question.names)


@torch.no_grad()
def _answer(
    question: Question, options: Options, budget: Budget, rounds: tuple[Round, ...]
) -> Answer:
    deadline = budget.deadline
    if objection := _objection(question, agreement.landmarks(question.region), options, deadline):
        return objection
    kept = [
        index for index, impossible in enumerate(_ruled_out(question, budget)) if not impossible
    ]
    ends = torch.tensor([[0.0], [math.inf]], dtype=torch.float64).repeat(1, len(question.names))
    if not kept:
        return Answer(True, tuple(map(Margin, question.names, *ends.tolist(), strict=True)))
    left = question
    if len(kept) < len(question.clauses):
        left = replace(left, clauses=[left.clauses[i] for i in kept], names=("",) * len(kept))
    problem, rows = as_problem(left, options)
    progress = solve(problem, options, budget, rounds)
    grace = Deadline.after(max(deadline.remaining, 0) + GRACE)
    if progress.witness is None and (
        objection := _objection(question, progress.points[:WORST_POINTS], options, grace)
    ):
        return objection
    members, enclosure = progress.members, progress.enclosure
    ends[0, kept] = rows.direct_bounds(progress.certified, members, problem.region, enclosure)
    ends[1, kept] = rows.direct_attacks(progress.attacked, members, progress.points, grace)
    proved = not progress.open and progress.witness is None
    return Answer(
        proved,
        tuple(map(Margin, question.names, *ends.tolist(), strict=True)),
        progress.witness,
        progress.timed_out and not proved,
        progress.obstacle,
    )


def _objection(
    question: Question, points: Tensor, options: Options, deadline: Deadline
) -> Answer | None:
    """The answer that stands in the place of any claim, unless the graph is the model here."""
    try:
        (difference,) = agreement.mismatches(question.net, [points], deadline)
    except OutOfTime:
        return Answer(False, _blank(question), timed_out=True)
    if difference is None:
        return None
    witness = question.replay(difference.point) if options.attack else None
    return Answer(False, _blank(question), witness, obstacle=f"{difference}")


def _ruled_out(question: Question, budget: Budget) -> list[bool]:
    """Clauses that only just fail, as `Y_0 < 0` does after a ReLU. Rounding would hide that."""
    clauses = () if isinstance(question.clauses, Rivals) else question.clauses
    if any(row.strict for clause in clauses for row in clause):
        with contextlib.suppress(Undefined, OutOfTime):
            box = question.region.box
            ranges = box, interval_bounds(question.net.graph, box, budget)
            inputs, outputs = ((r.lower.flatten(), r.upper.flatten()) for r in ranges)
            return [
                any(row.strict and is_impossible(row, inputs, outputs) for row in clause)
                for clause in clauses
            ]
    return [False] * len(question.clauses)


def _result(asked: Sequence[Question], answers: Sequence[Answer]) -> Result:
    margins = tuple(margin for found in answers for margin in found.margins)
    worst = min(margins, key=lambda margin: margin.certified, default=None)
    if worst is None:
        return Result(Verdict.PROVED, "No input meets the property's constraints.", math.inf)
    result = partial(Result, margin=worst.certified, margins=margins)
    bound = numbers.bound(worst.certified, -1)
    for question, found in zip(asked, answers, strict=True):
        if (witness := found.witness) is not None:
            reason = (
                f"An input in the region gives {question.broken_by(witness)}. "
                "It was replayed on the original model."
            )
            return result(
                Verdict.REFUTED, reason, counterexample=witness.input, output=witness.output
            )
    if all(found.proved for found in answers):
        reason = f"No input in the region breaks the property: the margin is at least {bound}."
        return result(Verdict.PROVED, reason)
    timed_out = any(found.timed_out for found in answers)
    obstacle = next((found.obstacle for found in answers if found.obstacle), "")
    cause = obstacle or ("the time ran out" if timed_out else "the bounds are not tight enough")
    reason = f"{cause[0].upper()}{cause[1:]}. "
    if math.isfinite(worst.certified):
        reason += f"The bound against {worst.name} is {bound}, and a proof needs it above 0."
    else:
        reason += "No finite bound was reached."
    if math.isfinite(lowest := min(margin.attacked for margin in margins)):
        reason += f" The attack got no lower than {lowest:.4g}."
    return result(Verdict.UNKNOWN, reason, timed_out=timed_out)
