"""The worst accuracy, negative log-likelihood or Brier score of an ensemble over one region.

With `d_k = z_k − z_label`, the label's probability is `1/Σ exp(d_k)`. That is made of functions of
one variable, which the search can tighten and split. The Brier score follows from its least mean
and from a ceiling on each other class. Probabilities that are not a plain softmax have no such `z`,
and are bounded as the graph computes them.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph, Network
from tightmax.core.interval import Interval
from tightmax.core.options import Deadline, Options, OutOfTime
from tightmax.core.regions import Ball, as_numbers, fitted
from tightmax.core.results import Verdict
from tightmax.core.rounding import LIBRARY_ULPS, TINY, gamma, inflate, round_down, round_up
from tightmax.core.sets import InputSet
from tightmax.core.settings import standard_settings
from tightmax.core.tensors import cast
from tightmax.engines.bound import bound
from tightmax.engines.plan import EFFORTS
from tightmax.errors import InputError
from tightmax.graph.extension import Extension, exact
from tightmax.readers import agreement
from tightmax.readers.loaded import coarsest
from tightmax.search.attack import attack
from tightmax.search.problem import Problem, Progress
from tightmax.search.strategy import FAILED, ROUNDS, Round, solve
from tightmax.tasks import questions
from tightmax.tasks.margins import differences
from tightmax.tasks.outputs import Classifier, kind_of
from tightmax.tasks.screening import proved_together
from tightmax.tasks.verify import GRACE, verify

# The search stops once its score is this close to the attack's: a share of it, plus a floor.
SHARE, NLL_FLOOR, BRIER_FLOOR = 0.01, 1e-4, 2e-5
# One `d` is worked on alone until its bound is this close to the attack's, or below `FAINT`.
CLOSE, FAINT = 0.3, -5.0
# The semidefinite bound does very well on one `d`, and poorly through the exponentials.
FOR_ONE_GAP = (
    replace(
        ROUNDS[1],
        plan=replace(ROUNDS[1].plan, tuning_steps=8),
        attack_starts=1,
        attack_steps=6,
        certificate_steps=15,
        branching_seconds=0,
    ),
)
FOR_THE_MEAN = tuple(replace(plan, certificate_steps=0) for plan in ROUNDS)
# A smaller batch gains too little to pay for the inputs that it does not prove.
FEWEST_REGIONS = 16
# The most weights behind the ceilings. Classes that they do not cover have plain ranges.
MAX_WEIGHTS = 2**18


@dataclass(frozen=True)
class ScoreBounds:
    """The worst score lies between `certified` and `attacked`. `clean` is that of the centre."""

    certified: float
    attacked: float
    clean: float
    notes: tuple[str, ...] = ()


@standard_settings()
@torch.no_grad()
def worst_score(
    nets: Sequence[Network],
    region: Ball,
    label: int,
    score: str,
    *,
    timeout: float,
    kinds: Sequence[str] = (),
    **options: Any,
) -> ScoreBounds:
    """The ensemble predicts the mean of its members' probabilities.

    `kinds` says what each member's outputs are. By default they are judged around this region.
    """
    deadline, chosen = Deadline.after(timeout), questions.checked_options(**options)
    check_members(nets)
    inputs, label = questions.as_input_set(region, nets[0]), questions.as_label(label, nets[0])
    started, centre = time.monotonic(), _centre(region, nets[0])
    is_checked = _agree(nets, agreement.landmarks(inputs), deadline)
    if score != "accuracy" or len(nets) > 1:
        kinds = kinds or [kind_of(net, centre[None].numpy()) for net in nets]
    if score == "accuracy":
        net = _predictor(nets, kinds)
        if not _wins(net, region, label):
            return ScoreBounds(0.0, 0.0, 0.0)
        return (
            _accuracy(net, region, label, chosen, deadline) if is_checked else ScoreBounds(0, 1, 1)
        )
    members = [Classifier(net, kind) for net, kind in zip(nets, kinds, strict=True)]
    if is_checked:
        search = Deadline(deadline.moment - (time.monotonic() - started))  # leaves time to check
        gaps = _gaps(members, label)
        graph = gaps or _mean_probabilities(members)
        budget = Budget.of(graph, chosen.memory, search)
        scorer = (_Ensemble if gaps else _Probabilities)(graph, inputs, label, chosen, budget)
        certified, worst = (scorer.nll if score == "nll" else scorer.brier)(search)
        points = torch.cat([centre[None], inputs.project(worst.cpu())])
        if _agree(nets, points[1:], deadline):
            scores = _scores(scorer.log_probabilities(points), label, score)
            is_close = certified <= (1 + SHARE) * scores.max() + NLL_FLOOR
            notes = () if is_close else budget.notes
            return ScoreBounds(certified, float(scores.max()), float(scores[0]), notes)
    logs = _at_centre(_as_network(members), region).clamp_min(TINY).log()
    clean = float(_scores(logs[None], label, score))
    return ScoreBounds(math.inf, clean, clean)


@standard_settings()
@torch.no_grad()
def easy_accuracies(
    nets: Sequence[Network],
    kinds: Sequence[str],
    asked: Sequence[tuple[Ball, int]],
    options: Options,
    deadline: Deadline,
) -> dict[int, float]:
    """By place: 0 where the label loses at the centre, and 1 where a quick bound proves it."""
    net, found, left = _predictor(nets, kinds), {}, {}
    budget = Budget.of(net.graph, questions.checked_options(**vars(options)).memory, deadline)
    with contextlib.suppress(OutOfTime):
        for place, (region, label) in enumerate(asked):
            deadline.check()
            if not _wins(net, region, label):
                found[place] = 0.0
            elif budget.regions(net.graph) >= FEWEST_REGIONS:
                left[place] = questions.about_label(net, region, label)
        places, unproved = list(left), list(left.values())
        for number, _ in proved_together(unproved, options, budget) if left else ():
            inputs = unproved[number].region
            # A mean may hide that one member was misread.
            if len(nets) == 1 or _agree(nets, agreement.landmarks(inputs), deadline):
                found[places[number]] = 1.0
            deadline.check()
    return found


def check_members(nets: Sequence[Network]) -> None:
    """They must be classifiers of the same inputs and classes."""
    first = nets[0]
    for net in nets:
        if net.input_shape != first.input_shape or net.output_shape != first.output_shape:
            raise InputError(f"an ensemble's members must have the same shapes: {first}, {net}")
    questions.as_label(0, first)


def _agree(nets: Sequence[Network], points: Tensor, deadline: Deadline) -> bool:
    """False if time ran out, and nothing may then be claimed. A difference raises an error."""
    with contextlib.suppress(OutOfTime):
        grace = Deadline(deadline.moment + GRACE)
        for net in nets:
            agreement.check(net, points, deadline=grace)
        return True
    return False


def _predictor(nets: Sequence[Network], kinds: Sequence[str]) -> Network:
    return nets[0] if len(nets) == 1 else _as_network([*map(Classifier, nets, kinds, strict=True)])


def _centre(region: Ball, net: Network) -> Tensor:
    return fitted(as_numbers(region.x, "x"), net.input_shape)


def _at_centre(net: Network, region: Ball) -> Tensor:
    """The original's flat output."""
    output = net.original(_centre(region, net).numpy().astype(net.dtype))
    return torch.tensor(np.ravel(output), dtype=torch.float64)


