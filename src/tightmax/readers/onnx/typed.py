"""A tensor of an ONNX graph: its value for the builder, and what the model itself holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.graph.builder.constants import lift
from tightmax.graph.builder.values import is_discrete, is_fixed


@dataclass(frozen=True, eq=False)
class Typed:
    """`value` may be a list, for a sequence. A constant tensor also has `array`."""

    value: Any
    dtype: np.dtype
    array: np.ndarray | None = None

    @classmethod
    def stored(cls, array: Any) -> Typed:
        array = np.asarray(array)
        return cls(as_torch(array), array.dtype, array)

    @classmethod
    def built(cls, value: Any, dtype: np.dtype) -> Typed:
        """What a rule made. `dtype` serves unless that is a tensor of integers or booleans."""
        if is_discrete(value):
            return cls.stored(value.numpy())
        if is_fixed(value):
            with np.errstate(all="ignore"):
                return cls(value, dtype, lift(value).value.numpy().astype(dtype))
        return cls(value, dtype)


def as_torch(array: np.ndarray) -> Tensor:
    """torch has few operators for wide unsigned types. The largest numbers become floats."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.float64 if array.max(initial=0) >= 2**63 else np.int64)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def torch_type(dtype: np.dtype) -> torch.dtype:
    return as_torch(np.empty(0, dtype)).dtype
