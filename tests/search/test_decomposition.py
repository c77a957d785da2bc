"""A decomposed graph is the same function, and its ranges are true."""

import numpy as np
import pytest
from search.condensed_problems import holds
from search.small_problems import tiny_networks
from soundness import exact
from soundness.networks import enclosed, samples, specimen, tensor
from soundness.trials import misses

from tightmax import ops
from tightmax.engines.intervals import Undefined
from tightmax.graph.decomposition import decomposed


@pytest.mark.parametrize("layer", ["gate", "gram", "norm", "softmax", "log_softmax", "attention"])
def test_it_is_the_same_function(layer):
    rng, bounded = np.random.default_rng(0), 0
    for radius in (0, 0.01, 0.1, 0.1, 1):
        found = specimen(rng, (layer, "quotient"), (2, 3), radius=radius)
        graph, known = decomposed(found.graph, enclosed(found.graph, found.region).boxes)
        points = samples(rng, found.region, 32)
        try:
            enclosure = enclosed(graph, found.region, known=known)
        except Undefined:  # a row is wholly masked, or a sum of squares may reach 0
            continue
        bounded += 1
        assert misses(rng, enclosure, points) == []
        # The oracle reads inexact weights, such as a mean's 1/3, at an end of their error.
        own, other = (exact.trace(each, points[0])[-1] for each in (found.graph, graph))
        assert abs(own - other).max() < 1e-12
    assert bounded


def test_the_outputs_agree_and_the_known_ranges_hold():
    layers, kinds = ("gate", "gram", "norm", "softmax", "log_softmax", "attention"), set()
    for rng, found, enclosure in tiny_networks(80, layers):
        if (form := decomposed(found.graph, enclosure.boxes)) is None:
            continue
        (graph, known), points = form, samples(rng, found.region, 6)
        if graph.evaluate(points).isnan().all():  # a row is wholly masked
            continue
        for point in points:
            values = exact.trace(graph, point)
            assert abs(values[-1] - exact.trace(found.graph, point)[-1]).max() < 1e-12
            for box, value in zip(known, values, strict=True):
                assert holds(box, tensor(value.astype(float)))
        kinds |= {type(node.op) for node in found.graph.nodes}
    assert kinds >= {ops.Multiply, ops.MatMul, ops.Softmax, ops.LogSoftmax, ops.Normalize}
