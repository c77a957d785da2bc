"""Assertions, expanded into an `or` of `and`s."""

from decimal import Decimal
from fractions import Fraction
from itertools import chain, pairwise, product
from math import prod

from tightmax.core.properties import Inequality
from tightmax.readers.vnnlib.declarations import Declarations
from tightmax.readers.vnnlib.syntax import Expression, Fault, quote
from tightmax.readers.vnnlib.terms import LARGEST, NUMBER, add, checked, linear

MAX_ALTERNATIVES = 100_000
MAX_COMPARISONS = 10_000_000
MAX_TERMS = 500_000  # outside plain bounds on inputs; exact arithmetic is slow

# A limit on one input: its index, whether it is from above, its value, and whether it is strict.
Bound = tuple[int, bool, Decimal | Fraction, bool]
Conjunction = tuple[Bound | Inequality, ...]
# Holds when any of its conjunctions does: `[]` is false and `[()]` is true.
Formula = list[Conjunction]

# Whether the left side is the smaller one, and whether strictly.
_ORDERS = {"<=": (True, False), "<": (True, True), ">=": (False, False), ">": (False, True)}
_EQUALITIES = {"=": True, "==": True, "!=": False}


def _size(term: str | Expression) -> int:
    return 1 if isinstance(term, str) else sum(map(_size, term[1:]))


class Expander:
    """Expands formulas, and stops once they have grown past the limits."""

    def __init__(self, names: Declarations) -> None:
        self.names = names
        self.mentions_output = False
        self._comparisons = self._terms = 0

    def expand(self, item: str | Expression, place: Expression, holds: bool = True) -> Formula:
        """The formula `item`, or its negation if `holds` is false."""
        if isinstance(item, str):
            if item in ("true", "false"):
                return [()] if (item == "true") == holds else []
            raise Fault(place.start, f"expected a comparison but found {quote(item)}")
        head = item.head
        if head in _ORDERS and len(item) == 3:
            return self._compare(item[1], item[2], head, holds, item)
        if head == "not" and len(item) == 2:
            return self.expand(item[1], item, not holds)
        if head in ("and", "or") and len(item) > 1:
            parts = [self.expand(part, item, holds) for part in item[1:]]
            return self._join(parts, (head == "and") == holds, item)
        if head in _ORDERS and len(item) > 3:
            parts = [self._compare(*pair, head, holds, item) for pair in pairwise(item[1:])]
            return self._join(parts, holds, item)
        if head in _EQUALITIES and len(item) == 3:
            equal = _EQUALITIES[head] == holds
            parts = [self._compare(item[1], item[2], way, equal, item) for way in ("<=", ">=")]
            return self._join(parts, equal, item)
        if head in (*_ORDERS, *_EQUALITIES, "and", "or", "not"):
            raise Fault(item.start, f"'{head}' cannot take {len(item) - 1} argument(s)")
        raise Fault(item.start, f"expected and, or, not or a comparison but found {quote(item)}")

    def all_of(self, parts: list[Formula], offset: int | None) -> Formula:
        if not all(parts):
            return []
        common = tuple(chain.from_iterable(part[0] for part in parts if len(part) == 1))
        choices = [part for part in parts if len(part) > 1]
        count = prod(map(len, choices[:64]))  # 64 choices are already past the limit
        size = sum(sum(map(len, part)) * count // len(part) for part in choices)
        self._charge(count, size + count * len(common), offset)
        return [common + tuple(chain.from_iterable(choice)) for choice in product(*choices)]

    def _join(self, parts: list[Formula], need_all: bool, place: Expression) -> Formula:
        if need_all:
            return self.all_of(parts, place.start)
        count = sum(map(len, parts))
        self._charge(count, count, place.start)
        return list(chain.from_iterable(parts))

    def _charge(self, alternatives: int, comparisons: int, offset: int | None) -> None:
        self._comparisons += comparisons
        if alternatives > MAX_ALTERNATIVES or self._comparisons > MAX_COMPARISONS:
            raise Fault(
                offset,
                f"and/or expands past the limit of {MAX_ALTERNATIVES:,} alternatives "
                f"or {MAX_COMPARISONS:,} comparisons",
            )

    def _compare(
        self,
        left: str | Expression,
        right: str | Expression,
        order: str,
        holds: bool,
        place: Expression,
    ) -> Formula:
        below, strict = _ORDERS[order]
        if not holds:
            below, strict = not below, not strict
        # Nearly every comparison of a file is an input against a number, so those skip the algebra.
        if isinstance(left, str) and isinstance(right, str) and NUMBER.fullmatch(right):
            key = self.names.keys.get(left)
            if key is None and not NUMBER.fullmatch(left):
                key = self.names.key(left, place)
            if key is not None and key >= 0 and abs(float(right)) < LARGEST:
                return [((key, below, Decimal(right), strict),)]

        self._terms += _size(left) + _size(right)
        if self._terms > MAX_TERMS:
            raise Fault(place.start, f"the file is over the limit of {MAX_TERMS:,} terms")
        form = add({}, linear(left, place, self.names), 1 if below else -1, place)
        add(form, linear(right, place, self.names), -1 if below else 1, place)
        bound = -form.get(None, Fraction(0))
        inputs = {key: weight for key, weight in form.items() if key is not None and key >= 0}
        outputs = {~key: weight for key, weight in form.items() if key is not None and key < 0}
        if outputs or len(inputs) > 1:
            self.mentions_output |= bool(outputs)
            return [(Inequality(outputs, inputs, bound, strict),)]
        if inputs:
            [(key, weight)] = inputs.items()
            return [((key, weight > 0, checked(bound / weight, place), strict),)]
        return [()] if (bound > 0 if strict else bound >= 0) else []
