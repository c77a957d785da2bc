"""`certify` scores the probabilities that a model gives, however it makes them."""

import itertools

import pytest
import torch

import tightmax as tm

X, Y, EPS = torch.tensor([[1.0, -0.5, 0.2]]), [1], 0.05
# Each score below is worst at a corner.
CORNERS = X + EPS * torch.tensor(list(itertools.product((-1, 1), repeat=3)))


def mixture(x):
    return torch.stack([(3 * x).softmax(1), x.softmax(1)]).mean(0)


def normalised(weights):
    return weights / weights.sum(1, keepdim=True)


DISTRIBUTIONS = {
    "mean": mixture,
    "gated": lambda x: x[:, :1].sigmoid() * x.softmax(1) + (1 - x[:, :1].sigmoid()) / 3,
    "exp": lambda x: x.log_softmax(1).exp(),
    "stablemax": lambda x: normalised(x.relu() + 1 / (1 + (-x).relu())),
    "sigmoid": lambda x: torch.cat([x[:, :1].sigmoid(), 1 - x[:, :1].sigmoid()], 1),
    "flipped": lambda x: x.softmax(1).flip(1),
    "clipped": lambda x: x.softmax(1).clamp(1e-4, 1 - 1e-4),
    "smoothed": lambda x: 0.7 * x.softmax(1) + 0.1,
}
DOUBTFUL = {
    "sigmoids": torch.sigmoid,
    "part": lambda x: x.softmax(1)[:, :2],
    "log part": lambda x: x.log_softmax(1)[:, :2],
    "ordinal": lambda x: (x[:, :1] + torch.arange(3)).sigmoid() @ torch.eye(3).diff(dim=1),
    "percentages": lambda x: 100 * x.softmax(1),
    "only near the data": lambda x: torch.cat([x[:, 2:], 1 - x[:, 2:]], 1),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def loaded(function):
    return tm.load(Model(function), X)


def assert_brackets(nets, probabilities, **choices):
    p = probabilities(torch.cat([X, CORNERS]).double())
    true = {"nll": -p[:, 1].log(), "brier": (p - torch.eye(p.shape[1])[1]).square().sum(1)}
    for score, values in true.items():
        found = tm.certify(nets, (X, Y), EPS, score=score, timeout=2, branch=False, **choices)
        assert found.clean == pytest.approx(float(values[0]), rel=1e-5)
        assert found.attacked == pytest.approx(float(values.max()), rel=1e-2)
        assert values.max() - 1e-6 <= found.certified < 1.1 * values.max()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_probabilities_are_scored_as_they_are(name):
    assert_brackets(loaded(DISTRIBUTIONS[name]), DISTRIBUTIONS[name])


@pytest.mark.parametrize("name", ["mean", "clipped"])
def test_so_are_their_logarithms(name):
    assert_brackets(loaded(lambda x: DISTRIBUTIONS[name](x).log()), DISTRIBUTIONS[name])


@pytest.mark.parametrize("name", DOUBTFUL)
def test_doubtful_outputs_are_asked_about_where_it_matters(name):
    net = loaded(DOUBTFUL[name])
    for nets, score in ((net, "nll"), (net, "brier"), ([net, net], "accuracy")):
        with pytest.raises(tm.InputError, match=r"cannot tell.*--outputs"):
            tm.certify(nets, (X, Y), EPS, score=score)
    assert tm.certify(net, (X, [int(DOUBTFUL[name](X).argmax())]), EPS).certified == 1


def test_the_caller_can_say_what_the_outputs_are():
    net, log_part = loaded(torch.sigmoid), loaded(DOUBTFUL["log part"])
    assert_brackets(net, torch.sigmoid, outputs="probabilities")
    assert_brackets(net, lambda x: x.sigmoid().softmax(1), outputs="logits")
    assert_brackets(log_part, DOUBTFUL["part"], outputs="log-probabilities")
    assert_brackets(
        [net, loaded(lambda x: 2 * x)],
        lambda x: (x.sigmoid() + (2 * x).softmax(1)) / 2,
        outputs=["probabilities", "logits"],
    )
    with pytest.raises(tm.InputError, match="from -1 to 2, so they are not probabilities"):
        tm.certify(loaded(lambda x: 2 * x), (X, Y), EPS, score="nll", outputs="probabilities")


def test_logits_that_happen_to_stay_between_0_and_1_are_logits():
    weight = torch.tensor([[0.1, -0.1], [0.0, 0.1], [-0.1, 0.0]])

    def logits(x):
        return x.tanh() @ weight.to(x.dtype) + 0.3

    assert_brackets(loaded(logits), lambda x: logits(x).softmax(1))


def test_an_ensembles_accuracy_averages_the_probabilities():
    """Class 0 leads by 0.07. With another softmax on the mixture, class 1 would lead by 0.15."""
    gain = torch.tensor([0.0, -3.0, 0.0])
    nets = [loaded(mixture), loaded(lambda x: x * gain)]
    result = tm.certify(nets, (X.repeat(2, 1), [0, 1]), 0.01)
    assert [(item.certified, item.clean) for item in result.items] == [(1, 1), (0, 0)]
