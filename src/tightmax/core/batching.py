"""Running code that is written for one region on many at once, with `torch.vmap`.

Each tensor then stands for one in every region. Python cannot branch on such a tensor, so code
asks here: `anywhere` to skip work that would change nothing, and `agreed` to choose a method.
Regions that would choose differently go on in separate batches, so each gets the result that it
would get alone.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from tightmax.core.tensors import leaves, replaced

_REGIONS = ContextVar("regions", default=1)


class Disagreement(Exception):
    """The regions that are `marked` need a batch of their own. With None, they are too many."""

    def __init__(self, marked: list[bool] | None = None) -> None:
        self.marked = marked


def region_count() -> int:
    """Of the batch that is running."""
    return _REGIONS.get()


class _Stacked(torch.autograd.Function):
    """The tensors of all regions, as one plain tensor with a leading axis."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor[None].clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_: Any, axes: tuple[int], tensor: Tensor) -> tuple[Tensor, None]:
        return tensor.movedim(axes[0], 0), None


def largest(tensor: Tensor) -> Tensor:
    """Entry by entry, over the regions. For a mask, its union."""
    return tensor if region_count() == 1 else _Stacked.apply(tensor.detach()).amax(0)


def anywhere(mask: Tensor) -> bool:
    return bool(largest(mask.any()))


def agreed(choice: Tensor | bool) -> bool:
    if isinstance(choice, bool) or region_count() == 1:
        return bool(choice)
    marked = _Stacked.apply(choice).tolist()
    if len(set(marked)) > 1:
        raise Disagreement(marked)
    return marked[0]


def with_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Callable]:
    """`function(x)`, and a call that gives the gradient of its sum."""
    ends: list[Tensor] = []

    def recorded(x: Tensor) -> Tensor:
        found = function(x)
        ends[:] = found.sum(), x
        return found

    with torch.enable_grad():
        if region_count() > 1:  # the only form that vmap takes; its own pullback imports dynamo
            found = torch.func.vjp(recorded, x)[0]
        else:
            found = recorded(x.detach().requires_grad_())
    return found.detach(), lambda: torch.autograd.grad(ends[0], ends[1])[0]


def for_each[T](
    function: Callable[[T], tuple[Tensor, ...]], items: Sequence[T], most: int
) -> Iterator[tuple[list[int], tuple[Tensor, ...]]]:
    """Yield the numbers of some items and their stacked results, for up to `most` at a time.

    Items share a batch if they differ in their floating tensors alone.
    """
    kinds: dict[Hashable, list[int]] = {}
    for number, item in enumerate(items):
        kinds.setdefault(tuple(map(_kind, leaves(item))), []).append(number)
    waiting = list(kinds.values())[::-1]
    while waiting:
        numbers = waiting.pop()
        if len(numbers) > most:
            size = math.ceil(len(numbers) / math.ceil(len(numbers) / most))
            waiting += map(list, reversed([*batched(numbers, size, strict=False)]))
            continue
        try:
            yield numbers, _together(function, [items[number] for number in numbers])
        except Disagreement as split:
            if split.marked is None:
                most = (len(numbers) + 1) // 2
                waiting.append(numbers)
            else:
                pairs = list(zip(numbers, split.marked, strict=True))
                waiting += [[n for n, mark in pairs if mark == side] for side in (False, True)]


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _kind(leaf: Any) -> Hashable:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.shape, _is_floating(leaf) or leaf.cpu().numpy().tobytes()


def _together[T](function: Callable[[T], tuple[Tensor, ...]], items: list[T]) -> tuple[Tensor, ...]:
    if len(items) == 1:
        return tuple(found[None] for found in function(items[0]))

    def on_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
        supply = iter(tensors)
        return function(replaced(items[0], lambda own: next(supply) if _is_floating(own) else own))

    columns = zip(*(filter(_is_floating, leaves(item)) for item in items), strict=True)
    with _REGIONS.set(len(items)):
        return torch.vmap(on_tensors)(*map(torch.stack, columns))
