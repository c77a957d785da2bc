"""torch's default float type changes no bound, no attack and no softmax."""

import contextlib

import numpy as np
import pytest
import torch
from soundness.networks import aim, enclosed, specimen, tensor

import tightmax as tm
from tightmax import nn
from tightmax.core.budget import Budget
from tightmax.core.options import Deadline, Options
from tightmax.engines.plan import Plan
from tightmax.engines.tuning import tuned_positions
from tightmax.ops.softmax.methods import SoftmaxMethod
from tightmax.search.attack import attack
from tightmax.search.condensed.certificate_choice import choose_certificate
from tightmax.search.condensed.condensing import condense
from tightmax.search.condensed.semidefinite import Lifted, certified_bound
from tightmax.search.condensed.unit_splitting import UnitSplitting
from tightmax.search.problem import Problem, Progress

other_types = pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str
)
MAPS = (
    *(tm.softmax, tm.log_softmax, tm.logsumexp, tm.sparsemax, tm.entmax, tm.stablemax),
    *(tm.taylor_softmax, tm.spherical_softmax, tm.sigsoftmax),
)


@contextlib.contextmanager
def default_type(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@torch.no_grad()
def _search(found):
    """What each step gives, with no clock to cut it short."""
    never, budget, objective = Deadline(), Budget(), {len(found.graph.nodes): tensor([[1, 0, 0]])}
    progress = Progress(Problem(found.graph, found.region, ((0,),), goal=aim(np.inf)))
    attack(progress, 6, 3, budget)
    plan = Plan(symbols=1e6, tightening=1e5, tightening_steps=1)
    enclosure = enclosed(found.graph, found.region, plan)
    positions = tuned_positions(enclosure, objective, 2, never)
    problem = condense(enclosure, objective, positions, 40, budget)
    lifted = Lifted.of(problem)
    bound = certified_bound(lifted, choose_certificate(lifted, 4, never))
    UnitSplitting(problem, lambda points: points, progress, 0, Options(attack=False), budget)
    ends = progress.points, enclosure.boxes[-1].lower, progress.certified
    return bound, [end.tolist() for end in ends]


@other_types
@pytest.mark.parametrize("norm", ["box", 2])
def test_the_search(norm, dtype):
    layers = "norm", "attention", "rectifier", "feed_forward"
    found = specimen(np.random.default_rng(0), layers, norm=norm, radius=0.3)
    expected = _search(found)
    with default_type(dtype):
        assert _search(found) == expected


def _softmaxes():
    x = torch.tensor([[0.1, 1.7, -2.3], [1000.1, 1001.3, 999.2]], dtype=torch.float32)
    keep, target = torch.tensor([True, True, False]), torch.tensor([0, 1])
    found = [function(x, temperature=0.7, where=keep) for function in MAPS]
    found += [nn.EntmaxLoss(alpha=1.25)(x, target), nn.CrossEntropyLoss()(x, target)]
    found += [tm.softmax_planes(x, x + 0.3, method).lower(x) for method in SoftmaxMethod]
    return [*found, *tm.softmax_interval(x, x + 0.3), *tm.softmax_curves(x, x - 1, x + 1)]


@other_types
def test_softmax_and_its_bounds(dtype):
    expected = _softmaxes()
    with default_type(dtype):
        torch.testing.assert_close(_softmaxes(), expected, rtol=0, atol=0)


@other_types
def test_integer_scores_give_the_default_type_but_are_not_rounded_to_it(dtype):
    with default_type(dtype):
        found = tm.softmax(torch.tensor([70000, 70001]))
    torch.testing.assert_close(found, tensor([0, 1]).softmax(0).to(dtype))
