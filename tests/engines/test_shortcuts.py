"""The forward pass's ways to save symbols, seen from many directions on nearly exhaustive grids."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from soundness.networks import ACTIVATIONS, Layers, enclosed, samples, tensor
from soundness.trials import noting

import tightmax as tm
from tightmax import ops
from tightmax.core.budget import USUAL
from tightmax.core.tensors import PIECE
from tightmax.engines.forward.generators import Block, Family, row_ellipsoids
from tightmax.engines.plan import Plan
from tightmax.ops import deferred_errors

SMOOTH = [kind for kind in ACTIVATIONS if getattr(kind, "jerk", None)]
BANDED = [ops.Relu, ops.Exp, ops.Gelu]
CROWDED = Plan(symbols=1)


def escapes(rng, built, plan=None, memory=USUAL):
    """Whether any of 48 random forms of the last value leaves its forward range."""
    flat = built.reshape(built.last, 1, -1)
    built.add(ops.Dense(built.constant(built.shape(flat)[1], 48)), flat)
    box = enclosed(built.graph, built.region, plan or Plan(), memory).boxes[-1]
    values = built.graph.evaluate(samples(rng, built.region, 1024))
    assert box.magnitude.isfinite().all()
    return bool(((values < box.lower - 1e-12) | (values > box.upper + 1e-12)).any())


def on_small_balls(layer, plan=None):
    """Of one or two dimensions, where the bounds are nearly exact. Whether any value escapes."""
    rng, found = np.random.default_rng(0), []
    for shape, radius in [((1, 1), 0.1), ((1, 1), 2), ((1, 2), 0.3), ((2, 2), 0.5), ((2, 1), 20)]:
        built = Layers(rng, tm.Ball(rng.normal(size=shape), radius, axis=-1).input_set(shape))
        built.dense(layer(built), 2)
        found.append(escapes(rng, built, plan))
    return any(found)


def smooth(kind, width=10):
    return lambda built: built.activation(built.dense(0, width), kind)


def banded(kind):
    """Parabolas need a dense layer right before the curve, so a reshaping rules them out."""

    def layer(built):
        wide = built.dense(0, 10)
        return built.activation(built.reshape(wide, *built.shape(wide)), kind)

    return layer


def gated(built):
    gate = built.activation(built.dense(0, 10), ops.Silu)
    return built.add(ops.Multiply(), gate, built.dense(0, 10))


BANDS = {kind.__name__: banded(kind) for kind in BANDED} | {"gated": gated}


@pytest.mark.parametrize("width", [10, 400])
@pytest.mark.parametrize("kind", SMOOTH, ids=lambda kind: kind.__name__)
def test_errors_deferred_as_powers(kind, width):
    """The wider layer takes more than one tile."""
    with noting(stages := set()):
        assert not on_small_balls(smooth(kind, width))
    assert "errors deferred by parabolas" in stages


@pytest.mark.parametrize("name", BANDS)
def test_errors_deferred_as_bands(name):
    with noting(stages := set()):
        assert not on_small_balls(BANDS[name], CROWDED)
    assert "errors deferred by bands" in stages


def shrunk_errors(factor=0.7):
    spread = deferred_errors._spread

    def smaller(*arguments):
        found = spread(*arguments)
        return replace(found, generators=factor * found.generators)

    return mock.patch.object(deferred_errors, "_spread", smaller)


def test_powers_that_are_too_small_are_caught():
    with shrunk_errors():
        assert any(on_small_balls(smooth(kind)) for kind in SMOOTH)


@pytest.mark.parametrize("name", BANDS)
def test_a_band_that_is_too_small_is_caught(name):
    with shrunk_errors():
        assert on_small_balls(BANDS[name], CROWDED)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_parts_that_meet_in_attention(norm):
    """With too little memory, their symbols are dropped where they meet."""
    rng, stages = np.random.default_rng(1), set()
    for memory in (USUAL, 6e4, 3e4, 2e4, 1e4):
        for radius in (1e-3, 1e-3, 0.03, 0.3):
            ball = tm.Ball(rng.normal(size=(4, 2)), radius, norm, axis=-1)
            built = Layers(rng, ball.input_set((4, 2)))
            built.attention(0)
            with noting(stages):
                assert not escapes(rng, built, memory=memory)
    assert stages >= {"a packed product", "a packed product without room"}


@pytest.mark.parametrize("dual", [1, 2, math.inf])
@pytest.mark.parametrize("groups", [1, 64])
def test_generators_too_many_for_one_piece(groups, dual):
    shape = (2**18, 1) if dual == 1 else (groups, 2**18 // groups)
    generators = tensor(np.random.default_rng(0).normal(size=(*shape, 2, 4)))
    assert generators.numel() > PIECE / 4
    each = torch.zeros(len(generators), dtype=torch.long)
    block = Block(Family(dual, each, each, each + 1, True), generators, False)
    torch.testing.assert_close(block.radius(), generators.norm(dual, 1).sum(0))
    factors = row_ellipsoids([block], 0 * generators[0, 0], None, -1)
    if dual != math.inf:
        sizes = generators.norm(2, (1, 3))
        shapes = torch.einsum("gsri,gsrj,gr->rij", generators, generators, sizes.sum(0) / sizes)
        torch.testing.assert_close(factors @ factors.mT, shapes)
    else:
        directions = tensor(np.random.default_rng(1).normal(size=(2, 4)))
        reached = torch.einsum("gsri,ri->gsr", generators, directions).abs().amax(1).sum(0)
        found = torch.einsum("ri,ris->rs", directions, factors).norm(dim=-1)
        assert (reached <= found).all() and (found <= 2 * reached).all()