def _wins(net: Network, region: Ball, label: int) -> bool:
    output = _at_centre(net, region)
    return int((output < output[label]).sum()) == len(output) - 1


def _accuracy(
    net: Network, region: Ball, label: int, options: Options, deadline: Deadline
) -> ScoreBounds:
    result = verify(net, region, label, timeout=max(deadline.remaining, 0), **vars(options))
    _raise_failure(result.reason)
    proved, refuted = result.verdict == Verdict.PROVED, result.verdict == Verdict.REFUTED
    return ScoreBounds(float(proved), float(not refuted), 1.0, result.notes)


def _raise_failure(reason: str) -> None:
    """The search turns an exception into a reason, but what it then leaves is no measurement."""
    if FAILED in reason.lower():
        raise RuntimeError(reason)


def _solved(
    problem: Problem, options: Options, budget: Budget, rounds: tuple[Round, ...]
) -> Progress:
    progress = solve(problem, options, budget, rounds)
    _raise_failure(progress.obstacle)
    return progress


def _worst(progress: Progress) -> Tensor:
    """A batch of one input, for a problem of one clause."""
    return progress.worst(progress.members[0])


def _gaps(members: Sequence[Classifier], label: int) -> Graph | None:
    """`d`, with a row for each member, if they all have logits."""
    first = members[0].net
    built, classes = Extension(first.input_shape), math.prod(first.output_shape)
    rows = []
    for index, member in enumerate(members):
        if (logits := member.logits) is None:
            return None
        own = built.forms(built.include(logits), differences(label, classes))
        place = ops.Scatter(0, torch.tensor([index]), len(members))
        rows.append(built.add(place, built.reshape(own, 1, -1)))
    built.total(rows)
    return built.graph


