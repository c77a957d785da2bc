"""Small queries that verifiers have been known to get wrong."""

import numpy as np
import pytest
from tiny_files import write_model, write_query

import tightmax as tm

SQUARE = [(0, 1), (0, 1)]
EITHER_END, FAR = "(assert (or (<= Y_0 0) (>= Y_0 1)))", "(assert (>= Y_1 5))"
TWO_BOXES = (
    "(assert (or (and (>= X_0 0)(<= X_0 1)(>= Y_0 1.5)(<= Y_0 3))"
    "(and (>= X_0 2)(<= X_0 3)(>= Y_0 0)(<= Y_0 {}))))"
)
# The layers, the input box, the assertions, and whether a counterexample exists.
CASES = {
    "tiny range": ([[[1e6]]], [(0, "1e-6")], "(assert (>= Y_0 0.9))", True),
    "or then and": (["Identity"], SQUARE, EITHER_END + FAR, False),
    "and then or": (["Identity"], SQUARE, FAR + EITHER_END, False),
    "equality counts": (["Relu", "Neg"], [(-1, 1)], "(assert (>= Y_0 0))", True),
    "one point": (["Identity"], [(-1, 1)], "(assert (<= Y_0 0)) (assert (>= Y_0 0))", True),
    "empty region": (["Identity"], [(1.5, 0.5)], "(assert (>= Y_0 0))", False),
    "softmax out of reach": (["Softmax"], SQUARE, "(assert (>= Y_0 0.74))", False),
    "softmax in reach": (["Softmax"], SQUARE, "(assert (>= Y_0 0.73))", True),
    "each box has its own outputs": (["Identity"], [None], TWO_BOXES.format(1.5), False),
    "only the second box": (["Identity"], [None], TWO_BOXES.format(2.5), True),
    "inputs beside outputs": ([[[2]]], [(1, 2)], "(assert (<= Y_0 (+ X_0 0.5)))", False),
    "a corner is cut off": (
        ["Identity"],
        SQUARE,
        "(assert (<= (+ X_0 X_1) 1)) (assert (>= Y_0 0.6)) (assert (>= Y_1 0.6))",
        False,
    ),
    "a fixed decimal input": ([[[2]]], [(0.1, 0.1)], "(assert (>= Y_0 0.15))", True),
}
UNSAFE = [name for name, case in CASES.items() if case[-1]]


def problem(folder, name):
    layers, box, assertions, _ = CASES[name]
    net = tm.load(write_model(folder / "m.onnx", len(box), *layers))
    return net, write_query(folder / "q.vnnlib", box, len(box), assertions)


@pytest.mark.parametrize("name", CASES)
def test_verdict(tmp_path, name):
    net, path = problem(tmp_path, name)
    result = tm.verify(net, path, timeout=20)
    assert result.verdict == ("refuted" if name in UNSAFE else "proved"), result.reason
    if name in UNSAFE:
        np.testing.assert_array_equal(net.original(result.counterexample), result.output)
    assert any("empty" in note for note in result.notes) == (name == "empty region")


@pytest.mark.parametrize("name", UNSAFE)
def test_nothing_unsafe_is_proved_with_the_attack_off(tmp_path, name):
    assert tm.verify(*problem(tmp_path, name), attack=False, timeout=0.3).verdict != "proved"
