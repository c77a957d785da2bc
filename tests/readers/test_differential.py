"""Both readers against the original framework, on random programs and inputs of many scales.

Set TIGHTMAX_PROGRAMS to run more of them.
"""

import os

import numpy as np
import pytest
import torch
from readers import onnx_programs, torch_programs
from readers.model_tools import evaluate, saved

import tightmax as tm

PROGRAMS = int(os.environ.get("TIGHTMAX_PROGRAMS", 150))
SCALES = (1e-4, 0.1, 1, 10, 300)


def inputs_like(example, seed):
    random = np.random.default_rng(seed)
    points = [scale * random.normal(size=example.shape) for scale in SCALES]
    return [x.astype(example.dtype) for x in (*points, 10 + points[2], points[2] - 10)]


def from_torch(seed, folder):
    program = torch_programs.Program(seed)
    inputs = inputs_like(program.example.numpy(), seed)
    expected = [program(torch.tensor(x)).numpy() for x in inputs]
    return tm.load(program, program.example), inputs, expected


def from_onnx(seed, folder):
    program = onnx_programs.Program(seed)
    inputs = inputs_like(program.example, seed)
    return tm.load(saved(program.model, folder)), inputs, onnx_programs.run(program.model, inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("read", [from_torch, from_onnx])
def test_random_programs_are_read_as_they_run(read, tmp_path):
    refused, misread = {}, {}
    for seed in range(PROGRAMS):
        try:
            net, inputs, expected = read(seed, tmp_path)
        except tm.InputError as error:
            # The check at loading would stop a misread, but it is a fault all the same.
            is_limit = isinstance(error, tm.UnsupportedError) or "a window of" in str(error)
            is_limit &= "own output" not in str(error)
            (refused if is_limit else misread)[seed] = str(error)
            continue
        for x, y in zip(inputs, expected, strict=True):
            # The output holds every intermediate value, so its largest entry bounds the rounding.
            gap = np.abs(evaluate(net, x).numpy() - y)
            if not (gap <= 1e-4 * np.abs(y) + 1e-5 * (1 + np.abs(y).max())).all():
                misread[seed] = f"off by {gap.max():.3g} at inputs near {np.abs(x).mean():.1g}"
    assert not misread
    assert len(refused) <= PROGRAMS // 10, refused
