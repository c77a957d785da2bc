"""One trial at the size of real use: hundreds of inputs and units, and the search's own rounds.

The last bias is set so that the label loses by a hair at the worst input that an attack finds. The
same network then has a known ceiling on its radius, and an attack gives a floor under its scores.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from soundness.clock import counted_branching
from soundness.networks import Layers, as_network, descend, pick, samples, tensor
from soundness.trials import Outcome, noting

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.graph import Graph
from tightmax.tasks.scores import worst_score

LABEL = 0
# Far above the rounding of the floats that stand for true values here.
HAIR = 1e-10
# Batches in each spell of branching, and seconds that no machine should need.
BATCHES, PATIENCE = 2, 3600


def _perceptron(built, kind):
    x = built.reshape(0, 1, -1)
    for _ in range(2):
        x = built.activation(built.dense(x, 128), kind)
    return x


def _encoder(built):
    x = built.norm(built.add(ops.Add(), 0, built.dense(built.attention(0), built.shape(0)[1])))
    hidden = built.activation(built.dense(x, 24), pick(built.rng, (ops.Relu, ops.Gelu)))
    return built.add(ops.Add(), x, built.dense(hidden, built.shape(x)[1]))


ARCHITECTURES = (
    lambda built: _perceptron(built, ops.Relu),
    _encoder,
    lambda built: _perceptron(built, pick(built.rng, (ops.Gelu, ops.Tanh, ops.Silu))),
    lambda built: built.gate(built.activation(built.convolution(0), ops.Relu)),
    _encoder,
)


def _random_ball(rng):
    """From one on which the network is nearly linear, to one with many units on both sides of 0."""
    x, norm = rng.normal(size=(pick(rng, (8, 12)), 24)), pick(rng, (math.inf,) * 4 + (2, 2, 1))
    radius = pick(rng, (0.003, 0.01, 0.03, 0.1)) * x.size ** (1 / norm)
    return tm.Ball(x, radius, norm, axis=None)


def _random_graph(rng, architecture, region):
    built = Layers(rng, region)
    built.head(architecture(built))
    return built.graph


def _lowest(rng, region, losses):
    points = descend(region, losses, samples(rng, region, 8), 60)[0]
    return float(losses(points).min())


@dataclass(frozen=True)
class Planted:
    """The label leads by `lead` at the ball's centre, and loses by about `HAIR` inside it."""

    graph: Graph
    ball: tm.Ball
    lead: float
    architecture: object


def _planted(rng, architecture):
    """The other rival stays behind, by a little or by far."""
    ball = _random_ball(rng)
    region = ball.input_set(ball.x.shape)
    graph, bias, leads = _random_graph(rng, architecture, region), [0.0] * 3, []
    for rival, room in zip(rng.permutation([1, 2]), (0, pick(rng, (0.3, 10))), strict=True):

        def margins(points, rival=rival):
            outputs = graph.evaluate(points)
            return outputs[:, LABEL] - outputs[:, rival]

        least = _lowest(rng, region, margins)
        leads.append(float(margins(region.centre[None])) - least)
        bias[rival] = least + HAIR - room * leads[-1]
    graph = graph.then(ops.Shift(Constant(tensor(bias))), (3,), "planted")
    return Planted(graph, ball, leads[0], architecture)


def _verdict(rng, planted, outcome):
    graph = pick(rng, (planted.graph, planted.graph.then(ops.Softmax(), (3,), "head")))
    result = tm.verify(as_network(graph), planted.ball, LABEL, attack=False, timeout=PATIENCE)
    if result.verdict == "proved" or result.margin > 0:
        outcome.faults.append("a false claim was proved")
    if "failed" in result.reason:
        outcome.crash = result.reason
    outcome.gap = -result.margin / planted.lead


def _radius(rng, planted, outcome):
    ball, choices = planted.ball, {"effort": 1, "attack": False, "tolerance": 0.01}
    net = as_network(planted.graph)
    found = tm.certified_radius(net, ball.x, ball.norm, label=LABEL, timeout=None, **choices)
    if not found.certified < ball.radius:
        outcome.faults.append(f"the radius {found.certified} holds an input of another class")
    outcome.gap = 1 - found.certified / ball.radius


def _score(name):
    def trial(rng, planted, outcome):
        region, graphs = planted.ball.input_set(planted.ball.x.shape), [planted.graph]
        graphs += [_random_graph(rng, planted.architecture, region) for _ in range(rng.integers(2))]

        def scores(points):
            p = torch.stack([graph.evaluate(points).softmax(1) for graph in graphs]).mean(0)
            errors = p - torch.eye(3)[LABEL]
            return -p[:, LABEL].log() if name == "nll" else errors.square().sum(1)

        worst, nets = -_lowest(rng, region, lambda x: -scores(x)), list(map(as_network, graphs))
        found = worst_score(nets, planted.ball, LABEL, name, timeout=PATIENCE, attack=False)
        if not found.certified > worst - HAIR:
            outcome.faults.append(f"the {name} score {found.certified} is below the true {worst}")
        outcome.gap = (found.certified - worst) / (worst - found.clean)

    return trial


# A seed's remainders choose its task and its architecture. The two counts have no common factor.
TASKS = (
    *[("verdict", _verdict)] * 3,
    ("radius", _radius),
    ("nll", _score("nll")),
    ("brier", _score("brier")),
)


def run_large_trial(seed):
    """The gap is a share of the true change from the centre, or of the true radius."""
    rng, (name, task) = np.random.default_rng(seed), TASKS[seed % len(TASKS)]
    planted, outcome = _planted(rng, ARCHITECTURES[seed % len(ARCHITECTURES)]), Outcome(task=name)
    with noting(outcome.stages), counted_branching(BATCHES):
        task(rng, planted, outcome)
    return outcome
