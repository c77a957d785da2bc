"""The forward pass's ways to save symbols, seen from many directions on nearly exhaustive grids."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from soundness.networks import ACTIVATIONS, NORMS, Layers, samples, specimen

import tightmax as tm
from tightmax import ops
from tightmax.core import ellipsoids
from tightmax.core.options import Deadline, Options
from tightmax.engines.forward import generators
from tightmax.engines.forward import images as mapping
from tightmax.engines.forward.packed_products import PackedProduct
from tightmax.engines.forward.propagation import Effort, enclose
from tightmax.ops import deferred_errors as folding

BANDED = [ops.Relu, ops.Exp, ops.Gelu]
SMOOTH = [kind for kind in ACTIVATIONS if getattr(kind, "jerk", None)]


def escapes(rng, built, effort):
    """Whether any of 48 random forms of the last value leaves its forward range."""
    flat = built.reshape(built.last, 1, -1)
    built.add(ops.Dense(built.constant(built.shape(flat)[1], 48)), flat)
    box = enclose(built.graph, built.region, Options(), effort, Deadline()).boxes[-1]
    values = built.graph.evaluate(samples(rng, built.region, 1024))
    assert box.magnitude.isfinite().all()
    return bool(((values < box.lower - 1e-12) | (values > box.upper + 1e-12)).any())


def wide_layer_escapes(kind, effort):
    """On balls of one or two dimensions, where the bounds are nearly exact."""
    rng, found = np.random.default_rng(0), []
    for shape, radius in [((1, 1), 0.1), ((1, 1), 2), ((1, 2), 0.3), ((2, 2), 0.5), ((2, 1), 20)]:
        built = Layers(rng, tm.Ball(rng.normal(size=shape), radius, axis=-1).input_set(shape))
        built.dense(built.activation(built.dense(0, 10), kind), 2)
        found.append(escapes(rng, built, effort))
    return any(found)


@pytest.mark.parametrize("kind", SMOOTH, ids=lambda kind: kind.__name__)
@mock.patch.object(folding, "_TILE", 4)
def test_errors_folded_as_powers(kind):
    with mock.patch.object(folding, "_shape_of_powers", wraps=folding._shape_of_powers) as used:
        assert not wide_layer_escapes(kind, Effort())
    assert used.called


@pytest.mark.parametrize("kind", BANDED, ids=lambda kind: kind.__name__)
@mock.patch.object(folding, "by_parabolas", lambda *_: None)
def test_errors_folded_as_bands(kind):
    """A smooth curve comes to this only where parabolas are no tighter."""
    with mock.patch.object(folding, "by_band", wraps=folding.by_band) as used:
        assert not wide_layer_escapes(kind, Effort(1))
    assert used.called


def shrunk_folds():
    spread = folding._spread

    def smaller(*arguments):
        found = spread(*arguments)
        return replace(found, generators=0.7 * found.generators)

    return mock.patch.object(folding, "_spread", smaller)


def test_a_fold_that_is_too_small_is_caught():
    with shrunk_folds():
        assert any(wide_layer_escapes(kind, Effort()) for kind in SMOOTH)


@pytest.mark.parametrize("kind", BANDED, ids=lambda kind: kind.__name__)
@mock.patch.object(folding, "by_parabolas", lambda *_: None)
def test_a_band_that_is_folded_too_small_is_caught(kind):
    with shrunk_folds():
        assert wide_layer_escapes(kind, Effort(1))


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_lanes_that_meet_in_attention(norm, room):
    """With no room, the symbols are dropped where they cross."""
    rng, name = np.random.default_rng(1), "factors" if room else "without_symbols"
    choose = mapping._dense_families

    def families(inputs, kept, space):
        return choose(inputs, kept, space * room)

    with (
        mock.patch.object(
            PackedProduct, name, autospec=True, side_effect=getattr(PackedProduct, name)
        ) as used,
        mock.patch.object(mapping, "_dense_families", families),
    ):
        for radius in (1e-3, 1e-3, 0.03, 0.3):
            built = Layers(
                rng, tm.Ball(rng.normal(size=(3, 2)), radius, norm, axis=-1).input_set((3, 2))
            )
            built.attention(0)
            assert not escapes(rng, built, Effort())
    assert {call.args[0].by_column for call in used.call_args_list} == {True, False}


@pytest.mark.parametrize("norm", NORMS)
def test_working_in_small_pieces_changes_nothing(norm):
    found = specimen(np.random.default_rng(0), ("norm", "attention", "norm", "gram"), norm=norm)
    arguments = found.graph, found.region, Options(), Effort(), Deadline()
    whole = enclose(*arguments).boxes[-1]
    with mock.patch.object(generators, "_PIECE", 20), mock.patch.object(ellipsoids, "_PIECE", 1):
        pieced = enclose(*arguments).boxes[-1]
    np.testing.assert_allclose([pieced.lower, pieced.upper], [whole.lower, whole.upper], 1e-9)
