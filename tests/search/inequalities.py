"""Random linear inequalities on three outputs, and their values in floats."""

from fractions import Fraction

from soundness.networks import pick, tensor
from soundness.trials import WEIGHTS

from tightmax.core.properties import Inequality


def random_form(rng, size):
    return {int(k): pick(rng, WEIGHTS) for k in rng.permutation(size)[: rng.integers(size + 1)]}


def matrix(forms, size):
    return tensor([[float(form.get(k, 0)) for form in forms] for k in range(size)])


def random_inequality(rng, inputs):
    first, second = rng.permutation(3)[:2].tolist()
    weight, bound = pick(rng, WEIGHTS), pick(rng, (0, 0, Fraction(3, 10), Fraction(-1, 5)))
    outputs = pick(rng, (random_form(rng, 3), {first: weight, second: -weight}))
    return Inequality(
        outputs, random_form(rng, inputs) if rng.random() < 0.1 else {}, Fraction(bound)
    )


def excesses(rows, graph, x):
    """Each left side less its bound: (points, rows)."""
    outputs = graph.evaluate(x) @ matrix([row.outputs for row in rows], 3)
    inputs = x.flatten(1) @ matrix([row.inputs for row in rows], x[0].numel())
    return outputs + inputs - tensor([float(row.bound) for row in rows])
