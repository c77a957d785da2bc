"""Gather expanded assertions into cases: one box of floats each, with its unsafe clauses."""

import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from tightmax.core.properties import Case, Clause, Inequality
from tightmax.errors import UnsupportedError
from tightmax.readers.vnnlib.declarations import Declarations
from tightmax.readers.vnnlib.formulas import Bound, Formula
from tightmax.readers.vnnlib.syntax import Fault

MAX_BOX_ELEMENTS = 10_000_000

# For each input, the tightest value met so far and whether it is strict.
_Limits = dict[int, tuple[Decimal | Fraction, bool]]


def gather(common: list[Bound], formula: Formula, names: Declarations) -> tuple[Case, ...]:
    """The cases of `formula` whose boxes are not empty. `common` bounds hold in all of them."""
    size = math.prod(names.variables()[0].shape)
    groups: dict[tuple[Bound, ...], list[Clause]] = {}
    for conjunction in formula:
        bounds = tuple(atom for atom in conjunction if not isinstance(atom, Inequality))
        clause = tuple(atom for atom in conjunction if isinstance(atom, Inequality))
        groups.setdefault(bounds, []).append(clause)
    if len(groups) * size > MAX_BOX_ELEMENTS:
        cause = f"{len(groups):,} boxes of {size:,} inputs are over the limit"
        raise Fault(None, f"{cause} of {MAX_BOX_ELEMENTS:,} inputs in all")

    shared = _tighten({}, {}, common)
    cases = []
    for bounds, clauses in groups.items():
        lows, highs = _tighten(*shared, bounds)
        if _is_empty(lows, highs):
            continue
        for limits, side in ((lows, "lower"), (highs, "upper")):
            if len(limits) < size:
                name = names.input_name(next(i for i in range(size) if i not in limits))
                cause = f"{name} has no {side} bound, and every input needs both"
                raise Fault(None, f"{cause}; is the file cut short?", UnsupportedError)
        lower, nearest_lower = _floats(lows, -math.inf)
        upper, nearest_upper = _floats(highs, math.inf)
        # Strict bounds cross only where the interval is about one float wide.
        nearest_lower = np.minimum(nearest_lower, upper)
        nearest_upper = np.maximum(nearest_upper, nearest_lower)
        cases.append(Case(lower, upper, nearest_lower, nearest_upper, tuple(clauses)))
    return tuple(cases)


def _tighten(lows: _Limits, highs: _Limits, bounds: Iterable[Bound]) -> tuple[_Limits, _Limits]:
    lows, highs = dict(lows), dict(highs)
    for index, above, value, strict in bounds:
        limits = highs if above else lows
        old = limits.get(index)
        if old is None or (strict if value == old[0] else (value < old[0]) == above):
            limits[index] = value, strict
    return lows, highs


def _is_empty(lows: _Limits, highs: _Limits) -> bool:
    for index, (low, low_strict) in lows.items():
        if index in highs:
            high, high_strict = highs[index]
            if low >= high if low_strict or high_strict else low > high:
                return True
    return False


def _floats(limits: _Limits, outward: float) -> tuple[np.ndarray, np.ndarray]:
    """The limits rounded outward, and rounded to nearest (one float inward of that if strict)."""
    outer, inner = [], []
    for _, (value, strict) in sorted(limits.items()):
        nearest = float(value)
        exact = Decimal.from_float(nearest)
        cuts = exact < value if outward > 0 else exact > value
        outer.append(math.nextafter(nearest, outward) if cuts else nearest)
        inner.append(math.nextafter(nearest, -outward) if strict and not cuts else nearest)
    return np.array(outer), np.array(inner)
