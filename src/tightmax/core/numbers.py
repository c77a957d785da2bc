"""Numbers and names as text, the same in the terminal, the pages and the plots."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context


def number(value: float, digits: int = 4) -> str:
    return f"{value + 0.0:.{digits}g}"


def score(value: float) -> str:
    """A score as it was typed, without the noise of subtraction."""
    return number(value, 10)


def bound(value: float, side: int, digits: int = 4) -> str:
    """A lower (`side` −1) or an upper (+1) bound, rounded so that it still holds."""
    if not math.isfinite(value):
        return number(value)
    rounding = ROUND_FLOOR if side < 0 else ROUND_CEILING
    return number(float(Context(digits, rounding).create_decimal(repr(float(value)))), digits)


def probability(value: float, places: int = 4) -> str:
    """Fixed decimals, but a tiny probability never reads as 0."""
    return f"{value:.{max(places - 3, 0)}e}" if 0 < value < 10**-places else f"{value:.{places}f}"


def exponential(logarithm: float, digits: int = 4) -> str:
    """e to a power, also where float64 cannot hold the result."""
    if abs(logarithm) < 700 or not math.isfinite(logarithm):
        return number(math.exp(logarithm), digits)
    if abs(logarithm) > 1e6:
        return f"exp({score(logarithm)})"
    context = Context(digits, Emax=10**7, Emin=-(10**7))
    return f"{context.exp(Context(17).create_decimal(logarithm)):g}"


def printable(text: str, limit: int = 40) -> str:
    """A user's text on one line, cut to `limit`, with control characters spelt out."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."
