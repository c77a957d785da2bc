"""Calls a user's module, and leaves it as it was."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tightmax.errors import InputError
from tightmax.readers.loaded import as_tensor
from tightmax.readers.pytorch.state import State
from tightmax.readers.pytorch.steps import among
from tightmax.readers.pytorch.twin import Twins

# torch keeps a few flags of its modes in globals, and each run borrows the module's attributes.
_RUNNING = threading.RLock()


class Call:
    """The module as it is now, as a function from the example's distinct tensors to its outputs.

    A tensor that is passed several times, as in self-attention, is one input.
    """

    def __init__(self, module: nn.Module, example_input: Any) -> None:
        if any(
            nn.parameter.is_lazy(x) or x.is_meta for x in (*module.parameters(), *module.buffers())
        ):
            raise InputError("it has weights without values; initialise or load them first")
        self.model = module
        self.by_name = isinstance(example_input, Mapping)
        arguments = self._arguments(example_input)
        self.settings = {k: v for k, v in arguments.items() if not isinstance(v, Tensor)}
        with _RUNNING:
            self._state, self._inputs = State(module), State(self.settings)
        self.twins = Twins(self._state.tensors | self._inputs.tensors)
        self.draws_numbers = False  # at random, though no output may read them
        firsts: dict[int, str] = {}
        self.sources = {k: firsts.setdefault(id(v), k) for k, v in arguments.items()}
        nested = among(list(self.settings.values()), Tensor)
        self._repeated = {id(x): firsts[id(x)] for x in nested if id(x) in firsts}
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
            uncompiled: Any = getattr(self.model, "_orig_mod", self.model)
            parameters = inspect.signature(uncompiled.forward).parameters.values()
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
        def filled(x: Tensor) -> Tensor:
            return tensors[self._repeated[id(x)]] if id(x) in self._repeated else x

        settings = tree_map_only(Tensor, filled, self.settings) if self._repeated else self.settings
        return {
            name: settings[name] if name in settings else tensors[source]
            for name, source in self.sources.items()
        }

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs by name. The model may write to `tensors`."""
        arguments = self._filled(tensors)
        with self.twins:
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
        return {name: self.twins.of(x) for name, x in result.items() if isinstance(x, Tensor)}

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """Around each call. Under any mode, such as `device`, attention takes no fast path."""
        state, inputs = self._state.in_place(keep=True), self._inputs.in_place(keep=False)
        with _RUNNING, _uncompiled(), state, inputs, torch.no_grad(), device:
            yield

    def end_training(self) -> None:
        """With the model's own `eval`, which may do more or less than set each flag."""
        pending = [self.model] if any(x.training for x in self.model.modules()) else []
        while pending:
            layer = pending.pop()
            try:
                with self.twins:
                    layer.eval()
            except NotImplementedError:  # an exported program has its mode built in
                layer.training = False
                pending += layer.children()


def _uncompiled() -> Any:
    """To ask for that would import the compiler, which takes a second."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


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
