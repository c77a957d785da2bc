"""Calls a private copy of a user's module."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tightmax.readers.loaded import as_tensor
from tightmax.readers.pytorch.twin import Copier

# torch keeps a few flags of its tracing modes in globals, and a module may keep state of its own.
_RUNNING = threading.RLock()


class Call:
    """The module as it is now, as a function from the example's distinct tensors to its outputs.

    A tensor that is passed several times, as in self-attention, is one input.
    """

    def __init__(self, module: nn.Module, example_input: Any) -> None:
        copier = Copier()
        self.model: nn.Module = copier(module)
        self.by_name = isinstance(example_input, Mapping)
        arguments = self._arguments(example_input)
        self.settings = copier({k: v for k, v in arguments.items() if not isinstance(v, Tensor)})
        self.originals = copier.originals
        self.draws_numbers = False  # at random, though no output may read them
        firsts: dict[int, str] = {}
        self.sources = {k: firsts.setdefault(id(v), k) for k, v in arguments.items()}
        self.tensors: dict[str, Tensor] = {
            name: arguments[name].detach().clone()
            for name in firsts.values()
            if name not in self.settings
        }

    def _arguments(self, example_input: Any) -> dict[str, Any]:
        if isinstance(example_input, Mapping):
            arguments = dict(example_input)
        else:
            is_several = isinstance(example_input, tuple) or (
                isinstance(example_input, list)
                and any(isinstance(x, Tensor) for x in example_input)
            )
            values = example_input if is_several else (_as_array(example_input),)
            parameters = inspect.signature(self.model.forward).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            names += [f"input {position}" for position in range(len(names), len(values))]
            arguments = dict(zip(names, values, strict=False))
        arrays = {
            id(v): self._like_weights(v, k)
            for k, v in arguments.items()
            if isinstance(v, np.ndarray)
        }
        return {name: arrays.get(id(value), value) for name, value in arguments.items()}

    def _like_weights(self, array: np.ndarray, name: str) -> Tensor:
        floats = (x for x in self.model.parameters() if x.is_floating_point())
        tensor, weights = as_tensor(array, name), next(floats, torch.zeros(()))
        return tensor.to(weights) if tensor.is_floating_point() else tensor.to(weights.device)

    def _filled(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            name: self.settings[name] if name in self.settings else tensors[source]
            for name, source in self.sources.items()
        }

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs by name. The model may write to `tensors`."""
        arguments = self._filled(tensors)
        result = self.model(**arguments) if self.by_name else self.model(*arguments.values())
        if isinstance(result, tuple | list):
            fields = getattr(result, "_fields", map(str, range(len(result))))
            result = dict(zip(fields, result, strict=True))
        elif not isinstance(result, Mapping):
            result = (
                {"output": result}
                if isinstance(result, Tensor)
                else getattr(result, "__dict__", {})
            )
        return {name: value for name, value in result.items() if isinstance(value, Tensor)}


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Around each call. Under `torch.device`, as under any mode, attention takes no fast path."""
    with _RUNNING, torch.no_grad(), device:
        yield


def _as_array(value: Any) -> Tensor | np.ndarray:
    return value if isinstance(value, Tensor) else as_tensor(value, "example_input").numpy()


class ReplacedLookup(TorchFunctionMode):
    """Makes the embedding lookup that comes after `earlier` others return `embeddings`."""

    def __init__(self, earlier: int, embeddings: Tensor) -> None:
        super().__init__()
        self.earlier, self.embeddings = earlier, embeddings

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (nn.functional.embedding, torch.embedding):
            self.earlier -= 1
            if self.earlier == -1:
                return self.embeddings
        return func(*args, **(kwargs or {}))
