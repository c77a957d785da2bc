"""What only torch needs: autograd around the kernels, and the forms that exported graphs hold."""

import math
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.autograd import forward_ad

from tightmax.simplex import definitions
from tightmax.simplex.scores import Scores
from tightmax.simplex.weights import Weight

_PLAIN = (Tensor, torch.nn.Parameter)

Runner = Callable[..., Any]  # kernels.launch.run


def has_values(x: Tensor) -> bool:
    """Whether x holds numbers, rather than standing for them in a tracer or a transform."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) not in _PLAIN:
        return False
    try:
        return x.data_ptr() != 0
    except RuntimeError:  # inside torch.func, or a sparse layout
        return False


def suit_kernels(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, whose operations nothing else needs to see."""
    for x in tensors:
        if x is not None and not (
            has_values(x)
            and x.is_cpu
            and not torch.overrides.has_torch_function((x,))
            and forward_ad.unpack_dual(x).tangent is None
        ):
            return False
    return True


def learns(x: Tensor, target: Tensor | None) -> bool:
    """Whether autograd is recording operations on either."""
    return (
        x.requires_grad or (target is not None and target.requires_grad)
    ) and torch.is_grad_enabled()


def _as_numpy(x: Tensor) -> Any:
    if x.itemsize < 4 and x.is_floating_point():
        x = x.float()
    return x.numpy(force=x.requires_grad or x.is_neg())


def _run(
    run: Runner, name: str, x: Tensor, axis: int, temperature: float, mask: Any, other: Any
) -> Any:
    mask = None if mask is None else _as_numpy(mask)
    other = None if other is None else _as_numpy(other)
    result = run(name, _as_numpy(x), axis, temperature, mask, other)
    return None if result is None else torch.from_numpy(result)


def by_kernel(run: Runner, name: str, scores: Scores, target: Tensor | None) -> Tensor | None:
    """A kernel's result with its place in the autograd graph, or None if the kernel declines."""
    x = scores.values
    learning = learns(x, target)
    if learning and name == "soft_cross_entropy":
        return None
    try:
        result = _run(run, name, x, scores.axis, scores.temperature, scores.mask, target)
        if result is None or not learning:
            return result
        return _Kernel.apply(scores.widened(), [result], run, name, scores, target)
    except RuntimeError:  # torch.func refuses even ordinary tensors while a transform is active
        return None


class _Kernel(torch.autograd.Function):
    """Gives a finished result its derivatives. The list hides it from autograd until then."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        result: list[Tensor],
        run: Runner,
        name: str,
        scores: Scores,
        target: Any,
    ) -> Tensor:
        ctx.call = run, name, scores.axis, scores.temperature
        if name in ("logsumexp", "cross_entropy"):
            ctx.save_for_backward(result[0], x, scores.mask, target)
        else:
            ctx.save_for_backward(result[0])
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        result, *inputs = ctx.saved_tensors
        rule: Callable[..., Tensor] = _reduction_gradient if inputs else _map_gradient
        return rule(*ctx.call, gradient, result, *inputs), None, None, None, None, None


def _map_gradient(
    run: Runner, name: str, axis: int, temperature: float, gradient: Tensor, result: Tensor
) -> Tensor:
    if not torch.is_grad_enabled() and suit_kernels(gradient):
        return _run(run, f"{name}_backward", result, axis, temperature, None, gradient)
    if name in definitions.ALPHAS:
        return (
            definitions.jacobian_product(result, gradient, definitions.ALPHAS[name], axis, xp)
            / temperature
        )
    gradient = torch.where(result == -math.inf, 0.0, gradient)
    return (gradient - result.exp() * gradient.sum(axis, keepdim=True)) / temperature


def _reduction_gradient(
    run: Runner,
    name: str,
    axis: int,
    temperature: float,
    gradient: Tensor,
    result: Tensor,
    x: Tensor,
    mask: Any,
    target: Any,
) -> Tensor:
    """p for log-sum-exp, and p − onehot for cross-entropy."""
    factor = torch.where(result.isinf(), 0.0, gradient / temperature).unsqueeze(axis)
    in_place = not torch.is_grad_enabled() and suit_kernels(gradient)
    scores = Scores(x, axis, temperature, mask, xp, x.dtype)
    p = by_kernel(run, "softmax", scores, None)
    if p is None:
        p = definitions.softmax(scores.masked(), axis, temperature, xp)
    if target is not None:  # p − 1 at the target is expm1(−loss), which does not cancel
        scatter = p.scatter_ if in_place else p.scatter
        p = scatter(axis, target.unsqueeze(axis), torch.expm1(-result).unsqueeze(axis))
    return p.mul_(factor) if in_place else p * factor


def _scaled(scores: Scores) -> Tensor:
    x = scores.widened()
    return x if scores.temperature == 1 else x / scores.temperature


def _empty_rows(scores: Scores) -> Tensor:
    mask = scores.mask
    mask = mask.reshape((1,) * (scores.values.ndim - mask.ndim) + tuple(mask.shape))
    return ~mask.any(scores.axis, keepdim=True)


def export_softmax(scores: Scores, log: bool = False) -> Tensor:
    """torch's own operator, which readers of the graph know. Only the mask is ever a condition."""
    x, operator = _scaled(scores), torch.log_softmax if log else torch.softmax
    if scores.mask is None:
        return operator(x, scores.axis)
    empty = _empty_rows(scores)
    result = operator(torch.where(scores.mask | empty, x, -math.inf), scores.axis)
    return torch.where(empty, -math.inf if log else 0.0, result)


def export_family(weight: Weight, scores: Scores) -> Tensor:
    """g(x)/Σg(x) as written, or softmax of log g if g itself would overflow."""
    x, axis, mask = _scaled(scores), scores.axis, scores.mask
    if weight.plain is None:
        return export_softmax(Scores(weight.log(x, xp), axis, 1.0, mask, xp, scores.dtype))
    g = weight.plain(x, xp)
    if mask is None:
        return g / g.sum(axis, keepdim=True)
    g = torch.where(mask, g, 0.0)
    return g / (g.sum(axis, keepdim=True) + _empty_rows(scores).to(g.dtype))
