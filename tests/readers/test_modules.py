"""The user's module and process: loading changes neither, and `refresh` follows every change."""

import contextlib
import math
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from readers.model_tools import Function, evaluate
from torch import nn

import tightmax as tm
from tightmax.core.settings import standard_settings
from tightmax.tasks import demo

X, KEEP = torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[True, False, True]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_shared_layer_still_trains():
    layer = nn.Linear(3, 3)
    module, weight = nn.Sequential(layer, nn.ReLU(), layer), layer.weight
    net = tm.load(module, X)
    tm.verify(net, tm.Ball(X, 10), 0)
    assert layer.weight is weight and type(weight) is nn.Parameter
    module(X).sum().backward()
    assert weight.grad.any()


CALLS = torch.zeros(())


class Busy(nn.Module):
    """It keeps records, and reaches its layers in roundabout ways."""

    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(3, 3), nn.Dropout()
        self.helper = SimpleNamespace(norm=nn.BatchNorm1d(3).eval(), peak=0)
        self.closure = lambda x: self.drop(self.layer(x))
        self.register_buffer("calls", torch.zeros(()))
        self.seen, self.lock, self.attached = deque(), threading.Lock(), self.layer.weight * 2
        self.layer.register_forward_hook(self.record)
        self.once = self.layer.register_forward_pre_hook(self.set_up)

    def set_up(self, layer, inputs):
        layer.bias.data.fill_(1)
        self.once.remove()

    def record(self, layer, inputs, output):
        self.seen.append(output)

    def forward(self, x):
        self.calls += 1
        CALLS.add_(1)
        self.helper.peak, self.last, self.noise = x.max(), x, torch.rand(2)
        with self.lock:
            return self.helper.norm(self.closure(x))


def test_a_module_with_state_is_left_as_it_was():
    module = Busy()
    names, random = set(vars(module)), torch.get_rng_state()
    net = tm.load(module, X)
    assert torch.equal(torch.get_rng_state(), random)
    tm.bounds(net, tm.Ball(X, 0.1))
    assert (module.calls, CALLS, len(module.seen), module.helper.peak) == (0, 0, 0, 0)
    assert set(vars(module)) == names and module.drop.training and (module.layer.bias < 1).all()
    assert len(module.layer._forward_hooks) == len(module.layer._forward_pre_hooks) == 1
    torch.testing.assert_close(evaluate(net, X).float(), module.eval()(X))


def test_a_weight_cached_in_a_helper_still_trains():
    class Cache:
        pass

    def forward(x):
        return x * vars(module.cache).setdefault("doubled", module.weight * 2)

    module = Function(forward)
    module.weight, module.cache = nn.Parameter(torch.ones(3)), Cache()
    tm.load(module, X)
    module(X).sum().backward()
    assert module.weight.grad.tolist() == [2, 4, 6]


@dataclass(slots=True)
class Drift:
    total: torch.Tensor
    last: torch.Tensor | None = None


def test_a_tensor_that_only_later_calls_write_to_is_left_alone():
    def forward(x):
        if drift.last is not None:
            drift.total.add_((x - drift.last).sum())
        drift.last = x
        return x

    drift = Drift(torch.zeros(()))
    tm.bounds(tm.load(Function(forward), X), tm.Ball(X, 1))
    assert drift.total == 0 and drift.last is None


def test_every_run_gets_the_inputs_as_they_were():
    def forward(x, past):
        past.append(x)
        return sum(past)

    net = tm.load(Function(forward), (X, past := [X * 2]))
    assert len(past) == 1 and net.original(X.numpy()).tolist() == [[3, 6, 9]]


def test_ctrl_c_while_the_module_is_put_back():
    presses = []

    class Key:
        def __hash__(self):
            if presses:
                raise presses.pop()
            return 0

    def note(*_):
        notes[key] = "written"
        presses.append(KeyboardInterrupt)  # it arrives when the notes are restored

    module = nn.Sequential(nn.Dropout(), nn.Dropout())
    notes = module.notes = {(key := Key()): "blank"}
    module.register_forward_hook(note)
    with pytest.raises(KeyboardInterrupt):
        tm.load(module, X)
    assert all(layer.training for layer in module.modules()) and notes == {key: "blank"}


def test_parameters_that_share_memory_get_their_own_gradients():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight.data = module[0].weight.data
    outputs = tm.load(module, X, trainable=True).graph.evaluate(X.double()[None]), module(X)
    found, expected = (torch.autograd.grad(y.sum(), [*module.parameters()]) for y in outputs)
    torch.testing.assert_close(found, expected)


