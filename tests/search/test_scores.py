"""`worst_score` brackets the worst score of an ensemble."""

import numpy as np
import pytest
import torch
from soundness.clock import counted_branching
from soundness.networks import as_network, chain, descend, pick, samples, specimen, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.tasks.scores import worst_score

LABEL = 1


def ensemble(rng, members):
    """The second member ends in its own softmax."""
    layers, lasts = ("rectifier", "perceptron"), (None, ops.Softmax())
    return [specimen(rng, layers, (1, 3), last=last).graph for last in lasts[:members]]


def scores(graphs, points, score):
    outputs = [graph.evaluate(points) for graph in graphs]
    p = torch.stack([outputs[0].softmax(1), *outputs[1:]]).mean(0)
    return -p[:, LABEL].log() if score == "nll" else (p - torch.eye(3)[LABEL]).square().sum(1)


@pytest.mark.parametrize("score", ["nll", "brier"])
@pytest.mark.parametrize(
    ("members", "norm", "radius"), [(1, np.inf, 0), (2, np.inf, 0.05), (1, 2, 0.3), (2, np.inf, 8)]
)
def test_the_worst_score_is_bracketed(score, members, norm, radius):
    rng = np.random.default_rng(members)
    graphs, ball = ensemble(rng, members), tm.Ball(rng.normal(size=(1, 3)), radius, norm)
    region = ball.input_set((1, 3))
    starts = samples(rng, region, 256)
    worst = -float(descend(region, lambda x: -scores(graphs, x, score), starts, 40)[1].min())
    small = radius < 0.1
    found = worst_score(
        list(map(as_network, graphs)), ball, LABEL, score, timeout=600 if small else 0.3
    )
    assert found.clean == pytest.approx(float(scores(graphs, region.centre[None], score)))
    assert found.clean <= found.attacked <= found.certified and worst <= found.certified
    assert found.attacked <= worst * (1 + 1e-3)
    assert not small or found.certified <= worst * (1.03 if score == "nll" else 1.3) + 2e-4


def random_member(rng, classes, size):
    def dense(*shape):
        return ops.Dense(Constant(tensor(rng.normal(size=shape))))

    bias = ops.Shift(Constant(tensor(size * rng.normal(size=classes))))
    return chain((2,), dense(2, 3), pick(rng, (ops.Relu, ops.Tanh))(), dense(3, classes), bias)


def in_some_form(rng, logits):
    """A network with these logits, and what it outputs. The last form hides its softmax."""
    plain, hidden = (ops.Softmax(),), (ops.Softmax(), ops.Scale(Constant(tensor(1))))
    heads = pick(rng, [()] * 6 + [plain, plain, hidden])
    graph = chain(logits.input_shape, *(node.op for node in logits.nodes), *heads)
    return as_network(graph), "probabilities" if heads else "logits"


def gaps_to_the_worst(score, count):
    """Over ensembles of all sizes. Small radii leave a bound almost no room to be wrong in."""
    gaps = []
    for rng in map(np.random.default_rng, range(count)):
        classes, size = pick(rng, (2, 3, 3, 5)), pick(rng, (0.3, 1, 1, 3, 300))
        graphs = [random_member(rng, classes, size) for _ in range(pick(rng, (1, 2, 3)))]
        ball = tm.Ball(
            rng.normal(size=2), pick(rng, (1e-6, 1e-3, 0.03, 0.3)), pick(rng, (2, np.inf))
        )
        label, points = int(rng.integers(classes)), samples(rng, ball.input_set((2,)), 1024)
        logs = torch.stack([graph.evaluate(points).log_softmax(1) for graph in graphs])
        logs = logs.logsumexp(0) - np.log(len(graphs))
        errors = logs.exp() - torch.eye(classes)[label]
        worst = float((-logs[:, label] if score == "nll" else errors.square().sum(1)).max())
        nets, kinds = zip(*(in_some_form(rng, graph) for graph in graphs), strict=True)
        with counted_branching(2):
            found = worst_score(nets, ball, label, score, timeout=600, kinds=kinds)
        assert worst <= found.certified + 1e-14
        gaps.append((found.certified - worst) / (worst + 1e-9))
    return gaps


def test_the_certified_log_likelihood_is_just_above_the_worst():
    assert np.quantile(gaps_to_the_worst("nll", 50), 0.1) < 1e-5


def test_the_certified_brier_score_is_just_above_the_worst():
    assert np.quantile(gaps_to_the_worst("brier", 50), 0.3) < 1e-5


@pytest.mark.parametrize("members", [1, 2])
def test_accuracy_is_certified_only_while_the_label_leads(members):
    rng = np.random.default_rng(7)
    graphs, x = ensemble(rng, members), rng.normal(size=(1, 3))

    def predictions(points):
        outputs = [graph.evaluate(points) for graph in graphs]
        return sum(outputs[1:], outputs[0].softmax(1)).argmax(1)

    label, nets = int(predictions(torch.tensor(x)[None])), list(map(as_network, graphs))
    near, far = tm.Ball(x, 1e-4, np.inf), tm.Ball(x, 10, np.inf)
    assert (predictions(samples(rng, far.input_set((1, 3)), 256)) != label).any()
    assert worst_score(nets, near, label, "accuracy", timeout=600).certified == 1
    assert worst_score(nets, far, label, "accuracy", timeout=0.3, attack=False).certified == 0
