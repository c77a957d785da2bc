"""Rewrites a graph as the same real function in fewer operators, since engines pay for each.

Two dense layers are never merged: a narrow one between wide ones keeps bounds cheap.
"""

from collections import defaultdict
from dataclasses import replace

import torch

from tightmax import ops
from tightmax.graph.builder.movement import move_fixed
from tightmax.graph.builder.runs import Run
from tightmax.graph.builder.values import Variable, in_order

Users = dict[Variable, list[Variable]]


def users_of(variables: list[Variable]) -> Users:
    users = defaultdict(list)
    for variable in variables:
        for source in variable.inputs:
            users[source].append(variable)
    return users


def simplify(output: Variable) -> Variable:
    variables = list(in_order(output))
    users = users_of(variables)
    runs: dict[Variable, Run] = {}
    hoisted = set()
    for variable in variables:
        inputs = [runs[source] for source in variable.inputs]
        if isinstance(variable.op, ops.MatMul) and inputs[0].matrix is not None:
            # Attention's scale moves from the scores into the query's weights.
            scale = _uniform_scale_after(variable, users)
            if scale is not None and isinstance(scale.op, ops.Scale):
                inputs[0] = inputs[0].scaled(move_fixed(scale.op.factor, torch.squeeze))
                hoisted.add(scale)
        run = inputs[0] if variable in hoisted else _extend(variable, inputs)
        kinds = {type(user.op) for user in users[variable]}
        if len(users[variable]) > 1 and kinds not in ({ops.Dense}, {ops.Gather}):
            run = Run.of(run.variable)
        runs[variable] = run
    return runs[output].variable


def _uniform_scale_after(variable: Variable, users: Users) -> Variable | None:
    while len(users[variable]) == 1:
        (variable,) = users[variable]
        if isinstance(variable.op, ops.Scale) and variable.op.factor.value.numel() == 1:
            return variable
        if not isinstance(variable.op, ops.Reshape | ops.Permute):
            break
    return None


def _extend(variable: Variable, inputs: list[Run]) -> Run:
    """The run that ends in `variable`, given those that end in its inputs."""
    merged = None
    match variable.op:
        case None:
            return Run.of(variable)
        case ops.Reshape():
            merged = replace(inputs[0], index=inputs[0].index.reshape(variable.shape))
        case ops.Permute(order=order):
            merged = replace(inputs[0], index=inputs[0].index.permute(order))
        case ops.Scale(factor=factor):
            merged = inputs[0].scaled(factor)
        case ops.Shift(offset=offset):
            merged = inputs[0].shifted(offset)
        case ops.Dense() as dense:
            merged = inputs[0].through(dense, variable.name)
        case ops.Centre():
            merged = inputs[0].centred()
        case ops.Gather() as gather:
            merged = inputs[0].selected(gather)
    if merged is not None:
        return replace(merged, name=variable.name)
    sources = tuple(run.variable for run in inputs)
    return Run.of(Variable(variable.op, sources, variable.shape, variable.name), owned=True)
