"""Calls and exports a user's module, and leaves it as it was."""

import inspect
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.loaded import as_tensor, choose_output, first_line


class Call(nn.Module):
    """The module as a function from the example's distinct tensors to one output tensor.

    A tensor that is passed several times, as in self-attention, is one input.
    """

    def __init__(self, model: nn.Module, example_input: Any, output: str | int | None) -> None:
        super().__init__()
        self.model, self.output = model, output
        self.by_name = isinstance(example_input, Mapping)
        arguments = self._arguments(example_input)
        self.settings = {k: v for k, v in arguments.items() if not isinstance(v, Tensor)}
        firsts: dict[int, str] = {}
        self.sources = {k: firsts.setdefault(id(v), k) for k, v in arguments.items()}
        self.names = [name for name in firsts.values() if name not in self.settings]

    def _arguments(self, example_input: Any) -> dict[str, Any]:
        if isinstance(example_input, Mapping):
            arguments = dict(example_input)
        else:
            is_several = isinstance(example_input, tuple) or (
                isinstance(example_input, list)
                and any(isinstance(x, Tensor) for x in example_input)
            )
            values = example_input if is_several else (as_array(example_input),)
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
        tensor, weights = as_tensor(array, name), next(self.model.parameters(), torch.zeros(()))
        return tensor.to(weights) if tensor.is_floating_point() else tensor.to(weights.device)

    def tensors(self, example_input: Any) -> dict[str, Tensor]:
        """Copies of the example's tensors, in the order that `forward` takes them."""
        arguments = self._arguments(example_input)
        if any(not isinstance(arguments.get(name), Tensor) for name in self.names):
            raise InputError(f"the example must give the inputs {self.names}")
        return {name: arguments[name].detach().clone() for name in self.names}

    def forward(self, *tensors: Tensor) -> Tensor:
        given = {name: x.clone() for name, x in zip(self.names, tensors, strict=True)}
        arguments = {
            name: self.settings[name] if name in self.settings else given[source]
            for name, source in self.sources.items()
        }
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
        outputs = {name: value for name, value in result.items() if isinstance(value, Tensor)}
        return outputs[choose_output(list(outputs), self.output)]

    def weights(self) -> dict[str, Tensor]:
        return dict(self.named_parameters(remove_duplicate=False)) | dict(
            self.named_buffers(remove_duplicate=False)
        )


def as_array(value: Any) -> Tensor | np.ndarray:
    return value if isinstance(value, Tensor) else as_tensor(value, "example_input").numpy()


def _use_mask_as_given(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Stop a transformer from testing whether its mask is causal, which cannot be exported."""
    hint = "is_causal" if isinstance(module, nn.TransformerEncoder) else "tgt_is_causal"
    parameters = list(inspect.signature(module.forward).parameters)
    if hint not in parameters:
        return args, kwargs
    kwargs = kwargs | dict(zip(parameters, args, strict=False))
    return (), kwargs | {hint: bool(kwargs.get(hint))}


@contextmanager
def borrowed(call: Call) -> Iterator[None]:
    """Evaluation mode, without PyTorch's fused attention. Every attribute is put back after."""
    with ExitStack() as undo:
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for module in call.modules():
            undo.callback(_restore, vars(module), dict(vars(module)))
            if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
                undo.enter_context(
                    module.register_forward_pre_hook(_use_mask_as_given, with_kwargs=True)
                )
            module.training = False
        yield


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the exporter's own warnings and log, which a user of tightmax cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def export(call: Call, tensors: tuple[Tensor, ...]) -> ExportedProgram:
    try:
        with borrowed(call), quietly():
            return torch.export.export(call, tensors, strict=False)
    except InputError:
        raise
    except Exception as error:  # The user's code and the exporter can raise anything.
        cause = first_line(error)
        if "data-dependent" in cause:
            cause = "its control flow or shapes depend on the values in a tensor"
        raise UnsupportedError(
            f"{_failing_layer(call, error)} cannot be exported: {cause}"
        ) from error


def _failing_layer(call: Call, error: BaseException) -> str:
    names = {id(module): name for name, module in call.model.named_modules()}
    place = "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if id(module) in names and not frame.f_code.co_name.startswith("_"):
            layer = f"layer {names[id(module)]!r}" if names[id(module)] else "the model"
            place = f"{layer} ({type(module).__name__}, {frame.f_code.co_filename} line {line})"
    return place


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
