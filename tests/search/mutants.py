"""Small faults in each step of the search that a proof rests on, and the test that must see each.

A mutant wraps one function and spoils its arguments or its result, so it survives edits to that
function's body. If the function is gone, importing this file fails.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from search import (
    test_bracket,
    test_clauses,
    test_condensed_bounds,
    test_condensing,
    test_decomposition,
    test_extension,
    test_frontier,
    test_input_splitting,
    test_monotone,
    test_scores,
    test_semidefinite,
    test_unit_splitting,
)

from tightmax.core.constant import Constant
from tightmax.core.interval import Interval
from tightmax.engines import backward, bound, tuning
from tightmax.graph import decomposition, extension
from tightmax.search import input_splitting, strategy
from tightmax.search.bracket import Bracket
from tightmax.search.condensed import condensing, monotone, semidefinite
from tightmax.search.condensed import problem as condensed
from tightmax.search.condensed.pairs import Pairs
from tightmax.search.condensed.problem import Condensed
from tightmax.search.condensed.unit_splitting import Lagrangian, UnitSplitting
from tightmax.search.frontier import Frontier, select
from tightmax.search.problem import Progress
from tightmax.tasks import margins, scores


@dataclass(frozen=True)
class Mutant:
    """`fault(target, *arguments)` stands in for `target(*arguments)`, and then `test` fails."""

    target: Callable
    fault: Callable
    test: Callable

    @contextlib.contextmanager
    def applied(self):
        def spoilt(*arguments, **options):
            return self.fault(self.target, *arguments, **options)

        with contextlib.ExitStack() as stack:
            for owner in self._owners():
                stack.enter_context(mock.patch.object(owner, self.target.__name__, spoilt))
            yield

    def _owners(self):
        """A method's class, or else every module that has imported the function."""
        home, (kind, _, name) = (
            inspect.getmodule(self.target),
            self.target.__qualname__.rpartition("."),
        )
        if kind:
            return [getattr(home, kind)]
        modules = [m for key, m in sys.modules.items() if key.startswith(("tightmax.", "search."))]
        return [module for module in modules if vars(module).get(name) is self.target]


def result(change):
    return lambda target, *arguments, **options: change(target(*arguments, **options))


def fields(**changes):
    """Of a result that is a dataclass, or None."""

    def change(found):
        return found and replace(found, **{n: f(getattr(found, n)) for n, f in changes.items()})

    return result(change)


def item(index, change):
    """Of a result that is a tuple, or None."""
    return result(
        lambda found: found and (*found[:index], change(found[index]), *found[index + 1 :])
    )


def argument(index, change):
    def fault(target, *given, **options):
        return target(*given[:index], change(given[index]), *given[index + 1 :], **options)

    return fault


def narrower(share):
    def change(box):
        cut = (share / 2 * (box.upper - box.lower)).nan_to_num(0, 0, 0)
        return Interval(box.lower + cut, box.upper - cut)

    return change


def higher(value):
    return value + 1e-3 * abs(value)


def _keeping_groups(fix, problem):
    return replace(fix(problem), group=problem.group)


def _keeping_known_ranges(fix, problem):
    fixed = fix(problem)
    return replace(fixed, ranges=fixed.ranges.meet(problem.ranges))


def _with_less_noise(problem):
    return replace(problem, noise=0.9 * problem.noise)


def _with_gaps(cut):
    return Interval(cut.lower, cut.upper.lerp(cut.lower, 1e-3))


def _losing_a_half(domains):
    return select(domains, torch.arange(1, len(domains[0])))


def _with_swapped_bounds(domains):
    *own, inherited, order = domains
    return *own, inherited.flip(0), order


def _forgetting_what_does_not_fit(push, frontier, bounds, domains, goal):
    dropped = min([frontier.dropped, *bounds[bounds > goal].tolist()])
    push(frontier, bounds, domains, goal)
    frontier.dropped = dropped


def _forgetting_clipped_parts(visit, search, *arguments):
    drop, first = search.frontier.drop, iter([True])
    with mock.patch.object(search.frontier, "drop", lambda bounds: next(first, 0) or drop(bounds)):
        visit(search, *arguments)


def _padding_with_the_first_row(start, progress, problem):
    start(progress, problem)
    for members, rows in zip(progress.members, progress.problem.clauses, strict=True):
        members[len(rows) :] = 0


