"""Models that are easy to read as another function. Each is held to the value that it gives."""

import copy
import math
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from readers.model_tools import Function, evaluate, node, onnx_model, saved

import tightmax as tm

HIGH = torch.tensor([[9.0, 10.0, 11.0], [9.5, 10.5, 9.25]])
BYTES = torch.tensor([1, 0, 200], dtype=torch.uint8)
WEIGHTS = torch.tensor([0.1, -0.3, 17.3])
HIDDEN = torch.tensor([[True, True, True], [False, True, False]])


def replaced_nan(x):
    p = x.masked_fill(HIDDEN, -math.inf).softmax(-1)
    return 20 * p.masked_fill(p.isnan(), 0.5)


def written_through(view):
    def function(x):
        y = x * 1
        view(y).clamp_(-6, 6)
        return y

    return function


def filled_by_numpy(x):
    scale = torch.ones(3)
    scale.numpy()[1] = 3
    return x * scale


def logged(x):
    print(x, f"{2 * x.mean().item():.2f}")
    return copy.deepcopy(x)


READ = {
    "one minus bytes": lambda x: x + (1.0 - BYTES),
    "minus bytes": lambda x: x - BYTES,
    "bytes that wrap": lambda x: x + (BYTES + BYTES),
    "a sum of booleans": lambda x: x + (HIDDEN + HIDDEN),
    "a threshold in float32": lambda x: x * (WEIGHTS.abs() > 0.1),
    "float8 weights": lambda x: x * WEIGHTS.to(torch.float8_e4m3fn).float(),
    "bfloat16 weights": lambda x: x * WEIGHTS.bfloat16(),
    "a sum as integers": lambda x: x + torch.full((4,), 0.75).sum(dtype=int),
    "a mask cast like the input": lambda x: F.scaled_dot_product_attention(
        x / 9, x / 9, x, HIDDEN[:, :2].type_as(x)
    ),
    "NaN that is replaced": replaced_nan,
    "einsum's view": written_through(lambda y: torch.einsum("bc->cb", y)),
    "dropout's view": written_through(lambda y: F.dropout(y, training=False)),
    "the data of a row": written_through(lambda y: y[1].data),
    "a reshape that copies": written_through(lambda y: y.t().reshape(-1)),
    "a negative reflection": lambda x: F.pad(x, (2, -1), "reflect"),
    "a new tensor": lambda x: x / torch.sqrt(torch.tensor(1.21)),
    "a branch on constants": lambda x: x + 1 if HIDDEN.any() else x,
    "a write by NumPy": filled_by_numpy,
    "logging": logged,
}


@pytest.mark.parametrize("name", READ)
def test_modules_are_read_as_they_run(name):
    module = Function(lambda x: (READ[name](x) - 5).relu())
    net = tm.load(module, torch.zeros(2, 3))
    torch.testing.assert_close(evaluate(net, HIGH).float(), module(HIGH))
    assert module(HIGH).any()


def in_another_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * 2))
    thread.start()
    thread.join()
    return results[0]


def caught(x):
    try:
        return x if x.sum() < 20 else -x
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(-1, dtype=int) + x[:, 0], "rounds a perturbed tensor to torch.int64"),
        (lambda x: x.to(torch.float8_e5m2).float(), "rounds a perturbed tensor"),
        (lambda x: x.half().float(), "rounds a perturbed tensor"),
        (lambda x: x * x.max().item(), "control flow"),
        (lambda x: x * len(x[x > 6]), "shapes depend"),
        (lambda x: x * len(torch.where(x)[0]), "shapes depend"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "out of torch"),
        (lambda x: x * torch.tensor([x[0, 0]]), "torch.stack"),
        (lambda x: x * torch.FloatTensor([x[0, 0]]), "out of torch"),
        (lambda x: x * torch.tensor(data=[x[0, 0] > 6]), "torch.stack"),
        (lambda x: x * x.new([x[0, 0] > 6]), "torch.stack"),
        (lambda x: x * torch.BoolTensor([x[0, 0] > 6]), "out of torch"),
        (lambda x: x * torch.ones(3).apply_(lambda v: -v), "without an operator"),
        (lambda x: F.pad(x, (3, -1), "circular"), "uninitialised"),
        (lambda x: F.rrelu(x, training=True), "at random"),
        (lambda x: x if torch.rand(()) < 0.5 else -x, "random values"),
        (lambda x: x.roll(torch.randint(2, ()).tolist(), 1), "random tensor"),
        (lambda x: x * len(torch.rand(3).round().nonzero()), "random values"),
        (lambda x: x.masked_fill(HIDDEN, -math.inf).softmax(-1).sum(0), "hides a whole row"),
        (in_another_thread, "NaN"),
        (caught, "control flow"),
    ],
)
def test_what_cannot_be_read_is_refused(function, message):
    with pytest.raises(tm.UnsupportedError, match=message):
        tm.load(Function(lambda x: (function(x) - 5).relu()), torch.zeros(2, 3))


