"""Derivatives in closed form for the maps that have kernels, on ordinary CPU tensors.

What autograd saves does not depend on whether a kernel or a definition ran. A kernel may be loaded
between a checkpointed call and its recomputation, and torch requires the two to save the same.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightmax.simplex import definitions, tensors
from tightmax.simplex.scores import Scores


class Maps(NamedTuple):
    """How the caller evaluates maps. A derivative needs them too, and may itself be recorded."""

    evaluate: Callable[[str, Scores], Tensor]
    cross_entropy: Callable[[Scores, Tensor], Tensor]
    by_kernel: Callable[[str, Scores, Tensor], Tensor | None]


def recorded(maps: Maps, name: str, scores: Scores, target: Tensor | None) -> Tensor | None:
    """A map's result as one node of the autograd graph, or None if there can be no such node."""
    try:
        return _Map.apply(scores.widened(), maps, name, scores, target)
    except RuntimeError:  # torch.func refuses even ordinary tensors while a transform is active
        return None


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: Maps, name: str, scores: Scores, target: Any) -> Tensor:
        scores = replace(scores, values=x)
        if target is None:
            result = maps.evaluate(name, scores)
        else:
            result = maps.cross_entropy(scores, target)
        ctx.maps, ctx.name, ctx.options = maps, name, replace(scores, values=None, mask=None)
        if result.ndim == x.ndim:
            ctx.save_for_backward(result)
        else:
            ctx.save_for_backward(result, x, scores.mask, target)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        result, *inputs = ctx.saved_tensors
        if inputs:
            x, mask, target = inputs
            scores = replace(ctx.options, values=x, mask=mask)
            product = _reduction_gradient(ctx.maps, scores, target, result, gradient)
        else:
            product = _map_gradient(
                ctx.maps, ctx.name, replace(ctx.options, values=result), gradient
            )
        return product, None, None, None, None


def _map_gradient(maps: Maps, name: str, result: Scores, gradient: Tensor) -> Tensor:
    """`result` holds the map's output in place of the scores."""
    if not torch.is_grad_enabled():
        product = maps.by_kernel(f"{name}_backward", result, gradient)
        if product is not None:
            return product
    y, axis = result.values, result.axis
    if name in definitions.ALPHAS:
        alpha = definitions.ALPHAS[name]
        product = definitions.jacobian_product(y, gradient, alpha, axis, result.xp)
    else:
        gradient = torch.where(y == -math.inf, 0.0, gradient)
        product = gradient - y.exp() * gradient.sum(axis, keepdim=True)
    return product / result.temperature


def _reduction_gradient(
    maps: Maps, scores: Scores, target: Any, result: Tensor, gradient: Tensor
) -> Tensor:
    """p for log-sum-exp, and p − onehot for cross-entropy."""
    axis = scores.axis
    factor = torch.where(result.isinf(), 0.0, gradient / scores.temperature).unsqueeze(axis)
    in_place = not torch.is_grad_enabled() and tensors.suit_kernels(gradient)
    p = maps.evaluate("softmax", scores)
    if target is not None:  # p − 1 at the target is expm1(−loss), which does not cancel
        scatter = p.scatter_ if in_place else p.scatter
        p = scatter(axis, target.unsqueeze(axis), torch.expm1(-result).unsqueeze(axis))
    return p.mul_(factor) if in_place else p * factor
