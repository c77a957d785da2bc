"""Private copies of a user's tensors, which operators get in their place. Only in this thread."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tightmax.readers.pytorch.memory import Memory, is_ordinary

# What a tensor has been through, which a module may key a cache on.
_HISTORY = [getattr(Tensor, name).__get__ for name in ("_version", "grad", "grad_fn", "is_leaf")]


class Twins(TorchFunctionMode):
    """The `known` tensors get twins, and so does each that is new to the `memory`, if there is one.

    Twins share memory wherever their originals do. The module's own code never sees them.
    """

    def __init__(self, known: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.memory: Memory | None = None
        self._known = known
        # Each by the `id` of the other, which lasts because both are held.
        self._twins: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._storages: dict[Any, Any] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in _HISTORY:
            return func(*args)
        result = func(*self.of(args), **{k: self.of(v) for k, v in (kwargs or {}).items()})
        return self._originals.get(id(result), result)

    def of(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return getattr(kind, "_make", kind)(map(self.of, value))
        if id(value) not in self._twins and _is_plain(kind):
            with torch._C.DisableTorchFunction():
                is_users = self.memory.is_new(value) if self.memory else id(value) in self._known
                if is_users and is_ordinary(value):
                    self._copy(value)
        return self._twins.get(id(value), value)

    def _copy(self, x: Tensor) -> None:
        with _disable_current_modes():
            values = copy.deepcopy(x.detach(), self._storages)
            twin = self._twins[id(x)] = Tensor._make_subclass(Tensor, values, x.requires_grad)
            self._originals[id(twin)] = x
            if self.memory:
                self.memory.adopt(twin, x)


def _is_plain(kind: type) -> bool:
    """Whether it is a class of tensors that leaves their operators as they are."""
    return kind is Tensor or (
        issubclass(kind, nn.Parameter)
        and kind.__torch_function__ is nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
