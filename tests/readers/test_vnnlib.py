import itertools
import operator
import random
import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from tiny_files import query

from tightmax.core.properties import Inequality, Variable
from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.vnnlib import parse_property

UNSAFE = "(assert (>= Y_0 1))"
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f
  (declare-input img float32 [1, 2] "input:0")
  (declare-output out float32 [2,2]))
(assert (and (>= img[0,0] -1.0) (<= img[0, 0] 1e-3) (== img[0,1] 0.5)))
(assert (or (< (+ (* 2.0 out[1,0]) img[0,1]) (- 3.0)) (!= out[0,1] out[0,0])))  ; unsafe
"""


def is_unsafe(spec, x, y):
    return any(
        (case.nearest_lower <= x).all()
        and (x <= case.nearest_upper).all()
        and any(all(part.holds(x, y) for part in clause) for clause in case.clauses)
        for case in spec.cases
    )


def test_version_2_has_shapes_types_and_linear_terms():
    spec = parse_property(VERSION_2)
    assert (spec.version, spec.network_name) == ("2.0", "f")
    assert spec.input == Variable("img", "float32", (1, 2), "input:0")
    assert "over the real numbers" in spec.notes[0]
    [case] = spec.cases
    assert case.nearest_lower.tolist() == [-1, 0.5]
    assert case.nearest_upper.tolist() == [1e-3, 0.5]
    assert case.clauses[0] == (Inequality({2: 2}, {1: 1}, Fraction(-3), strict=True),)
    assert len(case.clauses) == 3


@pytest.mark.parametrize("text", ["0.1", "-0.1", "0.3", "1e-999", "-1e-999", "7", ".5", "1E+22"])
def test_boxes_enclose_their_decimals_as_tightly_as_floats_can(text):
    [case] = parse_property(query([(text, text)], 1, UNSAFE)).cases
    low, high, exact = case.lower[0], case.upper[0], Fraction(text)
    assert Fraction(low) <= exact <= Fraction(high)
    assert high == (low if Fraction(float(text)) == exact else np.nextafter(low, np.inf))
    assert case.nearest_lower[0] == case.nearest_upper[0] == float(text)


def test_scaled_bounds_and_output_thresholds_are_exact():
    text = query([(0, 1)], 1, "(assert (>= (* -3 X_0) -1)) (assert (>= (/ Y_0 3) 0.1))")
    [case] = parse_property(text).cases
    assert Fraction(case.nearest_upper[0]) < Fraction(1, 3) < Fraction(case.upper[0])
    assert case.clauses == ((Inequality({0: Fraction(-1, 3)}, {}, Fraction(-1, 10)),),)


@pytest.mark.parametrize(
    "bounds",
    [
        "(assert (>= X_0 1.5)) (assert (<= X_0 0.5))",
        "(assert (> X_0 1)) (assert (<= X_0 1))",
        "(assert (>= X_0 0.10000000000000000001)) (assert (<= X_0 0.1))",
    ],
)
def test_an_empty_region_has_no_cases_and_a_note(bounds):
    spec = parse_property(query([None], 1, bounds + UNSAFE))
    assert spec.cases == ()
    assert "empty" in spec.notes[0]


def test_alternatives_that_share_a_box_share_a_case():
    boxes = "(assert (or (and (>= X_0 0)(<= X_0 1))(and (>= X_0 2)(<= X_0 3))))"
    outputs = "(assert (or (and (<= Y_0 Y_1)(<= Y_0 0))(and (>= Y_0 4)(>= Y_1 4))))"
    cases = parse_property(query([None], 2, boxes + outputs)).cases
    assert [(case.lower[0], case.upper[0]) for case in cases] == [(0, 1), (2, 3)]
    assert [[len(clause) for clause in case.clauses] for case in cases] == [[2, 2], [2, 2]]


OPERATIONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "+": operator.add, "-": operator.sub},
    **{"*": operator.mul, "and": operator.and_, "or": operator.or_, "not": operator.not_},
}
NAMES = ["X_0", "X_1", "Y_0", "Y_1"]


def random_term(rng):
    leaf, number = rng.choice(NAMES), str(rng.randint(-2, 2))
    sums = [(sign, leaf, rng.choice([*NAMES, number])) for sign in "+-"]
    return rng.choice([leaf, leaf, number, number, ("*", number, leaf), ("*", leaf, number), *sums])


def random_formula(rng, depth):
    if not depth:
        return rng.choice(list(OPERATIONS)[:6]), random_term(rng), random_term(rng)
    head = rng.choice(["and", "or", "or", "not"])
    return head, *(random_formula(rng, rng.randrange(depth)) for _ in range(1 + (head != "not")))


def spell(tree):
    return tree if isinstance(tree, str) else f"({' '.join(map(spell, tree))})"


def evaluate(tree, values):
    if isinstance(tree, str):
        return values[tree] if tree in values else int(tree)
    return OPERATIONS[tree[0]](*(evaluate(part, values) for part in tree[1:]))


def test_random_formulas_mean_what_direct_evaluation_gives():
    rng, outcomes = random.Random(0), set()
    for _ in range(120):
        formulas = [random_formula(rng, 3), random_formula(rng, 1), ("<=", "Y_0", "9")]
        text = query([(-1, 1)] * 2, 2, "".join(f"(assert {spell(f)})" for f in formulas))
        spec = parse_property(text)
        for point in itertools.product([-1, 0, 1], repeat=4):
            expected = all(evaluate(f, dict(zip(NAMES, point, strict=True))) for f in formulas)
            assert is_unsafe(spec, np.array(point[:2]), np.array(point[2:])) == expected, text
            outcomes.add(expected)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("assertions", "message"),
    [
        ("  (assert (>= Y_0 1)", "line 4, column 3: this '(' is never closed"),
        ("(assert (>= Y_0 1)))", "line 4, column 20: this ')' closes nothing"),
        ("(assert (>= Y_7 1))", "line 4, column 9: 'Y_7' is neither a number nor a declared"),
        ("(assert (>= Y_0 0,5))", "'0,5' is neither"),
        ("(assert (>= Y_0 nan))", "'nan' is neither"),
        ("(assert (>= Y_0 1e999))", "above 1e+308"),
        ("(assert (<= X_0 1e999))", "above 1e+308"),
        ("(assert (>= Y_0 1e999999999))", "is neither"),
        ("(assert (>= (* X_0 Y_0) 1))", "column 13: only linear terms"),
        ("(assert (>= (/ Y_0 0) 1))", "division by zero"),
        ("(assert (>= Y_0))", "'>=' cannot take 1"),
        ("(asert (>= Y_0 1))", "unknown command '(asert ...)'"),
        ("", "no assertion constrains an output"),
        ("(declare-const X_1 Real)" + UNSAFE, "X_1 has no lower bound"),
        ("(declare-const Y_2 Real)" + UNSAFE, "Y_1 is never declared"),
        ("(declare-const Y_0 Real)", "declared twice"),
        ("(" * 5000, "nest deeper than the limit"),
        ("(assert (or (>= Y_0 1) (<= Y_0 0)))" * 200, "expands past the limit"),
        ("(assert (<= Y_0 (* " + "1e-300 " * 500 + ")))", "too many digits"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_is_named_and_placed(assertions, message):
    with pytest.raises(InputError, match=f"^bad.vnnlib.*{re.escape(message)}"):
        parse_property(query([(0, 1)], 1, assertions), "bad.vnnlib")


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("out[1,0]", "out[2,0]", InputError, "not an element of out"),
        ("out[1,0]", "out[1]", InputError, "not an element of out"),
        ("[2,2]", "[99999,99999]", InputError, "a tensor needs"),
        ("(== img[0,1] 0.5)", "", UnsupportedError, "img[0,1] has no lower bound"),
        ("<2.0>", "<3.0>", UnsupportedError, "version"),
        ("float32", "int8", UnsupportedError, "'int8'"),
        ("(declare-out", "(declare-hidden H real [1]) (declare-out", UnsupportedError, "hidden"),
        ("(assert (or", "(declare-network g) (assert (or", UnsupportedError, "one network"),
    ],
)
def test_version_2_faults(old, new, error, message):
    with pytest.raises(error, match=re.escape(message)):
        parse_property(VERSION_2.replace(old, new))


def test_damaged_files_raise_only_our_own_error():
    rng, outcomes = random.Random(1), set()
    seeds = [VERSION_2, query([(0, 1), (-2, "3e-1")], 2, "(assert (or (<= (- Y_0 X_1) (/ 1 3))))")]
    pieces = [*'()[]";,\n\0 -.e²٣', "()", "X_0", "9" * 5000, "not", "true", "[]", "(+)", "(or)"]
    for _ in range(6000):
        parts = re.findall(r"[\w.-]+|.", rng.choice(seeds), re.DOTALL)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.choice([0, 1, 1, 4])] = [
                rng.choice(rng.choice([pieces, parts, [""]]))
            ]
        try:
            cases = parse_property("".join(parts)).cases
        except InputError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert all((case.lower <= case.upper).all() for case in cases)
    assert outcomes == {"read", "refused"}


def test_the_reader_imports_no_torch():
    code = "import sys, tightmax.readers.vnnlib; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
