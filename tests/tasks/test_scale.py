"""What surrounds the search, with many classes and many regions."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from readers.model_tools import Function
from soundness.networks import chain, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.options import Deadline, OutOfTime
from tightmax.core.properties import Inequality, Rivals
from tightmax.readers import agreement
from tightmax.search.problem import Witness
from tightmax.tasks.margins import Rows
from tightmax.tasks.questions import about_label


@pytest.fixture(scope="module")
def identity():
    return tm.load(Function(lambda x: x * 1), torch.zeros(4))


@pytest.mark.parametrize("head", [ops.Tanh(), ops.Softmax(), ops.LogSoftmax()])
@pytest.mark.parametrize(("label", "classes"), [(0, 2), (2, 5), (4, 5), (700, 1500)])
def test_the_rows_of_a_label_are_those_of_its_inequalities(head, label, classes):
    graph, rivals = chain((1, classes), head), Rivals(label, classes)
    stated = [Inequality({label: 1, k: -1}, {}, 0) for k in range(classes) if k != label]
    assert list(rivals) == [(row,) for row in stated]
    x = tensor(np.random.default_rng(0).normal(size=(3, 1, classes)))
    found, wanted = Rows.against(graph, rivals), Rows.of(graph, stated)
    assert found.direct.evaluate(x).equal(wanted.direct.evaluate(x))
    assert found.graph.evaluate(x).equal(wanted.graph.evaluate(x))


def test_a_label_is_broken_just_where_one_of_its_clauses_holds(identity):
    question = about_label(identity, tm.Box(0, 1), 1)
    listed = dataclasses.replace(question, clauses=tuple(question.clauses))
    numbers = np.float32([-np.inf, -1, 0, 1e-45, 1, 1 + 2**-23, np.inf, np.nan])
    for y in np.random.default_rng(0).choice(numbers, (2000, 4)):
        found, wanted = (asked.broken_by(Witness(y, y)) for asked in (question, listed))
        assert (found is None) == (wanted is None)


@pytest.mark.parametrize("classes", [3, 50_000])
def test_margins_of_logits_become_those_of_probabilities(classes):
    graph, z = chain((classes,), ops.Softmax()), tensor(np.linspace(1, -3, classes))
    rows, members = Rows.against(graph, Rivals(0, classes)), torch.arange(classes - 1)[:, None]
    region, gaps, p = tm.Box(z, z).input_set((classes,)), z[0] - z[1:] - 1e-12, z.softmax(0)
    for certified in (gaps, gaps.where(members[:, 0] > 0, -math.inf)):
        found = rows.direct_bounds(certified, members, region, None)
        assert (found <= p[0] - p[1:]).all()
        torch.testing.assert_close(found[1:], p[0] - p[2:], rtol=1e-6, atol=0)
    attacked = gaps.where(members[:, 0] > 0, math.inf)
    found = rows.direct_attacks(attacked, members, z.expand(256, -1), Deadline())
    assert found[0] == math.inf and found[1:].allclose(p[0] - p[2:], rtol=1e-9, atol=0)
    assert rows.direct_attacks(attacked + math.inf, members, z[None][:0], Deadline()).isinf().all()


def test_a_clause_s_bound_is_not_taken_for_each_of_its_rows():
    """The first clause's bound comes from class 1 alone, and class 2 is far ahead."""
    z, stated = tensor([0, -3, 4]), [Inequality({0: 1, k: -1}, {}, 0) for k in (1, 2)]
    rows, p = Rows.of(chain((3,), ops.Softmax()), stated), z.softmax(0)
    members, region = torch.tensor([[0, 1], [0, 0]]), tm.Box(z, z).input_set((3,))
    found = rows.direct_bounds(tensor([3, 3]), members, region, None)
    assert (found > 0).all() and (found <= p[0] - p[1]).all()


def test_each_region_has_its_own_comparison(identity):
    net = dataclasses.replace(identity, original=lambda x: x + np.float32(x[0] == 5))
    boxes = [(0, 1), (4, 5), (1e300, 1e300), (5, 5), (6, 7), (0, 1)]
    regions = [tm.Box(*box).input_set((4,)) for box in boxes]
    found = list(agreement.mismatches(net, list(map(agreement.landmarks, regions))))
    assert [each and (each.ours, each.theirs) for each in found] == [
        (5, 6) if 5 in box else None for box in boxes
    ]
    agreement.check_region(net, regions[0], regions[4])
    with pytest.raises(tm.UnsupportedError, match="differs"):
        agreement.check_region(net, regions[0], regions[3], regions[4])


@pytest.mark.parametrize("calls", [1, 3])
def test_a_comparison_that_is_cut_short_claims_nothing(identity, calls, monkeypatch):
    runs = []
    net = dataclasses.replace(identity, original=lambda x: runs.append(x) or x)
    monkeypatch.setattr("time.monotonic", lambda: 100.0 * (len(runs) >= calls))
    box = tm.Box([9, 0, 0, 0], [10, 1, 1, 1])
    result = tm.verify(net, box, 0, timeout=1)
    assert (result.verdict, result.timed_out, result.margin) == ("unknown", True, -math.inf)
    assert len(runs) == calls
    with pytest.raises(OutOfTime):
        agreement.check_region(net, box.input_set((4,)), deadline=Deadline(1))