def _settled_at_the_goal(_, progress, clause):
    return progress.certified[clause] >= progress.goal(clause)


def _taking_infinity(certify, progress, clause, bound):
    progress.certified[clause] = max(progress.certified[clause], bound)


def _fixing_by_the_first_row(_, problem):
    return monotone.fix_monotone_inputs(problem) if len(problem.region.splittable) else None


def _safe_a_little_further(record, bracket, found):
    record(bracket, found)
    bracket.safe *= 1 + bracket.tolerance / 2 * bracket.outcomes[-1]


def _with_the_last_narrower(ranges):
    return *ranges[:-1], narrower(0.01)(ranges[-1])


MUTANTS = {
    "monotone fixing": {
        "derivative ranges 10% too narrow": Mutant(
            monotone._pulls,
            result(narrower(0.1)),
            test_monotone.test_a_derivative_that_only_just_changes_sign,
        ),
        "sums of derivatives 1% too narrow": Mutant(
            monotone._around,
            result(narrower(0.01)),
            test_monotone.test_a_derivative_that_only_just_changes_sign,
        ),
        "noise dropped after fixing": Mutant(
            monotone.fix_monotone_inputs,
            fields(noise=torch.zeros_like),
            test_monotone.test_fixing_never_raises_the_row,
        ),
        "groups stay optional": Mutant(
            monotone.fix_monotone_inputs,
            _keeping_groups,
            test_monotone.test_fixing_never_raises_the_row,
        ),
        "ranges of true inputs are kept": Mutant(
            monotone.fix_monotone_inputs,
            _keeping_known_ranges,
            test_monotone.test_fixing_never_raises_the_row,
        ),
    },
    "condensing": {
        "noise 1% small": Mutant(
            condensing._forms,
            item(3, lambda noise: 0.99 * noise),
            test_condensing.test_a_condensed_problem_holds_at_true_inputs,
        ),
        "a neuron gives back 0.1% too much": Mutant(
            condensing._neurons,
            fields(gain=higher),
            test_condensing.test_a_condensed_problem_holds_at_true_inputs,
        ),
        "a term gives back 0.1% too much": Mutant(
            condensing._terms,
            fields(gain=higher),
            test_condensing.test_a_condensed_problem_holds_at_true_inputs,
        ),
        "a term's range 1% narrow": Mutant(
            condensing._terms,
            fields(known=narrower(0.01)),
            test_condensing.test_a_condensed_problem_holds_at_true_inputs,
        ),
        "each term is a group of its own": Mutant(
            condensing._terms,
            fields(group_size=lambda _: 1),
            test_condensing.test_a_condensed_problem_holds_at_true_inputs,
        ),
    },
    "the condensed problem's bounds": {
        "residue ranges 0.1% narrow": Mutant(
            condensed.residue_range,
            result(narrower(1e-3)),
            test_condensed_bounds.test_a_residue_stays_in_its_range,
        ),
        "implied ranges 0.1% narrow": Mutant(
            Condensed.implied_ranges,
            result(narrower(1e-3)),
            test_condensed_bounds.test_implied_ranges_hold_every_argument,
        ),
        "gaps between a range's pieces": Mutant(
            condensed.pieces,
            result(_with_gaps),
            test_condensed_bounds.test_the_pieces_of_a_range_leave_no_gap,
        ),
        "noise lost with the fixed inputs": Mutant(
            Condensed.without_fixed_inputs,
            item(0, _with_less_noise),
            test_condensed_bounds.test_leaving_out_fixed_inputs_changes_nothing,
        ),
        "rounding scaled by half of a row's terms": Mutant(
            Condensed.row_sizes,
            result(lambda sizes: sizes / 2),
            test_condensed_bounds.test_the_scales_of_rounding_cover_the_terms,
        ),
    },
    "the semidefinite bound": {
        "variables reach 0.1% too little": Mutant(
            semidefinite.Lifted.of,
            fields(matrix=lambda matrix: 0.999 * matrix),
            test_semidefinite.test_every_state_lies_in_the_unit_balls,
        ),
        "parabolas 0.1% high": Mutant(
            semidefinite._heights,
            result(higher),
            test_semidefinite.test_each_parabola_sits_just_below_its_unit,
        ),
        "a parabola is least at an end": Mutant(
            semidefinite._least_parabola,
            lambda _, a, b, y: torch.minimum(*((a * end + b) * end for end in (y.lower, y.upper))),
            test_semidefinite.test_each_parabola_sits_just_below_its_unit,
        ),
        "the quadratic's least value 0.1% high": Mutant(
            semidefinite._least_on_ball,
            result(higher),
            test_semidefinite.test_a_quadratic_is_bounded_on_a_ball_whatever_the_guess,
        ),
        "the ellipsoid 0.5% small": Mutant(
            semidefinite._least_on_ball,
            argument(0, lambda factor: 0.995 * factor),
            test_semidefinite.test_the_bound_nearly_reaches_the_least_value_and_never_passes_it,
        ),
    },
    "unit splitting": {
        "the dual sees 90% of the noise": Mutant(
            Lagrangian.dual,
            argument(0, lambda own: replace(own, problem=_with_less_noise(own.problem))),
            test_unit_splitting.test_a_domain_s_bound_is_below_its_states,
        ),
        "a split narrows other units 1% too far": Mutant(
            Pairs._table,
            result(lambda table: torch.stack([table[0], 0.99 * table[1]])),
            test_semidefinite.test_a_split_narrows_other_units_only_to_where_they_can_be,
        ),
        "one half is lost": Mutant(
            UnitSplitting._halves,
            result(_losing_a_half),
            test_unit_splitting.test_every_state_keeps_a_domain_with_a_bound_below_it,
        ),
        "halves inherit from other domains": Mutant(
            UnitSplitting._halves,
            result(_with_swapped_bounds),
            test_unit_splitting.test_every_state_keeps_a_domain_with_a_bound_below_it,
        ),
    },
    "input splitting": {
        "a plane is bounded on 99.9% of its box": Mutant(
            input_splitting._Planes.least,
            argument(1, narrower(1e-3)),
            test_input_splitting.test_a_plane_s_least_value_is_that_of_its_lowest_corner,
        ),
        "a box shrinks 0.1% too far": Mutant(
            input_splitting._clipped,
            result(narrower(1e-3)),
            test_input_splitting.test_a_box_sheds_only_points_that_settle_every_clause,
        ),
        "inner ranges 0.1% narrow": Mutant(
            input_splitting._Boxes._layer_ranges,
            item(0, narrower(1e-3)),
            test_input_splitting.test_the_planes_and_ranges_of_a_box_hold_in_it,
        ),
        "what a box sheds is forgotten": Mutant(
            input_splitting.InputSplitting._visit,
            _forgetting_clipped_parts,
            test_input_splitting.test_every_input_keeps_a_box_with_a_bound_below_it,
        ),
    },
    "the frontier": {
        "what does not fit is forgotten": Mutant(
            Frontier.push, _forgetting_what_does_not_fit, test_frontier.test_no_domain_is_lost
        ),
        "one of the domains taken is lost": Mutant(
            Frontier.pop,
            result(
                lambda found: (
                    (found[0][:-1], select(found[1], slice(-1))) if len(found[0]) > 3 else found
                )
            ),
            test_frontier.test_no_domain_is_lost,
        ),
        "NaN closes a domain": Mutant(
            Frontier.drop,
            argument(1, lambda bounds: bounds[~bounds.isnan()]),
            test_frontier.test_a_domain_without_a_real_bound_stays_open,
        ),
    },
    "decomposition": {
        "normalisation without its epsilon": Mutant(
            decomposition._Decomposer._normalised,
            argument(3, lambda eps: 0.0),
            test_decomposition.test_the_outputs_agree_and_the_known_ranges_hold,
        ),
        "a mask is forgotten": Mutant(
            decomposition._Decomposer._log_softmax,
            argument(3, lambda keep: None),
            test_decomposition.test_the_outputs_agree_and_the_known_ranges_hold,
        ),
        "known ranges 0.1% narrow": Mutant(
            decomposition.decomposed,
            item(1, lambda known: tuple(map(narrower(1e-3), known))),
            test_decomposition.test_the_outputs_agree_and_the_known_ranges_hold,
        ),
    },
    "extension": {
        "decimals are taken for floats": Mutant(
            extension.exact,
            result(lambda found: Constant(found.value)),
            test_extension.test_forms_have_their_weights_and_those_weights_errors,
        ),
        "any last layer is split off": Mutant(
            extension.split_head,
            lambda _, graph: (replace(graph, nodes=graph.nodes[:-1]), graph.nodes[-1].op),
            test_extension.test_only_one_whole_softmax_is_split_off,
        ),
        "a bound on probabilities is dropped": Mutant(
            margins._on_logits,
            argument(1, lambda rows: [replace(row, bound=0) for row in rows]),
            test_extension.test_a_row_is_above_zero_just_where_its_inequality_fails,
        ),
    },
    "tuning": {
        "a plane's least value 0.1% high": Mutant(
            backward.minimum,
            result(higher),
            test_condensing.test_a_tuned_plane_is_just_below_its_row,
        ),
        "positions leave their range": Mutant(
            tuning.tuned_positions,
            result(lambda found: {v: 1.02 * position - 0.01 for v, position in found.items()}),
            test_condensing.test_a_tuned_plane_is_just_below_its_row,
        ),
        "tightened ranges 0.1% narrow": Mutant(
            tuning.tightened,
            result(lambda batches: [replace(b, box=narrower(1e-3)(b.box)) for b in batches]),
            test_condensing.test_a_tightened_range_holds_its_value,
        ),
    },
    "clauses": {
        "short clauses borrow row 0": Mutant(
            Progress.__init__,
            _padding_with_the_first_row,
            test_clauses.test_a_clause_takes_the_best_real_bound_of_its_own_rows,
        ),
        "a row's NaN counts as 0": Mutant(
            Progress.certify_rows,
            argument(1, lambda bounds: bounds.nan_to_num(0, math.inf, -math.inf)),
            test_clauses.test_a_clause_takes_the_best_real_bound_of_its_own_rows,
        ),
        "an overflow settles a clause": Mutant(
            Progress.certify,
            _taking_infinity,
            test_clauses.test_only_a_real_bound_above_the_goal_settles_a_clause,
        ),
        "a tie settles a clause": Mutant(
            Progress.is_settled,
            _settled_at_the_goal,
            test_clauses.test_only_a_real_bound_above_the_goal_settles_a_clause,
        ),
        "bounds go to other rows": Mutant(
            bound.bound,
            fields(outputs=lambda box: Interval(box.lower.flip(0), box.upper.flip(0))),
            test_clauses.test_no_step_gives_a_clause_more_than_its_least_margin,
        ),
        "inputs are fixed for one row of several": Mutant(
            strategy._mostly_fixed,
            _fixing_by_the_first_row,
            test_clauses.test_no_step_gives_a_clause_more_than_its_least_margin,
        ),
        "a margin is not scaled by its probability": Mutant(
            margins._least_probabilities,
            result(lambda least: (1.01 * least).clamp(max=1)),
            test_clauses.test_one_false_clause_among_true_ones_stops_a_proof,
        ),
    },
    "the radius": {
        "the safe end moves past what was tried": Mutant(
            Bracket.record,
            _safe_a_little_further,
            test_bracket.test_the_safe_end_is_the_largest_radius_that_had_a_margin,
        ),
        "a margin of NaN is safe": Mutant(
            Bracket.record,
            argument(1, lambda found: np.nan_to_num(found, nan=0.5, posinf=math.inf)),
            test_bracket.test_the_safe_end_is_the_largest_radius_that_had_a_margin,
        ),
        "margins 1e-4 high": Mutant(
            bound.bound,
            fields(outputs=lambda box: Interval(box.lower + 1e-4, box.upper)),
            test_bracket.test_the_radius_of_a_linear_model_is_approached_from_below,
        ),
    },
    "scores": {
        "the least probability 0.1% high": Mutant(
            scores._Ensemble._least_probability,
            item(0, higher),
            test_scores.test_the_certified_log_likelihood_is_just_above_the_worst,
        ),
        "logit differences 1% narrow": Mutant(
            scores._Ensemble._gap_ranges,
            result(_with_the_last_narrower),
            test_scores.test_the_certified_log_likelihood_is_just_above_the_worst,
        ),
        "other classes' ceilings 0.1% low": Mutant(
            scores._Ensemble._ceilings,
            result(lambda ceilings: 0.999 * ceilings),
            test_scores.test_the_certified_brier_score_is_just_above_the_worst,
        ),
    },
}
