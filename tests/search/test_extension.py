"""The rows that are added to a network state the property, and nothing else."""

import math
from fractions import Fraction

import numpy as np
import torch
from search.condensed_problems import HAIR
from search.inequalities import excesses, matrix, random_form, random_inequality
from soundness.networks import chain, pick, specimen, tensor

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.core.interval import Interval
from tightmax.graph.extension import Extension, exact, split_head
from tightmax.tasks.margins import Rows


def test_a_number_that_is_no_float_carries_its_error():
    for numbers in (
        [Fraction(1, 3), Fraction(1)],
        [Fraction(-(10**30), 7)],
        [Fraction(1, 10**400)],
    ):
        found = exact(numbers)
        errors = [0] * len(numbers) if found.error is None else found.error.tolist()
        for number, value, error in zip(numbers, found.value.tolist(), errors, strict=True):
            assert abs(number - Fraction(value)) <= error < 1e-14 * abs(value) + 1e-100


def test_forms_have_their_weights_and_those_weights_errors():
    """As one matrix, and gathered term by term."""
    for seed, width in enumerate([3, 2**17] * 6):
        rng, built = np.random.default_rng(seed), Extension((2, width))
        forms = [*(random_form(rng, 6) for _ in range(4)), {5: Fraction(1, 3)}]
        built.forms(0, forms)
        assert any(isinstance(node.op, ops.Dense) for node in built.graph.nodes) == (width == 3)
        x = tensor(rng.normal(size=(2, 2, width)))
        wanted = x.flatten(1)[:, :6] @ matrix(forms, 6)
        torch.testing.assert_close(built.graph.evaluate(x), wanted, rtol=0, atol=HAIR)
        parts = (part for node in built.graph.nodes for part in vars(node.op).values())
        (weights,) = (part for part in parts if isinstance(part, Constant))
        assert weights.error is not None and (weights.error[weights.value == 1 / 3] > 2e-17).all()


def test_included_graphs_read_the_same_input():
    rng, built = np.random.default_rng(0), Extension((3, 3))
    graphs = [specimen(rng, ("residual", "gate")).graph for _ in range(3)]
    values, x = [built.include(graph) for graph in graphs], tensor(rng.normal(size=(8, 3, 3)))
    assert built.include(Graph((3, 3), ())) == 0
    built.total(values)
    wanted = sum(graph.evaluate(x) for graph in graphs)
    torch.testing.assert_close(built.graph.evaluate(x), wanted, rtol=0, atol=HAIR)


def test_nothing_is_known_of_a_value_without_a_range():
    built, given = Extension((2,)), Interval(tensor([0, 0]), tensor([1, 2]))
    built.add(ops.Exp(), built.add(ops.Tanh(), 0))
    known = built.known({1: given}, given.lower)
    assert len(known) == 3 and known[1] is given
    assert all(
        (box.lower == -math.inf).all() and (box.upper == math.inf).all() for box in known[::2]
    )


def test_only_one_whole_softmax_is_split_off():
    flat, keep = ops.Reshape((1, 4), (4,)), torch.tensor([[True, True, False, True]])
    for last in (ops.Softmax(), ops.LogSoftmax()):
        graph = chain((1, 4), ops.Tanh(), last, flat)
        logits, head = split_head(graph)
        assert head is last and logits.nodes == graph.nodes[:1]
    for graph in (
        chain((2, 2), ops.Softmax()),
        chain((2, 2), ops.LogSoftmax()),
        chain((1, 4), ops.Softmax(keep)),
        chain((1, 4), ops.Softmax(), ops.Scale(Constant(tensor(-1)))),
        chain((1, 4), ops.Softmax(), ops.Permute((1, 0)), ops.Square()),
    ):
        assert split_head(graph) == (graph, None)


def test_a_row_is_above_zero_just_where_its_inequality_fails():
    changed = 0
    for rng in map(np.random.default_rng, range(120)):
        last = pick(rng, (None, ops.Softmax(), ops.Softmax(), ops.LogSoftmax()))
        graph, x = specimen(rng, (), last=last).graph, tensor(rng.normal(size=(512, 3, 3)))
        stated = [random_inequality(rng, 9) for _ in range(pick(rng, (1, 1, 3)))]
        rows, excess = Rows.of(graph, stated), excesses(stated, graph, x)
        torch.testing.assert_close(rows.direct.evaluate(x), excess, rtol=0, atol=HAIR)
        assert (rows.graph.evaluate(x).sign() == excess.sign()).all()
        changed += rows.graph is not rows.direct
    assert changed > 40
