"""Folding, fusion and simplification must keep the model's real function."""

import math
import random
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch

from tightmax.core.interval import Interval
from tightmax.graph.builder import activations as act
from tightmax.graph.builder import constants, movement, rows, windows
from tightmax.graph.builder.arithmetic import add, mean, total
from tightmax.graph.builder.graphs import finish
from tightmax.graph.builder.patterns import divide, multiply, subtract
from tightmax.graph.builder.products import matmul
from tightmax.graph.builder.values import Variable, masked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with mpmath.workdps(40):
        yield


def build(function, *shape):
    source = Variable(None, (), shape)
    return finish(source, function(source))


def kinds(graph):
    return [type(node.op).__name__ for node in graph.nodes]


def assert_encloses(graph, x, truth, width):
    boxes = [Interval(x, x)]
    for node in graph.nodes:
        boxes.append(node.op.interval(*(boxes[index] for index in node.inputs)))
    ends = (end.flatten().tolist() for end in (boxes[-1].lower, boxes[-1].upper))
    for lower, upper, value in zip(*ends, truth, strict=True):
        assert lower <= value <= upper and upper - lower < width


def single(number):
    return float(np.float32(number))


def test_folded_constants_enclose_the_exact_result():
    a, b, c = (
        torch.randn(200, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (200,)) for _ in "abc"
    )
    result = constants.divide(constants.multiply(a, b), constants.add(constants.divide(a, c), b))
    for *operands, value, error in zip(a, b, c, *constants.parts(result), strict=True):
        x, y, z = (Fraction(float(number)) for number in operands)
        assert abs(x * y / (x / z + y) - Fraction(float(value))) <= float(error) < 1e-9 * abs(value)


@pytest.mark.parametrize("order", range(3))
@pytest.mark.parametrize("form", ["erf", "tanh", "sigmoid"])
def test_gates_fuse_into_their_own_function(form, order):
    root, a, b, slope = map(single, (math.sqrt(2), math.sqrt(2 / math.pi), 0.044715, 1.702))

    def spelt_out(x):
        gate = {
            "erf": add(act.erf(divide(x, root)), 1),
            "tanh": add(act.tanh(multiply(add(x, multiply(act.power(x, 3), b)), a)), 1),
            "sigmoid": act.sigmoid(multiply(x, slope)),
        }[form]
        first, second, last = [(x, gate, 0.5), (x, 0.5, gate), (gate, 0.5, x)][order]
        return multiply(multiply(first, second), last)

    def exact(x):
        return (
            x
            / 2
            * {
                "erf": 1 + mpmath.erf(x / root),
                "tanh": 1 + mpmath.tanh(a * (x + b * x**3)),
                "sigmoid": 1 / (1 + mpmath.exp(-slope * x)),
            }[form]
        )

    graph, _ = build(spelt_out, 101)
    fused = {"erf": "Gelu", "tanh": "GeluTanh", "sigmoid": "Silu"}[form]
    assert set(kinds(graph)) - {"Scale", "Shift"} == {fused}
    x = torch.linspace(-6, 6, 101, dtype=torch.float64)
    truth = [exact(mpmath.mpf(value)) for value in x.tolist()]
    assert_encloses(graph, x, truth, 1e-7 if form == "tanh" else 1e-11)


def test_near_misses_are_not_fused():
    def other_cubic(x):
        inner = multiply(add(x, multiply(act.power(x, 3), 0.0447)), math.sqrt(2 / math.pi))
        return multiply(x, add(act.tanh(inner), 1))

    def other_row(x):
        return divide(x, act.sqrt(add(mean(act.power(add(x, 1), 2), [-1]), 0.1)))

    for function in (
        other_cubic,
        other_row,
        lambda x: multiply(x, add(act.erf(x), 1.001)),
        lambda x: multiply(x, act.sigmoid(add(x, 1))),
        lambda x: divide(x, total(x, [1])),
        lambda x: divide(act.exp(x), movement.swap_axes(total(act.exp(x), [1]))),
        lambda x: subtract(x, mean(x, [1], keep_axes=False)),
    ):
        fused = {"Gelu", "GeluTanh", "Silu", "Normalize", "Softmax", "Centre"}
        assert not fused & set(kinds(build(function, 3, 3)[0]))


@pytest.mark.parametrize(("centred", "freedom"), [(True, 5), (True, 4), (False, 5)])
def test_normalisation_fuses(centred, freedom):
    def spelt_out(x):
        top, bottom = (subtract(x, mean(x, [-1])) if centred else x for _ in range(2))
        variance = divide(total(multiply(bottom, bottom), [-1]), freedom)
        return multiply(multiply(top, 3.0), act.power(add(variance, 0.1), -0.5))

    graph, _ = build(spelt_out, 1, 5)
    assert set(kinds(graph)) - {"Scale", "Centre"} == {"Normalize"}
    x = torch.randn(1, 5, dtype=torch.float64)
    row = [mpmath.mpf(value) for value in x[0].tolist()]
    row = [value - centred * sum(row) / 5 for value in row]
    length = mpmath.sqrt(sum(value**2 for value in row) / freedom + 0.1)
    assert_encloses(graph, x, [3 * value / length for value in row], 1e-11)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_spelt_out_fuses_with_its_mask(axis):
    keep = torch.ones(3, 3).tril().bool()

    def spelt_out(x):
        x = masked(x, keep)
        weights = act.exp(subtract(x, act.largest(x, [axis])))
        return divide(weights, total(weights, [axis]))

    graph, _ = build(spelt_out, 3, 3)
    assert set(kinds(graph)) - {"Permute"} == {"Softmax"}
    x = torch.randn(3, 3, dtype=torch.float64)
    expected = x.masked_fill(~keep, -math.inf).softmax(axis)
    torch.testing.assert_close(graph.evaluate(x[None])[0], expected)


