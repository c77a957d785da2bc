"""Each operator's value and range, against exact arithmetic."""

import math

import numpy as np
import pytest
import torch
from ops.operator_cases import CASES, EXTREME, LINEAR, ORDINARY, centres
from soundness import exact
from soundness.networks import tensor

from tightmax import ops
from tightmax.core.interval import Interval


def boxes(rng, case, size, radius):
    radii = [radius * rng.random(shape) for shape in case.shapes]
    middles = centres(rng, case, size, radii)
    return [Interval(tensor(x - r), tensor(x + r)) for x, r in zip(middles, radii, strict=True)]


def points(rng, inputs, count):
    """For each input, a batch of corners and then one of inner points."""
    found = []
    for box in inputs:
        share = tensor(rng.random((2 * count, *box.lower.shape)))
        corners = torch.where(share[:count] < 0.5, box.lower, box.upper)
        inner = box.lower.lerp(box.upper, share[count:]).clamp(box.lower, box.upper)
        found.append(torch.cat([corners, inner]))
    return found


def assert_encloses(case, box, batches):
    """Exactly, at the points at which some entry is least or largest in floats."""
    values = case.op.evaluate(*batches).flatten(1)
    for index in torch.cat([values.argmin(0), values.argmax(0)]).unique():
        true = exact.evaluate(case.op, *(exact.exact(batch[index]) for batch in batches))
        assert not exact.escapes(box, true), [batch[index] for batch in batches]
    return values


@pytest.mark.parametrize("kind", ops.REGISTRY, ids=lambda kind: kind.__name__)
def test_every_operator_has_a_case_and_an_exact_twin(kind):
    assert any(type(case.op) is kind for case in CASES), "add it to operator_cases.CASES"
    assert kind in exact.RULES, "add it to exact.RULES"


@pytest.mark.parametrize("case", [case for case in CASES if not case.softmax], ids=str)
class TestEveryOperator:
    def test_value(self, case):
        rng = np.random.default_rng(0)
        inputs = [box.lower for box in boxes(rng, case, 2, 0)]
        true = exact.evaluate(case.op, *map(exact.exact, inputs)).astype(float)
        tolerance = 1e-5 if "inexact" in case.note else 1e-13
        found = case.op.evaluate(*(x[None] for x in inputs))[0]
        np.testing.assert_allclose(found, true, tolerance, tolerance)

    def test_interval_encloses(self, case):
        rng = np.random.default_rng(1)
        for size, radius in ORDINARY + EXTREME:
            inputs = boxes(rng, case, size, radius)
            assert_encloses(case, case.op.interval(*inputs), points(rng, inputs, 32))

    def test_interval_of_an_unbounded_or_unknown_range(self, case):
        rng = np.random.default_rng(2)
        inputs = boxes(rng, case, 1, 1)
        batches = points(rng, inputs, 8)
        for end in (math.inf, math.nan):
            lower, upper = inputs[0].lower.clone(), inputs[0].upper.clone()
            lower.view(-1)[0], upper.view(-1)[-1] = -end, end
            assert_encloses(case, case.op.interval(Interval(lower, upper), *inputs[1:]), batches)

    def test_interval_is_tight(self, case):
        rng = np.random.default_rng(3)
        point = case.op.interval(*boxes(rng, case, 1, 0))
        slack = 1e-4 if "inexact" in case.note else 1e-11
        assert (point.upper - point.lower <= slack * (1 + point.magnitude)).all()
        inputs = boxes(rng, case, 1, 0.3)
        box, values = case.op.interval(*inputs), case.op.evaluate(*points(rng, inputs, 512))
        reached = (values.amax(0) - values.amin(0)).sum()
        loose = case.op.mixes or "inexact" in case.note
        assert (box.upper - box.lower).sum() <= (2.5 if loose else 1.01) * reached + 1e-11

    def test_influence_covers_every_dependence(self, case):
        inputs = [box.lower for box in boxes(np.random.default_rng(4), case, 1, 0)]
        for position, x in enumerate(inputs):
            marks = torch.eye(x.numel(), dtype=x.dtype).reshape(-1, *x.shape)
            batches = [other.expand(len(marks), *other.shape).contiguous() for other in inputs]
            before = case.op.evaluate(*batches)
            batches[position] = x + (case.sign or 1) * marks
            changed = case.op.evaluate(*batches) != before
            assert not (changed & (case.op.influence(position, marks) == 0)).any()


@pytest.mark.parametrize("case", LINEAR, ids=str)
class TestLinearOperators:
    def test_absolute_is_that_of_the_matrix(self, case):
        size = math.prod(case.shapes[0])
        units = torch.eye(size, dtype=torch.float64).reshape(size, *case.shapes[0])
        np.testing.assert_allclose(case.op.absolute(units), case.op.apply(units).abs(), atol=1e-15)

    @pytest.mark.parametrize("size", [1, 1e-9, 1e12])
    def test_rounding_covers_both_directions(self, case, size):
        rng, op = np.random.default_rng(5), case.op
        inputs = [box.lower for box in boxes(rng, case, size, 0)]
        given = list(map(exact.exact, inputs))
        true, found = exact.evaluate(op, *given), op.evaluate(*(x[None] for x in inputs))[0]
        error = op.rounding(*(x.abs() for x in inputs))
        error = torch.zeros_like(found) if error is None else error
        assert error.shape == found.shape
        assert (abs(true - exact.exact(found)) <= exact.exact(error)).all()

        weights = tensor(rng.normal(size=found.shape))
        slopes = op.transpose(weights[None])
        carried = sum(exact.dot(slope, x) for slope, x in zip(slopes, given, strict=True))
        unbiased = true if op.bias is None else true - exact.exact(op.bias)
        allowed = exact.dot(weights.abs(), exact.exact(error)) + size * 1e-70
        assert abs(exact.dot(weights, unbiased) - carried) <= allowed
