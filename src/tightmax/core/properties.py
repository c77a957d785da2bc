"""A property, stated as its unsafe set: a union of cases, each a box and linear inequalities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

# An exact number. Integers are far quicker to work with.
type Exact = int | Fraction


@dataclass(frozen=True, slots=True)
class Inequality:
    """`Σ outputs[j]·y_j + Σ inputs[i]·x_i ≤ bound` (`<` if strict), exactly, on flat indices."""

    outputs: Mapping[int, Exact]
    inputs: Mapping[int, Exact]
    bound: Exact
    strict: bool = False

    def holds(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Exact test of flat, finite arrays."""
        total = Fraction(0)
        total += sum(weight * Fraction(float(y[j])) for j, weight in self.outputs.items())
        total += sum(weight * Fraction(float(x[i])) for i, weight in self.inputs.items())
        return total < self.bound if self.strict else total <= self.bound


# An input is unsafe when it meets every inequality of a clause. An empty clause always holds.
Clause = tuple[Inequality, ...]


@dataclass(frozen=True)
class Rivals(Sequence[Clause]):
    """The clause `y_label ≤ y_k` for each other class in turn, which is made only when needed."""

    label: int
    classes: int

    def __len__(self) -> int:
        return self.classes - 1

    def __getitem__(self, index: int) -> Clause:  # type: ignore[override]
        place = range(len(self))[index]
        return (Inequality({self.label: 1, place + (place >= self.label): -1}, {}, 0),)


@dataclass(frozen=True, eq=False)
class Case:
    """A nonempty box of flat inputs, unsafe wherever one of `clauses` holds.

    A file's decimals are seldom floats. Proofs cover `[lower, upper]`, which is rounded outward;
    counterexamples come from `[nearest_lower, nearest_upper]`, the same bounds rounded to nearest.
    """

    lower: np.ndarray
    upper: np.ndarray
    nearest_lower: np.ndarray
    nearest_upper: np.ndarray
    clauses: tuple[Clause, ...]


@dataclass(frozen=True)
class Variable:
    """A declared tensor. VNN-LIB 1.0 declares flat ones named X and Y, of type real.

    `onnx_name` is the model's own name for it, if the query gives that.
    """

    name: str
    element_type: str
    shape: tuple[int, ...]
    onnx_name: str | None = None


@dataclass(frozen=True, eq=False)
class Property:
    """The property holds when no case has an unsafe input, as when there are no cases.

    `notes` are things that the user should hear with the verdict, such as an empty region.
    """

    cases: tuple[Case, ...]
    input: Variable
    output: Variable
    source: str
    version: str
    network_name: str | None = None
    notes: tuple[str, ...] = ()
