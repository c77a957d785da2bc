"""Errors that keep only the lengths of their rows, at the directions that stretch them most."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.operator_cases import LINEAR
from soundness import exact
from soundness.mutants import Mutant
from soundness.networks import tensor

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.core.rounding import inflate
from tightmax.core.row_balls import RowBalls, length_of_runs
from tightmax.ops.spreads import DiagonalSpread, Spread
from tightmax.ops.tangents import Chain, LeftProduct, RankOne, RowMatrices

SIZES = (0.0, 2.0**-600, 1.0, 2.0**300, 2.0**1000)
INWARD = 1 - 2.0**-50
ROWS, CUBE = (3, 4), (2, 3, 4)


def normal(*shape):
    return tensor(np.random.default_rng(shape).normal(size=shape))


def _maps():
    p, unit = normal(3, 4).softmax(-1), torch.nn.functional.normalize(normal(3, 4), dim=-1)
    two = tensor([[2]] * 3)
    # Each map, the shape of its input, and the axes on which a round ball gets a tight radius.
    return {
        "Dense": (ops.Dense(Constant(normal(4, 5))), ROWS, [-1]),
        "Dense batched": (ops.Dense(Constant(normal(2, 4, 2))), CUBE, [-1]),
        "Dense of rank one": (ops.Dense(Constant(normal(4, 1) * normal(3))), ROWS, [-1]),
        "Scale": (ops.Scale(Constant(normal(3, 4))), CUBE, [-1, -2, -3]),
        "Scale by one number": (ops.Scale(Constant(tensor(-3))), ROWS, [-1, -2]),
        "Shift": (ops.Shift(Constant(normal(4))), ROWS, [-1, -2]),
        "Add": (ops.Add(), ROWS, [-1, -2]),
        "Centre": (ops.Centre(), ROWS, [-1]),
        "Permute": (ops.Permute((2, 0, 1)), CUBE, [-1, -2, -3]),
        **{f"Sum {k}": (ops.Sum(k, CUBE[k]), CUBE, [-1, -2, -3]) for k in range(3)},
        "Reshape into heads": (ops.Reshape(ROWS, (3, 2, 2)), ROWS, [-1]),
        "Reshape flat": (ops.Reshape(ROWS, (12,)), ROWS, [-1]),
        "Reshape across rows": (ops.Reshape(CUBE, (4, 6)), CUBE, [-1]),
        "Reshape to a number": (ops.Reshape((1,), ()), (1,), []),
        "Gather": (ops.Gather(1, torch.tensor([3, 0, 1]), 4), ROWS, [-1, -2]),
        "Gather twice": (ops.Gather(1, torch.tensor([3, 3, 1]), 4), ROWS, []),
        "Scatter": (ops.Scatter(0, torch.tensor([4, 0, 2]), 5), ROWS, [-1]),
        "RowMatrices": (RowMatrices(normal(3, 1, 4)), ROWS, [-1]),
        "RowMatrices tall": (RowMatrices(normal(3, 5, 4)), ROWS, []),
        "LeftProduct": (LeftProduct(normal(2, 5, 3)), CUBE, [-1, -2]),
        "LeftProduct of one row": (LeftProduct(normal(1, 3)), ROWS, [-1, -2]),
        "RankOne": (RankOne(normal(3, 4), p, -unit), ROWS, []),
        "RankOne aligned": (RankOne(two, unit, unit), ROWS, [-1]),
        "RankOne with a gain": (RankOne(two, unit, -1.5 * unit, two), ROWS, [-1]),
        "RankOne centring": (RankOne.centring(p), ROWS, []),
        "Chain": (Chain(RankOne.centring(p), RankOne(p, -p, p), two), ROWS, []),
        "Chain aligned": (Chain(*[RankOne(two, unit, unit)] * 2, 4.5 * two), ROWS, [-1]),
    }


MAPS = _maps() | {
    f"case: {case}": (case.op, case.shapes[0], []) for case in LINEAR if "inexact" not in case.note
}


def image(op, e):
    """Exactly, and without the bias."""
    match op:
        case Chain():
            return image(op.second, image(op.first, e))
        case RankOne():
            scale, left, right = map(exact.exact, (op.scale, op.left, op.right))
            return scale * e + left * (right * e).sum(-1, keepdims=True)
        case RowMatrices():
            return (exact.exact(op.matrix) @ e[..., None])[..., 0]
        case LeftProduct():
            return exact.exact(op.matrix) @ e
        case ops.Shift() | ops.Add():
            return e
    return exact.evaluate(op, e)


def holds(balls, e):
    lengths = (e * e).sum(balls.axes, keepdims=True)
    too_long = lengths > exact.exact(balls.radius) ** 2
    return not too_long.any() and not (abs(e) > exact.exact(balls.box)).any()


def furthest(balls, slopes):
    """For each of a batch, a member that goes far along it: the furthest, if the box is idle."""
    unit = slopes / (slopes.norm(2, balls.axes, keepdim=True) + 1e-300)
    return INWARD * (unit * balls.radius).clamp(-balls.box, balls.box)


def worst_members(op, balls, found):
    """For each entry of the image and, from its top singular vector on, for each row."""
    size, shape = balls.box.numel(), balls.box.shape
    matrix = op.apply(torch.eye(size).double().reshape(size, *shape))
    numbers = torch.arange(found.radius.numel()).reshape(found.radius.shape).expand_as(found.box)
    places = numbers.flatten().argsort().reshape(found.radius.numel(), -1)
    rows = matrix.flatten(1)[:, places].movedim(1, 0)
    top = torch.linalg.svd(rows).U[..., 0] + 1e-3 * normal(len(rows), size)
    for _ in range(30):
        members = furthest(balls, top.reshape(-1, *shape))
        top = (members.reshape(len(rows), 1, size) @ rows @ rows.mT)[:, 0]
    return torch.cat([furthest(balls, matrix.flatten(1).T.reshape(-1, *shape)), members])


def random_balls(rng, shape, axes, is_round):
    """One row does not move, if there are several."""
    radius = tensor(0.5 + rng.random(shape)).amax(axes, keepdim=True)
    radius.view(-1)[1:2] = 0
    box = radius.expand(shape) * (1 if is_round else tensor(rng.random(shape)))
    return RowBalls(box, radius, axes)


def mapped(op, balls):
    return op.on_balls(balls, inflate(op.absolute(balls.box[None])[0], 64))


def check(name):
    rng, (op, shape, tight_axes) = np.random.default_rng(0), MAPS[name]
    each = range(-len(shape), 0)
    for axes in (*zip(each), *itertools.combinations(each, 2)):
        axis = axes[0] if len(axes) == 1 else axes
        for is_round in (True, False):
            balls = random_balls(rng, shape, axes, is_round)
            if (found := mapped(op, balls)) is None:
                assert axis not in tight_axes
                continue
            assert found.radius.shape == found.box.sum(found.axes, keepdim=True).shape
            members = worst_members(op, balls, found)
            images = np.array([image(op, e) for e in exact.exact(members)])
            for size in SIZES:
                scaled = mapped(op, RowBalls(size * balls.box, size * balls.radius, axes))
                batch = replace(scaled, box=scaled.box[None], radius=scaled.radius[None])
                assert holds(batch, images * exact.MP.mpf(size)), ("escapes", axis, is_round, size)
                assert size > 1e100 or scaled.radius.max() < 100 * size + 1e-130
            if is_round and axis in tight_axes:
                reached = op.apply(members).norm(2, found.axes, keepdim=True).amax(0)
                slack = 1.5 if name == "LeftProduct" and axis == -1 else 1.05
                assert found.radius.sum() <= slack * reached.sum() + 1e-9, axis


@pytest.mark.parametrize("name", MAPS)
def test_the_image_of_balls_is_held_and_tight(name):
    check(name)


@pytest.mark.parametrize("part", ["radius", "box"])
@pytest.mark.parametrize("kind", {type(op): None for op, _, tight in MAPS.values() if tight})
def test_a_gain_that_is_one_percent_small_is_caught(kind, part):
    def smaller(found):
        return found and replace(found, **{part: 0.99 * getattr(found, part)})

    mutant = Mutant(kind, kind, "on_balls", smaller)
    with mutant.applied(), pytest.raises(AssertionError, match="escapes"):
        for name in (name for name in MAPS if type(MAPS[name][0]) is kind):
            check(name)


@pytest.mark.parametrize("size", SIZES)
def test_balls_cut_turned_and_added(size):
    rng = np.random.default_rng(1)
    for axes in itertools.product([(-1,), (-2,), (-3, -1)], repeat=2):
        for is_round in (True, False):
            pair = [random_balls(rng, CUBE, axis, is_round) for axis in axes]
            slopes = torch.cat([normal(4, *CUBE), normal(4, *CUBE) ** 9])
            first, second = (exact.exact(furthest(b, slopes)) * exact.MP.mpf(size) for b in pair)
            a, b = (RowBalls.of(size * b.box, size * b.radius, *b.axes) for b in pair)
            assert holds(a, first) and holds(a.plus(b), first + second) and a.plus(None) is a
            assert all(holds(RowBalls(a.box, a.along(k), (k,)), first) for k in (-1, -2, -3))
            if size == 1 and axes[0] == axes[1]:
                assert (a.plus(b).radius <= (pair[0].radius + pair[1].radius) + 1e-12).all()


def test_a_ball_is_no_longer_than_its_box_and_the_reverse():
    box = tensor([[3, 4], [3, 4], [3, math.inf]])
    found = RowBalls.of(box, tensor([[9], [2], [math.nan]]))
    torch.testing.assert_close(found.radius, tensor([[5], [2], [math.inf]]))
    torch.testing.assert_close(found.box, tensor([[3, 4], [2, 2], [3, math.inf]]))


def test_each_run_counts_once():
    radii, source = tensor([[3, 3, 4, 4], [1, 2, 1, 1]]), torch.tensor([[0, 0, 1, 1], [5, 6, 5, 5]])
    torch.testing.assert_close(length_of_runs(radii, source), tensor([[5], [6**0.5]]))


def unit_members(rng, spread):
    """Vectors `u` (count, slots, rows, 1): for each entry, for each row, and at random."""
    generators = spread.generators
    top = torch.linalg.svd(generators.movedim(0, 1)).U[..., 0].T
    slopes = [generators.movedim(-1, 0), top[None], tensor(rng.normal(size=(8, *top.shape)))]
    slopes = torch.cat(slopes)[..., None]
    if spread.dual == math.inf:
        return torch.eye(spread.slots).double()[..., None, None].expand(-1, *slopes.shape[1:])
    return slopes.sign() if spread.dual == 1 else INWARD * slopes / slopes.norm(2, 1, keepdim=True)


@pytest.mark.parametrize("dual", [1, 2, math.inf])
@pytest.mark.parametrize("kind", ["full", "diagonal", "mapped diagonal"])
def test_a_spread_lies_in_its_radii_and_its_balls(kind, dual):
    rng, p = np.random.default_rng(2), normal(3, 4).softmax(-1)
    row_map = RankOne(1 + 0 * p, -p, 1 + 0 * p) if kind == "mapped diagonal" else None
    numbers = normal(5, 3, 4) if kind == "full" else normal(3, 4).abs()

    def spread(size):
        if kind == "full":
            return Spread(size * numbers, dual)
        return DiagonalSpread(size * numbers, dual, row_map)

    u = exact.exact(unit_members(rng, spread(1)))
    if kind == "full":
        errors = (u * exact.exact(numbers)).sum(1)
    else:
        errors = u[..., 0].swapaxes(1, 2) * exact.exact(numbers)
        errors = image(row_map, errors) if row_map else errors
    for size in SIZES:
        scaled = errors * exact.MP.mpf(size)
        assert holds(spread(size).balls, scaled)
        assert not (abs(scaled) > exact.exact(spread(size).radius)).any()
    reached = tensor(errors.astype(float))
    # A mapped diagonal is bounded as a cube, which is its only use.
    loosest = 1.001 if kind == "diagonal" else 4 if row_map and dual > 1 else 2
    assert (spread(1).balls.radius <= loosest * reached.norm(2, -1, keepdim=True).amax(0)).all()
    weights = normal(6, 3, 4)
    whole = Spread(spread(1).generators, dual).radius_along(weights)
    torch.testing.assert_close(spread(1).radius_along(weights), whole)
    assert (torch.einsum("brn,ern->ebr", weights, reached).amax(0).sum(1) <= whole + 1e-12).all()
