"""What only torch needs: passing tensors to kernels, and the forms that exported graphs hold."""

import math
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from tightmax.simplex.scores import Scores, has_memory, is_traced
from tightmax.simplex.weights import Weight


def suit_kernels(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, whose operations nothing else needs to see."""
    if is_traced() or torch.overrides.has_torch_function(tensors):
        return False
    for x in tensors:
        if x is None:
            continue
        if not (has_memory(x) and x.is_cpu):
            return False
        if x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None:
            return False
    return True


def learns(x: Tensor, target: Tensor | None) -> bool:
    """Whether autograd is recording operations on either."""
    return (
        x.requires_grad or (target is not None and target.requires_grad)
    ) and torch.is_grad_enabled()


def _as_numpy(x: Tensor | None) -> Any:
    if x is None:
        return None
    if x.itemsize < 4 and x.is_floating_point():
        x = x.float()
    # Tensor.numpy would forbid the user's tensor ever to be resized again.
    return np.from_dlpack(x.detach().resolve_neg())


def _lies_ready(x: Tensor, dtype: torch.dtype) -> bool:
    return x.dtype is dtype and x.is_contiguous() and not x.is_neg()


def run_kernel(launch: Any, name: str, scores: Scores, other: Tensor | None) -> Tensor | None:
    """The result of a kernel of the module `launch`, unseen by autograd. None if it declines."""
    x, axis, temperature = scores.values, scores.axis, scores.temperature
    double = x.dtype is torch.float64
    dtype = torch.float64 if double else torch.float32
    if (
        scores.mask is None
        and _lies_ready(x, dtype)
        and (other is None or _lies_ready(other, dtype if other.ndim == x.ndim else torch.int64))
    ):
        addresses = x.data_ptr(), (x if other is None else other).data_ptr()
        result = launch.run_at(name, double, addresses, tuple(x.shape), axis, temperature)
    else:
        arrays = _as_numpy(scores.mask), _as_numpy(other)
        result = launch.run(name, _as_numpy(x), axis, temperature, *arrays)
    return None if result is None else torch.from_numpy(result)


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
