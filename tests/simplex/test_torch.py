"""Derivatives, tracing, modules and the saturation diagnostic."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tightmax as tm
from tightmax import nn

MAPS = [
    nn.Softmax(),
    nn.Sparsemax(),
    nn.Entmax(),
    nn.Entmax(1.25),
    nn.Stablemax(),
    nn.Sigsoftmax(),
    nn.SphericalSoftmax(),
    nn.TaylorSoftmax(order=4),
    nn.GSoftmax(torch.sigmoid),
]
LOSSES = [
    nn.CrossEntropyLoss(),
    nn.SparsemaxLoss(),
    nn.EntmaxLoss(),
    nn.EntmaxLoss(2.5),
    nn.StablemaxLoss(),
    nn.SigsoftmaxLoss(),
    nn.SphericalSoftmaxLoss(),
    nn.TaylorSoftmaxLoss(),
    nn.GSoftmaxLoss(torch.sigmoid),
]
KEEP = torch.tensor([[True, True, False, True], [True] * 4, [False] * 4])


def normal(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def check_derivatives(function, *inputs):
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("module", [*MAPS, nn.LogSoftmax()], ids=repr)
def test_map_derivatives(module, both_paths):
    check_derivatives(
        partial(module.function, **module.options() | {"axis": 0, "temperature": 2}), normal(4, 3)
    )
    check_derivatives(lambda x: module(x, KEEP).clamp(min=-99), normal(3, 4))


@pytest.mark.parametrize("module", LOSSES, ids=repr)
def test_loss_derivatives(module, both_paths):
    check_derivatives(lambda x: module(x, torch.tensor([0, 2]), KEEP[:2]), normal(2, 4))
    check_derivatives(lambda x, y: module(x, y.flip(0).softmax(1)), normal(2, 4), normal(2, 4))


def test_logsumexp_and_temperature_derivatives(both_paths):
    check_derivatives(partial(tm.logsumexp, axis=0, temperature=3), normal(3, 4))
    temperature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    check_derivatives(
        lambda x, t: tm.softmax(x + KEEP.log(), temperature=t), normal(3, 4), temperature
    )


def test_derivatives_at_ties_and_zero(both_paths):
    for function in tm.log_softmax, tm.stablemax, tm.sigsoftmax, tm.sparsemax:
        assert torch.autograd.gradcheck(function, torch.zeros(3).double().requires_grad_())


@pytest.mark.parametrize(
    "function",
    [*MAPS, *(partial(loss, target=[0, 1]) for loss in LOSSES), tm.log_softmax, tm.logsumexp],
)
def test_empty_rows_have_zero_gradient(function, both_paths):
    x = torch.tensor([[-math.inf] * 2, [1.0, 2.0]], dtype=torch.float64, requires_grad=True)
    result = function(x, where=torch.tensor([[True], [False]]))
    result.backward(normal(*result.shape).detach())
    assert x.grad.tolist() == [[0, 0], [0, 0]]


def test_a_confident_row_keeps_its_gradient(use_kernels):
    use_kernels(True)
    x = torch.tensor([40.0, 0.0], requires_grad=True)
    tm.cross_entropy(x, 0).backward()
    tiny = math.exp(-40)
    assert_close(x.grad, torch.tensor([-tiny, tiny]), rtol=1e-6, atol=0)
    assert_close(tm.softmax_jvp(x.detach(), [1, 0]), torch.tensor([tiny, -tiny]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("alpha", [1, 1.5, 2, 2.5])
def test_jacobian_products(alpha):
    x, vector = normal(3, 4).detach(), normal(4, 3).detach().T
    options = {"alpha": alpha, "temperature": 2, "where": KEEP}
    _, expected = torch.autograd.functional.jvp(partial(tm.entmax, **options), x, vector)
    assert_close(torch.tensor(tm.entmax_jvp(x.numpy(), vector.numpy(), **options)), expected)


@pytest.mark.parametrize(
    "function",
    [*MAPS[:3], nn.LogSoftmax(), nn.Stablemax(), tm.logsumexp]
    + [partial(loss, target=[0, 1, 3]) for loss in LOSSES[:2]],
)
def test_a_kernel_may_load_before_a_checkpoint_is_recomputed(function, use_kernels):
    x = normal(3, 4)
    (expected,) = torch.autograd.grad(function(x).square().sum(), x)
    for after in None, True:
        use_kernels(None)
        result = checkpoint(function, x, use_reentrant=False)
        use_kernels(after)
        assert_close(torch.autograd.grad(result.square().sum(), x)[0], expected)


@pytest.mark.parametrize("where", [None, KEEP])
def test_the_input_can_still_be_resized(where, both_paths):
    x = torch.ones(3, 4)
    tm.softmax(x, where=where)
    assert x.resize_(100).shape == (100,)


def test_function_transforms(use_kernels):
    use_kernels(True)
    x = normal(3, 4)
    assert_close(torch.vmap(tm.sparsemax)(x), tm.sparsemax(x))
    assert_close(torch.func.jacrev(tm.softmax)(x), torch.func.jacrev(lambda x: x.softmax(-1))(x))
    assert_close(torch.vmap(lambda y: y * tm.softmax(x[0]))(x), x * x[0].softmax(0))
    assert_close(torch.func.grad(lambda y: (y * tm.softmax(x)).sum())(x), x.softmax(1))


@pytest.mark.parametrize("module", [*MAPS, nn.LogSoftmax()], ids=repr)
def test_export(module, use_kernels):
    use_kernels(True)
    program = torch.export.export(module, (torch.zeros(3, 4).double(), KEEP))
    x = normal(3, 4)
    assert_close(program.module()(x, KEEP), module(x, KEEP))
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    assert all(
        str(node.target).startswith(("aten.", "<built-in function getitem")) for node in calls
    )
    if not isinstance(module, nn.Entmax | nn.Sparsemax):  # every condition comes from the mask
        varying = {next(iter(program.graph.nodes))}
        for node in calls:
            if varying & set(node.all_input_nodes):
                varying.add(node)
            assert "where" not in str(node.target) or node.args[0] not in varying


def test_compile_makes_one_graph(use_kernels):
    use_kernels(True)
    modules = [module for module in MAPS if getattr(module, "alpha", 1.5) == 1.5]

    def everything(x, target):
        maps = [module(x, KEEP) for module in modules]
        return *maps, tm.logsumexp(x), LOSSES[0](x, target), LOSSES[1](x, target)

    inputs = normal(3, 4), torch.tensor([0, 1, 3])
    assert_close(
        torch.compile(everything, fullgraph=True, backend="eager")(*inputs), everything(*inputs)
    )


def test_modules_hold_their_options():
    x, target = normal(3, 4), torch.tensor([0, 1, 2])
    module = nn.GSoftmax(
        torch.nn.PReLU().double(), temperature=torch.nn.Parameter(torch.ones(())), log=True
    )
    module(x)[0, 0].backward()
    assert [parameter.grad is not None for parameter in module.parameters()] == [True, True]
    assert_close(nn.EntmaxLoss(2, reduction="none")(x, target), tm.sparsemax_loss(x, target))
    assert_close(nn.CrossEntropyLoss()(x, target), torch.nn.functional.cross_entropy(x, target))
    with pytest.raises(TypeError, match="alhpa"):
        nn.Entmax(alhpa=2)
    with pytest.raises(tm.InputError, match="reduction"):
        nn.EntmaxLoss(reduction="max")


@pytest.mark.parametrize("module", MAPS, ids=repr)
def test_saturation_is_the_norm_of_the_jacobian(module):
    x, options = 2 * normal(3, 4).detach(), module.options() | {"temperature": 2, "where": KEEP}
    jacobian = torch.autograd.functional.jacobian(partial(module.function, **options), x)
    report = tm.saturation(x, module.function, **options)
    assert_close(report.gain, jacobian.square().sum((1, 2, 3)).sqrt(), rtol=1e-6, atol=1e-12)


def test_saturation_report():
    report = tm.saturation([[0, 0], [100, 0], [0, -math.inf]])
    np.testing.assert_allclose(report.surviving, [1, 4 * math.exp(-100), math.nan])
    assert report.saturated == 0.5
    assert str(report).startswith("50% of 2 rows are saturated")
