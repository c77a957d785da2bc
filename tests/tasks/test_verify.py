"""`verify` and `bounds` as a Python user calls them."""

import math

import numpy as np
import pytest
import torch
from tasks.images import around
from tiny_files import write_model, write_query

import tightmax as tm
from tightmax.tasks.diagnosis import diagnose

MIXING = [[2, 0, -1], [0, 1, 1]]


@pytest.mark.parametrize("head", [[], ["Softmax"], ["LogSoftmax"]])
@pytest.mark.parametrize(("reach", "verdict"), [(0.2, "proved"), (0.9, "refuted")])
def test_the_margin_is_in_the_units_of_the_output(tmp_path, head, reach, verdict):
    net = tm.load(write_model(tmp_path / "m.onnx", 2, MIXING, *head))
    result = tm.verify(net, tm.Box([1 - reach, 0], [1, 1]), label=0)
    worst = net.original(np.float32([[1 - reach, 1]]))[0]
    least = worst[0] - worst[1:].max()
    assert result.verdict == verdict
    assert result.margin <= least + 1e-6
    if verdict == "proved":
        assert result.margin > 0.9 * least
        assert [margin.name for margin in result.margins] == ["class 1", "class 2"]


def test_a_tie_is_not_proved(tmp_path):
    net = tm.load(write_model(tmp_path / "m.onnx", 2, "Identity"))
    assert tm.verify(net, tm.Box([1, 0], [2, 1]), label=0).verdict == "refuted"
    assert tm.verify(net, tm.Box([1, 0], [2, 1]), label=0, attack=False).verdict == "unknown"


@pytest.mark.parametrize(("level", "verdict"), [(0.26, "proved"), (0.27, "refuted")])
def test_a_probability_keeps_its_level(tmp_path, level, verdict):
    net = tm.load(write_model(tmp_path / "m.onnx", 2, "Softmax"))
    result = tm.verify(net, tm.Box(0, 1), label=0, at_least=level)
    assert result.verdict == verdict
    assert result.margin <= 1 / (1 + math.e) - level


def test_a_strict_inequality_that_only_just_fails(tmp_path):
    net = tm.load(write_model(tmp_path / "m.onnx", 1, "Relu"))
    spec = write_query(tmp_path / "q.vnnlib", [(-1, 1)], 1, "(assert (< Y_0 0))")
    assert tm.verify(net, spec).verdict == "proved"


def test_attention_with_no_relu_is_decided_by_branching():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (torch.nn.Linear(6, 2) for _ in range(3))

        def forward(self, x):
            weights = (self.query(x[:1]) @ self.key(x).T).softmax(-1)
            return (weights @ self.value(x))[0]

    torch.manual_seed(1)
    x = torch.randn(4, 6)
    net, region = tm.load(Attention(), x), tm.Box(x - 0.3, x + 0.3)
    root = tm.verify(net, region, 0, at_least=tm.bounds(net, region).upper[0], branch=False)
    points = x + 0.3 * torch.randn(20000, 4, 6).sign()
    reached = min(float(net.graph.evaluate(points.double())[:, 0].min()), root.output[0])
    level = 0.7 * float(tm.bounds(net, region, effort=3).lower[0]) + 0.3 * reached
    assert tm.verify(net, region, 0, at_least=level, branch=False).verdict == "unknown"
    assert tm.verify(net, region, 0, at_least=level, timeout=20).verdict == "proved"


def test_unknown_says_how_far_the_bound_was(digits):
    net, image, label = digits
    result = tm.verify(net, around(image, 0.25), label, attack=False, branch=False, timeout=1)
    assert result.verdict == "unknown"
    assert -math.inf < result.margin < 0
    assert "a proof needs it above 0" in result.reason


def test_no_time_is_unknown(digits):
    net, image, label = digits
    result = tm.verify(net, around(image, 0.01), label, timeout=0)
    assert (result.verdict, result.timed_out) == ("unknown", True)


def test_a_counterexample_is_in_the_region_and_breaks_the_original(digits):
    net, image, label = digits
    found = tm.verify(net, around(image, 0.25), label).counterexample
    assert np.abs(found - image).max() <= 0.25
    assert found.min() >= 0
    assert net.original(found).argmax() != label


def test_bounds_narrow_with_effort_and_keep_the_kind_of_array(digits):
    net, image, _ = digits
    found = [tm.bounds(net, around(image, 0.02), effort=effort) for effort in range(3)]
    widths = [(each.upper - each.lower).sum() for each in found]
    assert widths[0] > widths[1] > widths[2]
    assert isinstance(found[2].lower, np.ndarray)
    assert found[2].lower.shape == net.output_shape
    assert isinstance(tm.bounds(net, around(torch.tensor(image), 0.02)).lower, torch.Tensor)


def test_the_slack_of_each_layer_is_not_negative(digits):
    net, image, label = digits
    found = diagnose(net, around(image, 0.05), label)
    assert {"Softmax", "MatMul"} <= {slack.operator for slack in found.slack}
    assert all(slack.amount > -1e-9 for slack in found.slack)
    assert all((ranges.lower <= ranges.upper).all() for ranges in found.attention)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs the class"),
        ({"label": 10}, "0 to 9"),
        ({"label": 1.5}, "number of a class"),
        ({"label": 1, "softmax": "best"}, "best"),
        ({"label": 1, "device": "abacus"}, "abacus"),
        ({"label": 1, "timeout": -1}, "timeout"),
        ({"label": 1, "spec": tm.Box([0, 0], [1, 1])}, "shape"),
        ({"label": 1, "spec": (0, 1)}, "Box or a Ball"),
        ({"label": 1, "net": torch.nn.Linear(2, 2)}, "tightmax.load"),
    ],
)
def test_bad_input_names_its_cause(digits, arguments, message):
    with pytest.raises(tm.InputError, match=message):
        tm.verify(**{"net": digits[0], "spec": tm.Box(0, 1), **arguments})
