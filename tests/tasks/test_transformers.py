"""Bounds on stock transformer layers: masks, LayerNorm, GELU, budgets and gradients."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import tightmax as tm
from tightmax import ops
from tightmax.ops.curves import Curve

NORMS = (1, 2, math.inf)
KEEP = torch.ones(4, 4, dtype=torch.bool).tril()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Classifier(nn.Module):
    def __init__(self, width=8, hidden=16, depth=1, activation="gelu", **settings):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 2, hidden, 0.0, activation, batch_first=True, **settings
                )
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.layers(x).mean(1))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def reached(net, ball, steps=25):
    """The least and the largest value of each output that projected gradient steps find."""
    region, size = ball.input_set(net.input_shape), math.prod(net.output_shape)
    signs = torch.cat([torch.eye(size), -torch.eye(size)]).double()
    points = region.centre.expand(len(signs), *net.input_shape).clone()
    for step in range(steps):
        values = (net.graph.evaluate(points.requires_grad_()).flatten(1) * signs).sum(1)
        corner = region.minimiser(torch.autograd.grad(values.sum(), points)[0])
        points = points.detach().lerp(corner, 2 / (step + 2))
    lower, negated = values.detach().reshape(2, *net.output_shape)
    return lower, -negated


def looseness(net, ball, **options):
    """The largest ratio of a bound's width to the attack's. The bounds must hold the attack's."""
    found, (lower, upper) = tm.bounds(net, ball, **options), reached(net, ball)
    assert (found.lower <= lower).all() and (upper <= found.upper).all()
    return float(((found.upper - found.lower) / (upper - lower + 1e-9)).max())


MASKED = {
    "additive": lambda x: (x @ x.mT + torch.where(KEEP, 0, -math.inf)).softmax(-1) @ x,
    "masked_fill": lambda x: (x @ x.mT).masked_fill(~KEEP, -math.inf).softmax(-1) @ x,
    "finite": lambda x: (x @ x.mT + ~KEEP * torch.finfo(torch.float32).min).softmax(-1) @ x,
    "boolean": lambda x: functional.scaled_dot_product_attention(x, x, x, KEEP, scale=1),
    "causal": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1),
}


@pytest.mark.parametrize("kind", MASKED)
def test_a_masked_token_cannot_reach_those_before_it(kind):
    x = torch.randn(1, 4, 3) / 2
    net = tm.load(Function(MASKED[kind]), x)
    found = tm.bounds(net, tm.Ball(x, 0.5, where=torch.arange(4) == 3))
    expected = MASKED["masked_fill"](x.double())[0, :3]
    for end in (found.lower, found.upper):
        torch.testing.assert_close(end[0, :3], expected, rtol=0, atol=1e-7)
    assert looseness(net, tm.Ball(x, 0.01, axis=-1)) < 1.3


@pytest.mark.parametrize("layer", [nn.LayerNorm(2), nn.RMSNorm(2, 1e-6)], ids=["layer", "rms"])
def test_normalising_stays_finite_where_the_variance_reaches_zero(layer):
    found = tm.bounds(tm.load(layer, torch.tensor([[1.0, 0.0]])), tm.Box(-1, 1))
    assert (found.lower > -1.4143).all() and (found.lower < -0.9999).all()
    assert (found.upper > 0.9999).all() and (found.upper < 1.4143).all()


GELUS = {
    "operator": (functional.gelu, "none"),
    "erf": (lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2, "none"),
    "tanh operator": (lambda x: functional.gelu(x, approximate="tanh"), "tanh"),
    "tanh": (
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "tanh",
    ),
}


