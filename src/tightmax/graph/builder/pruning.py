"""Computes only the entries that are read.

A classifier that reads one token needs the last layer's queries and feed-forward block for that
token alone.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from tightmax import ops
from tightmax.core.constant import Constant
from tightmax.graph.builder.constants import lift
from tightmax.graph.builder.movement import gather, move_fixed
from tightmax.graph.builder.values import Variable, in_order, label, resized
from tightmax.ops.curves import Curve


class Part(NamedTuple):
    """Some entries of one axis. None in its place stands for a whole tensor."""

    axis: int
    entries: tuple[int, ...]


def prune(output: Variable) -> Variable:
    """The same function, or `output` itself if nothing can be saved."""
    variables = list(in_order(output))
    asked: dict[Variable, set[Part | None]] = {variable: set() for variable in variables}
    plans: dict[Variable, tuple[Part | None, list[Part | None]]] = {}
    for variable in reversed(variables):
        part = next(iter(asked[variable])) if len(asked[variable]) == 1 else None
        needs = None if part is None else _needs(variable, part)
        if needs is None:
            part, needs = None, [_selection(variable)] * len(variable.inputs)
        plans[variable] = part, needs
        for source, need in zip(variable.inputs, needs, strict=True):
            asked[source].add(need)
    if all(part is None for part, _ in plans.values()):
        return output
    made: dict[tuple[Variable, Part | None], Variable] = {}

    def read(source: Variable, need: Part | None, name: str) -> Variable:
        if need is not None and (source, need) not in made:
            selected = gather(made[source, None], need.axis, torch.tensor(need.entries))
            assert isinstance(selected, Variable)
            label(selected, name)
            made[source, need] = selected
        return made[source, need]

    for variable in variables:
        part, needs = plans[variable]
        pairs = zip(variable.inputs, needs, strict=True)
        inputs = tuple(read(source, need, variable.name) for source, need in pairs)
        made[variable, part] = _rebuilt(variable, part, inputs)
    return made[output, None]


def _selection(variable: Variable) -> Part | None:
    """What `variable` selects, if it drops at least half of its input."""
    op = variable.op
    if isinstance(op, ops.Gather) and 2 * len(op.index) <= op.size:
        return Part(op.axis, tuple(op.index.tolist()))
    return None


def _needs(variable: Variable, part: Part) -> list[Part | None] | None:
    """The part of each input that makes this part of `variable`, or None if it takes them all."""
    op, last = variable.op, len(variable.shape) - 1
    match op:
        case Curve() | ops.Relu() | ops.Add() | ops.Multiply() | ops.Scale() | ops.Shift():
            return [part] * len(variable.inputs)
        case ops.Centre() | ops.Normalize() | ops.Softmax() | ops.LogSoftmax() if part.axis < last:
            return [part]
        case ops.Dense() if part.axis < last and op.weight.value.dim() == 2:
            return [part]
        case ops.MatMul() if part.axis < last:
            return [part, part if part.axis < last - 1 else None]
        case ops.Permute():
            return [Part(op.order[part.axis], part.entries)]
        case ops.Reshape():
            place = math.prod(op.shape[: part.axis]), op.shape[part.axis]
            for axis, size in enumerate(op.source):
                if (math.prod(op.source[:axis]), size) == place:
                    return [Part(axis, part.entries)]
    return None


def _rebuilt(variable: Variable, part: Part | None, inputs: tuple[Variable, ...]) -> Variable:
    if variable.op is None:
        return variable
    if part is None:
        return inputs[0] if _selection(variable) else replace(variable, inputs=inputs, mean_of=None)
    op, shape = variable.op, resized(variable.shape, part.axis, len(part.entries))
    axis, index = part.axis - len(shape), torch.tensor(part.entries)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        is_shared = tensor.dim() < -axis or tensor.shape[axis] == 1
        return tensor if is_shared else tensor.index_select(axis, index)

    def cut_constant(constant: Constant) -> Constant:
        return lift(move_fixed(constant, cut))

    match op:
        case ops.Scale():
            op = ops.Scale(cut_constant(op.factor))
        case ops.Shift():
            op = ops.Shift(cut_constant(op.offset))
        case ops.Softmax() if op.keep is not None:
            op = ops.Softmax(None if cut(op.keep).all() else cut(op.keep))
        case ops.Reshape():
            op = ops.Reshape(inputs[0].shape, shape)
    return Variable(op, inputs, shape, variable.name)