def test_an_input_that_is_also_in_a_container_moves_there_too():
    net = tm.load(Function(lambda x, rest: x + rest["pair"][1]), (X, {"pair": (KEEP, X)}))
    assert evaluate(net, -X).tolist() == [[-2, -4, -6]]


class Merging(nn.Linear):
    """As adapters do, it adds a correction to its weight when training ends."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


class Adapting(nn.Sequential):
    """Its layer stays in training mode, where it negates."""

    def __init__(self):
        super().__init__(Function(lambda x: -x if self[0].training else x))

    def train(self, mode=True):
        self.training = mode
        return self


def with_marked_weights():
    layer = nn.Linear(3, 3)
    layer.weight.gain = -2.0
    return Function(lambda x: layer(x) * getattr(layer.weight.to(x.dtype), "gain", 1))


def through_a_hook():
    layer, features = nn.Linear(3, 3), {"hidden": X}
    layer.register_forward_hook(lambda _, x, y: features.update(hidden=y))

    class Features(nn.Sequential):
        def forward(self, x):
            super().forward(x)
            return features["hidden"]

    return Features(layer)


def knowing(make_test):
    """Its hook negates the output if it recognises the layer."""
    layer = nn.Linear(3, 3)
    is_known = make_test(layer)
    layer.register_forward_hook(lambda found, x, y: -y if is_known(found) else y)
    return nn.Sequential(layer)


def compiled_with_a_hook():
    module = torch.compile(nn.Linear(3, 3), backend="eager", fullgraph=True)
    module.register_forward_hook(lambda _, x, y: -y)
    return module


def with_shared_memory():
    whole = torch.zeros(1, 3)
    tail = whole[:, 1:]
    return Function(lambda x: (whole.zero_(), tail.copy_(x[:, :2]), whole * 2)[-1])


ROUNDABOUT = {
    "its own train": lambda: Merging(3, 3),
    "a layer that trains on": lambda: Adapting().eval(),
    "marked weights": with_marked_weights,
    "features from a hook": through_a_hook,
    "a set of layers": lambda: knowing(lambda layer: {layer}.__contains__),
    "an id": lambda: knowing(lambda layer: partial(lambda key, x: id(x) == key, id(layer))),
    "a weak reference": lambda: knowing(lambda layer: weakref.WeakSet([layer]).__contains__),
    "compiled": compiled_with_a_hook,
    "shared memory": with_shared_memory,
    "vmap": lambda: Function(torch.vmap(nn.Linear(3, 3))),
    "a conjugate": lambda: Function(lambda x: x * torch.tensor([1j, 2j, 3j]).conj().imag),
    "cosines": lambda: Function(lambda x: torch.cosine_similarity(x, X)),
    "a sample beside it": lambda: Function(lambda x: (x.softmax(1).multinomial(1), -x)[1]),
}


@pytest.mark.parametrize("name", ROUNDABOUT)
def test_the_module_itself_is_read_and_replayed(name):
    module, x = ROUNDABOUT[name](), 3 - 2 * X
    net = tm.load(module, X)
    found, replayed = evaluate(net, x).float(), torch.tensor(net.original(x.numpy()))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = module.eval()(x)
    torch.testing.assert_close((found, replayed), (expected, expected))


def test_threads_load_at_once():
    layer, power = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), math.pow
    inputs = torch.randn(8, 1, 3, 4)
    with ThreadPoolExecutor(4) as pool:
        nets = list(pool.map(lambda x: tm.load(layer, x), inputs))
    for net, x in zip(nets, inputs, strict=True):
        torch.testing.assert_close(evaluate(net, x).float(), layer(x))
    assert math.pow is power and torch.backends.mha.get_fastpath_enabled()


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature, self.offset = nn.Linear(3, 3), 1.0, torch.zeros(3)

    def forward(self, x, keep=None, scale=1.0):
        y = scale * self.layer(x) / self.temperature + self.offset
        return y if keep is None else y * keep


CHANGES = {
    "a number": lambda module: setattr(module, "temperature", 4.0),
    "a plain tensor": lambda module: module.offset.add_(1),
    "a layer": lambda module: setattr(module, "layer", nn.Tanh()),
    "a hook": lambda module: module.layer.register_forward_hook(lambda m, x, y: -y),
    "the method": lambda module: setattr(module, "forward", lambda x: x.flip(-1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_refresh_follows_the_module_and_the_old_network_stands(change):
    module = Tempered()
    net, before = tm.load(module, X), module(X).detach()
    CHANGES[change](module)
    torch.testing.assert_close(evaluate(net.refresh(), X).float(), module(X))
    torch.testing.assert_close(torch.tensor(net.original(X.numpy())), before)
    assert not torch.allclose(before, module(X))


@pytest.mark.parametrize("inputs", [(X, KEEP), (X, None, 3.0), (X.repeat(2, 1), ~KEEP, -1)])
def test_refresh_follows_the_inputs(inputs):
    module = Tempered()
    net = tm.load(module, (X, None, 1.0)).refresh(inputs)
    torch.testing.assert_close(evaluate(net, inputs[0]).float(), module(*inputs))


def test_refresh_keeps_to_its_output():
    module = Function(lambda x: {"hidden": x})
    net = tm.load(module, X)
    module.function = lambda x: {"hidden": x, "logits": -x}
    with pytest.raises(tm.InputError, match="the output 'hidden' was loaded"):
        net.refresh()


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "inference mode": torch.inference_mode,
    "no gradients": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "a default device": lambda: torch.device("meta"),
    "anomalies": lambda: torch.autograd.set_detect_anomaly(True),
    "float64": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": lambda: changed(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "flushing": lambda: changed(torch.set_flush_denormal, True, False),
    "rough products": lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    "determinism": lambda: changed(torch.use_deterministic_algorithms, True, False),
}


def state():
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.is_anomaly_enabled()
    defaults = torch.get_default_dtype(), torch.get_default_device(), np.float32(1e-38) / 2
    return modes, defaults, torch.is_autocast_enabled("cpu"), torch.get_float32_matmul_precision()


def answers(module, x):
    (image, label), net = demo.example(), tm.load(module, x)
    small, large = (tm.Ball(image, radius, math.inf, clip=(0, 1)) for radius in (0.05, 0.25))
    proved, refuted = (tm.verify(demo.MODEL, ball, label) for ball in (small, large))
    radius, found = tm.certified_radius(net, x, effort=1), tm.bounds(net, tm.Ball(x, 0.1))
    loss = tm.certify(net, (x, [radius.label]), 0.001, score="nll")
    verdicts = proved.verdict, proved.margin, refuted.verdict, refuted.counterexample.tolist()
    return verdicts, radius.certified, radius.attacked, found.lower.tolist(), loss.certified


@pytest.fixture(scope="module")
def usual():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    module, x = nn.Sequential(layer, nn.Flatten(), nn.Linear(8, 3)), torch.randn(1, 2, 4)
    return module, x, answers(module, x)


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_do_not_depend_on_global_settings(setting, usual):
    module, x, expected = usual
    with SETTINGS[setting]():
        before = state()
        assert answers(module, x) == expected
        assert state() == before


def test_a_gpu_would_run_without_tf32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with standard_settings():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32


def test_a_subnormal_weight_counts_while_torch_flushes():
    layer = nn.Linear(40_000, 1, bias=False)
    nn.init.constant_(layer.weight, 1e-38)
    with SETTINGS["flushing"]():
        found = tm.bounds(tm.load(layer, torch.zeros(40_000)), tm.Box(1e37, 1e37), effort=0)
    assert found.lower[0] == pytest.approx(4000) == found.upper[0]


def test_subnormal_constants_count_while_worker_threads_flush():
    """Those keep the mode in which they started, so this needs a process of its own."""
    script = Path(__file__).with_name("flushing_workers.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_bfloat16_module_is_proved_and_refuted():
    layer = nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
    nn.init.eye_(layer.weight)
    net = tm.load(layer, torch.zeros(2, dtype=torch.bfloat16))
    assert tm.verify(net, tm.Box([2, 0], [3, 1]), 0).verdict == "proved"
    x = tm.verify(net, tm.Box([0.3, 0.3], [0.6, 0.7]), 0).counterexample
    assert 0.3 <= x[0] <= x[1] <= 0.7 and torch.tensor(x).bfloat16().tolist() == x.tolist()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_written_out(kind):
    module, x = kind(3, 2, bidirectional=True), torch.randn(2, 1, 3)
    torch.testing.assert_close(evaluate(tm.load(module, x), x).float(), module(x)[0])


def test_the_encoder_of_t5():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    model = transformers.T5EncoderModel(config).eval()
    example = {"input_ids": torch.tensor([[1, 2, 3]]), "attention_mask": KEEP.long()}
    net = tm.load(model, example)
    torch.testing.assert_close(evaluate(net, net.example).float(), model(**example)[0])
