"""Copies of frozen values in another float type or on another device."""

import dataclasses
from typing import Any

import torch
from torch import Tensor


def cast[T](value: T, dtype: torch.dtype | None = None, device: str | None = None) -> T:
    """`value` with every tensor in it, through tuples, dicts and dataclasses, converted.

    Only floating tensors take `dtype`, and those are cut loose from autograd: a narrower copy
    serves to choose slopes and splits, never to prove.
    """

    def convert(item: Any) -> Any:
        if isinstance(item, Tensor):
            if dtype is not None and item.is_floating_point():
                item = item.detach().to(dtype)
            return item if device is None else item.to(device)
        if isinstance(item, tuple):
            return tuple(map(convert, item))
        if isinstance(item, dict):
            return {key: convert(entry) for key, entry in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            names = [field.name for field in dataclasses.fields(item) if field.init]
            return dataclasses.replace(item, **{n: convert(getattr(item, n)) for n in names})
        return item

    return convert(value)
