"""The ways in which a module can reach a tensor's values without calling an operator."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tightmax.errors import UnsupportedError
from tightmax.readers.pytorch.memory import Memory
from tightmax.readers.pytorch.steps import among

DEPENDS_ON_VALUES = "its control flow or shapes depend on perturbed or random values"

_SHARING = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_COPYING = (Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__index__)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_IN_PYTHON = (Tensor.apply_, Tensor.map_, Tensor.map2_)


class Escapes(TorchFunctionMode):
    """Keeps perturbed values from reaching Python. They may be printed and logged."""

    def __init__(self, memory: Memory, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._memory, self._refuse = memory, refuse

    def _varies(self, value: Any) -> bool:
        with _disable_current_modes():
            return any(self._memory.read(x).varies for x in among(value, Tensor))

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].clone()
        if func in (Tensor.__repr__, Tensor.__format__) and self._varies(args[0]):
            return "tensor(...)"
        if func is Tensor.item and self._varies(args[0]):
            return _UnknownNumber(self._refuse)
        if func in (*_SHARING, *_COPYING) and self._varies(args[0]):
            self._refuse("it takes a perturbed or random tensor's values out of torch")
        if func in _IN_PYTHON:
            self._refuse(f"{func.__name__} changes a tensor without an operator")
        given = *args, *(kwargs or {}).values()
        if func in _FROM_LISTS and self._varies([x for x in given if not isinstance(x, Tensor)]):
            self._refuse("it copies varying values from a list; torch.stack would keep them")
        if func in _SHARING:
            try:
                self._memory.expose(args[0])
            except UnsupportedError as error:
                self._refuse(str(error))
        return func(*args, **(kwargs or {}))


class _UnknownNumber:
    """What `item()` gives for a perturbed tensor. Sums of them are unknown too."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse

    def _use(self, *_: Any) -> Any:
        self._refuse(DEPENDS_ON_VALUES)

    def _combine(self, other: Any) -> Any:
        return self._use() if isinstance(other, Tensor) else self

    def __format__(self, _: str) -> str:
        return "..."

    __bool__ = __float__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _combine
