"""A zonotope that gives up symbols for lack of room still holds every point that it held."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from soundness.mutants import Mutant
from soundness.networks import pick, tensor

from tightmax.core.budget import Budget, Use
from tightmax.core.interval import Interval
from tightmax.core.row_balls import RowBalls
from tightmax.engines.forward import zonotope
from tightmax.engines.forward.generators import Block
from tightmax.engines.forward.room import Room
from tightmax.engines.forward.zonotope import Zonotope
from tightmax.ops.spreads import Spread

SHAPE = (3, 4)
LABELS = {
    "rows": torch.arange(3)[:, None].expand(SHAPE),
    "columns": torch.arange(4).expand(SHAPE),
    "one part": torch.zeros(SHAPE, dtype=torch.long),
}


def room_for(count):
    return Room(Budget(Use.GENERATORS * (count + 0.5)), 1, math.inf)


def with_loose_error(rng, value):
    loose = tensor(rng.random(SHAPE) ** 3 * (rng.random(SHAPE) < 0.8))
    return replace(value, loose=value.loose + loose, extent=value.extent + loose)


def random_spread(rng):
    generators = tensor(rng.normal(size=(rng.integers(1, 4), *SHAPE)))
    return Spread(generators, pick(rng, (1, 2, math.inf)))


def random_zonotope(rng, labels):
    zero, endless = tensor(np.zeros(SHAPE)), tensor(np.full(SHAPE, math.inf))
    value = Zonotope(zero, (), zero, zero, Interval(-endless, endless), labels)
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.4:
            value = with_loose_error(rng, value).promoted(room_for(999))
        else:
            value = value.with_spread(random_spread(rng), room_for(999))
    return value


def reach(value, weights):
    """The most that each of a batch of forms can be, by the definition. Exact without balls."""
    found = (weights.abs() * value.loose).sum((1, 2))
    for block in value.blocks:
        generators = torch.mul(*block.factors(value.labels)) if block.packed else block.generators
        slopes = torch.einsum("brn,gsrn->bgs", weights, generators)
        found = found + slopes.norm(block.family.dual, 2).sum(1)
    if balls := value.balls:
        by_box = (weights.abs() * balls.box).sum(balls.axes, keepdim=True)
        by_length = weights.norm(2, balls.axes, keepdim=True) * balls.radius
        found = found + torch.minimum(by_box, by_length).sum((1, 2))
    return found


def assert_covers(rng, after, before):
    """On single entries, on single rows and on all, and at the forms that ascent leads to."""
    masks = torch.cat([torch.eye(12).reshape(12, *SHAPE), torch.eye(3)[..., None].expand(3, 3, 4)])
    masks = torch.cat([masks, masks[12:].repeat(4, 1, 1), torch.ones(8, *SHAPE)])
    weights = masks * tensor(rng.normal(size=masks.shape))
    for _ in range(4):
        reached = reach(before, weights.requires_grad_())
        assert (reached <= reach(after, weights) * (1 + 1e-13)).all()
        weights = masks * torch.autograd.grad(reached.sum(), weights)[0]
    assert (after.radius <= 1.001 * before.radius + 1e-9).all()


def check_fitted(labels):
    for rng in map(np.random.default_rng, range(30)):
        before = random_zonotope(rng, labels)
        room = room_for(count := int(rng.integers(before.count + 1)))
        after = before.fitted(room)
        assert_covers(rng, after, before)
        assert after.count <= count and bool(room.budget.notes) == (count < before.count)


def check_promoted(labels):
    partly = 0
    for rng in map(np.random.default_rng, range(30)):
        before = with_loose_error(rng, random_zonotope(rng, labels))
        count = max(0, before.count + int(rng.integers(-1, 5)))
        after = before.promoted(room_for(count))
        assert_covers(rng, after, before)
        assert after.count <= max(count, before.count)
        if after.count > before.count and after.balls:
            given = after.blocks[-1].radius()
            partly += 1
            assert given[given > 0].min() >= after.balls.box.max()
    assert partly > 5


def check_spread(labels):
    for rng in map(np.random.default_rng, range(20)):
        before, spread = random_zonotope(rng, labels), random_spread(rng)
        after = before.with_spread(spread, room_for(before.count))
        assert_covers(rng, after, before.with_spread(spread, room_for(999)))
        assert after.count == before.count


CHECKS = check_fitted, check_promoted, check_spread


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("check", CHECKS)
def test_nothing_is_lost(check, labels):
    check(LABELS[labels])


def _shorter(balls):
    return replace(balls, radius=0.99 * balls.radius)


def _fainter(block):
    return replace(block, generators=0.99 * block.generators)


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (check_fitted, (zonotope, "row_lengths", lambda lengths: 0.99 * lengths)),
        (check_fitted, (Block, "selected", _fainter)),
        (check_promoted, (RowBalls, "plus", _shorter)),
        (check_spread, (RowBalls, "plus", _shorter)),
    ],
)
def test_a_loss_of_one_percent_is_caught(check, fault):
    with Mutant(Zonotope, *fault).applied(), pytest.raises(AssertionError):
        check(LABELS["rows"])
