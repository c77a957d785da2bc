"""A slice of `benchmarks/false_proofs.py`."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from search import mutants as search_mutants
from soundness import writing
from soundness.large_trials import run_large_trial
from soundness.mutants import MUTANTS
from soundness.networks import random_specimen, tensor
from soundness.trials import READERS, STAGES, run_trial

from tightmax import ops
from tightmax.core.constant import Constant


def sound_outcomes(trial, seeds):
    outcomes = {seed: trial(seed) for seed in seeds}
    assert {seed: found.faults for seed, found in outcomes.items() if found.faults} == {}
    assert {seed: found.crash for seed, found in outcomes.items() if found.crash} == {}
    return list(outcomes.values())


def test_no_false_claim_is_proved_and_no_bound_misses():
    outcomes = sound_outcomes(run_trial, range(200))
    reached = Counter(stage for found in outcomes for stage in found.stages)
    assert set(reached) == set(STAGES)
    assert min(reached["balls through a dense layer"], reached["a batch of regions"]) > 15
    # Infinite bounds would pass all of the above, and so would readers that refuse every model.
    drawn = Counter(found.reader for found in outcomes)
    close = Counter(found.reader for found in outcomes if found.gap < 1e-3)
    assert all(close[reader] > drawn[reader] / 3 for reader in READERS)
    assert sum(bool(found.refusal) for found in outcomes) < 3


def test_no_false_claim_about_a_large_network_is_proved():
    outcomes = sound_outcomes(run_large_trial, range(18))
    stages = set().union(*(found.stages for found in outcomes))
    assert stages >= {
        "monotone fixing",
        "semidefinite bound",
        "unit splitting",
        "a decomposed graph",
    }
    for task, gap in {"verdict": 1e-6, "radius": 0.05, "nll": 0.05, "brier": 0.05}.items():
        assert min(found.gap for found in outcomes if found.task == task) < gap


def test_the_networks_use_every_operator():
    graphs = [random_specimen(np.random.default_rng(seed)).graph for seed in range(200)]
    assert {type(node.op) for graph in graphs for node in graph.nodes} == set(ops.REGISTRY)


def test_a_broken_relaxation_is_caught():
    with MUTANTS["ReLU's chord 0.1% low"].applied():
        assert any(run_trial(seed).faults for seed in range(200))


def test_a_broken_search_is_caught_on_a_large_network():
    with search_mutants.MUTANTS["condensing"]["a neuron gives back 0.1% too much"].applied():
        assert run_large_trial(12).faults


@pytest.mark.parametrize("reader", ["PyTorch", "ONNX"])
def test_a_misread_that_the_load_check_cannot_see_is_caught(reader, monkeypatch):
    """The output is read too high, by less than the load check takes for rounding."""
    read_back = writing.read_back

    def misread(*arguments):
        net = read_back(*arguments)
        shift = ops.Shift(Constant(tensor([1e-9, 2e-9, 3e-9])))
        return replace(net, graph=net.graph.then(shift, net.output_shape, "misread"))

    monkeypatch.setattr(writing, "read_back", misread)
    seeds = [seed for seed in range(200) if READERS[seed % len(READERS)] == reader]
    assert any(run_trial(seed).faults for seed in seeds)
