"""A false claim is not proved when a step raises, returns NaN, or runs out of time halfway."""

import dataclasses
import functools
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from search.small_problems import by_descent
from soundness.networks import as_network, specimen
from soundness.trials import short_round, short_search

import tightmax as tm
from tightmax import ops
from tightmax.core.options import Deadline, OutOfTime
from tightmax.core.sets import InputSet
from tightmax.engines import bound, tuning
from tightmax.engines.plan import Plan
from tightmax.search import input_splitting, strategy
from tightmax.search.condensed import condensing, unit_splitting

STEPS = [
    (ops.Dense, "interval"),
    (ops.Relu, "lines"),
    (ops.Softmax, "relax"),
    (ops.MatMul, "relax"),
    (InputSet, "minimum"),
    (bound, "interval_bounds"),
    (bound, "enclose"),
    (tuning, "lower_bounds"),
    (tuning, "tuned_positions"),
    (condensing, "lower_plane"),
    (strategy, "condense"),
    (strategy, "choose_certificate"),
    (strategy, "certified_bound"),
    (unit_splitting.Lagrangian, "tuned"),
    (unit_splitting.Lagrangian, "dual"),
    (input_splitting, "lower_plane"),
]


@functools.cache
def claim():
    """A network, a region, and a level that its first output only just fails to keep."""
    rng = np.random.default_rng(5)
    found = specimen(rng, ("attention", "rectifier"), (2, 2), radius=0.5)
    return as_network(found.graph), found.given, float(by_descent(rng, found).least) + 1e-9


def verify():
    net, region, level = claim()
    with short_search(short_round(plan=Plan(tightening=1e4, tuning_steps=2), units=20)):
        result = tm.verify(net, region, 0, at_least=level, attack=False)
    assert result.verdict == "unknown" and result.margin < 0
    return result


def spoilt(value):
    """With NaN for every float in it."""
    if isinstance(value, torch.Tensor):
        return value * math.nan if value.is_floating_point() else value
    if isinstance(value, float):
        return math.nan
    if isinstance(value, tuple):
        return tuple(map(spoilt, value))
    if isinstance(value, dict):
        return {key: spoilt(entry) for key, entry in value.items()}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: spoilt(getattr(value, name)) for name in names})
    return value


def named(step):
    return f"{step[0].__name__.rpartition('.')[2]}.{step[1]}"


@pytest.mark.parametrize("step", STEPS, ids=named)
def test_a_step_that_raises(step):
    with mock.patch.object(*step, side_effect=RuntimeError("out of order")):
        assert "out of order" in verify().reason


@pytest.mark.parametrize("step", STEPS, ids=named)
def test_a_step_that_returns_nan_every_other_time(step):
    function, calls = getattr(*step), itertools.count()

    def unreliable(*arguments, **options):
        found = function(*arguments, **options)
        return found if next(calls) % 2 else spoilt(found)

    with mock.patch.object(*step, unreliable):
        verify()
    assert next(calls)


@pytest.mark.parametrize("checks", [0, 1, 5, 20, 30, 45, 60, 80, 120])
def test_a_deadline_at_any_moment(checks):
    calls = itertools.count()

    def check(deadline):
        if next(calls) >= checks:
            raise OutOfTime

    with mock.patch.object(Deadline, "check", check):
        result = verify()
    assert result.timed_out == (next(calls) > checks)
