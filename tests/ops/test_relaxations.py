"""Both faces of each relaxation, and the terms that it gives back, against exact arithmetic."""

import numpy as np
import pytest
import torch
from ops.operator_cases import AMPLE, EXTREME, NONLINEAR, ORDINARY, SHORT, relaxing
from soundness import exact
from soundness.mutants import MUTANTS, WITHOUT_ROOM
from soundness.networks import descend, samples, tensor

from tightmax import ops
from tightmax.engines.intervals import Undefined

# Each kind of input takes its turn over the sizes: a box, a line, a disc and a zonotope.
SYMBOLS = (0, 1, 2, 3)
ROWS = 6


def objectives(rng, shape):
    """Weights on all entries, on one entry, and of one sign."""
    weights = tensor(rng.normal(size=(ROWS, *shape)))
    flat = weights.view(ROWS, -1)
    flat[0], flat[1] = flat[0].abs(), -flat[1].abs()
    flat[2:4] = 0
    flat[2:4, rng.integers(flat.shape[1])] = tensor([1, -1])
    return weights


def random_position(rng, relaxation, weights):
    start = relaxation.start(weights)
    return None if start is None else tensor(rng.uniform(-0.3, 1.3, start.shape)).clamp(0, 1)


def worst_points(rng, found, weights, slopes, steps):
    """For each row of weights, an input at which it has the least lead over its slopes."""
    starts, count = 12, len(weights)
    parts = [part.repeat(starts, *[1] * (part.dim() - 1)) for part in (weights, *slopes)]

    def leads(points):
        values = found.graph.trace(points)
        own = [values[-1], *(-values[source] for source in found.sources)]
        return sum((w * value).flatten(1).sum(1) for w, value in zip(parts, own, strict=True))

    points, reached = descend(
        found.region, leads, samples(rng, found.region, starts * count), steps
    )
    best = reached.view(starts, count).argmin(0)
    return points.unflatten(0, (starts, count))[best, torch.arange(count)]


def slack(found, weights, planes, row, values):
    pairs = zip(planes.slopes, found.sources, strict=True)
    carried = sum(exact.dot(slope[row], values[source]) for slope, source in pairs)
    return exact.dot(weights[row], values[-1]) - carried - float(planes.offset[row])


def assert_linearisation_holds(found, values):
    """Entry by entry, as the forward pass uses it."""
    linear = found.relaxed.linearisation
    rest = values[-1] - exact.exact(linear.centre)
    for tangent, ranges, source in zip(linear.tangents, found.inputs, found.sources, strict=True):
        size = ranges.centre.numel()
        units = torch.eye(size, dtype=torch.float64).reshape(size, *ranges.centre.shape)
        moved = values[source] - exact.exact(ranges.centre)
        columns = tangent.apply(units).flatten(1).T
        rest = rest - np.array([exact.dot(column, moved) for column in columns]).reshape(rest.shape)
    assert not (abs(rest) > exact.exact(linear.radius)).any()


