"""A private version of a module's attributes, which stands in for the user's during each run.

The objects themselves are never copied. A hook, a closure or a global may know them by identity,
and a copy would then compute another function with no sign of it.
"""

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

type Contents = tuple[Any, ...]  # of a dictionary: its keys, then its values

_DICTIONARIES = {dict, OrderedDict, defaultdict}
_MUTABLE = {*_DICTIONARIES, list, set, deque, CellType}


class State:
    """What the containers that `roots` lead to hold now. Later runs carry it forward."""

    def __init__(self, *roots: Any) -> None:
        found: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            if id(value := pending.pop()) not in found:
                found[id(value)] = value
                pending += _parts(value)
        self._containers = [value for value in found.values() if type(value) in _MUTABLE]
        self._contents = list(map(_contents, self._containers))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Only containers that differ are touched, so most modules are not touched at all."""
        users = list(map(_contents, self._containers))
        try:
            self._change(users, self._contents)
            yield
        finally:
            self._contents = list(map(_contents, self._containers))
            self._change(self._contents, users)

    def _change(self, old: Sequence[Contents], new: Sequence[Contents]) -> None:
        for container, before, after in zip(self._containers, old, new, strict=True):
            if before is not after and not _are_same(before, after):
                _fill(container, after)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in _MUTABLE:
        return _contents(value)
    if isinstance(value, tuple):
        return value
    if isinstance(value, MethodType):
        return value.__func__, value.__self__, _attributes(value.__self__)
    if isinstance(value, FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    # Other objects, such as a logger or a queue, may be in use by other threads.
    attributes = _attributes(value)
    if isinstance(value, nn.Module | SimpleNamespace) or any(
        isinstance(item, nn.Module | Tensor) for item in attributes.values()
    ):
        return (attributes,)
    return ()


def _attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})


def _contents(container: Any) -> Contents:
    if type(container) is CellType:
        return () if container == CellType() else (container.cell_contents,)
    if container and type(container) in _DICTIONARIES:
        return *container, *container.values()
    return tuple(container)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))


def _fill(container: Any, contents: Contents) -> None:
    if type(container) is CellType:
        if contents:
            container.cell_contents = contents[0]
        else:
            del container.cell_contents
    elif type(container) in _DICTIONARIES:
        # Emptying it first would hide a module's layers from another thread that runs it.
        size = len(contents) // 2
        entries = dict(zip(contents[:size], contents[size:], strict=True))
        for key in container.keys() - entries.keys():
            del container[key]
        if not _are_same(list(container), contents[: len(container)]):
            container.clear()
        container.update(entries)
    else:
        container.clear()
        (container.update if type(container) is set else container.extend)(contents)
