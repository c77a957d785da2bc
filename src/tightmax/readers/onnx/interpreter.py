"""Runs an ONNX graph on the builder's values."""

import inspect
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

from tightmax.errors import InputError, UnsupportedError
from tightmax.readers.builder.values import check_total, exact, label, shape_of
from tightmax.readers.loaded import located, unsupported_operators
from tightmax.readers.onnx import elementwise, layers, shapes  # noqa: F401 (they fill RULES)
from tightmax.readers.onnx.proto import Message, attribute_of, subgraphs, tensor_of
from tightmax.readers.onnx.registry import RULES
from tightmax.readers.onnx.support import MAX_DEPTH, MAX_NODES, OPSETS

Scope = MutableMapping[str, Any]
_STANDARD = ("", "ai.onnx")


def supported_names() -> set[str]:
    return {*RULES, "If"}


def kind_of(node: Message) -> str:
    kind = str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
    return kind if kind.isprintable() else repr(kind)


def name_of(node: Message) -> str:
    return node.name or next(iter(node.output), "")


def needed(nodes: Sequence[Message], wanted: set[str]) -> list[Message]:
    """The nodes that `wanted` is computed from, in order. `wanted` gains all that they read."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(name for name in node.input if name)
            for graph in subgraphs(node):
                wanted.update(output.name for output in graph.output)
                needed(graph.node, wanted)
    return kept[::-1]


@cache
def _parameters(kind: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(RULES[kind]).parameters


class Interpreter:
    """One pass over one model. It counts nodes and elements against the stated limits."""

    def __init__(self, model: Message) -> None:
        versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
        self.opset = max(versions, default=OPSETS[1])
        if not OPSETS[0] <= self.opset <= OPSETS[1]:
            raise UnsupportedError(
                f"it uses opset {self.opset}, and opsets {OPSETS[0]} to {OPSETS[1]} are supported"
            )
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.nodes = self.elements = 0

    def _function(self, node: Message) -> Message | None:
        if kind_of(node) in supported_names():
            return None
        return self.functions.get((node.domain, node.op_type, node.overload))

    def check_support(self, nodes: Sequence[Message]) -> None:
        """Refuse the model with one message that lists every missing operator."""
        missing: dict[str, list[str]] = {}
        pending, seen, supported = list(nodes), set(), supported_names()
        for node in pending:
            pending += [inner for graph in subgraphs(node) for inner in graph.node]
            if kind_of(node) in supported:
                continue
            if (function := self._function(node)) is None:
                missing.setdefault(kind_of(node), []).append(name_of(node))
            elif id(function) not in seen:
                seen.add(id(function))
                pending += function.node
        if missing:
            raise unsupported_operators(missing, "node")

    def run(
        self,
        nodes: Sequence[Message],
        scope: Scope,
        bound: Mapping[str, Any],
        depth: int = 0,
    ) -> None:
        """Add each node's outputs to `scope`. `bound` holds the calling function's attributes."""
        if depth > MAX_DEPTH:
            raise InputError(f"branches and functions nest deeper than the limit of {MAX_DEPTH}")
        self.nodes += len(nodes)
        if self.nodes > MAX_NODES:
            raise InputError(f"the model is over the limit of {MAX_NODES:,} nodes")
        for node in nodes:
            # An error names only the outermost node, however deep the calls go.
            with nullcontext() if depth else located(f"node {name_of(node)!r} ({kind_of(node)})"):
                result = self._evaluate(node, scope, bound, depth)
                results = result if isinstance(result, tuple) else (result,)
                self._count(results[: len(node.output)])
            label(results, name_of(node))
            scope.update(zip(node.output, results, strict=False))
            for name in node.output[len(results) :]:
                scope[name] = UnsupportedError(
                    f"the output {name!r} of {node.op_type} is not supported"
                )

    def _count(self, results: Sequence[Any]) -> None:
        tensors = [x for item in results for x in (item if isinstance(item, list) else [item])]
        self.elements += sum(math.prod(shape_of(x)) for x in tensors)
        check_total(self.elements)

    def _evaluate(self, node: Message, scope: Scope, bound: Mapping[str, Any], depth: int) -> Any:
        inputs = [look_up(scope, name) if name else None for name in node.input]
        attributes = {
            a.name: bound[a.ref_attr_name] if a.ref_attr_name else attribute_of(a)
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in bound
        }
        if (function := self._function(node)) is not None:
            inner: Scope = dict.fromkeys(function.input)
            inner.update(zip(function.input, inputs, strict=False))
            defaults = {a.name: attribute_of(a) for a in function.attribute_proto}
            self.run(function.node, inner, defaults | attributes, depth + 1)
            return tuple(look_up(inner, name) for name in function.output)
        if node.op_type == "If":
            condition = exact(look_up(scope, node.input[0]), "its condition")
            branch = attributes["then_branch" if condition else "else_branch"]
            inner = ChainMap(initializers(branch), scope)
            self.run(branch.node, inner, bound, depth + 1)
            return tuple(look_up(inner, output.name) for output in branch.output)
        context = {"opset": self.opset, "outputs": len(node.output)}
        attributes |= {key: context[key] for key in context if key in _parameters(node.op_type)}
        return RULES[node.op_type](*inputs, **attributes)


def look_up(scope: Scope, name: str) -> Any:
    if name not in scope:
        raise InputError(f"no input, weight or earlier node gives the tensor {name!r}")
    if isinstance(scope[name], UnsupportedError):
        raise scope[name]
    return scope[name]


def initializers(graph: Message, wanted: set[str] | None = None) -> dict[str, Any]:
    if graph.sparse_initializer:
        raise UnsupportedError("sparse weights are not supported")
    tensors = {}
    for tensor in graph.initializer:
        if wanted is None or tensor.name in wanted:
            with located(f"weight {tensor.name!r}"):
                tensors[tensor.name] = tensor_of(tensor)
    return tensors