def _mean(built: Extension, value: int) -> int:
    """Over the members."""
    members = built.graph.shape_of(value)[0]
    return built.add(
        ops.Scale(exact([Fraction(1, members)])), built.add(ops.Sum(0, members), value)
    )


def _mean_probabilities(members: Sequence[Classifier]) -> Graph:
    built = Extension(members[0].net.input_shape)
    if (gaps := _gaps(members, 0)) is not None:
        _mean(built, built.add(ops.Softmax(), built.include(gaps)))
    else:
        total = built.total([member.add_probabilities(built) for member in members])
        built.add(ops.Scale(exact([Fraction(1, len(members))])), total)
    return built.graph


def _as_network(members: Sequence[Classifier]) -> Network:
    def mean(runs: list[Callable[[np.ndarray], np.ndarray]], x: np.ndarray) -> np.ndarray:
        outputs = (m.probabilities_of(run(x)) for m, run in zip(members, runs, strict=True))
        return torch.stack(list(outputs)).mean(0).reshape(graph.output_shape).numpy()

    nets, graph = [member.net for member in members], _mean_probabilities(members)
    return Network(
        graph,
        partial(mean, [net.original for net in nets]),
        min(net.dtype for net in nets),
        "the ensemble",
        optimised=partial(mean, [net.optimised or net.original for net in nets]),
        coarsest=coarsest(net.coarsest for net in nets),
    )


def _scores(logs: Tensor, label: int, score: str) -> Tensor:
    """For log-probabilities (points, classes)."""
    if score == "nll":
        return -logs[:, label]
    errors = logs.exp()
    errors[:, label] -= 1
    return errors.square().sum(1)


def _add_negated_brier(built: Extension, probabilities: int, label: int) -> None:
    classes = range(built.graph.shape_of(probabilities)[-1])
    target = ops.Shift(exact([-(k == label) for k in classes]))
    squares = built.add(ops.Square(), built.add(target, probabilities))
    built.forms(squares, [dict.fromkeys(classes, -1)])


def _goal_for_nll(probability: Tensor) -> Tensor:
    return probability.relu() ** (1 + SHARE) * (1 - NLL_FLOOR)


def _goal_for_brier(probability: Tensor) -> Tensor:
    return 1 - torch.sqrt((1 + SHARE) * (1 - probability) ** 2 + BRIER_FLOOR / 2)


