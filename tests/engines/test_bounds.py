"""`tm.bounds` on networks that other tools, or float64 itself, get wrong."""

import math

import numpy as np
import pytest
import torch
from readers.model_tools import Function, node, onnx_model, saved
from soundness import exact
from soundness.networks import as_network, chain, samples, specimen, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.interval import Interval

EFFORTS = (0, 1, 2, 3)


def loaded(folder, nodes, shape, weights=None, opset=20):
    return tm.load(saved(onnx_model(nodes, {"x": shape}, weights, opset), folder))


def assert_range(net, region, lower, upper, tolerance=1e-9):
    found = tm.bounds(net, region)
    assert (found.lower <= lower).all() and (found.upper >= upper).all()
    np.testing.assert_allclose(found.lower, lower, atol=tolerance)
    np.testing.assert_allclose(found.upper, upper, atol=tolerance)


def test_softmax_of_very_negative_scores():
    found = tm.bounds(as_network(chain((2,), ops.Softmax())), tm.Box([-40, -40], [-30, 0]))
    assert 0.99995 <= found.upper[0] <= 1


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("radius", [200, 1e30, 1e300])
def test_probabilities_stay_within_0_and_1(radius, effort):
    rng = np.random.default_rng(0)
    graph = specimen(rng, ("attention", "gate"), (2, 2), last=ops.Softmax()).graph
    for net in (as_network(graph), as_network(chain((2,), ops.Softmax()))):
        found = tm.bounds(net, tm.Box(-radius, radius), effort=effort)
        assert (found.lower >= 0).all() and (found.lower <= found.upper).all()
        assert (found.upper <= 1).all()


def test_a_mask_of_any_form_gives_the_bounds_of_the_masked_network():
    keep = torch.ones(3, 3, dtype=torch.bool).tril()
    attend = torch.nn.functional.scaled_dot_product_attention

    def masked_four_ways(x):
        scores = x @ x.mT / 2
        outputs = [
            (scores + torch.where(keep, 0, -math.inf)).softmax(-1) @ x,
            scores.masked_fill(~keep, -math.inf).softmax(-1) @ x,
            attend(x, x, x, attn_mask=keep),
            attend(x, x, x, is_causal=True),
        ]
        return torch.cat(outputs)

    x = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(0))
    found = tm.bounds(tm.load(Function(masked_four_ways), x), tm.Ball(x, 1e-3, math.inf), effort=1)
    true = attend(x, x, x, is_causal=True)
    assert (found.lower <= true).all() and (true <= found.upper).all()
    assert (found.upper - found.lower).max() < 0.01 < (attend(x, x, x) - true).abs().max()


@pytest.mark.parametrize("effort", EFFORTS)
def test_layer_norm_where_the_variance_reaches_zero(tmp_path, effort):
    net = loaded(
        tmp_path, [node("LayerNormalization", ["x", "g"], ["y"])], [1, 2], {"g": [1.0] * 2}
    )
    found = tm.bounds(net, tm.Box(-1, 1), effort=effort)
    assert (found.upper > 0.99999).all() and (found.upper < 1.42).all()
    np.testing.assert_allclose(found.lower, -found.upper)


def test_each_form_of_gelu_bounds_its_own_function(tmp_path):
    numbers = {"r": 2**0.5, "a": (2 / math.pi) ** 0.5, "b": 0.044715, "1": 1.0, "3": 3.0, "h": 0.5}
    gate = [node("Add", ["c", "1"], ["g"]), node("Mul", ["x", "g"], ["d"])]
    gate.append(node("Mul", ["d", "h"], ["y"]))
    erf = [node("Div", ["x", "r"], ["u"]), node("Erf", ["u"], ["c"])]
    tanh = [node("Pow", ["x", "3"], ["p"]), node("Mul", ["p", "b"], ["q"])]
    tanh += [node("Add", ["x", "q"], ["s"]), node("Mul", ["s", "a"], ["u"])]
    tanh.append(node("Tanh", ["u"], ["c"]))
    r, a, b = (exact.MP.mpf(float(np.float32(numbers[name]))) for name in "rab")
    forms = [
        ([node("Gelu", ["x"], ["y"])], exact.CURVES[ops.Gelu]),
        ([node("Gelu", ["x"], ["y"], approximate="tanh")], exact.CURVES[ops.GeluTanh]),
        (erf + gate, lambda x: x * (1 + exact.MP.erf(x / r)) / 2),
        (tanh + gate, lambda x: x * (1 + exact.MP.tanh(a * (x + b * x**3))) / 2),
    ]
    x = np.linspace(-3, 3, 13)
    for nodes, function in forms:
        found = tm.bounds(loaded(tmp_path, nodes, [13], numbers), tm.Box(x, x))
        assert not exact.escapes(found, np.array([function(point) for point in exact.exact(x)]))
        assert (found.upper - found.lower).max() < 1e-6


