"""Runs an exported program on the builder's values."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

from tightmax.errors import UnsupportedError
from tightmax.readers.builder import discrete, movement
from tightmax.readers.builder.values import Value, is_discrete, label
from tightmax.readers.loaded import located, unsupported_operators
from tightmax.readers.pytorch import rules
from tightmax.readers.pytorch.calls import quietly

_KNOWN = {
    *rules.RULES,
    *rules.RESHAPES,
    *rules.BROADCASTS,
    *rules.CASTS,
    *rules.SPLITS,
    *rules.FILLS,
    *rules.FACTORIES,
    *rules.MOVES,
}
# Token ids may pass through these on their way to the embedding table.
_PASSING = {*rules.RESHAPES, *rules.CASTS, "permute", "slice", "t", "transpose", "numpy_T"}
_ROUNDS_OF_DECOMPOSITION = 3


def kind_of(node: Node) -> str:
    """`add` for `aten.add.Tensor`, and the full name of anything that is not from ATen."""
    name = str(node.target)
    return name.split(".")[1] if name.startswith("aten.") and name != "aten.view.dtype" else name


def layer_of(node: Node) -> str:
    """The path of the innermost module that made `node`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("model").removeprefix(".") or node.name if paths else node.name


def _is_whole(node: Node) -> bool:
    """Whether `node` computes only with integers and booleans, which torch does exactly."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return False
    values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return all(is_discrete(x) for x in flat)


def _needed(output: Node) -> list[Node]:
    wanted = {output}
    for node in reversed(output.graph.nodes):
        if node in wanted:
            wanted.update(node.all_input_nodes)
    return [node for node in output.graph.nodes if node in wanted and node.op == "call_function"]


def _needs_rewriting(node: Node) -> bool:
    """Whether `node` may write to a tensor in place, or holds a graph of its own."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    name = kind_of(node)
    writes = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    has_destination = "out" in node.kwargs or str(node.target).endswith("out")
    is_foreign = not str(node.target).startswith("aten.")
    return (writes and name != "detach_") or has_destination or is_foreign


class Program:
    """An exported program, in operators that all have rules."""

    def __init__(self, exported: ExportedProgram) -> None:
        if any(map(_needs_rewriting, exported.graph.nodes)):
            with quietly():
                exported = exported.run_decompositions({})
        self._adopt(exported)
        missing = self._missing()
        for _ in range(_ROUNDS_OF_DECOMPOSITION if missing else 0):
            table = torch.export.default_decompositions()
            rewrites = {x.target: table[x.target] for x in self._missing() if x.target in table}
            if not rewrites:
                break
            with quietly():
                self._adopt(self.exported.run_decompositions(rewrites))
        if remaining := self._missing():
            # The message names the user's operators, and not the parts that they were split into.
            layers = {layer_of(node) for node in remaining}
            places: dict[str, list[str]] = {}
            for node in [x for x in missing if layer_of(x) in layers] or remaining:
                places.setdefault(kind_of(node), []).append(layer_of(node))
            raise unsupported_operators(places, "layer")

    def _adopt(self, exported: ExportedProgram) -> None:
        self.exported, signature = exported, exported.graph_signature
        nodes = {node.name: node for node in exported.graph.nodes}
        specs = signature.input_specs
        self.inputs = [nodes[s.arg.name] for s in specs if s.kind == InputKind.USER_INPUT]
        self._stored = {nodes[s.arg.name]: s.target for s in specs if s.target is not None}
        (output,) = (s for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT)
        self.output = nodes[output.arg.name]

    def _missing(self) -> list[Node]:
        return [
            node
            for node in _needed(self.output)
            if not (kind_of(node) in _KNOWN or node.target is operator.getitem or _is_whole(node))
        ]

    def lookup(self, ids: Node) -> tuple[Node, int] | None:
        """The embedding lookup of `ids`, and the number of other lookups that run before it."""
        aliases, earlier = {ids}, 0
        for node in ids.graph.nodes:
            if kind_of(node) in _PASSING and node.args[0] in aliases:
                aliases.add(node)
            elif kind_of(node) == "embedding":
                if node.args[1] in aliases:
                    return node, earlier
                earlier += 1
        return None

    def stored_values(self, weights: Mapping[str, Tensor]) -> dict[Node, Tensor]:
        """The value of each parameter, buffer and constant. `weights` has the module's own."""
        return {
            node: weights[name]
            if name in weights
            else self.exported.constants[name].detach().clone()
            for node, name in self._stored.items()
        }

    def run(self, known: Mapping[Node, Any], output: Node) -> Value:
        values = dict(known)
        for node in _needed(output):
            if node not in values:
                with located(f"layer {layer_of(node)!r} ({kind_of(node)})"):
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = _evaluate(node, args, dict(kwargs))
                label(values[node], layer_of(node))
        return values[output]


def _evaluate(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    kind = kind_of(node)
    result: Any = node.meta.get("val")
    target: Any = node.target
    if target is operator.getitem:
        if args[1] >= len(args[0]):
            raise UnsupportedError("only the first result of this operator is supported")
        return args[0][args[1]]
    if kind in rules.CASTS:
        return discrete.cast(args[0], result.dtype)
    if kind in rules.FILLS:
        return torch.full(result.shape, rules.FILLS[kind], dtype=result.dtype)
    if kind in rules.FACTORIES or _is_whole(node):
        return target(*args, **(kwargs | ({"device": "cpu"} if "device" in kwargs else {})))
    if kind in rules.RESHAPES:
        return movement.reshape(args[0], result.shape)
    if kind in rules.BROADCASTS:
        return movement.broadcast(args[0], result.shape)
    if kind in rules.SPLITS:
        axis = args[2] if len(args) > 2 else 0
        return movement.split(args[0], axis, [piece.shape[axis] for piece in result])
    if kind in rules.MOVES:
        return movement.rearrange(args[0], lambda x: target(x, *args[1:], **kwargs))
    if kind == "rms_norm":
        x, shape, gain, eps = (*args, None, None)[:4]
        computing = torch.promote_types(result.dtype, torch.float32)
        args = x, shape, gain, torch.finfo(computing).eps if eps is None else eps
    value = rules.RULES[kind](*args, **kwargs)
    return discrete.cast(value, result.dtype) if isinstance(result, Tensor) else value
