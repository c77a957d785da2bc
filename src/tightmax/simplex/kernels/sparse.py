"""Kernels of sparsemax and 1.5-entmax, with no sorting.

With z = (α − 1)(x − max x) and q = 1/(α − 1), the threshold τ solves ‖(z − τ)₊‖_q = 1. That norm
is convex and falls in τ, so Newton's method climbs from τ = −1 to the root without passing it. A
step is one sweep, and about six are needed. τ is held as two floats, so that a long row of
scores just above it still sums to one.
"""

from typing import Any

from tightmax.simplex.kernels import simd
from tightmax.simplex.kernels.compiling import inlined
from tightmax.simplex.kernels.simd import Vec, load, per_row, select, store
from tightmax.simplex.kernels.sweeps import Block, find_peaks, sweep

_MOST_STEPS = 100  # after these the definition takes over


@inlined
def _excess(x: Vec, scale: float, threshold: Any) -> Vec:
    peak, head, rest = threshold
    return simd.larger(0.0, simd.fma(x - peak, scale, 0.0 - head) - rest)


@sweep(terms=2)
def _measure_sparsemax(x: Vec, other: Vec, scale: float, threshold: Any) -> Any:
    excess = _excess(x, scale, threshold)
    return x, excess, select(excess > 0.0, 1.0, 0.0)


@sweep(terms=2)
def _measure_entmax15(x: Vec, other: Vec, scale: float, threshold: Any) -> Any:
    excess = _excess(x, scale / 2, threshold)
    return x, excess * excess, excess


@sweep(stores=True)
def _write_sparsemax(x: Vec, other: Vec, scale: float, threshold: Any) -> Any:
    return _excess(x, scale, threshold), x, x


@sweep(stores=True)
def _write_entmax15(x: Vec, other: Vec, scale: float, threshold: Any) -> Any:
    excess = _excess(x, scale / 2, threshold)
    return excess * excess, x, x


def _kernel(measure: Any, write: Any, squared: bool) -> Any:
    @inlined
    def kernel(block: Block) -> bool:
        x, rows = block[0], block[3]
        peaks, heads, rests = per_row(x), per_row(x), per_row(x)
        masses, slopes = per_row(x), per_row(x)
        if not find_peaks(block, peaks):
            return False
        for row in range(0, rows, simd.lanes(x)):
            store(heads, row, simd.filled(x, -1.0))
            store(rests, row, simd.filled(x, 0.0))
        for _ in range(_MOST_STEPS):
            measure(block, (peaks, heads, rests), masses, slopes)
            worst = simd.filled(x, 0.0)
            for row in range(0, rows, simd.lanes(x)):
                mass = select(simd.first_lanes(x, rows - row), load(masses, row), 0.0)
                # Rows that are all −inf have no mass and stay put. NaN spreads to the threshold.
                error = select(
                    mass == 0.0, 0.0, mass - (simd.sqrt(mass) if squared else simd.filled(x, 1.0))
                )
                move = select(mass == 0.0, 0.0, error / load(slopes, row)) + load(rests, row)
                head = load(heads, row)
                store(heads, row, head + move)
                store(rests, row, move - ((head + move) - head))
                worst = simd.larger(simd.magnitude(error), worst)
            if simd.largest_lane(worst) < simd.by_precision(x, 2.0**-20, 2.0**-49):
                write(block, (peaks, heads, rests), masses, masses)
                return True
        return False

    return kernel


sparsemax = _kernel(_measure_sparsemax, _write_sparsemax, squared=False)
entmax15 = _kernel(_measure_entmax15, _write_entmax15, squared=True)
