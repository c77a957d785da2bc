"""From an ONNX file to a network."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Shape
from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.agreement import MismatchError, check_agreement
from tightmax.readers.builder.graphs import finish
from tightmax.readers.builder.values import Variable, checked, exact
from tightmax.readers.builder.work import limited_work
from tightmax.readers.files import PathLike, locate
from tightmax.readers.loaded import LoadedNetwork, as_tensor, choose_input, choose_output, located
from tightmax.readers.onnx import proto
from tightmax.readers.onnx.interpreter import Interpreter, initializers, kind_of, look_up, needed
from tightmax.readers.onnx.proto import Message
from tightmax.readers.onnx.runtime import ReferenceRuntime, Runtime

# Token ids may pass through these on their way to the embedding table.
_PASSING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def load_file(
    file: PathLike, example_input: Any, perturb: str | int | None, output: str | int | None
) -> LoadedNetwork:
    path = locate(file)
    model = proto.read_model(path)
    with located(str(path)), limited_work():
        graph, interpreter = model.graph, Interpreter(model)
        output_name = choose_output([entry.name for entry in graph.output], output)
        wanted = {output_name}
        nodes = needed(graph.node, wanted)
        interpreter.check_support(nodes)
        _drop_unread(graph, wanted, output_name)
        stored = {tensor.name for tensor in graph.initializer}
        types = {x.name: x.type.tensor_type for x in graph.input if x.name not in stored}
        name = choose_input({k: proto.dtype_of(t.elem_type) for k, t in types.items()}, perturb)
        given = _given_inputs(types, example_input, name)
        scope = initializers(graph, wanted) | {k: _tensor(x) for k, x in given.items()}
        dtype = proto.numpy_type(types[name].elem_type)
        example = scope.get(name)
        if dtype.kind != "f":
            name, example = _cut_at_embedding(model, nodes, scope, name)
            dtype = example.numpy().dtype
        shape = _declared_shape(types[name], name) if example is None else tuple(example.shape)
        if 0 in checked(shape):
            raise InputError(f"the input {name!r} is empty: its shape is {list(shape)}")
        source = scope[name] = Variable(None, (), shape, name)
        interpreter.run(nodes, scope, {})
        simplified, stepwise = finish(source, look_up(scope, output_name))
        given.pop(name, None)

        def rebuild(new: Any) -> LoadedNetwork:
            return load_file(file, example_input if new is None else new, perturb, output)

        def checked_against(kind: type[Runtime]) -> LoadedNetwork:
            runtime = kind(model.SerializeToString(), given, name, output_name)
            network = LoadedNetwork(
                simplified,
                lambda x: runtime(np.asarray(x, dtype)),
                dtype,
                path.name,
                example,
                rebuild,
            )
            check_agreement(network, stepwise, _precision(model))
            return network

        return _with_a_runtime(checked_against)


def _drop_unread(graph: Message, wanted: set[str], output: str) -> None:
    """A runtime would compute the rest too, though nothing has held it to the limits."""
    for index in reversed(range(len(graph.node))):
        if wanted.isdisjoint(graph.node[index].output):
            del graph.node[index]
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name != output:
            del graph.output[index]


def _with_a_runtime(checked_against: Callable[[type[Runtime]], LoadedNetwork]) -> LoadedNetwork:
    """The network on onnxruntime or, where that fails, on ONNX's reference evaluator."""
    try:
        return checked_against(Runtime)
    except InputError as first:
        try:
            network = checked_against(ReferenceRuntime)
        except InputError:
            raise first from None
        if isinstance(first, MismatchError):
            warnings.warn(
                f"{network.name}: onnxruntime and ONNX's reference evaluator give different "
                "outputs for this model; verdicts are about the reference evaluator's",
                stacklevel=4,
            )
        return network


def _tensor(array: np.ndarray) -> Tensor:
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    return torch.tensor(array.astype(np.int64) if is_wide_unsigned else array)


def _declared_shape(declared: Message, name: str) -> Shape:
    if not declared.HasField("shape"):
        raise InputError(f"the input {name!r} has no declared shape; pass an example_input")
    return tuple(max(axis.dim_value, 1) for axis in declared.shape.dim)


def _given_inputs(
    types: Mapping[str, Message], example_input: Any, perturbed: str
) -> dict[str, np.ndarray]:
    """The example's arrays by name, in the model's own types."""
    if not isinstance(example_input, Mapping | None):
        is_several = isinstance(example_input, tuple) or (
            isinstance(example_input, list) and len(types) > 1
        )
        values = example_input if is_several else (example_input,)
        if len(values) > len(types):
            raise InputError(
                f"the example has {len(values)} inputs, but the model has {list(types)}"
            )
        example_input = dict(zip(types, values, strict=False))
    given = {}
    for name, value in (example_input or {}).items():
        if name not in types:
            raise InputError(f"the example names {name!r}, but the inputs are {list(types)}")
        array = as_tensor(value, name).detach().cpu().numpy()
        sizes = [axis.dim_value for axis in types[name].shape.dim]
        fits = len(sizes) == array.ndim and all(
            size <= 0 or size == actual for size, actual in zip(sizes, array.shape, strict=True)
        )
        if types[name].HasField("shape") and not fits:
            declared = [size if size > 0 else "any" for size in sizes]
            raise InputError(
                f"the input {name!r} has shape {declared}, but its example has {list(array.shape)}"
            )
        given[name] = array.astype(proto.numpy_type(types[name].elem_type))
    if missing := [name for name in types if name not in given and name != perturbed]:
        raise UnsupportedError(
            f"only the input {perturbed!r} is perturbed, so {missing} need fixed values; give "
            "them in Python, as tightmax.load(path, {name: array})"
        )
    return given


def _cut_at_embedding(
    model: Message, nodes: list[Message], scope: dict[str, Any], ids: str
) -> tuple[str, Tensor]:
    """Make the lookup of `ids` in an embedding table an input. Returns its name and value."""
    aliases = {ids}
    for node in nodes:
        if kind_of(node) in _PASSING and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif kind_of(node) == "Gather" and node.input[1] in aliases and ids in scope:
            name, known = node.output[0], dict(scope)
            Interpreter(model).run(needed(nodes, {name}), known, {})
            embeddings = exact(known[name], "the embedding table")
            if embeddings.is_floating_point():
                entry = model.graph.input.add(name=name)
                entry.type.tensor_type.elem_type = proto.code_of(embeddings.dtype)
                # Its output now comes from outside, so the lookup's own goes unread.
                node.output[0] = f"{name} (looked up)"
                nodes.remove(node)
                return name, embeddings
    raise UnsupportedError(
        f"the input {ids!r} is not floating-point; to perturb the embeddings of token ids, the "
        "model must look them up in a table, and load needs the ids as its example_input"
    )


def _precision(model: Message) -> float:
    """The machine epsilon of the model's arithmetic, which is never trusted past float32's."""
    graph = model.graph
    codes = {a.i for node in graph.node for a in node.attribute if a.name == "to"}
    codes |= {x.type.tensor_type.elem_type for x in graph.input}
    is_half = proto.FLOAT16 in codes | {tensor.data_type for tensor in graph.initializer}
    return float(np.finfo(np.float16 if is_half else np.float32).eps)