def test_a_constant_on_the_left(tmp_path):
    net = loaded(tmp_path, [node("MatMul", ["c", "x"], ["y"])], [2, 2], {"c": [2.0, -1.0]})
    assert_range(net, tm.Box(0, 1), [-1, -1], [2, 2])
    net = loaded(tmp_path, [node("Sub", ["c", "x"], ["y"])], [2], {"c": [2.0, -1.0]})
    assert_range(net, tm.Box(0, 1), [1, -2], [2, -1])


def test_nested_limits(tmp_path):
    nodes = [node("Max", ["x", "a"], ["m"]), node("Min", ["m", "b"], ["y"])]
    assert_range(loaded(tmp_path, nodes, [1], {"a": 0.5, "b": 0.75}), tm.Box(0, 1), [0.5], [0.75])


def _scale(factor):
    return ops.Scale(Constant(tensor(factor)))


# Each is finite over the reals: the input's size and range, and the operators.
PAST_FLOAT64 = {
    "a variance overflows": (2, (400, 400.01), ops.Exp(), ops.Normalize(1e-5)),
    "its square overflows": (2, (200, 200.01), ops.Exp(), ops.Normalize(1e-5)),
    "a partial sum overflows": (
        4,
        (1, 1),
        ops.Dense(Constant(tensor([[1e308], [1e308], [-1e308], [-1e308]]))),
        ops.Sigmoid(),
    ),
    "an exponential overflows": (1, (700, 720), ops.Exp(), ops.Log()),
    "a square overflows": (1, (1e200, 2e200), ops.Square(), ops.Sqrt(), ops.Reciprocal()),
    "a weight underflows": (1, (1, 1), _scale(1e300), _scale(1e-200), _scale(1e-200)),
    "a value underflows": (1, (1, 2), _scale(1e-200), _scale(1e-200), _scale(1e300)),
    "a shift swallows the input": (
        1,
        (0, 1),
        *(ops.Shift(Constant(tensor(offset))) for offset in (1e20, -1e20)),
    ),
}


@pytest.mark.parametrize("name", PAST_FLOAT64)
def test_numbers_past_the_reach_of_float64(name):
    size, ends, *steps = PAST_FLOAT64[name]
    graph = chain((size,), *steps)
    for effort in EFFORTS[:3]:
        found = tm.bounds(as_network(graph), tm.Box(*ends), effort=effort)
        assert not np.isnan([found.lower, found.upper]).any()
        for point in (ends, ends[::-1]):
            assert not exact.escapes(found, exact.trace(graph, np.resize(point, size))[-1])


@pytest.mark.parametrize(
    "op", [ops.Log(), ops.Sqrt(), ops.Reciprocal(), ops.Normalize(0.0)], ids=str
)
def test_a_layer_that_may_be_undefined_gives_no_bound_and_no_proof(op):
    net, region = as_network(chain((2,), op, ops.Sigmoid())), tm.Box(-1, 1)
    found = tm.bounds(net, region)
    assert np.isneginf(found.lower).all() and np.isposinf(found.upper).all()
    result = tm.verify(net, region, 0, at_least=-1, attack=False)
    assert result.verdict == "unknown" and "domain" in result.reason


def test_more_effort_is_tighter_and_no_time_is_still_true():
    rng = np.random.default_rng(1)
    found = specimen(rng, ("rectifier", "attention", "rectifier"), radius=0.3)
    net, values = as_network(found.graph), found.graph.evaluate(samples(rng, found.region, 256))
    answers = [tm.bounds(net, found.given, timeout=0)]
    answers += [tm.bounds(net, found.given, effort=effort) for effort in EFFORTS[1:]]
    boxes = [Interval(tensor(answer.lower), tensor(answer.upper)) for answer in answers]
    assert all((box.lower <= values).all() and (values <= box.upper).all() for box in boxes)
    widths = [float((box.upper - box.lower).sum()) for box in boxes]
    assert widths == sorted(widths, reverse=True) and widths[-1] < widths[0] / 2
