"""The simplex maps and their losses as torch modules.

    attention = tightmax.nn.Stablemax(axis=-1)
    loss = tightmax.nn.EntmaxLoss(alpha=1.25)

Keyword options are those of the function. An option that is a Parameter or a Module is learnt.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tightmax import simplex
from tightmax.errors import InputError


class _Configured(torch.nn.Module):
    """Keeps a function's options as attributes. Positional ones come in the function's order."""

    function: ClassVar[Callable[..., Tensor]]
    inputs: ClassVar[tuple[str, ...]]  # the function's arguments that `forward` supplies

    def __init_subclass__(cls, function: Any = None) -> None:
        if function is not None:
            cls.function, cls.__doc__ = staticmethod(function), function.__doc__

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()
        parameters = inspect.signature(self.function).parameters.values()
        signature = inspect.Signature([p for p in parameters if p.name not in self.inputs])
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        self._names = tuple(bound.arguments)
        for name, value in bound.arguments.items():
            setattr(self, name, value)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        shown = self.options().items()
        return ", ".join(
            f"{name}={value}" for name, value in shown if isinstance(value, int | float)
        )


class _Map(_Configured):
    inputs = "x", "where"

    def forward(self, x: Tensor, where: Tensor | None = None) -> Tensor:
        return self.function(x, where=where, **self.options())


class _Loss(_Configured):
    inputs = "logits", "target", "where"

    def __init__(self, *arguments: Any, reduction: str = "mean", **options: Any) -> None:
        super().__init__(*arguments, **options)
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        self.reduction = reduction

    def forward(self, logits: Tensor, target: Tensor, where: Tensor | None = None) -> Tensor:
        losses = self.function(logits, target, where=where, **self.options())
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


class Softmax(_Map, function=simplex.softmax): ...


class LogSoftmax(_Map, function=simplex.log_softmax): ...


class Sparsemax(_Map, function=simplex.sparsemax): ...


class Entmax(_Map, function=simplex.entmax): ...


class GSoftmax(_Map, function=simplex.g_softmax): ...


class Stablemax(_Map, function=simplex.stablemax): ...


class TaylorSoftmax(_Map, function=simplex.taylor_softmax): ...


class SphericalSoftmax(_Map, function=simplex.spherical_softmax): ...


class Sigsoftmax(_Map, function=simplex.sigsoftmax): ...


class CrossEntropyLoss(_Loss, function=simplex.cross_entropy): ...


class SparsemaxLoss(_Loss, function=simplex.sparsemax_loss): ...


class EntmaxLoss(_Loss, function=simplex.entmax_loss): ...


class GSoftmaxLoss(_Loss, function=simplex.g_softmax_loss): ...


class StablemaxLoss(_Loss, function=simplex.stablemax_loss): ...


class TaylorSoftmaxLoss(_Loss, function=simplex.taylor_softmax_loss): ...


class SphericalSoftmaxLoss(_Loss, function=simplex.spherical_softmax_loss): ...


class SigsoftmaxLoss(_Loss, function=simplex.sigsoftmax_loss): ...
