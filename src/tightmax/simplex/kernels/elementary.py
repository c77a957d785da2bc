"""exp and log1p on vectors, each within about one unit in the last place."""

import math

from tightmax.simplex.kernels.compiling import inlined
from tightmax.simplex.kernels.simd import (
    Vec,
    binary_exponent,
    by_precision,
    fma,
    larger,
    low_bits_to_exponent,
    polynomial,
)

# Exponentials are kept multiplied by 2⁶⁴ (float32) or 2¹²⁸ (float64). None is then denormal, and a
# denormal probability is rounded once, when the row is divided by its sum.
LIFT = 2.0**64, 2.0**128
_FLOOR = -130.0, -780.0

# Adding 1.5·2^(fraction bits) rounds to an integer and leaves it in the lowest bits.
_ROUNDER = 1.5 * 2**23, 1.5 * 2**52
_BIASED = _ROUNDER[0] + 127, _ROUNDER[1] + 1023
_LIFTED = _BIASED[0] + 64, _BIASED[1] + 128

# log 2 as a short head, whose multiples are exact, and the rest.
_LOG2_HEAD = 0.693359375, 0.6931471803691238
_LOG2_REST = -2.1219444005469058e-4, 1.9082149292705877e-10

# exp r ≈ 1 + r + r²(even(r²) + r·odd(r²)): minimax in relative error on |r| ≤ 0.35.
_EVEN_32 = (0.0013813221430255206, 0.041668455653144004, 0.4999999305357847)
_ODD_32 = (0.00836941872202259, 0.16666514790992454)
_EVEN_64 = (
    2.7631678937256906e-07,
    2.480148937279021e-05,
    0.001388888894689711,
    0.04166666666651932,
    0.5000000000000011,
)
_ODD_64 = (
    2.5004370041319457e-08,
    2.7557579732172066e-06,
    0.00019841269506018594,
    0.008333333333498533,
    0.166666666666664,
)

# (2 atanh(s) − 2s)/s³ as a series in s².
_ATANH_32 = tuple(2 / k for k in range(11, 1, -2))
_ATANH_64 = tuple(2 / k for k in range(23, 1, -2))


@inlined
def coarse(x: Vec) -> Vec:
    """x rounded to a multiple of 2⁻⁹, for |x| up to 2¹²."""
    rounder = by_precision(x, *_ROUNDER) / 512
    return (x + rounder) - rounder


@inlined
def _exp_from_parts(r: Vec, rounded: Vec) -> Vec:
    """LIFT·2ⁿ·exp r, where `rounded` is _LIFTED + n."""
    square = r * r
    even = polynomial(square, by_precision(r, _EVEN_32, _EVEN_64))
    odd = polynomial(square, by_precision(r, _ODD_32, _ODD_64))
    power = low_bits_to_exponent(rounded)
    return fma(fma(square, fma(r, odd, even), r), power, power)


@inlined
def lifted_exp(x: Vec) -> Vec:
    """LIFT·exp x, for x ≤ 0. Below _FLOOR, exp x is zero once the lift is taken off."""
    x = larger(by_precision(x, *_FLOOR), x)
    rounder = by_precision(x, *_LIFTED)
    rounded = fma(x, 1 / math.log(2), rounder)
    minus_n = rounder - rounded
    r = fma(minus_n, by_precision(x, *_LOG2_HEAD), x)
    return _exp_from_parts(fma(minus_n, by_precision(x, *_LOG2_REST), r), rounded)


@inlined
def lifted_exp_below(x: Vec, head: Vec, rest: Vec) -> Vec:
    """LIFT·exp(x − head − rest), for x ≤ head + rest, head = coarse(head + rest).

    The difference is never rounded, which would cost a tiny probability up to 32 units in the last
    place in float32 and 256 in float64. Instead head + n·log 2, which is exact, is taken from x.
    Scores far below are raised to a floor whose probability still rounds to zero. NaN stays NaN.
    """
    x = larger(head + by_precision(x, *_FLOOR), x)
    rounder = by_precision(x, *_LIFTED)
    rounded = fma(x - head, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = (x - fma(n, by_precision(x, *_LOG2_HEAD), head)) - fma(
        n, by_precision(x, *_LOG2_REST), rest
    )
    return _exp_from_parts(r, rounded)


@inlined
def log1p(x: Vec) -> Vec:
    """log(1 + x) for a finite x ≥ 0. With 1 + x = 2ⁿ(1 + f), log(1 + f) = 2 atanh(f/(2 + f))."""
    total = x + 1.0
    lost = (x - (total - 1.0)) / total
    n = binary_exponent(total * math.sqrt(2))
    f = fma(total, low_bits_to_exponent(by_precision(x, *_BIASED) - n), -1.0)
    s = f / (f + 2.0)
    series = s * s * polynomial(s * s, by_precision(x, _ATANH_32, _ATANH_64))
    half_square = f * f * 0.5
    small = fma(s, half_square + series, fma(n, by_precision(x, *_LOG2_REST), lost))
    return fma(n, by_precision(x, *_LOG2_HEAD), f - (half_square - small))