def test_a_masked_row_that_no_output_reads_does_no_harm():
    module = Function(lambda x: (x.masked_fill(HIDDEN, -math.inf).softmax(-1) @ x.mT)[1])
    torch.testing.assert_close(evaluate(tm.load(module, HIGH), HIGH).float(), module(HIGH))


def cast(name, to):
    return node("Cast", [name], [f"{name} as {to}"], to=to)


GRAPHS = {
    "a triangle of booleans": (
        [
            node("Trilu", ["true"], ["upper"]),
            node("Not", ["upper"], ["lower"]),
            node("Where", ["lower", "zero", "x"], ["h"]),
        ],
        [[9, 10, 11], [0, 10.5, 9.25]],
    ),
    "bytes that wrap": (
        [node("Add", ["bytes", "bytes"], ["c"]), cast("c", 1), node("Add", ["x", "c as 1"], ["h"])],
        HIGH + torch.tensor([2, 0, 144]),
    ),
    "a product compared in float32": (
        [
            node("Mul", ["tenth", "ten"], ["product"]),
            node("Greater", ["product", "one"], ["more"]),
            node("Where", ["more", "zero", "x"], ["h"]),
        ],
        HIGH,
    ),
    "float16 weights": (
        [cast("odd", 10), cast("odd as 10", 1), node("Add", ["x", "odd as 10 as 1"], ["h"])],
        HIGH + 4096,
    ),
    "a transposed convolution with a large output": (
        [
            node("Reshape", ["x", "row"], ["line"]),
            node(
                "ConvTranspose",
                ["line", "kernel"],
                ["h"],
                strides=[2],
                output_shape=[4 * 3],
                auto_pad="SAME_UPPER",
            ),
        ],
        [[[9, 0, 10, 0, 11, 0, 9.5, 0, 10.5, 0, 9.25, 0]]],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_files_are_read_as_they_run(name, tmp_path):
    nodes, expected = GRAPHS[name]
    weights = {"true": np.ones((2, 3), bool), "bytes": BYTES.numpy(), "kernel": [[[1.0]]]}
    weights |= {"zero": 0.0, "tenth": 0.1, "one": 1.0, "five": 5.0, "ten": 10.0, "odd": 4097.0}
    nodes = [*nodes, node("Sub", ["h", "five"], ["less"]), node("Relu", ["less"], ["y"])]
    net = tm.load(saved(onnx_model(nodes, {"x": [2, 3]}, weights | {"row": [1, 1, 6]}), tmp_path))
    expected = (torch.as_tensor(expected).double() - 5).relu()
    assert torch.equal(evaluate(net, HIGH), expected)
    np.testing.assert_array_equal(net.original(HIGH.numpy()), expected)


@pytest.mark.parametrize("kind", ["Div", "Mod"])
@pytest.mark.parametrize("divisor", [0, -1])
def test_integer_division_never_ends_the_process(kind, divisor, tmp_path):
    nodes = [node(kind, ["a", "b"], ["c"]), cast("c", 1), node("Add", ["x", "c as 1"], ["y"])]
    path = saved(onnx_model(nodes, {"x": [1]}, {"a": [-(2**63)], "b": [divisor]}), tmp_path)
    try:
        net = tm.load(path)
    except tm.InputError as error:
        assert kind in str(error)
    else:
        assert evaluate(net, [0.0]).item() == net.original(np.zeros(1)).item()