def test_a_transformer_block_becomes_few_operators():
    def linear(x, inputs, outputs):
        return add(matmul(x, torch.randn(inputs, outputs)), torch.randn(outputs))

    def block(image):
        patches = windows.convolve(
            image, torch.randn(6, 3, 2, 2), None, [windows.Window(2, 2)] * 2, 1
        )
        x = movement.swap_axes(movement.reshape(patches, (6, 4)))
        x = rows.affine(rows.normalize(x, -1, 1e-5, centred=True), torch.randn(6), torch.randn(6))
        q, k, v = movement.split(linear(x, 6, 18), -1, [6, 6, 6])
        mixed = matmul(rows.softmax(rows.attention_scores(q, k, None), -1), v)
        return linear(linear(mixed, 6, 2), 2, 6)

    graph, stepwise = build(block, 1, 3, 4, 4)
    names = kinds(graph)
    assert names.count("Dense") == 6 and not {"Conv", "Scale", "Centre", "Gather"} & set(names)
    x = torch.randn(2, 1, 3, 4, 4, dtype=torch.float64)
    torch.testing.assert_close(graph.evaluate(x), stepwise.evaluate(x))


def test_only_the_token_that_is_read_is_computed():
    def classifier(x):
        q, k, v = movement.split(matmul(x, torch.randn(4, 12)), -1, [4, 4, 4])
        scores = rows.mask_scores(rows.attention_scores(q, k, None), torch.ones(5, 5).tril().bool())
        x = rows.normalize(add(x, matmul(rows.softmax(scores, -1), v)), -1, 0.1, centred=True)
        return movement.gather(act.gelu(add(x, torch.randn(5, 4))), 1, torch.tensor(2))

    graph, stepwise = build(classifier, 1, 5, 4)
    shapes = dict(zip(kinds(graph), (node.shape for node in graph.nodes), strict=True))
    assert (shapes["Softmax"], shapes["Gelu"]) == ((1, 1, 5), (1, 1, 4))
    x = torch.randn(2, 1, 5, 4, dtype=torch.float64)
    torch.testing.assert_close(graph.evaluate(x), stepwise.evaluate(x))


def random_step(x, earlier, dice):
    shape = x.shape
    constant = torch.randn([dice.choice([1, size]) for size in shape[dice.randrange(len(shape)) :]])
    axis = dice.randrange(len(shape))
    first = dice.choice([n for n in range(1, 7) if math.prod(shape) % n == 0])
    second = dice.choice([n for n in range(1, 7) if math.prod(shape) // first % n == 0])
    same = [y for y in earlier if y.shape == shape]
    steps = [
        lambda: movement.reshape(
            x, dice.choice([(first, -1), (first, second, -1), (-1, first, 1, second)])
        ),
        lambda: movement.permute(x, dice.sample(range(len(shape)), len(shape))),
        lambda: movement.gather(x, axis, torch.randint(shape[axis], (dice.randint(1, 3),))),
        lambda: movement.narrow(x, axis, slice(dice.randrange(shape[axis]), None)),
        lambda: add(x, constant),
        lambda: multiply(x, dice.choice([constant, 0.3])),
        lambda: matmul(x, torch.randn(shape[-1], dice.choice([2, 4, 6]))),
        lambda: rows.centre(x, [-1]),
        lambda: add(x, dice.choice(same)),
        lambda: dice.choice([act.tanh(x), rows.softmax(x, axis), total(x, [axis])]),
        lambda: act.tanh(multiply(matmul(x, movement.swap_axes(dice.choice(same))), 0.1)),
    ]
    return dice.choices(steps, [3, 3, 1, 2, 2, 2, 3, 1, 1, 2, shape[-2] <= 6])[0]()


def test_simplification_keeps_random_functions():
    dice = random.Random(0)

    def network(x):
        earlier = [x]
        for _ in range(14):
            earlier.append(random_step(dice.choice(earlier[-1:] * 5 + earlier[-2:]), earlier, dice))
        return earlier[-1]

    before = after = 0
    for _ in range(200):
        graph, stepwise = build(network, 2, 3, 4)
        x = torch.randn(2, 2, 3, 4, dtype=torch.float64)
        torch.testing.assert_close(graph.evaluate(x), stepwise.evaluate(x), rtol=1e-9, atol=1e-9)
        assert [value.shape[1:] for value in graph.trace(x)[1:]] == [n.shape for n in graph.nodes]
        assert all(node.name for node in graph.nodes)
        before, after = before + len(stepwise.nodes), after + len(graph.nodes)
    assert after < 0.9 * before
