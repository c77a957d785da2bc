"""From a PyTorch module to a network."""

from contextlib import nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from tightmax.core.settings import exact_subnormals
from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder.graphs import finish
from tightmax.graph.builder.values import Variable, checked, in_order
from tightmax.readers.agreement import check_load
from tightmax.readers.loaded import (
    LoadedNetwork,
    Ports,
    choose_input,
    choose_output,
    coarsest,
    first_line,
    located,
)
from tightmax.readers.pytorch.calls import Call, ReplacedLookup
from tightmax.readers.pytorch.program import Program
from tightmax.readers.pytorch.tracer import Tracer

_NUMPY_TYPES: dict[torch.dtype, Any] = {
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


@exact_subnormals()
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
    title = type(module).__name__
    with located(title):
        call = Call(module, example_input)
        name = choose_input({name: x.dtype for name, x in call.tensors.items()}, perturb)
        tracer = Tracer(call, name)
        outputs = tracer.run()
        if (source := tracer.source) is None:
            raise UnsupportedError(
                f"the input {name!r} is not floating-point, and no embedding looks it up"
            )
        chosen, (dtype,), earlier = (
            choose_output(list(outputs), output),
            source.dtypes,
            tracer.earlier,
        )
        if dtype not in _NUMPY_TYPES:
            raise UnsupportedError(f"{dtype} is not supported; convert it with module.float()")
        # A cast to a type that neither the input nor a weight has is quantisation, not rounding.
        own = {dtype, torch.float32, *(x.dtype for x in call.model.parameters())}
        variable = Variable(None, (), checked(source.shapes[0]), name)
        program = Program(torch.finfo(coarsest(own & set(_NUMPY_TYPES))).eps, {source: variable})
        with torch.set_grad_enabled(trainable):
            program.run(tracer.example)
            graph, stepwise = finish(variable, program.run(outputs[chosen]))
        types = [x for step in in_order(outputs[chosen]) if step.moves for x in step.dtypes]
        output_type = str(outputs[chosen].dtypes[0]).removeprefix("torch.")

        def original(x: np.ndarray) -> np.ndarray:
            point = torch.from_numpy(np.array(x, dtype=np.float64)).to(dtype)
            return _replay(call, name, earlier, chosen, point)

        def rebuild(new: Any) -> LoadedNetwork:
            given = example_input if new is None else new
            return load_module(module, given, name, output, trainable)

        network = LoadedNetwork(
            graph,
            original,
            np.dtype(_NUMPY_TYPES[dtype]),
            title,
            program.computed[tracer.example].clone(),
            rebuild,
            Ports(name, chosen, tuple(outputs), output_type, output is not None, is_file=False),
            stepwise=stepwise,
            coarsest=coarsest([dtype, *types]),
        )
        check_load(network, network.example)
    return network


@exact_subnormals()
def _replay(call: Call, name: str, earlier: int | None, output: str, x: Tensor) -> np.ndarray:
    """With `x` as the input `name`, or as its lookup that runs after `earlier` others."""
    tensors = {name: value.clone() for name, value in call.tensors.items()}
    x = x.to(tensors[name].device)
    if earlier is None:
        tensors[name].copy_(x)
    lookup = nullcontext() if earlier is None else ReplacedLookup(earlier, x)
    try:
        with call.running(x.device), torch.random.fork_rng([], call.draws_numbers), lookup:
            y = call(tensors)[output].detach().cpu()
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"the model does not run: {first_line(error)}") from error
    is_foreign = y.is_floating_point() and y.dtype not in (torch.float16, torch.float64)
    return (y.float() if is_foreign else y).numpy().copy()
