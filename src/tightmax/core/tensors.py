"""Small tools for batches, and for frozen values that hold tensors."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Numbers in one piece of a large computation. Scratch copies of it stay small, and so does the time
# between two looks at the clock.
PIECE = 2**22


def total(batch: Tensor) -> Tensor:
    """Sum over all axes but the first."""
    return batch.reshape(len(batch), -1).sum(1)


def contract(batch: Tensor, tensor: Tensor) -> Tensor:
    """Dot product of each item of a batch with a tensor of one item's shape."""
    return batch.reshape(len(batch), -1) @ tensor.reshape(-1)


def pieces(batch: Tensor, axis: int = 0, numbers: float = PIECE) -> tuple[Tensor, ...]:
    return batch.split(max(1, int(numbers * batch.shape[axis] / max(batch.numel(), 1))), axis)


def by_pieces(
    function: Callable[[Tensor], Tensor], batch: Tensor, numbers: float = PIECE
) -> Tensor:
    """`function(batch)`, for a function that treats each item alone.

    A batch of more than `numbers` goes in pieces, small enough to leave few gaps in the heap.
    """
    if batch.numel() <= numbers:
        return function(batch)
    found, start = None, 0
    for piece in map(function, pieces(batch, 0, numbers / 4)):
        found = piece.new_empty(len(batch), *piece.shape[1:]) if found is None else found
        found[start : (start := start + len(piece))] = piece
    assert found is not None
    return found


def replaced(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` with every tensor in it changed, through tuples, dicts and dataclasses."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        return tuple(replaced(item, change) for item in value)
    if isinstance(value, dict):
        return {key: replaced(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **replaced(dict(_fields(value)), change))
    return value


def leaves(value: Any) -> list[Any]:
    """The tensors, settings and types in tuples and dataclasses, in the order of `replaced`."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    if dataclasses.is_dataclass(value):
        return [type(value), *leaves(tuple(entry for _, entry in _fields(value)))]
    return [value]


def numbers_in(value: Any) -> int:
    return sum(leaf.numel() for leaf in leaves(value) if isinstance(leaf, Tensor))


def _fields(item: Any) -> list[tuple[str, Any]]:
    return [(f.name, getattr(item, f.name)) for f in dataclasses.fields(item) if f.init]


def cast[T](value: T, dtype: torch.dtype | None = None, device: str | None = None) -> T:
    """A copy in another float type or on another device.

    Only floating tensors take `dtype`, and those are cut loose from autograd: a narrower copy
    serves to choose slopes and splits, never to prove.
    """

    @cache  # tensors hash by identity, so weights that are held twice are copied once
    def convert(tensor: Tensor) -> Tensor:
        if dtype is not None and tensor.is_floating_point():
            tensor = tensor.detach().to(dtype)
        return tensor if device is None else tensor.to(device)

    return replaced(value, convert)
