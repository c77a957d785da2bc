"""Arithmetic terms as exact linear forms."""

import re
from decimal import Decimal
from fractions import Fraction

from tightmax.errors import UnsupportedError
from tightmax.readers.vnnlib.declarations import Declarations
from tightmax.readers.vnnlib.syntax import Expression, Fault, quote

# The weight of each variable's key. The constant term stands under None.
Linear = dict[int | None, Fraction]

NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,400}(?:\.[0-9]{0,1100})?|\.[0-9]{1,1100})(?:[eE][+-]?[0-9]{1,3})?"
)
LARGEST = 1e308
_LARGEST_WHOLE = int(LARGEST)
_MAX_BITS = 8192
_ONE = Fraction(1)


def linear(term: str | Expression, place: Expression, names: Declarations) -> Linear:
    """The linear form of a term that stands inside `place`."""
    if isinstance(term, str):
        if NUMBER.fullmatch(term):
            return {None: checked(Fraction(Decimal(term)), place)}
        return {names.key(term, place): _ONE}
    if term.head not in ("+", "-", "*", "/") or len(term) < 2:
        raise Fault(term.start, f"expected a term made with + - * / but found {quote(term)}")
    total, *others = (linear(part, term, names) for part in term[1:])
    if term.head == "-" and not others:
        return add({}, total, -1, term)
    if term.head in ("+", "-"):
        for other in others:
            add(total, other, 1 if term.head == "+" else -1, term)
        return total
    scale = _ONE
    for other in others:
        if term.head == "*" and not other.keys() <= {None}:
            total, other = other, total
        if not other.keys() <= {None}:
            raise Fault(term.start, "only linear terms are supported", UnsupportedError)
        factor = other.get(None, Fraction(0))
        if term.head == "/" and not factor:
            raise Fault(term.start, "division by zero")
        scale = checked(scale * factor if term.head == "*" else scale / factor, term)
    return add({}, total, scale, term)


def add(total: Linear, other: Linear, factor: Fraction | int, place: Expression) -> Linear:
    """Add `factor · other` to `total`, in place, and drop the weights that cancel."""
    for key, weight in other.items():
        if factor != 1:
            weight = -weight if factor == -1 else weight * factor
        total[key] = checked(total[key] + weight if key in total else weight, place)
        if not total[key]:
            del total[key]
    return total


def checked(value: Fraction, place: Expression) -> Fraction:
    top, bottom = value.as_integer_ratio()
    if bottom.bit_length() > _MAX_BITS or abs(top) > _LARGEST_WHOLE * bottom:
        raise Fault(place.start, f"a number here is above {LARGEST:g} or has too many digits")
    return value
