"""Each clause gets the bounds of its own rows, and is settled only by a bound above its goal."""

import math
from fractions import Fraction

import numpy as np
from search.condensed_problems import HAIR
from search.inequalities import excesses, random_inequality
from search.small_problems import OPTIONS, tiny_networks
from soundness.networks import aim, as_network, chain, pick, samples, specimen, tensor
from soundness.trials import box_property, short_round, short_search

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import Budget
from tightmax.core.constant import Constant
from tightmax.core.properties import Inequality
from tightmax.search.problem import Problem, Progress
from tightmax.search.strategy import solve

CLAUSES = ((1,), (2, 0), (2,), (0, 1, 2), (0,))


def progress_on(clauses, **others):
    return Progress(Problem(chain((3,)), tm.Box(0, 1).input_set((3,)), clauses, **others))


def test_a_clause_takes_the_best_real_bound_of_its_own_rows():
    rng = np.random.default_rng(0)
    for _ in range(40):
        progress, best = progress_on(CLAUSES), np.full(3, -math.inf)
        for _ in range(3):
            bounds = rng.choice([*rng.normal(size=4), 0, math.nan, math.inf, -math.inf], 3)
            progress.certify_rows(tensor(bounds))
            best = np.where(np.isfinite(bounds), np.fmax(best, bounds), best)
            wanted = [best[list(rows)].max() for rows in CLAUSES]
            assert progress.certified.tolist() == wanted
            assert set(progress.open) == {c for c, bound in enumerate(wanted) if bound <= 0}


def test_only_a_real_bound_above_the_goal_settles_a_clause():
    for goal, others in ((0.0, {}), (0.25, {"goal": aim(0.25)})):
        progress = progress_on(((0,), (1,)), **others)
        for bound in (math.nan, math.inf, -1.0, math.nextafter(goal, -1), goal):
            progress.certify(1, bound)
            assert sorted(progress.open) == [0, 1] and not progress.is_settled(1)
        progress.certify(1, math.nextafter(goal, 1))
        assert progress.open == [0]
        assert progress.certified.tolist() == [-math.inf, math.nextafter(goal, 1)]


def test_no_step_gives_a_clause_more_than_its_least_margin():
    """No bound is enough, so every clause goes through every step, in batches of any size.

    The rows' least values are made alike, so that one row's bound is soon too high for another.
    """
    gaps = []
    for rng, found, _ in tiny_networks(40):
        outputs = found.graph.evaluate(samples(rng, found.region, 2048))
        level = outputs.std(0).min() * tensor(rng.random(3)) / 20 - outputs.amin(0)
        graph, outputs = (
            found.graph.then(ops.Shift(Constant(level)), (3,), "level"),
            outputs + level,
        )
        clauses = tuple(CLAUSES[c] for c in rng.permutation(len(CLAUSES))[:3])
        least = tensor([outputs[:, rows].amax(1).min() for rows in clauses])
        problem = Problem(graph, found.region, clauses, goal=aim(math.inf))
        first = short_round(quick_units=2, only_if_monotone=True)
        rounds = first, short_round(), short_round(decomposed=True)
        budget = Budget(pick(rng, (1e9, 1e9, 1e4)))
        with short_search():
            progress = solve(problem, OPTIONS, budget, rounds)
        assert not progress.obstacle and (progress.certified <= least + HAIR).all()
        gaps += (least - progress.certified).tolist()
    assert np.median(gaps) < 1e-3


def test_one_false_clause_among_true_ones_stops_a_proof():
    """In any place, and in any of several regions. Every margin is true in the output's units."""
    proved = 0
    for rng in map(np.random.default_rng, range(60)):
        last = pick(rng, (None, ops.Softmax(), ops.Softmax(), ops.LogSoftmax()))
        found = specimen(rng, ("perceptron",), (1, 2), radius=pick(rng, (1e-4, 0.1)), last=last)
        outputs, false = found.graph.evaluate(samples(rng, found.region, 512)), rng.integers(4)
        clauses, margins = [], []
        for place in range(3):
            own, rival = rng.permutation(3)[:2].tolist()
            weight = pick(rng, (1, 2))
            left = weight * (outputs[:, own] - outputs[:, rival])
            least, room = float(left.min()), float(left.max() - left.min()) / 2 + 1e-6
            bound = least + 1e-9 if place == false else 0 if least > room else least - room
            form = {own: Fraction(weight), rival: Fraction(-weight)}
            clauses.append((Inequality(form, {}, Fraction(bound), strict=rng.random() < 0.3),))
            margins.append(least - bound)
        cases = pick(rng, ([clauses], [clauses[:1], clauses[1:]]))
        with short_search(short_round()):
            result = tm.verify(
                as_network(found.graph), box_property(found.region, *cases), attack=False
            )
        assert result.verdict == "unknown" or false == 3
        certified = tensor([margin.certified for margin in result.margins])
        assert (certified <= tensor(margins) + HAIR).all() and result.margin == certified.min()
        proved += result.verdict == "proved"
    assert proved > 8


def test_a_margin_behind_softmax_is_true_of_the_probabilities():
    """The search works on logits. On a small box the margins that come back are nearly exact."""
    gaps = []
    for rng in map(np.random.default_rng, range(100)):
        centre, radius = pick(rng, (1, 4)) * rng.normal(size=3), pick(rng, (1e-5, 1e-5, 0.1))
        graph = chain((3,), pick(rng, (ops.Softmax(), ops.Softmax(), ops.LogSoftmax())))
        region = tm.Box(centre - radius, centre + radius).input_set((3,))
        clauses = [tuple(random_inequality(rng, 3) for _ in range(rows)) for rows in (1, 2)]
        with short_search(short_round()):
            spec = box_property(region, clauses)
            result = tm.verify(as_network(graph), spec, attack=False, branch=False)
        points = samples(rng, region, 64)
        for clause, margin in zip(clauses, result.margins, strict=True):
            gaps.append(float(excesses(clause, graph, points).amax(1).min()) - margin.certified)
    assert min(gaps) >= -HAIR and np.quantile(gaps, 0.3) < 1e-4
