"""Runs recorded steps on the builder's values."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tightmax.errors import UnsupportedError
from tightmax.graph.builder import discrete, movement
from tightmax.graph.builder.constants import lift
from tightmax.graph.builder.values import Value, in_order, is_discrete, is_fixed, label
from tightmax.readers.loaded import located, unsupported_operators
from tightmax.readers.pytorch import rules
from tightmax.readers.pytorch.steps import Step, among, may_draw, replaced, writes


class Program:
    """Each step's value for the builder and, if it is a constant, as torch computes it.

    `precision` is the spacing at 1 of the coarsest type that a perturbed tensor may take.
    """

    def __init__(self, precision: float, known: Mapping[Step, Value]) -> None:
        self.precision = precision
        self.values: dict[Step, Any] = dict(known)
        self.computed: dict[Step, Any] = {}

    def run(self, output: Step) -> Value:
        steps = [step for step in in_order(output) if step not in self.values]
        missing: dict[str, list[str]] = {}
        for step in filter(_lacks_a_rule, steps):
            layers = missing.setdefault(step.shown, [])
            layers += [] if _name(step) in layers else [_name(step)]
        if missing:
            raise unsupported_operators(missing, "layer")
        for step in steps:
            if step.stored is not None:
                self.values[step] = self.computed[step] = step.stored.to("cpu", copy=True)
                continue
            with located(f"layer {_name(step)!r} ({step.shown})"):
                self._evaluate(step)
            label(self.values[step], _name(step))
        return self.values[output]

    def _evaluate(self, step: Step) -> None:
        if step.operator is operator.getitem:
            source, position = step.args
            if position >= len(self.values[source]):
                raise UnsupportedError("only the first result of this operator is supported")
            value = self.values[source][position]
            if source in self.computed:
                self.computed[step] = self.computed[source][position]
        elif all(x in self.computed for x in step.inputs) and not may_draw(step.operator):
            value = self._constant(step)
        else:
            value = self._lower(step)
        if is_discrete(value) and step.dtypes[0].is_floating_point:
            value = lift(value).value  # or it would pass for a mask
        self.values[step] = value
        if step not in self.computed and not isinstance(value, list):
            discrete.check_type(value, step.dtypes[0], self.precision)
            if is_fixed(value):
                self.computed[step] = lift(value).value.to(step.dtypes[0])

    def _constant(self, step: Step) -> Any:
        computed = self.computed[step] = self._by_torch(step)
        results, types = among(computed, Tensor), [x.dtypes[0] for x in step.inputs]
        if rules.has_rule(step.operator) and all(
            discrete.is_read_as_real(x, types) for x in results
        ):
            with suppress(UnsupportedError):
                value = self._lower(step)
                if isinstance(value, list) == isinstance(computed, list):
                    return value
        return computed

    def _by_torch(self, step: Step) -> Any:
        """On the CPU, and with copies for what the operator writes to."""
        written = writes(step.operator)

        def read(x: Step) -> Tensor:
            return self.computed[x].clone() if written else self.computed[x]

        call = replaced((step.args, step.kwargs), Step, read)
        args, kwargs = replaced(call, torch.device, lambda _: torch.device("cpu"))
        if "out" in kwargs:
            kwargs["out"] = torch.zeros(step.shapes[0], dtype=step.dtypes[0])
        result = step.operator(*args, **kwargs)
        if step.kind in rules.UNINITIALISED:
            result.zero_()
        return result if isinstance(result, Tensor) else among(result, Tensor)

    def _lower(self, step: Step) -> Any:
        kind, function = step.kind, step.operator
        args, kwargs = replaced((step.args, step.kwargs), Step, self.values.__getitem__)
        kwargs.pop("out", None)
        if kind in rules.CASTS:
            return args[0]
        if kind in rules.RESHAPES:
            return movement.reshape(args[0], step.shapes[0])
        if kind in rules.BROADCASTS:
            return movement.broadcast(args[0], step.shapes[0])
        if kind in rules.SPLITS:
            axis = args[2] if len(args) > 2 else 0
            return movement.split(args[0], axis, [shape[axis] for shape in step.shapes])
        if kind in rules.MOVES:
            if any(x not in self.computed for x in among((step.args[1:], step.kwargs), Step)):
                raise UnsupportedError("its index depends on the perturbed input")
            return movement.rearrange(args[0], lambda x: function(x, *args[1:], **kwargs))
        if kind == "rms_norm":
            x, shape, gain, eps = (*args, None, None)[:4]
            computing = torch.promote_types(step.dtypes[0], torch.float32)
            args = x, shape, gain, torch.finfo(computing).eps if eps is None else eps
        return rules.RULES.get(kind, discrete.refuse)(*args, **kwargs)


def _name(step: Step) -> str:
    return step.layer or step.shown


def _lacks_a_rule(step: Step) -> bool:
    """Integers and booleans need none: they are constants, or have been refused already."""
    if step.operator in (None, operator.getitem) or rules.has_rule(step.operator):
        return False
    return may_draw(step.operator) or any(
        x.moves and x.dtypes[0].is_floating_point for x in step.inputs
    )
