"""Private copies of a user's tensors, which operators get in their place. Only in this thread."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tightmax.readers.pytorch.memory import Memory


class Twins(TorchFunctionMode):
    """While there is a `memory`, each tensor that is new to it gets a twin.

    Twins share memory wherever their originals do. A tensor of a special kind gets none.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory: Memory | None = None
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # the original is held so its id lasts
        self._storages: dict[Any, Any] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return func(*self.of(args), **{k: self.of(v) for k, v in (kwargs or {}).items()})

    def of(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.of, value))
        if type(value) not in (Tensor, nn.Parameter):
            return value
        if id(value) not in self._pairs and self.memory is not None:
            self._copy_if_new(value, self.memory)
        return self._pairs[id(value)][1] if id(value) in self._pairs else value

    def _copy_if_new(self, x: Tensor, memory: Memory) -> None:
        with torch._C.DisableTorchFunction():
            if memory.is_new(x):
                with _disable_current_modes():
                    values = copy.deepcopy(x.detach(), self._storages)
                    twin = Tensor._make_subclass(type(x), values, x.requires_grad)
                    self._pairs[id(x)] = x, twin
                    memory.adopt(twin, x)