def check(rng, found, steps):
    relaxed = found.relaxed
    weights = objectives(rng, found.graph.output_shape)
    faces = [relaxed.planes.lower(weights, random_position(rng, relaxed.planes, weights))]
    faces.append((relaxed.linearisation or relaxed.planes).lower(weights))
    slopes = [torch.cat(pair) for pair in zip(*(face.slopes for face in faces), strict=True)]
    points = worst_points(rng, found, torch.cat([weights, weights]), slopes, steps)
    traces = {}
    for index, point in enumerate(points):
        key = tuple(point.tolist())
        if key not in traces:
            traces[key] = exact.trace(found.graph, point)
        values = traces[key]
        assert not slack(found, weights, faces[index // ROWS], index % ROWS, values) < 0
        assert not exact.escapes(relaxed.box, values[-1])
    if relaxed.linearisation is not None:
        assert_linearisation_holds(found, values)


def check_sizes(case, sizes, kinds, steps, memory=AMPLE):
    rng = np.random.default_rng(0)
    for turn, (size, radius) in enumerate(sizes):
        for symbols in np.roll(SYMBOLS, turn)[:kinds].tolist():
            try:
                found = relaxing(rng, case, size, radius, symbols, memory)
            except Undefined:
                assert size < 1e-100 or size > 1e100
                continue
            check(rng, found, steps)


@pytest.mark.parametrize("case", NONLINEAR, ids=str)
def test_sound_at_the_worst_points(case):
    # The curves and the named methods have searching tests of their own.
    own = case.op.mixes or len(case.shapes) > 1
    check_sizes(case, ORDINARY, 2 if own and not case.softmax else 1, 10)


@pytest.mark.parametrize("case", NONLINEAR, ids=str)
def test_sound_on_extreme_numbers(case):
    check_sizes(case, EXTREME, 1, 1)


@pytest.mark.parametrize(
    ("case", "short"),
    [
        (case, short)
        for case in NONLINEAR
        for short in SHORT
        # Only operators that mix entries ask for matrices, and named methods then give way.
        if short == "no symbols" or (case.op.mixes and case.softmax in (None, "lse"))
    ],
    ids=str,
)
def test_sound_when_memory_is_short(case, short):
    if case.op.mixes and not case.softmax:
        check_sizes(case, ORDINARY[::-1] + EXTREME[::2], 1, 6, SHORT[short])
        check_sizes(case, ORDINARY[3:5], 2, 6, SHORT[short])
    else:
        check_sizes(case, [ORDINARY[4]] * 2, 1, 3, SHORT[short])


@pytest.mark.parametrize("symbols", SYMBOLS)
def test_inputs_without_room_carry_balls(symbols):
    found = relaxing(np.random.default_rng(0), NONLINEAR[-1], 1, 0.1, symbols, SHORT["no symbols"])
    assert all(x.balls and not x.blocks for x in found.inputs)


@pytest.mark.parametrize(
    "case",
    [c for c in NONLINEAR if isinstance(c.op, ops.Softmax | ops.Normalize) and not c.softmax],
    ids=str,
)
def test_a_tangent_s_stated_gain_covers_its_spectral_norm(case):
    rng, (rows, width) = np.random.default_rng(6), case.shapes[0]
    units = torch.eye(width).double()[:, None].expand(-1, rows, -1)
    for size, radius in [*ORDINARY, (0.01, 0.01), (30, 0.1), (30, 10)] * 2:
        (tangent,) = relaxing(rng, case, size, radius, 2).relaxed.linearisation.tangents
        norms = torch.linalg.matrix_norm(tangent.apply(units).movedim(0, 1), 2)
        assert (norms <= tangent.gain[:, 0] * (1 + 1e-14) + 1e-15).all()


@pytest.mark.parametrize("name", WITHOUT_ROOM)
def test_a_slightly_broken_fallback_is_caught(name):
    mutant, short = WITHOUT_ROOM[name]
    with mutant.applied(), pytest.raises(AssertionError):
        for case in NONLINEAR:
            if type(case.op) is mutant.operator and not case.softmax:
                check_sizes(case, ORDINARY[3:], 4, 10, SHORT[short])


@pytest.mark.parametrize("name", MUTANTS)
def test_a_slightly_broken_relaxation_is_caught(name):
    mutant = MUTANTS[name]
    with mutant.applied(), pytest.raises(AssertionError):
        for case in NONLINEAR:
            if type(case.op) is mutant.operator:
                check_sizes(case, ORDINARY[3:], 4, 10)


@pytest.mark.parametrize("case", NONLINEAR, ids=str)
def test_the_gap_shrinks_with_the_square_of_the_radius(case):
    """Constant bounds shrink only with the radius, and a point has nothing but rounding."""
    order = 1 if case.softmax in ("interval", "vertex") else 2
    for radius in (0, 1e-5, 1e-3):
        found = relaxing(np.random.default_rng(2), case, 1, radius, 3)
        weights = objectives(np.random.default_rng(3), found.graph.output_shape)
        values = exact.trace(found.graph, found.region.centre)
        for face in (found.relaxed.planes, found.relaxed.linearisation):
            planes = face.lower(weights)
            for row in range(ROWS):
                assert slack(found, weights, planes, row, values) <= 1e3 * radius**order + 1e-9


def given_back(found, terms, values):
    """The sum of each group."""
    sums = []
    for term in range(len(terms.shift)):
        pairs = zip(terms.forms, found.sources, strict=True)
        z = sum(exact.dot(form[term], values[source]) for form, source in pairs)
        z += float(terms.shift[term])
        weight, slope, gain = (float(p[term]) for p in (terms.weight, terms.slope, terms.gain))
        sums.append(weight * exact.CURVES[type(terms.op)](z) + slope * z + gain)
    return np.array(sums).reshape(-1, terms.group_size).sum(1)


def opened(rng, found):
    """One objective's weights and planes, and all of its terms; or None if it has none."""
    planes, weights = found.relaxed.planes, tensor(rng.normal(size=(1, *found.graph.output_shape)))
    position = random_position(rng, planes, weights)
    offer = planes.openings(weights, position)
    if offer is None or not (offer[0] > 0).any():
        return None
    terms = planes.terms(weights, position, (offer[0].flatten() > 0).nonzero()[:, 0])
    assert terms.group_size == offer[1]
    return weights, planes.lower(weights, position), terms


@pytest.mark.parametrize("case", NONLINEAR, ids=str)
def test_terms_give_back_no_more_than_the_slack(case):
    rng = np.random.default_rng(4)
    if opened(rng, relaxing(rng, case, 1, 0.1, 3)) is None:
        assert not isinstance(case.op, ops.Multiply | ops.MatMul)
        return
    for turn, (size, radius) in enumerate(ORDINARY + EXTREME[1:-1]):
        found = relaxing(rng, case, size, radius, SYMBOLS[turn % 4])
        if (parts := opened(rng, found)) is None:
            continue
        weights, planes, terms = parts
        worst = worst_points(rng, found, weights, planes.slopes, 4)
        for point in torch.cat([worst, samples(rng, found.region, 3)]):
            values = exact.trace(found.graph, point)
            # A search may take any share of each group.
            most = sum(group for group in given_back(found, terms, values) if group > 0)
            assert not most > slack(found, weights, planes, 0, values)


@pytest.mark.parametrize("case", [case for case in NONLINEAR if len(case.shapes) == 2], ids=str)
def test_the_terms_of_a_product_give_back_all_of_it(case):
    rng = np.random.default_rng(5)
    found = relaxing(rng, case, 1, 0.3, 3)
    weights, planes, terms = opened(rng, found)
    for point in samples(rng, found.region, 4):
        values = exact.trace(found.graph, point)
        kept = slack(found, weights, planes, 0, values) - given_back(found, terms, values).sum()
        assert 0 <= kept < 1e-9
