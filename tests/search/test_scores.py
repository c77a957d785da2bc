"""`worst_score` brackets the worst score of an ensemble."""

import numpy as np
import pytest
import torch
from soundness.networks import as_network, descend, samples, specimen

import tightmax as tm
from tightmax import ops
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
        list(map(as_network, graphs)), ball, LABEL, score, timeout=20 if small else 0.3
    )
    assert found.clean == pytest.approx(float(scores(graphs, region.centre[None], score)))
    assert found.clean <= found.attacked <= found.certified and worst <= found.certified
    assert found.attacked <= worst * (1 + 1e-3)
    assert not small or found.certified <= worst * (1.03 if score == "nll" else 1.3) + 2e-4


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
    assert worst_score(nets, near, label, "accuracy", timeout=20).certified == 1
    assert worst_score(nets, far, label, "accuracy", timeout=0.3, attack=False).certified == 0
