"""Checking what the user asks, and stating it as regions with clauses."""

import math
import operator
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tightmax.core.graph import Network
from tightmax.core.interval import Interval
from tightmax.core.options import Options
from tightmax.core.properties import Clause, Exact, Inequality, Property, Rivals
from tightmax.core.regions import Ball, Box
from tightmax.core.sets import BoxSet, InputSet
from tightmax.core.tensors import cast
from tightmax.errors import InputError
from tightmax.ops.softmax.methods import parse_method
from tightmax.readers.selection import Selection
from tightmax.readers.vnnlib import read_property
from tightmax.search.problem import Problem, Witness
from tightmax.tasks.margins import Rows
from tightmax.tasks.matching import check_match

# Stands for an empty clause, which always holds.
_ALWAYS = Inequality({}, {}, 1)


@dataclass(frozen=True, eq=False)
class Question:
    """Is there an input of `region` at which one of the named clauses holds?"""

    net: Network
    region: InputSet
    clauses: Sequence[Clause]
    names: tuple[str, ...]

    def replay(self, point: Tensor) -> Witness | None:
        """Run the original model, in its own precision, on an input of the region near `point`.

        The input must break the property with the runtime's optimisations too.
        """
        x = self.region.member_near(point.cpu(), self.net.dtype)
        if x is None:
            return None
        for run in filter(None, (self.net.original, self.net.optimised)):
            witness = Witness(x, np.asarray(run(x)))
            if self.broken_by(witness) is None:
                return None
        return witness

    def broken_by(self, witness: Witness) -> str | None:
        """What is wrong with it: the class that the model predicts, or a clause that holds."""
        x, y = witness.input.ravel(), witness.output.ravel()
        if isinstance(self.clauses, Rivals):  # comparing two floats is exact
            own, best = self.clauses.label, int(np.where(np.isnan(y), -np.inf, y).argmax())
            reached = np.delete(np.isfinite(y) & (y >= y[own]), own)
            if not (np.isfinite(y[own]) and reached.any()):
                return None
            tie = f"a tie between class {own} and {self.names[reached.argmax()]}"
            return f"class {best}" if y[best] > y[own] else tie
        for name, clause in zip(self.names, self.clauses, strict=True):
            finite = all(np.isfinite(y[list(row.outputs)]).all() for row in clause)
            if finite and all(row.holds(x, y) for row in clause):
                return name
        return None


def as_problem(question: Question, options: Options) -> tuple[Problem, Rows]:
    """The search's form of a question, on the chosen device."""
    members: tuple[tuple[int, ...], ...]
    if isinstance(asked := question.clauses, Rivals):
        rows, members = Rows.against(question.net.graph, asked), tuple(zip(range(len(asked))))
    else:
        clauses = [clause or (_ALWAYS,) for clause in asked]
        distinct = {id(row): row for clause in clauses for row in clause}
        equal: dict[Hashable, tuple[int, Inequality]] = {}
        place = {
            key: equal.setdefault(
                (*map(_terms, (row.outputs, row.inputs)), row.bound), (len(equal), row)
            )[0]
            for key, row in distinct.items()
        }
        members = tuple(tuple(place[id(row)] for row in clause) for clause in clauses)
        rows = Rows.of(question.net.graph, [row for _, row in equal.values()])
    graph, region = cast((rows.graph, question.region), torch.float64, options.device)
    return Problem(graph, region, members, question.replay), rows


def _terms(form: Mapping[int, Exact]) -> Hashable:
    return frozenset(form.items())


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


def checked_effort(effort: int) -> int:
    if effort not in range(4):
        raise InputError(f"effort must be 0, 1, 2 or 3, not {effort!r}")
    return int(effort)


def as_network(net: Any, spec: Property | None = None) -> Network:
    """A path is read as `spec` declares it."""
    if isinstance(net, str | os.PathLike):
        return (Selection() if spec is None else Selection.of(spec)).load(net)
    if not isinstance(net, Network):
        kind = type(net).__name__
        raise InputError(f"expected a network from tightmax.load(model, example), not a {kind}")
    return net


def as_input_set(region: Any, net: Network) -> InputSet:
    if not isinstance(region, Box | Ball):
        raise InputError(f"the region must be a Box or a Ball, not a {type(region).__name__}")
    return region.input_set(net.input_shape)


def class_count(net: Network) -> int:
    """The length of the one row that the output must be."""
    if sum(size > 1 for size in net.output_shape) > 1:
        raise InputError(
            f"the output of {net.name} has shape {list(net.output_shape)}, which is several rows "
            "of classes, and a label is about one; load a model that returns the row in question"
        )
    return math.prod(net.output_shape)


def as_label(label: Any, net: Network, must_lead: bool = True) -> int:
    classes = class_count(net)
    try:
        number = operator.index(label.item() if hasattr(label, "item") else label)
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"label must be the number of a class, not {label!r}") from None
    if must_lead and classes < 2:
        advice = "use at_least or tightmax.bounds"
        raise InputError(f"{net.name} has one output, so no class can lead; {advice}")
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
    inputs, is_single = as_input_set(region, net), math.prod(net.output_shape) == 1
    if label is None and not is_single:
        raise InputError("a region needs the class to check, as in label=3")
    own = as_label(0 if label is None else label, net, at_least is None)
    if at_least is not None:
        if not math.isfinite(at_least):
            raise InputError(f"at_least must be a finite number, not {at_least}")
        row = Inequality({own: 1}, {}, Fraction(float(at_least)), strict=True)
        name = f"{'an output' if is_single else f'class {own}'} below {at_least:g}"
        return Question(net, inputs, ((row,),), (name,))
    rivals = Rivals(own, class_count(net))
    names = tuple(f"class {k}" for k in range(rivals.classes) if k != own)
    return Question(net, inputs, rivals, names)


def about_property(net: Network, spec: Property) -> Iterator[Question]:
    check_match(net, spec)
    for number, case in enumerate(spec.cases, 1):
        ends = case.lower, case.upper, case.nearest_lower, case.nearest_upper
        tensors = [torch.tensor(end, dtype=torch.float64).reshape(net.input_shape) for end in ends]
        place = f" in region {number}" if len(spec.cases) > 1 else ""
        names = tuple(_described(clause) + place for clause in case.clauses)
        yield Question(
            net, BoxSet(Interval(*tensors[:2]), Interval(*tensors[2:])), case.clauses, names
        )


def _described(clause: Clause) -> str:
    """In the file's own terms, such as `Y_3 <= Y_5`."""

    def side(terms: list[tuple[Exact, str]], constant: Exact) -> str:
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
            parts.append(f"{side(left, 0)} <{sign} {side(right, row.bound)}")
        else:
            parts.append(f"{side(right, 0)} >{sign} {side([], -row.bound)}")
    return " and ".join(parts + ["..."] * (len(clause) > 4)) or "any input"
