"""What a call says when its memory is short, and what the whole search adds to a radius."""

import gc
import math
import re

import numpy as np
import pytest
import torch
from soundness.clock import counted_branching
from soundness.networks import as_network, chain, specimen
from soundness.trials import noting, short_round, short_search
from torch import nn

import tightmax as tm
from tightmax import ops

LITTLE = 1e-6
SHORTAGE = r"memory budget of 1e-06 GB loosened the bounds, first at \w+.*at least (\S+) GB"


@pytest.fixture(scope="module")
def encoder():
    found = specimen(np.random.default_rng(0), ("norm", "attention", "rectifier"))
    return as_network(found.graph), found.region.centre.numpy()


def test_bounds_name_a_shortage_and_what_would_end_it(encoder):
    net, x = encoder
    ample, short = (tm.bounds(net, tm.Ball(x, 0.05), effort=1, memory=m) for m in (None, LITTLE))
    assert ample.notes == () and (short.upper - short.lower > ample.upper - ample.lower).all()
    (note,) = short.notes
    assert LITTLE < float(re.search(SHORTAGE, note)[1]) < 1e-3


def test_a_radius_names_a_shortage(encoder):
    settings = {"effort": 1, "tolerance": 0.2, "attack": False, "branch": False, "timeout": None}
    ample, short = (tm.certified_radius(*encoder, memory=m, **settings) for m in (None, LITTLE))
    assert ample.notes == () and 0 < short.certified < ample.certified
    assert re.search(SHORTAGE, *short.notes)


def test_only_an_unknown_verdict_names_a_shortage(encoder):
    net, x = encoder
    settings = {"attack": False, "branch": False, "timeout": None, "memory": LITTLE}
    label = net.original(x).argmax()
    with short_search(short_round()):
        proved, unknown = (tm.verify(net, tm.Ball(x, r), label, **settings) for r in (1e-6, 3))
    assert proved.verdict == "proved" and "memory" not in proved.reason
    assert unknown.verdict == "unknown" and "memory budget loosened" in unknown.reason
    assert re.search(SHORTAGE, *unknown.notes)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x, **options: tm.bounds(net, tm.Ball(x, 0.1), effort=0, **options),
        lambda net, x, **options: tm.verify(net, tm.Ball(x, 0.1), 0, at_least=-2, **options),
        lambda net, x, **options: tm.certified_radius(net, x, timeout=0, **options),
    ],
    ids=["bounds", "verify", "radius"],
)
def test_a_model_that_cannot_fit_is_refused_with_an_estimate(call):
    x = np.random.default_rng(0).normal(size=(50_000, 2))
    net = as_network(chain(x.shape, ops.Tanh(), ops.Sum(0, len(x))))
    with pytest.raises(tm.InputError, match=r"at least (\S+) GB, and memory is 0.01 GB") as refusal:
        call(net, x, memory=0.01)
    estimate = float(re.search(r"at least (\S+) GB", str(refusal.value))[1])
    assert 0.01 < estimate < 0.1
    tm.bounds(net, tm.Ball(x, 0.1), effort=0, memory=estimate)


def test_a_radius_is_as_large_as_verify_proves():
    """Branching decides so small a network, so the radius is next to a counterexample."""
    found = specimen(np.random.default_rng(0), ("rectifier",) * 3, (1, 3))
    net, x = as_network(found.graph), found.region.centre.numpy()
    with counted_branching(20):
        whole, plain = (
            tm.certified_radius(net, x, math.inf, timeout=None, **options)
            for options in ({}, {"branch": False})
        )
        within, beyond = (
            tm.verify(net, tm.Ball(x, share * whole.certified, math.inf), whole.label, timeout=None)
            for share in (1, 1.1)
        )
    assert 1.05 * plain.certified < whole.certified < whole.attacked
    assert within.verdict == "proved" and beyond.verdict == "refuted"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 256), nn.Linear(8, 256), nn.Linear(256, 8)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def test_a_gated_block_defers_its_error_when_symbols_do_not_fit():
    torch.manual_seed(0)
    model, x = Gated(), torch.randn(1, 2, 8)
    net, ball = tm.load(model, x), tm.Ball(x, 0.3, axis=-1)
    ample = tm.bounds(net, ball, effort=1)
    with noting(stages := set()):
        found = tm.bounds(net, ball, effort=1, memory=3e-3)
    assert "errors deferred by bands" in stages
    with torch.no_grad():
        values = model(x + 0.2999 * nn.functional.normalize(torch.randn(2000, 2, 8), dim=-1))
    assert (found.lower <= values).all() and (values <= found.upper).all()
    assert (found.upper - found.lower).sum() < 1.2 * (ample.upper - ample.lower).sum()


@pytest.mark.parametrize("memory", [1e-1, 1e-2, 1e-3, 1e-4])
def test_a_bound_stays_near_the_tangent_as_memory_runs_out(memory):
    """The last budgets hold neither the moving token's symbols nor a matrix for each token."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True)
    model, x = torch.nn.Sequential(layer, torch.nn.Linear(64, 1)).eval(), torch.randn(1, 12, 64)
    ball = tm.Ball(x, 1e-3, 2, torch.arange(12) == 1)
    found = tm.bounds(tm.load(model, x), ball, effort=1, memory=memory)
    (slope,) = torch.autograd.grad(model(x.requires_grad_())[0, 1, 0], x)
    ratio = (found.upper - found.lower)[0, 1, 0] / (2e-3 * slope[0, 1].norm())
    assert 1 <= ratio < 1.1 and bool(found.notes) == (memory < 0.1)


def test_no_tensor_waits_for_the_garbage_collector(encoder):
    net, x = encoder
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        tm.bounds(net, tm.Ball(x, 0.05))
        gc.collect()
        assert not [held for held in gc.garbage if type(held) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
