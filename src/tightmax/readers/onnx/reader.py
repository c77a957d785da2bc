"""From an ONNX file to a network."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tightmax.core.graph import Shape
from tightmax.core.settings import exact_subnormals
from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder.graphs import finish
from tightmax.graph.builder.values import Variable, checked, shape_of
from tightmax.graph.builder.work import limited_work
from tightmax.readers.agreement import check_load
from tightmax.readers.files import PathLike, locate
from tightmax.readers.loaded import (
    LoadedNetwork,
    Ports,
    as_tensor,
    choose_input,
    choose_output,
    coarsest,
    located,
)
from tightmax.readers.onnx import proto
from tightmax.readers.onnx.interpreter import Interpreter, initializers, kind_of, look_up, needed
from tightmax.readers.onnx.proto import Message
from tightmax.readers.onnx.runtime import Session
from tightmax.readers.onnx.typed import Typed, torch_type

# Token ids may pass through these on their way to the embedding table.
_PASSING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@exact_subnormals()
def load_file(
    file: PathLike,
    example_input: Any,
    perturb: str | int | None,
    output: str | int | None,
    wanted_shape: Shape = (),
) -> LoadedNetwork:
    """Without an example, the input's dynamic axes are those of `wanted_shape`, or else 1."""
    path = locate(file)
    model = proto.read_model(path)
    with located(str(path)), limited_work():
        graph, interpreter = model.graph, Interpreter(model)
        outputs = tuple(entry.name for entry in graph.output)
        output_name = choose_output(outputs, output)
        wanted = {output_name}
        nodes = needed(graph.node, wanted)
        interpreter.check_support(nodes)
        _drop_unread(graph, wanted, output_name)
        stored = {tensor.name for tensor in graph.initializer}
        types = {x.name: x.type.tensor_type for x in graph.input if x.name not in stored}
        dtypes = {name: proto.dtype_of(declared.elem_type) for name, declared in types.items()}
        name = input_name = choose_input({k: torch_type(t) for k, t in dtypes.items()}, perturb)
        given = _given_inputs(types, example_input, name)
        scope = initializers(graph, wanted) | {k: Typed.stored(x) for k, x in given.items()}
        example, dtype = scope.get(name), dtypes[name]
        if dtype.kind != "f":
            name, example = _cut_at_embedding(model, nodes, scope, name)
            dtype = example.dtype
        shape = shape_of(example.value) if example else _declared(types[name], name, wanted_shape)
        if 0 in checked(shape):
            raise InputError(f"the input {name!r} is empty: its shape is {list(shape)}")
        source = Variable(None, (), shape, name)
        scope[name] = Typed(source, dtype)
        interpreter.run(nodes, scope, {})
        result = look_up(scope, output_name)
        simplified, stepwise = finish(source, result.value)
        content = model.SerializeToString()

        def on(session: Session) -> Callable[[np.ndarray], np.ndarray]:
            return lambda x: session.run(given | {name: np.asarray(x, dtype)})[0]

        def rebuild(new: Any) -> LoadedNetwork:
            inputs = example_input if new is None else new
            return load_file(file, inputs, input_name, output, wanted_shape)

        network = LoadedNetwork(
            simplified,
            on(Session(content)),
            dtype,
            path.name,
            as_tensor(example.array, name) if example else None,
            rebuild,
            Ports(input_name, output_name, outputs, result.dtype.name, output is not None, True),
            optimised=on(Session(content, optimised=True)),
            stepwise=stepwise,
            coarsest=coarsest(map(torch_type, {dtype, *interpreter.types})),
        )
        check_load(network, network.example)
    return network


def _drop_unread(graph: Message, wanted: set[str], output: str) -> None:
    """A runtime would compute the rest too, though nothing has held it to the limits."""
    for index in reversed(range(len(graph.node))):
        if wanted.isdisjoint(graph.node[index].output):
            del graph.node[index]
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name != output:
            del graph.output[index]


def _declared(declared: Message, name: str, wanted: Shape) -> Shape:
    if not declared.HasField("shape"):
        if wanted:
            return wanted
        raise InputError(f"the input {name!r} has no declared shape; pass an example_input")
    sizes = [axis.dim_value for axis in declared.shape.dim]
    dynamic = wanted if len(wanted) == len(sizes) else [1] * len(sizes)
    return tuple(size if size > 0 else other for size, other in zip(sizes, dynamic, strict=True))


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
        given[name] = array.astype(proto.dtype_of(types[name].elem_type))
    if missing := [name for name in types if name not in given and name != perturbed]:
        raise UnsupportedError(
            f"only the input {perturbed!r} is perturbed, so {missing} need fixed values; give "
            "them in Python, as tightmax.load(path, {name: array})"
        )
    return given


def _cut_at_embedding(
    model: Message, nodes: list[Message], scope: dict[str, Any], ids: str
) -> tuple[str, Typed]:
    """Make the lookup of `ids` in an embedding table an input. Returns its name and value."""
    aliases = {ids}
    for node in nodes:
        if kind_of(node) in _PASSING and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif kind_of(node) == "Gather" and node.input[1] in aliases and ids in scope:
            name, known = node.output[0], dict(scope)
            Interpreter(model).run(needed(nodes, {name}), known, {})
            embeddings = look_up(known, name)
            if embeddings.array is not None and embeddings.dtype.kind == "f":
                entry = model.graph.input.add(name=name)
                entry.type.tensor_type.elem_type = np_dtype_to_tensor_dtype(embeddings.dtype)
                # Its output now comes from outside, so the lookup's own goes unread.
                node.output[0] = f"{name} (looked up)"
                nodes.remove(node)
                return name, embeddings
    raise UnsupportedError(
        f"the input {ids!r} is not floating-point; to perturb the embeddings of token ids, the "
        "model must look them up in a table, and load needs the ids as its example_input"
    )
