"""A certified radius is one at which the bounds held, and lies below the true radius."""

import math

import numpy as np
import torch
from soundness.clock import counted_branching
from soundness.networks import as_network, chain, pick, tensor

import tightmax as tm
from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.search.bracket import Bracket

DUALS = {1: math.inf, 2: 2, math.inf: 1}


def test_the_safe_end_is_the_largest_radius_that_had_a_margin():
    """Bounds need not fall as the radius grows, and may be no number at all."""
    for rng in map(np.random.default_rng, range(100)):
        ones = np.ones(pick(rng, (1, 1, 3)))
        bracket, safe = Bracket(ones, ones, rng.random(), 0.01, 12), 0 * ones
        while bracket.is_open:
            choices = (*rng.random(4), 1e-15, 0.0, -1e-15, -1.0, math.nan, math.inf)
            margins = rng.choice(choices, len(ones))
            safe = np.maximum(safe, bracket.radius * ((margins > 0) & (margins < math.inf)))
            bracket.record(margins)
            assert bracket.safe <= safe.min() and (bracket.reached == safe).all()
            assert bracket.safe == safe.min() or len(ones) > 1


@counted_branching(2)
def test_the_radius_of_a_linear_model_is_approached_from_below():
    """A last layer that keeps the classes' order leaves the radius as it is."""
    for rng in map(np.random.default_rng, range(36)):
        weight, x = tensor(rng.normal(size=(6, 4))), tensor(rng.normal(size=6))
        last = pick(rng, ((), (ops.Softmax(),), (ops.LogSoftmax(),)))
        net = as_network(chain((6,), ops.Dense(Constant(weight)), *last))
        norm, where = pick(rng, list(DUALS)), torch.tensor([True, *(rng.random(5) < 0.7).tolist()])
        label = int((x @ weight).argmax())
        rivals = (weight[:, label, None] - weight)[:, torch.arange(4) != label]
        true = float((x @ rivals / torch.linalg.vector_norm(rivals[where], DUALS[norm], 0)).min())
        choices = {"effort": int(rng.integers(3)), "attack": rng.random() < 0.3}
        found = tm.certified_radius(net, x, norm, where, tolerance=1e-6, timeout=None, **choices)
        assert found.label == label and 0 < found.certified <= true
        assert found.certified > true * (1 - 1e-5) or not choices["effort"]


@counted_branching(2)
def test_a_radius_ends_where_a_layer_leaves_its_domain():
    """`√x` leads `−√x − 1` wherever there is a root."""
    steps = ops.Sqrt(), ops.Dense(Constant(tensor([[1, -1]]))), ops.Shift(Constant(tensor([0, -1])))
    for effort in range(3):
        found = tm.certified_radius(
            as_network(chain((1,), *steps)), [2.0], effort=effort, attack=False, timeout=None
        )
        assert 1.9 < found.certified <= 2
