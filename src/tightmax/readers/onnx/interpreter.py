"""Runs an ONNX graph on the builder's values."""

import inspect
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from tightmax.errors import InputError, UnsupportedError
from tightmax.graph.builder import discrete
from tightmax.graph.builder.values import check_total, exact, is_discrete, label, shape_of
from tightmax.readers.loaded import located, unsupported_operators
from tightmax.readers.onnx import layers, shapes  # noqa: F401 (they fill RULES)
from tightmax.readers.onnx.elementwise import ELEMENTWISE
from tightmax.readers.onnx.proto import Message, array_of, attribute_of, dtype_of, subgraphs
from tightmax.readers.onnx.registry import RULES
from tightmax.readers.onnx.runtime import NodeRunner
from tightmax.readers.onnx.support import MAX_DEPTH, MAX_NODES, OPSETS
from tightmax.readers.onnx.typed import Typed, torch_type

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
        self.types: set[np.dtype] = set()  # that the model rounds to
        self._runtime = NodeRunner(self.opset)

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
        bound: Mapping[str, Message],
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
                results = self._evaluate(node, scope, bound, depth)
                self._count([x.value for x in results[: len(node.output)]])
            label([x.value for x in results], name_of(node))
            scope.update(zip(node.output, results, strict=False))
            for name in node.output[len(results) :]:
                scope[name] = UnsupportedError(
                    f"the output {name!r} of {node.op_type} is not supported"
                )

    def _count(self, results: Sequence[Any]) -> None:
        tensors = [x for item in results for x in (item if isinstance(item, list) else [item])]
        self.elements += sum(math.prod(shape_of(x)) for x in tensors)
        check_total(self.elements)

    def _evaluate(
        self, node: Message, scope: Scope, bound: Mapping[str, Message], depth: int
    ) -> list[Typed]:
        inputs = [look_up(scope, name) if name else None for name in node.input]
        attributes = {
            a.name: _renamed(bound[a.ref_attr_name], a.name) if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in bound
        }
        if (function := self._function(node)) is not None:
            inner: Scope = dict.fromkeys(function.input)
            inner.update(zip(function.input, inputs, strict=False))
            defaults = {a.name: a for a in function.attribute_proto}
            self.run(function.node, inner, defaults | attributes, depth + 1)
            return [look_up(inner, name) for name in function.output]
        if node.op_type == "If":
            condition = exact(look_up(scope, node.input[0]).value, "its condition")
            branch = attribute_of(attributes["then_branch" if condition else "else_branch"])
            inner = ChainMap(initializers(branch), scope)
            self.run(branch.node, inner, bound, depth + 1)
            return [look_up(inner, output.name) for output in branch.output]
        if node.op_type == "Constant":
            return [Typed.stored(*self._lower(node, inputs, attributes))]
        if node.op_type == "CastLike":
            inputs[1] = Typed.stored(np.empty(0, look_up(scope, node.input[1]).dtype))
        if all(x is None or x.array is not None for x in inputs):
            return self._constants(node, inputs, attributes)
        # Where's first input is its condition.
        typical = look_up(scope, node.input[node.op_type in ("CastLike", "Where")])
        dtype = dtype_of(attributes["to"].i) if node.op_type == "Cast" else typical.dtype
        results = [Typed.built(x, dtype) for x in self._lower(node, inputs, attributes)]
        for x in results:
            if x.array is None and not isinstance(x.value, list):
                discrete.check_type(x.value, torch_type(dtype), float(np.finfo(np.float16).eps))
                self.types.add(dtype)
        return results

    def _lower(
        self, node: Message, inputs: list[Typed | None], attributes: Mapping[str, Message]
    ) -> tuple[Any, ...]:
        settings = {name: attribute_of(attribute) for name, attribute in attributes.items()}
        context = {"opset": self.opset, "outputs": len(node.output)}
        settings |= {key: context[key] for key in context if key in _parameters(node.op_type)}
        result = RULES[node.op_type](*(x and x.value for x in inputs), **settings)
        return result if isinstance(result, tuple) else (result,)

    def _constants(
        self, node: Message, inputs: list[Typed | None], attributes: Mapping[str, Message]
    ) -> list[Typed]:
        """The runtime computes them, once the rule has held the node to the stated limits."""
        if node.op_type == "Cast":
            dtype_of(attributes["to"].i)
        reals: tuple[Any, ...] = ()
        with suppress(UnsupportedError) if node.op_type in ELEMENTWISE else nullcontext():
            reals = self._lower(node, inputs, attributes)
        given = [x.dtype for x in inputs if x]
        if node.op_type == "SplitToSequence":
            return [Typed(reals[0], given[0])]
        arrays = self._runtime(
            node, list(attributes.values()), [x.array if x else None for x in inputs]
        )
        results, types = [], list(map(torch_type, given))
        for array, real in zip_longest(arrays, reals[: len(arrays)]):
            found = Typed.stored(np.empty(0) if array is None else array)
            is_real = real is not None and not is_discrete(real)
            if is_real and discrete.is_read_as_real(found.value, types):
                if shape_of(real) != shape_of(found.value):
                    raise UnsupportedError("onnxruntime gives its result another shape than ONNX")
                found = replace(found, value=real)
            if found.dtype == np.float16:  # onnxruntime skips some of its roundings in a model
                self.types.add(found.dtype)
            results.append(found)
        return results


def _renamed(attribute: Message, name: str) -> Message:
    renamed = copy(attribute)
    renamed.name = name
    return renamed


def look_up(scope: Scope, name: str) -> Typed:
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
                tensors[tensor.name] = Typed.stored(array_of(tensor))
    return tensors
