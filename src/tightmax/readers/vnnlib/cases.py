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


def gather(
    common: list[Bound], formula: Formula, size: int, names: Declarations
) -> tuple[Case, ...]:
    """The cases of `formula` whose boxes are not empty. `common` bounds hold in all of them."""
    groups: dict[tuple[Bound, ...], list[Clause]] = {}
    for conjunction in formula:
        bounds = tuple(atom for atom in conjunction if not isinstance(atom, Inequality))
        clause = tuple(atom for atom in conjunction if isinstance(atom, Inequality))
        groups.setdefault(bounds, []).append(clause)
    if len(groups) * size > MAX_BOX_ELEMENTS:
        cause = f"{len(groups):,} boxes of {size:,} inputs are over the limit"
        raise Fault(None, f"{cause} of {MAX_BOX_ELEMENTS:,} inputs in all")

    shared = _tighten({}, {}, common)
    if _is_empty(*shared):
        return ()
    shared_box = _fill(np.full((4, size), np.nan), *shared)
    cases = []
    for bounds, clauses in groups.items():
        lows, highs = ({i: side[i] for i, *_ in bounds if i in side} for side in shared)
        if _is_empty(*_tighten(lows, highs, bounds)):
            continue
        lower, nearest_lower, upper, nearest_upper = _fill(shared_box.copy(), lows, highs)
        for missing, side in ((np.isnan(lower), "lower"), (np.isnan(upper), "upper")):
            if missing.any():
                cause = f"{names.input_name(int(missing.argmax()))} has no {side} bound"
                advice = "every input needs both bounds; is the file cut short?"
                raise Fault(None, f"{cause}, but {advice}", UnsupportedError)
        # Strict bounds cross only where the interval is about one float wide.
        np.minimum(nearest_lower, upper, out=nearest_lower)
        np.maximum(nearest_upper, nearest_lower, out=nearest_upper)
        cases.append(Case(lower, upper, nearest_lower, nearest_upper, tuple(clauses)))
    return tuple(cases)


def _tighten(lows: _Limits, highs: _Limits, bounds: Iterable[Bound]) -> tuple[_Limits, _Limits]:
    """Apply the bounds, in place."""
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


def _fill(box: np.ndarray, lows: _Limits, highs: _Limits) -> np.ndarray:
    """Write the limits into the rows of `box`: lower, nearest lower, upper and nearest upper."""
    box[:2, list(lows)] = _floats(lows, -math.inf)
    box[2:, list(highs)] = _floats(highs, math.inf)
    return box


def _floats(limits: _Limits, outward: float) -> tuple[list[float], list[float]]:
    """The limits rounded outward, and rounded to nearest (strictly inside, if they are strict)."""
    outer, inner = [], []
    for value, strict in limits.values():
        top, bottom = value.as_integer_ratio()
        nearest = top / bottom  # correctly rounded
        float_top, float_bottom = nearest.as_integer_ratio()
        excess = float_top * bottom - top * float_bottom
        inside = excess < 0 if outward > 0 else excess > 0
        outer.append(math.nextafter(nearest, outward) if inside else nearest)
        inner.append(math.nextafter(nearest, -outward) if strict and not inside else nearest)
    return outer, inner