@dataclass(frozen=True)
class _Probabilities:
    """The scores of a `graph` that gives the probabilities themselves. They need not sum to 1."""

    graph: Graph
    region: InputSet
    label: int
    options: Options
    budget: Budget

    def log_probabilities(self, points: Tensor) -> Tensor:
        return self.graph.evaluate(points).relu().log()

    def nll(self, deadline: Deadline) -> tuple[float, Tensor]:
        built = Extension(self.graph.input_shape)
        built.forms(built.include(self.graph), [{self.label: 1}])
        least, worst = self._least(built.graph, _goal_for_nll, deadline)
        return float(round_up(-least.relu().log(), LIBRARY_ULPS)), worst

    def brier(self, deadline: Deadline) -> tuple[float, Tensor]:
        built = Extension(self.graph.input_shape)
        _add_negated_brier(built, built.include(self.graph), self.label)
        least, worst = self._least(built.graph, lambda n: (1 + SHARE) * n - BRIER_FLOOR, deadline)
        return float(-least), worst

    def _least(
        self, graph: Graph, goal: Callable[[Tensor], Tensor], deadline: Deadline
    ) -> tuple[Tensor, Tensor]:
        graph, region = cast((graph, self.region), torch.float64, self.options.device)
        problem = Problem(graph, region, ((0,),), goal=goal)
        progress = _solved(
            problem, self.options, self.budget.until(deadline.share(0.95)), FOR_THE_MEAN
        )
        return progress.certified[0].cpu(), _worst(progress)


