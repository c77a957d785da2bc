"""A private copy of a user's module. The module itself is never run or changed."""

import copy
import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from tightmax.errors import InputError


class Copier:
    """Copies modules in evaluation mode, with their tensors and all that leads back to them.

    Other objects are shared, where `copy.deepcopy` would fail on a lock or an attached tensor, and
    would leave a closure pointing at the user's layers. `originals` has the user's tensor for the
    `id` of each copied one.
    """

    def __init__(self) -> None:
        self.originals: dict[int, Tensor] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # the value is held so that its id lasts

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._keep(value, self._copy(value))
        return self._copies[id(value)][1]

    def _keep[T](self, value: Any, twin: T) -> T:
        """Call this before copying the parts of `value`, which may lead back to it."""
        self._copies[id(value)] = value, twin
        return twin

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if issubclass(kind, nn.Module):
            return self._module(value)
        if kind is list:
            items: list[Any] = self._keep(value, [])
            items += map(self, value)
            return items
        if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make")):
            return getattr(kind, "_make", tuple)(map(self, value))
        if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
            entries = self._keep(value, value.copy())
            for key, item in value.items():
                entries[key] = self(item)
            return entries
        if kind is set:
            return set(value)
        if kind is MethodType:
            return MethodType(self(value.__func__), self(value.__self__))
        if kind is functools.partial:
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if kind is FunctionType:
            return self._function(value)
        if _holds_a_module(value):
            holder = self._keep(value, copy.copy(value))
            vars(holder).update(self(vars(value)))
            return holder
        return value

    def _tensor(self, x: Tensor) -> Tensor:
        if nn.parameter.is_lazy(x) or x.is_meta:
            raise InputError("it has weights without values; initialise or load them first")
        twin = x.detach().clone()
        twin = nn.Parameter(twin, x.requires_grad) if isinstance(x, nn.Parameter) else twin
        vars(twin).update(vars(x))
        self.originals[id(twin)] = x
        return twin

    def _module(self, module: nn.Module) -> nn.Module:
        if "_orig_mod" in module._modules:  # what `torch.compile` wraps
            return self(module._modules["_orig_mod"])
        twin = self._keep(module, object.__new__(type(module)))
        vars(twin).update(self(vars(module) | {"_compiled_call_impl": None}), training=False)
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        cells = {id(cell): CellType() for cell in function.__closure__ or ()}
        twin = FunctionType(function.__code__, function.__globals__, closure=(*cells.values(),))
        vars(self._keep(function, twin)).update(vars(function))
        twin.__defaults__ = self(function.__defaults__)
        twin.__kwdefaults__ = self(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            if cell != CellType():  # not empty
                cells[id(cell)].cell_contents = self(cell.cell_contents)
        return twin


def _holds_a_module(value: Any) -> bool:
    """Whether `value` is a plain object with a module among its attributes."""
    if type(value).__module__ in ("builtins", "weakref") or isinstance(value, type):
        return False
    return any(isinstance(item, nn.Module) for item in getattr(value, "__dict__", {}).values())