@pytest.mark.parametrize("kind", GELUS)
def test_each_gelu_is_bounded_as_its_own_function(kind):
    """The two forms differ by 4.7e-4 at 2.7."""
    function, form = GELUS[kind]
    lower, upper = torch.tensor([[-3.0, -1.0, 2.7], [-2.7, 0.0, 2.7]], dtype=torch.float64)
    found = tm.bounds(tm.load(Function(function), torch.zeros(3)), tm.Box(lower, upper))
    grid = lower.lerp(upper, torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None])
    values = functional.gelu(grid, approximate=form)
    torch.testing.assert_close(found.lower, values.amin(0), rtol=0, atol=2e-5)
    torch.testing.assert_close(found.upper, values.amax(0), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "kind", [k for k in ops.REGISTRY if issubclass(k, Curve) and k.jerk], ids=lambda k: k.__name__
)
def test_stated_third_derivatives_hold(kind):
    x = torch.linspace(-20, 20, 40_001, dtype=torch.float64, requires_grad=True)
    derivative = kind().derivative(x)
    assert derivative.abs().max() <= 2 and (kind().evaluate(x).abs() <= 1 + x.abs()).all()
    for _ in range(2):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
    assert 0.9 * kind.jerk < derivative.abs().max() <= kind.jerk


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.Tanh])
def test_a_wide_smooth_layer_loses_far_less_than_its_neurons_do_one_by_one(activation):
    model, x = (
        nn.Sequential(nn.Linear(16, 800), activation(), nn.Linear(800, 3)),
        torch.randn(2, 16),
    )
    assert looseness(tm.load(model, x), tm.Ball(x, 0.5, axis=-1), effort=1) < 2


def test_narrowing_smooth_layers_in_a_row_keep_each_other_s_errors():
    sizes = (4, 60, 20, 6, 2)
    steps = [(nn.Linear(*sizes[i : i + 2]), nn.GELU()) for i in range(4)]
    model, x = nn.Sequential(*(layer for step in steps for layer in step)), torch.zeros(1, 4)
    for linear, _ in steps:
        nn.init.uniform_(linear.weight, 0, 0.3)
    model[0].weight.data[::2] *= -1
    assert looseness(tm.load(model, x), tm.Ball(x, 0.5, axis=-1), effort=1) < 10


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_is_bounded_closely(norm_first):
    x = torch.randn(1, 8, 32)
    net = tm.load(Classifier(32, 128, norm_first=norm_first), x)
    assert looseness(net, tm.Ball(x, 0.01, math.inf), effort=1) < 1.3
    assert looseness(net, tm.Ball(x, 0.1, math.inf), effort=1) < 10


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_less_memory_gives_looser_bounds_that_still_hold(activation):
    x = torch.randn(1, 12, 8)
    net = tm.load(Classifier(hidden=40, depth=2, activation=activation), x)
    for norm in NORMS:
        ball = tm.Ball(x, 0.02, norm, torch.arange(12) % 6 == 1)
        ratios = [looseness(net, ball, effort=1, memory=size) for size in (1, 3e-3, 1e-6)]
        assert ratios[0] < 1.5 and ratios[1] < 3 and ratios[0] < ratios[2] < math.inf


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_gradients_in_the_weights_match_finite_differences(activation, norm):
    model, x = Classifier(depth=2, activation=activation).double(), torch.randn(1, 3, 8).double()
    net = tm.load(model, x, trainable=True)
    ball, weights = tm.Ball(x, 0.03, norm, torch.arange(3) == 1), list(model.parameters())
    for weight in weights:  # a bias of exactly zero is folded away
        weight.data += 0.01 * torch.randn_like(weight)

    def width():
        found = tm.bounds(net.refresh(), ball, effort=1)
        return (found.upper - found.lower).sum()

    gradients = torch.autograd.grad(width(), weights, allow_unused=True, materialize_grads=True)
    steps, ends = [1e-6 * torch.randn_like(weight) for weight in weights], []
    for sign in (1, -2):
        for weight, step in zip(weights, steps, strict=True):
            weight.data += sign * step
        ends.append(width().item())
    expected = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert (ends[0] - ends[1]) / 2 == pytest.approx(float(expected), rel=0.01)


@pytest.mark.parametrize("effort", [0, 1, 2])
@pytest.mark.parametrize("radius", [0, 0.1, 100])
def test_gradients_stay_finite(radius, effort):
    model, x = Classifier(), torch.randn(1, 3, 8)
    ball = tm.Ball(x, radius, 2, torch.arange(3) == 1)
    found = tm.bounds(tm.load(model, x, trainable=True), ball, effort=effort)
    (found.upper[0, 0] - found.lower[0, 1]).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
