"""A private version of a module's attributes, which stands in for the user's during each run.

The objects themselves are never copied. A hook, a closure or a global may know them by identity,
and a copy would then compute another function with no sign of it.
"""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

type Contents = tuple[Any, ...]  # of a dictionary: its keys, then its values

_COLLECTIONS = (OrderedDict, dict, list, set, deque)
_THREADING = {"_thread", "threading", "queue", "_queue", "logging"}


@dataclass(frozen=True)
class _Container:
    """A collection, read and filled by the methods of its built-in `kind`, or one slot or cell."""

    holder: Any
    kind: Any

    def contents(self) -> Contents:
        holder, kind = self.holder, self.kind
        if kind is dict or kind is OrderedDict:
            return (*kind.keys(holder), *kind.values(holder)) if kind.__len__(holder) else ()
        if isinstance(kind, type):
            return tuple(kind.__iter__(holder))  # type: ignore[attr-defined]
        try:
            return (kind.__get__(holder),)
        except AttributeError, ValueError:
            return ()

    def fill(self, contents: Contents) -> None:
        holder, kind = self.holder, self.kind
        if kind is dict or kind is OrderedDict:
            # Emptying it first would hide a module's layers from another thread that runs it.
            size = len(contents) // 2
            entries = dict(zip(contents[:size], contents[size:], strict=True))
            for key in kind.keys(holder) - entries.keys():
                kind.__delitem__(holder, key)
            if not _are_same(left := list(kind.keys(holder)), contents[: len(left)]):
                kind.clear(holder)
            for key, item in entries.items():
                kind.__setitem__(holder, key, item)
        elif kind in _COLLECTIONS:
            kind.clear(holder)
            (kind.update if kind is set else kind.extend)(holder, contents)
        elif contents:
            kind.__set__(holder, contents[0])
        else:
            kind.__delete__(holder)


class State:
    """What the containers that `root` leads to hold now, and the `tensors` among that."""

    def __init__(self, root: Any) -> None:
        self._containers: list[_Container] = []
        found: dict[int, Any] = {}
        # With each value, whether the nearest object that holds it is a module.
        pending = deque([(root, True)])
        while pending:
            value, is_near = pending.popleft()
            if id(value) in found:
                continue
            found[id(value)] = value
            own, attributes = _containers(value), _attributes(value)
            pending += ((part, is_near) for part in (*_parts(value), *_held(own)))
            if isinstance(value, MethodType):  # a hook's owner, however far away
                pending.append((value.__self__, True))
            if attributes and _belongs(value, _held(attributes), is_near):
                own += attributes
                pending += ((part, isinstance(value, nn.Module)) for part in _held(attributes))
            self._containers += own
        self.tensors = {key: x for key, x in found.items() if issubclass(type(x), Tensor)}
        self._contents = self._read()

    @contextmanager
    def in_place(self, keep: bool) -> Iterator[None]:
        """With `keep`, the next run sees what this one wrote, as the user's next call would.

        Only containers that differ are touched, so most modules are not touched at all.
        """
        users = self._read()
        try:
            self._change(users, self._contents)
            yield
            written = self._read()
            self._change(written, users)
        except BaseException:  # also Ctrl-C in the middle of a change
            self._change(self._read(), users)
            raise
        if keep:
            self._contents = written

    def _read(self) -> list[Contents]:
        return [container.contents() for container in self._containers]

    def _change(self, old: Sequence[Contents], new: Sequence[Contents]) -> None:
        for container, before, after in zip(self._containers, old, new, strict=True):
            if before is not after and not _are_same(before, after):
                container.fill(after)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))


def _held(containers: Iterable[_Container]) -> list[Any]:
    return [item for container in containers for item in container.contents()]


def _containers(value: Any) -> list[_Container]:
    if type(value) is CellType:
        return [_Container(value, CellType.cell_contents)]
    return [_Container(value, kind) for kind in _COLLECTIONS if issubclass(type(value), kind)][:1]


def _parts(value: Any) -> Iterable[Any]:
    """Of something that cannot change."""
    if issubclass(kind := type(value), tuple):
        return value
    if kind is MethodType:
        return (value.__func__,)
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    return (value.func, value.args, value.keywords) if kind is partial else ()


def _attributes(value: Any) -> list[_Container]:
    kind = type(value)
    if kind.__module__ == "builtins" or kind is OrderedDict or issubclass(kind, type | ModuleType):
        return []
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    found = [_Container(value, x) for x in members if type(x) is MemberDescriptorType]
    with suppress(AttributeError):
        found += _containers(object.__getattribute__(value, "__dict__"))
    return found


def _belongs(value: Any, held: list[Any], is_near: bool) -> bool:
    """Whether an object is a part of the model. A logger or a queue is for other threads too."""
    kinds = {type(item) for item in (value, *held)}
    if any(issubclass(kind, nn.Module | Tensor) for kind in kinds):
        return True
    return is_near and not any(kind.__module__ in _THREADING for kind in kinds)
