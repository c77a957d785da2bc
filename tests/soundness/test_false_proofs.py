"""A slice of `benchmarks/false_proofs.py`."""

import numpy as np
from soundness.mutants import MUTANTS
from soundness.networks import random_specimen
from soundness.trials import STAGES, run_trial

from tightmax import ops


def test_no_false_claim_is_proved_and_no_bound_misses():
    outcomes = {seed: run_trial(seed) for seed in range(200)}
    assert {seed: found.faults for seed, found in outcomes.items() if found.faults} == {}
    assert {seed: found.crash for seed, found in outcomes.items() if found.crash} == {}
    assert set().union(*(found.stages for found in outcomes.values())) == set(STAGES)
    # Infinite bounds would pass all of the above.
    assert sum(found.gap < 1e-3 for found in outcomes.values()) > len(outcomes) / 3


def test_the_networks_use_every_operator():
    graphs = [random_specimen(np.random.default_rng(seed)).graph for seed in range(200)]
    assert {type(node.op) for graph in graphs for node in graph.nodes} == set(ops.REGISTRY)


def test_a_broken_relaxation_is_caught():
    with MUTANTS["ReLU's chord 0.1% low"].applied():
        assert any(run_trial(seed).faults for seed in range(200))
