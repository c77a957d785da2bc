"""Checking what the user asks, and stating it as regions with clauses."""

import math
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Network
from tightmax.core.input_set import InputSet
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.properties import Clause, Inequality, Property
from tightmax.core.regions import Ball, Box
from tightmax.errors import InputError
from tightmax.readers import load
from tightmax.readers.vnnlib import read_property
from tightmax.relaxations.methods import parse_method
from tightmax.search.problem import Witness


@dataclass(frozen=True, eq=False)
class Question:
    """Is there an input of `region` at which one of the named clauses holds?"""

    net: Network
    region: InputSet
    clauses: tuple[Clause, ...]
    names: tuple[str, ...]

    def replay(self, point: Tensor) -> Witness | None:
        """Run the original model, in its own precision, on an input of the region near `point`."""
        x = self.region.member_near(point.cpu(), self.net.dtype)
        if x is None:
            return None
        y = np.asarray(self.net.original(x))
        if self.broken_by(Witness(x, y)) is None:
            return None
        return Witness(x, y)

    def broken_by(self, witness: Witness) -> str | None:
        """The name of a clause that holds."""
        x, y = witness.input.ravel(), witness.output.ravel()
        for name, clause in zip(self.names, self.clauses, strict=True):
            finite = all(np.isfinite(y[list(row.outputs)]).all() for row in clause)
            if finite and all(row.holds(x, y) for row in clause):
                return name
        return None


def checked_options(**options: Any) -> Options:
    chosen = Options(**options)
    if chosen.softmax is not None:
        parse_method(chosen.softmax)
    try:
        torch.zeros(1, dtype=torch.float64, device=chosen.device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {chosen.device!r} cannot be used: {cause}") from None
    return chosen


def as_network(net: Any) -> Network:
    if isinstance(net, str | os.PathLike):
        return load(net)
    if not isinstance(net, Network):
        kind = type(net).__name__
        raise InputError(f"expected a network from tightmax.load(model, example), not a {kind}")
    return net


def as_input_set(region: Any, net: Network) -> InputSet:
    if not isinstance(region, Box | Ball):
        raise InputError(f"the region must be a Box or a Ball, not a {type(region).__name__}")
    return region.input_set(net.input_shape)


def as_label(label: Any, net: Network) -> int:
    classes = math.prod(net.output_shape)
    try:
        number = operator.index(label.item() if hasattr(label, "item") else label)
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"label must be the number of a class, not {label!r}") from None
    if classes < 2:
        raise InputError(f"{net.name} has one output, so no class can lead; use tightmax.bounds")
    if not 0 <= number < classes:
        raise InputError(f"label is {number}, but the classes of {net.name} are 0 to {classes - 1}")
    return number


def as_property(spec: Any, label: Any) -> Property | None:
    """None if `spec` is a region."""
    if not isinstance(spec, str | os.PathLike | Property):
        return None
    if label is not None:
        raise InputError(
            "a label goes with a Box or a Ball; a VNN-LIB file states its own property"
        )
    return spec if isinstance(spec, Property) else read_property(spec)


def about_label(net: Network, region: Any, label: Any, at_least: float | None = None) -> Question:
    """The label's output leads all others or, with `at_least`, keeps that value."""
    inputs = as_input_set(region, net)
    if label is None:
        raise InputError("a region needs the class to check, as in label=3")
    own, one = as_label(label, net), Fraction(1)
    if at_least is not None:
        if not math.isfinite(at_least):
            raise InputError(f"at_least must be a finite number, not {at_least}")
        row = Inequality({own: one}, {}, Fraction(float(at_least)), strict=True)
        return Question(net, inputs, ((row,),), (f"class {own} below {at_least:g}",))
    rivals = [k for k in range(math.prod(net.output_shape)) if k != own]
    clauses = tuple((Inequality({own: one, k: -one}, {}, Fraction(0)),) for k in rivals)
    return Question(net, inputs, clauses, tuple(f"class {k}" for k in rivals))


def about_property(net: Network, spec: Property) -> Iterator[Question]:
    for kind, declared, shape in (
        ("input", spec.input.shape, net.input_shape),
        ("output", spec.output.shape, net.output_shape),
    ):
        given, wanted = ([size for size in s if size != 1] for s in (declared, shape))
        if math.prod(given) != math.prod(wanted) or (
            len(given) > 1 < len(wanted) and given != wanted
        ):
            raise InputError(
                f"{spec.source} declares an {kind} of shape {list(declared)} "
                f"({math.prod(declared)} values), but that of {net.name} has shape {list(shape)} "
                f"({math.prod(shape)} values)"
            )
    for number, case in enumerate(spec.cases, 1):
        ends = case.lower, case.upper, case.nearest_lower, case.nearest_upper
        tensors = [torch.tensor(end, dtype=torch.float64).reshape(net.input_shape) for end in ends]
        place = f" in region {number}" if len(spec.cases) > 1 else ""
        names = tuple(_described(clause) + place for clause in case.clauses)
        yield Question(
            net, InputSet(Interval(*tensors[:2]), Interval(*tensors[2:])), case.clauses, names
        )


def _described(clause: Clause) -> str:
    """In the file's own terms, such as `Y_3 <= Y_5`."""

    def side(terms: list[tuple[Fraction, str]], constant: Fraction) -> str:
        words = [name if weight == 1 else f"{float(weight):g} {name}" for weight, name in terms]
        words = words if len(words) < 5 else [*words[:3], "..."]
        return " + ".join(words + [f"{float(constant):g}"] * (bool(constant) or not words))

    parts = []
    for row in clause[:4]:
        terms = [(w, f"Y_{j}") for j, w in row.outputs.items()]
        terms += [(w, f"X_{i}") for i, w in row.inputs.items()]
        left, right = [(w, n) for w, n in terms if w > 0], [(-w, n) for w, n in terms if w < 0]
        sign = "" if row.strict else "="
        if left:
            parts.append(f"{side(left, Fraction(0))} <{sign} {side(right, row.bound)}")
        else:
            parts.append(f"{side(right, Fraction(0))} >{sign} {side([], -row.bound)}")
    return " and ".join(parts + ["..."] * (len(clause) > 4)) or "any input"
