"""One pass over a block of rows, in either memory layout.

A row is the set of scores that is normalised together. A block is the tuple

    (x, other, out, rows, length, stride, scale)

of three pointers, the number of rows, their length, the layout, and 1/temperature. With stride 0
the rows lie one after another, each at least a vector long, and vectors run along a row. Otherwise
element k of row r is at k·stride + r, and vectors run across rows. `out` may be `x`.

A kernel states its arithmetic once, as steps, and `sweep` gives each step both layouts:

    step(x, other, scale, parameters) -> (value to store, first term, second term)

`parameters` has one vector for each per-row array handed to the sweep. The terms are reduced over
each row into two more per-row arrays. LLVM drops whatever a step does not use.
"""

import math
from typing import Any, NamedTuple

from tightmax.simplex.kernels import simd
from tightmax.simplex.kernels.compiling import compiled, inlined
from tightmax.simplex.kernels.native import advanced
from tightmax.simplex.kernels.simd import Pointer, Vec

Block = Any

# Terms are added plainly in short runs, and the runs are added with compensation,
# so the error of a sum does not grow with the row's length.
_RUN_ALONG = 16
_RUN_ACROSS = 8

LONG_ROW = 128  # the shortest rows worth cutting into strands


class Reduction(NamedTuple):
    identity: float
    combine: Any  # (total, term) -> total
    merge: Any  # (total, carry, run) -> (total, carry)
    finish: Any  # vector -> number


@inlined
def _add(total: Vec, term: Vec) -> Vec:
    return total + term


@inlined
def _add_with_carry(total: Vec, carry: Vec, run: Vec) -> tuple[Vec, Vec]:
    run = run + carry
    result = total + run
    lost = run - (result - total)
    return result, simd.select(lost == lost, lost, 0.0)  # an infinite total carries nothing


@inlined
def _keep_larger(total: Vec, term: Vec) -> Vec:
    return simd.larger(term, total)


@inlined
def _merge_larger(total: Vec, carry: Vec, run: Vec) -> tuple[Vec, Vec]:
    return simd.larger(run, total), carry


SUM = Reduction(-0.0, _add, _add_with_carry, simd.sum_of_lanes)
MAXIMUM = Reduction(-math.inf, _keep_larger, _merge_larger, simd.largest_lane)  # skips NaN


def _in_pairs(step: Any, combine: Any, stores: bool, prefetches: bool) -> Any:
    """The step on two vectors at once. One alone would keep the processor waiting for results."""

    @inlined
    def pair(block: Block, own: Any, at: int, then: int, ahead: int) -> tuple[Vec, Vec]:
        x, other, out, _, _, _, scale = block
        if prefetches:
            simd.prefetch(x, at + ahead)
            simd.prefetch(x, then + ahead)
            simd.prefetch(out, at)
            simd.prefetch(out, then)
        some = simd.joined(simd.load(x, at), simd.load(x, then))
        others = simd.joined(simd.load(other, at), simd.load(other, then))
        value, a, b = step(some, others, scale, simd.doubled_each(own))
        if stores:
            low, high = simd.halves(value)
            simd.store(out, at, low)
            simd.store(out, then, high)
        return combine(*simd.halves(a)), combine(*simd.halves(b))

    return pair


def _along_rows(step: Any, pair: Any, reduction: Reduction, terms: int, stores: bool) -> Any:
    identity, combine, merge, finish = reduction

    def along(block: Block, parameters: Any, firsts: Pointer, seconds: Pointer) -> None:
        x, other, out, rows, length, _, scale = block
        lanes, empty = simd.lanes(x), simd.filled(x, identity)
        whole = (length - 1) // lanes * lanes
        seen = simd.first_lanes(x, whole + lanes - length)
        for row in range(rows):
            own = simd.broadcast_each(parameters, row)
            at = row * length
            stop, last = at + whole, at + length - lanes
            # The last vector overlaps its neighbour: read it first and write it last.
            tail, a, b = step(simd.load(x, last), simd.load(other, last), scale, own)
            a, b = simd.select(seen, empty, a), simd.select(seen, empty, b)
            first = second = first_carry = second_carry = empty
            while True:
                run_stop = min(at + _RUN_ALONG * lanes, stop)
                while at + lanes < run_stop:
                    c, d = pair(block, own, at, at + lanes, rows * length)
                    a, b = combine(a, c), combine(b, d)
                    at += 2 * lanes
                if at < run_stop:
                    value, c, d = step(simd.load(x, at), simd.load(other, at), scale, own)
                    a, b = combine(a, c), combine(b, d)
                    if stores:
                        simd.store(out, at, value)
                    at += lanes
                if at == stop:
                    break
                first, first_carry = merge(first, first_carry, a)
                second, second_carry = merge(second, second_carry, b)
                a = b = empty
            if stores:
                simd.store(out, last, tail)
            if terms > 0:
                firsts[row] = finish(combine(first, a))
            if terms > 1:
                seconds[row] = finish(combine(second, b))

    return compiled(along)


@inlined
def _load_some(x: Pointer, at: int, count: int) -> Vec:
    return simd.load(x, at) if count >= simd.lanes(x) else simd.load_first(x, at, count)


@inlined
def _store_some(out: Pointer, at: int, value: Vec, count: int) -> None:
    if count >= simd.lanes(out):
        simd.store(out, at, value)
    else:
        simd.store_first(out, at, value, count)


