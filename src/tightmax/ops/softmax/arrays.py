"""Checks the caller's arrays, takes them to float64 tensors, and rounds results back outward."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.errors import InputError

# A NumPy array or a torch tensor. Arguments may also be nested lists.
Array = Any
# No result is a subnormal float32, which a thread that flushes those would turn into zero.
NORMAL32 = torch.finfo(torch.float32).tiny


def as_tensor(value: Array, name: str) -> Tensor:
    """`value` as a real tensor of its own type. Lists of numbers become float64 or int64."""
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
            value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        except TypeError, ValueError, RuntimeError:
            raise InputError(
                f"{name} must be a rectangular array of real numbers of at most 64 bits"
            ) from None
    if value.is_complex():
        raise InputError(f"{name} must be real, not {value.dtype}")
    return value


def refuse(bad: Tensor, message: str) -> None:
    """Raise `message`, with the first place at which `bad` is true."""
    if bad.any():
        raise InputError(f"{message} at index {bad.nonzero()[0].tolist()}")


def broadcast(**shapes: tuple[int, ...]) -> torch.Size:
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise InputError(f"these shapes do not broadcast together: {listed}") from None


@dataclass(frozen=True)
class Kind:
    """The kind of array that the caller gave, and gets back. `device` is None for NumPy."""

    dtype: torch.dtype
    device: torch.device | None

    @classmethod
    def of(cls, typed: list[Tensor], given: list[Array]) -> Kind:
        """The float type that holds all of `typed`; a tensor if any of `given` is one."""
        floats = [t.dtype for t in typed if t.is_floating_point()] or [torch.float64]
        devices = [t.device for t in given if isinstance(t, Tensor)]
        return cls(reduce(torch.promote_types, floats), devices[0] if devices else None)

    def take(self, value: Tensor) -> Tensor:
        """To where the work is done. Apple's GPUs have no float64."""
        on_host = self.device is None or self.device.type == "mps"
        return value.to("cpu" if on_host else self.device).double()

    def give(self, value: Tensor) -> Array:
        value = value.to(self.dtype).contiguous()
        return value.numpy() if self.device is None else value.to(self.device)

    def down(self, value: Tensor) -> Tensor:
        """The nearest number of the caller's type that is not above `value`, still in float64."""
        if self.dtype == torch.float64:
            return value
        end = value.detach()
        end = torch.where(end.abs() < NORMAL32, NORMAL32 * end.sign().clamp_max(0), end)
        near = end.to(self.dtype)
        below = torch.where(near > end, near.nextafter(near.new_tensor(-torch.inf)), near)
        return below.double() + (value - value.detach())

    def up(self, value: Tensor) -> Tensor:
        return -self.down(-value)
