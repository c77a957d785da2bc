"""From a PyTorch module to a network."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node

from tightmax.core.graph import Graph
from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.agreement import check_agreement
from tightmax.readers.builder.graphs import finish
from tightmax.readers.builder.values import Variable, checked, exact
from tightmax.readers.loaded import LoadedNetwork, choose_input, first_line, located
from tightmax.readers.pytorch.calls import Call, ReplacedLookup, borrowed, export
from tightmax.readers.pytorch.program import Program

_NUMPY_TYPES = {torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}


def load_module(
    module: Any,
    example_input: Any,
    perturb: str | int | None,
    output: str | int | None,
    trainable: bool,
) -> LoadedNetwork:
    if not isinstance(module, nn.Module):
        raise InputError(
            f"the model must be an ONNX path or a torch.nn.Module, not {type(module).__name__}"
        )
    if example_input is None:
        raise InputError("a torch.nn.Module needs an example input: load(module, example_input)")
    with located(type(module).__name__):
        call = Call(module, example_input, output)
        tensors = call.tensors(example_input)
        name = choose_input({name: x.dtype for name, x in tensors.items()}, perturb)
        program = Program(export(call, tuple(tensors.values())))
        source, earlier = program.inputs[call.names.index(name)], None
        if not tensors[name].is_floating_point():
            if (lookup := program.lookup(source)) is None:
                raise UnsupportedError(
                    f"the input {name!r} is not floating-point, and no embedding looks it up"
                )
            source, earlier = lookup
        network, stepwise = _Reading(call, program, name, source, earlier, trainable).build(tensors)
        precision = max(np.finfo(network.dtype).eps, np.finfo(np.float32).eps)
        check_agreement(network, stepwise, float(precision))
    return network


@dataclass(frozen=True)
class _Reading:
    """All that stays the same while the module's weights change.

    The perturbed value is `source`: the input `name`, or the lookup of its token ids that runs
    after `earlier` other lookups.
    """

    call: Call
    program: Program
    name: str
    source: Node
    earlier: int | None
    trainable: bool

    def build(self, tensors: dict[str, Tensor]) -> tuple[LoadedNetwork, Graph]:
        # Copies, so that the graph and the replayed original agree whatever the module does next.
        with torch.set_grad_enabled(self.trainable):
            weights = self.call.weights()
            copies = {key: x.clone() for key, x in {id(x): x for x in weights.values()}.items()}
            weights = {name: copies[id(x)] for name, x in weights.items()}
            stored = self.program.stored_values(weights)
            stored.update(zip(self.program.inputs, tensors.values(), strict=True))
            known: dict[Node, Any] = {node: x.cpu() for node, x in stored.items()}
            example = exact(self.program.run(known, self.source), "the embedding table")
            dtype = self.source.meta["val"].dtype
            if dtype not in _NUMPY_TYPES:
                raise UnsupportedError(f"{dtype} is not supported; convert it with module.float()")
            variable = known[self.source] = Variable(None, (), checked(example.shape), self.name)
            graph, stepwise = finish(variable, self.program.run(known, self.program.output))

        def original(x: np.ndarray) -> np.ndarray:
            return self._replay(weights, tensors, torch.tensor(x, dtype=dtype))

        def rebuild(example_input: Any) -> LoadedNetwork:
            return self._rebuild(tensors, example_input)

        title, numpy_type = type(self.call.model).__name__, np.dtype(_NUMPY_TYPES[dtype])
        return LoadedNetwork(graph, original, numpy_type, title, example, rebuild), stepwise

    def _rebuild(self, before: dict[str, Tensor], example_input: Any) -> LoadedNetwork:
        with located(type(self.call.model).__name__):
            tensors = before if example_input is None else self.call.tensors(example_input)
            for name, x in tensors.items():
                if (x.shape, x.dtype) != (before[name].shape, before[name].dtype):
                    raise InputError(
                        f"the input {name!r} was loaded as {before[name].dtype} of shape "
                        f"{list(before[name].shape)}; for another shape or type, load it again"
                    )
            return self.build(tensors)[0]

    def _replay(
        self, weights: dict[str, Tensor], tensors: dict[str, Tensor], x: Tensor
    ) -> np.ndarray:
        x = x.to(tensors[self.name].device)
        inputs = tensors | {self.name: x} if self.earlier is None else tensors
        lookup = nullcontext() if self.earlier is None else ReplacedLookup(self.earlier, x)
        try:
            with borrowed(self.call), torch.no_grad(), lookup:
                y = torch.func.functional_call(self.call, weights, tuple(inputs.values()))
        except Exception as error:  # The user's code can raise anything.
            raise InputError(f"the model does not run: {first_line(error)}") from error
        return y.detach().cpu().numpy()