@dataclass(frozen=True)
class _Ensemble:
    """`nll` and `brier` give an upper bound on the score, and a batch of bad inputs."""

    gaps: Graph
    region: InputSet
    label: int
    options: Options
    budget: Budget

    def log_probabilities(self, points: Tensor) -> Tensor:
        gaps = self.gaps.evaluate(points)
        return gaps.log_softmax(-1).logsumexp(1) - math.log(gaps.shape[1])

    def nll(self, deadline: Deadline) -> tuple[float, Tensor]:
        ranges = self._gap_ranges(deadline.share(0.6))
        least, worst = self._least_probability(ranges, _goal_for_nll, deadline.share(0.95))
        # Where the exponentials overflow, the logarithms still give a bound.
        logs = ops.LogSoftmax().interval(ranges[-1]).lower[:, self.label].cpu()
        score = torch.fmin(-least.log(), math.log(len(logs)) - logs.max())
        return float(round_up(score, LIBRARY_ULPS)), worst

    def brier(self, deadline: Deadline) -> tuple[float, Tensor]:
        """The others share `t = 1 − p_label`. Their squares are largest if few take all of it."""
        worst = self._brier_attack(deadline.share(0.1))
        ranges = self._gap_ranges(deadline.share(0.55))
        ceilings = self._ceilings(ranges, worst, deadline.share(0.4)).sort(descending=True).values
        least, other = self._least_probability(ranges, _goal_for_brier, deadline.share(0.95))
        spare = round_up(1 - least)
        before = round_down(ceilings.cumsum(0), len(ceilings)).roll(1)
        before[0] = 0
        shares = torch.minimum(ceilings, round_up(spare - before).relu())
        total = torch.minimum(spare, shares.sum()).square() + shares.square().sum()
        return min(2.0, float(inflate(total, 2 * len(shares)))), torch.cat([worst, other])

    def _on_device(self, graph: Graph) -> tuple[Graph, InputSet]:
        return cast((graph, self.region), torch.float64, self.options.device)

    def _extension(self) -> tuple[Extension, int]:
        built = Extension(self.gaps.input_shape)
        return built, built.include(self.gaps)

    def _gap_ranges(self, deadline: Deadline) -> tuple[Interval, ...]:
        """The range of each value of `gaps`, with most care for the upper ends of `d`."""
        (built, d), (members, classes) = self._extension(), self.gaps.output_shape
        built.reshape(built.add(ops.Scale(exact([-1])), d), -1)
        rows = [row for row in range(members * classes) if row % classes != self.label]
        graph, region = self._on_device(built.graph)
        problem = Problem(
            graph,
            region,
            tuple((row,) for row in rows),
            goal=lambda reached: (reached - CLOSE).clamp_max(-FAINT),
        )
        progress = _solved(problem, self.options, self.budget.until(deadline), FOR_ONE_GAP)
        found = progress.enclosure.boxes if progress.enclosure else built.known({}, region.centre)
        *ranges, last = found[: d + 1]
        upper = torch.zeros_like(last.upper).flatten()
        upper[rows] = -progress.certified
        lower = last.lower.index_fill(1, progress.members.new_tensor(self.label), 0)  # always 0
        return *ranges, last.meet(Interval(lower, upper.reshape(members, classes)))

    def _least_probability(
        self, ranges: tuple[Interval, ...], goal: Callable[[Tensor], Tensor], deadline: Deadline
    ) -> tuple[Tensor, Tensor]:
        """A lower bound on the label's mean probability, and the input at which it was least."""
        built, d = self._extension()
        total = built.add(ops.Sum(1, self.gaps.output_shape[1]), built.add(ops.Exp(), d))
        built.reshape(_mean(built, built.add(ops.Reciprocal(), total)), 1)

        graph, region = self._on_device(built.graph)
        problem = Problem(
            graph,
            region,
            ((0,),),
            goal=goal,
            known=built.known(dict(enumerate(ranges)), region.centre),
        )
        progress = _solved(problem, self.options, self.budget.until(deadline), FOR_THE_MEAN)
        progress.certify(0, float(self._mean_ranges(ranges[-1]).lower[self.label]))
        return progress.certified[0].cpu().relu(), _worst(progress)

    def _mean_ranges(self, gaps: Interval) -> Interval:
        """Of each class's mean probability, from the ranges of `d` alone."""
        each, steps = ops.Softmax().interval(gaps), len(gaps.lower) + 1
        return Interval(
            round_down(each.lower.mean(0), steps).cpu(), round_up(each.upper.mean(0), steps).cpu()
        )

    def _brier_attack(self, deadline: Deadline) -> Tensor:
        built, d = self._extension()
        _add_negated_brier(built, _mean(built, built.add(ops.Softmax(), d)), self.label)
        progress = Progress(Problem(*self._on_device(built.graph), ((0,),)))
        if self.options.attack:
            attack(progress, 8, 20, self.budget.until(deadline))
        return _worst(progress)

    def _ceilings(self, ranges: tuple[Interval, ...], point: Tensor, deadline: Deadline) -> Tensor:
        """Upper bounds on the mean probability of each other class.

        `p_k = sigmoid(d_k − softplus(L))`, where `L` is the log-sum-exp of the remaining rivals.
        For any weights that sum to 1, `L ≥ w·d − Σ w log w`; those taken are exact at `point`.
        """
        (built, d), (members, classes) = self._extension(), self.gaps.output_shape
        upper = self._mean_ranges(ranges[-1]).upper
        order = upper.argsort(descending=True)
        rivals = order[order != self.label]
        likeliest = rivals[: max(1, MAX_WEIGHTS // (members * classes))]
        own = built.add(ops.Gather(1, likeliest, classes), d)
        if classes > 2:
            every = torch.arange(classes)[:, None]
            hidden = (every == likeliest) | (every == self.label)
            at_point = self.gaps.evaluate(point.cpu()).nan_to_num(0, 0, 0)[0, :, :, None]
            weights = at_point.masked_fill(hidden, -math.inf).softmax(1)
            entropy, noise = torch.special.entr(weights).sum(1), gamma(2 * classes + LIBRARY_ULPS)
            mixing = ops.Dense(Constant(weights, noise * weights))
            mixed = built.reshape(built.add(mixing, built.reshape(d, members, 1, -1)), members, -1)
            rest = built.add(ops.Shift(Constant(entropy, noise * (1 + entropy))), mixed)
            rest = built.add(ops.Scale(exact([-1])), built.add(ops.Softplus(), rest))
            own = built.total([own, rest])
        _mean(built, built.add(ops.Sigmoid(), own))
        budget = self.budget.until(deadline)
        box = bound(EFFORTS[2], *self._on_device(built.graph), self.options, budget).outputs
        upper[likeliest] = upper[likeliest].fmin(box.upper[0].cpu())
        return upper[rivals]
