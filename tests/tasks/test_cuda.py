"""The same calls on a GPU. They are skipped without one."""

import copy
import math

import numpy as np
import pytest
import torch
from soundness.trials import run_trial
from tasks.images import around
from torch import nn

import tightmax as tm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICE = "cuda"


@pytest.mark.parametrize(("radius", "verdict"), [(0.05, "proved"), (0.25, "refuted")])
def test_verdicts(digits, radius, verdict):
    net, image, label = digits
    result = tm.verify(net, around(image, radius), label, device=DEVICE)
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize("effort", range(4))
def test_bounds_agree_with_the_cpu(digits, effort):
    net, image, _ = digits
    ours, usual = (
        tm.bounds(net, around(image, 0.02), effort=effort, device=device)
        for device in (DEVICE, "cpu")
    )
    assert np.allclose([ours.lower, ours.upper], [usual.lower, usual.upper], atol=0.02)


@pytest.mark.parametrize("memory", [None, 1e-4])
def test_many_regions_agree_with_the_cpu(digits, memory):
    net, image, _ = digits
    regions = [around(image, radius) for radius in (0.001, 0.002, 0.003)]
    ours, usual = (
        tm.bounds(net, regions, effort=1, memory=memory, device=device)
        for device in (DEVICE, "cpu")
    )
    assert np.allclose([ours.lower, ours.upper], [usual.lower, usual.upper], atol=0.02)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_radii_agree_with_the_cpu(digits, norm):
    net, image, _ = digits
    ours, usual = (
        tm.certified_radius(net, image, norm, axis=None, effort=1, device=device)
        for device in (DEVICE, "cpu")
    )
    assert ours.certified == pytest.approx(usual.certified, rel=0.05)
    assert ours.certified < ours.attacked < math.inf


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(20, 16), nn.Conv1d(16, 16, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.memory, self.head = nn.LSTM(16, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids, padding):
        x = self.layer(self.mix(self.words(ids).mT).mT, src_key_padding_mask=padding)
        return self.head(self.memory(x * torch.ones(16).to(x))[0][:, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_a_module_on_the_gpu_reads_as_on_the_cpu(dtype, precision):
    torch.manual_seed(0)
    module = Reader().to(dtype)
    example = torch.tensor([[5, 17, 2, 0]]), torch.tensor([[False, False, False, True]])
    usual = tm.load(module, example)
    region = tm.Ball(usual.example, 1e-4, math.inf)
    torch.set_float32_matmul_precision(precision)
    try:
        net = tm.load(copy.deepcopy(module).to(DEVICE), tuple(x.to(DEVICE) for x in example))
        found = tm.bounds(net, region, device=DEVICE)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = tm.bounds(usual, region)
    assert np.allclose([found.lower, found.upper], [expected.lower, expected.upper], atol=1e-5)


@pytest.mark.parametrize("score", ["nll", "brier"])
def test_scores(digits, score):
    net, image, label = digits
    data = image[None], [label]
    found = tm.certify([net, net], data, 0.02, score=score, timeout=20, device=DEVICE)
    assert not found.items[0].error
    assert found.clean < found.attacked <= found.certified < found.attacked + 0.01


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_no_false_claim_is_proved_and_no_bound_misses(first):
    outcomes = {seed: run_trial(seed, DEVICE) for seed in range(first, first + 50)}
    assert {seed: found.faults for seed, found in outcomes.items() if found.faults} == {}
    assert {seed: found.crash for seed, found in outcomes.items() if found.crash} == {}


def test_maps_and_their_gradients_agree_with_the_cpu():
    scores = torch.randn(8, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for function in (tm.softmax, tm.log_softmax, tm.sparsemax, tm.entmax, tm.stablemax):
        found = []
        for device in (DEVICE, "cpu"):
            x = scores.to(device, copy=True).requires_grad_()
            y = function(x)
            assert y.device == x.device
            found.append(torch.cat([y, *torch.autograd.grad(y.square().sum(), x)]).cpu())
        torch.testing.assert_close(*found)