def _across_rows(step: Any, pair: Any, reduction: Reduction, terms: int, stores: bool) -> Any:
    identity, combine, merge, _ = reduction

    @inlined
    def accumulate(totals: Pointer, carries: Pointer, row: int, run: Vec, start: int) -> None:
        carry = simd.filled(totals, 0.0)
        if start:
            run, carry = merge(simd.load(totals, row), simd.load(carries, row), run)
        simd.store(totals, row, run)
        simd.store(carries, row, carry)

    def across(block: Block, parameters: Any, firsts: Pointer, seconds: Pointer) -> None:
        x, other, out, rows, length, stride, scale = block
        lanes, empty = simd.lanes(x), simd.filled(x, identity)
        first_carries, second_carries = simd.per_row(x), simd.per_row(x)
        start, ahead = 0, rows if rows < stride else length * stride
        while start < length:
            stop = min(start + _RUN_ACROSS, length)
            row = 0
            while row < rows:
                own = simd.load_each(parameters, row)
                a = b = empty
                at, end, left = start * stride + row, stop * stride, rows - row
                while left >= lanes and at + stride < end:
                    c, d = pair(block, own, at, at + stride, ahead)
                    a, b = combine(a, c), combine(b, d)
                    at += 2 * stride
                while at < end:
                    some, others = _load_some(x, at, left), _load_some(other, at, left)
                    value, c, d = step(some, others, scale, own)
                    a, b = combine(a, c), combine(b, d)
                    if stores:
                        _store_some(out, at, value, left)
                    at += stride
                if terms > 0:
                    accumulate(firsts, first_carries, row, a, start)
                if terms > 1:
                    accumulate(seconds, second_carries, row, b, start)
                row += lanes
            start = stop

    return compiled(across)


@compiled
def _repeat_rows(values: Pointer, rows: int) -> None:
    for index in range(rows, rows * simd.lanes(values)):
        values[index] = values[index - rows]


def _in_strands(across: Any, reduction: Reduction, terms: int) -> Any:
    """A few long interleaved rows would leave lanes idle. Treat each as several shorter strands."""
    combine = reduction.combine

    @compiled
    def join(parts: Pointer, totals: Pointer, rows: int) -> None:
        for row in range(0, rows, simd.lanes(parts)):
            total = simd.load(totals, row)
            for part in range(simd.lanes(parts)):
                total = combine(total, simd.load(parts, part * rows + row))
            simd.store(totals, row, total)

    def stranded(block: Block, parameters: Any, firsts: Pointer, seconds: Pointer) -> None:
        x, other, out, rows, length, _, scale = block
        for values in parameters:
            _repeat_rows(values, rows)
        width, depth = rows * simd.lanes(x), (length - 1) // simd.lanes(x)
        first_parts, second_parts, done = simd.per_row(x), simd.per_row(x), depth * width
        across((x, other, out, width, depth, width, scale), parameters, first_parts, second_parts)
        x, other, out = advanced(x, done), advanced(other, done), advanced(out, done)
        rest = x, other, out, rows, length - depth * simd.lanes(x), rows, scale
        across(rest, parameters, firsts, seconds)
        if terms > 0:
            join(first_parts, firsts, rows)
        if terms > 1:
            join(second_parts, seconds, rows)

    return compiled(stranded)


def sweep(
    terms: int = 0, stores: bool = False, reduction: Reduction = SUM, prefetches: bool = False
) -> Any:
    """Turn a step into sweep(block, parameters, firsts, seconds). Unused arrays are not touched.

    A step with much arithmetic should prefetch: the next block then arrives while it works.
    """

    def decorate(function: Any) -> Any:
        step = inlined(function)
        pair = _in_pairs(step, reduction.combine, stores, prefetches)
        along = _along_rows(step, pair, reduction, terms, stores)
        across = _across_rows(step, pair, reduction, terms, stores)
        stranded = _in_strands(across, reduction, terms)

        @inlined
        def either(block: Block, parameters: Any, firsts: Pointer, seconds: Pointer) -> None:
            x, _, _, rows, length, stride, _ = block
            if not stride:
                along(block, parameters, firsts, seconds)
            elif rows == stride and rows * simd.lanes(x) <= simd.BLOCK_ROWS and length >= LONG_ROW:
                stranded(block, parameters, firsts, seconds)
            else:
                across(block, parameters, firsts, seconds)

        return either

    return decorate


@sweep(terms=1, reduction=MAXIMUM)
def largest(x: Vec, other: Vec, scale: float, parameters: Any) -> Any:
    return x, x, x


@inlined
def settle_peaks(peaks: Pointer, rows: int) -> bool:
    """Replace each peak of −inf by 0. False if any is +inf."""
    highest = simd.filled(peaks, 0.0)
    for row in range(0, rows, simd.lanes(peaks)):
        peak = simd.select(simd.first_lanes(peaks, rows - row), simd.load(peaks, row), 0.0)
        highest = simd.larger(peak, highest)
        simd.store(peaks, row, simd.select(peak == -math.inf, 0.0, peak))
    return simd.largest_lane(highest) < math.inf


@compiled
def find_peaks(block: Block, peaks: Pointer) -> bool:
    """Write each row's largest score, or 0 if it has none above −inf. False if any is +inf."""
    largest(block, (peaks,), peaks, peaks)
    return settle_peaks(peaks, block[3])
