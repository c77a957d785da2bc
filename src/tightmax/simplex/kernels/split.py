"""Softmax and log-softmax for rows that threads share, each taking a chunk of every row.

This serves arrays with fewer slabs than threads. Threads that wrote strips of columns side by side
would keep taking cache lines from each other, and run slower than one thread alone.

The driver runs a kernel once for each of PHASES phases. Between them, each chunk's peaks and sums
wait in a table. `other` points to four int64: the phase, the chunk, the number of chunks, and the
address of these rows' part of the table.
"""

from typing import Any

from tightmax.simplex.kernels import simd, softmax
from tightmax.simplex.kernels.compiling import inlined
from tightmax.simplex.kernels.native import advanced, as_indices, pointer_like
from tightmax.simplex.kernels.simd import Pointer, load, per_row, store
from tightmax.simplex.kernels.sweeps import MAXIMUM, SUM, Block, largest, settle_peaks

PHASES = 3
_PEAKS, _SUMS, _WINNERS = range(3)
RECORD = 3 * simd.BLOCK_ROWS  # a chunk's numbers in the table


@inlined
def _entry(block: Block, chunk: int, kind: int) -> Pointer:
    table = pointer_like(as_indices(block[1])[3], block[0])
    return advanced(table, chunk * RECORD + kind * simd.BLOCK_ROWS)


def _merger(combine: Any) -> Any:
    @inlined
    def merge(block: Block, kind: int, totals: Pointer) -> None:
        for row in range(0, block[3], simd.lanes(totals)):
            total = load(_entry(block, 0, kind), row)
            for chunk in range(1, as_indices(block[1])[2]):
                total = combine(total, load(_entry(block, chunk, kind), row))
            store(totals, row, total)

    return merge


_merge_peaks, _merge_sums = _merger(MAXIMUM.combine), _merger(SUM.combine)


def _kernel(measure: Any, write: Any) -> Any:
    @inlined
    def kernel(block: Block) -> bool:
        x, header, out, rows, length, stride, scale = block
        phase, chunk = as_indices(header)[0], as_indices(header)[1]
        own, peaks = (x, x, out, rows, length, stride, scale), per_row(x)
        if phase == 0:
            largest(own, (peaks,), _entry(block, chunk, _PEAKS), peaks)
            return True
        _merge_peaks(block, _PEAKS, peaks)
        if not settle_peaks(peaks, rows):
            return False
        if phase == 1:
            measure(own, peaks, _entry(block, chunk, _SUMS), _entry(block, chunk, _WINNERS))
        else:
            write(block, own, peaks)
        return True

    return kernel


@inlined
def _write_weights(own: Block, peaks: Pointer, sums: Pointer, unused: Pointer) -> None:
    softmax.write_weights(own, peaks, sums)


@inlined
def _divide(block: Block, own: Block, peaks: Pointer) -> None:
    sums = per_row(peaks)
    _merge_sums(block, _SUMS, sums)
    softmax.divide_weights(own, sums)


@inlined
def _count(own: Block, peaks: Pointer, losers: Pointer, winners: Pointer) -> None:
    softmax.sum_losers_and_count_winners(own, (peaks,), losers, winners)


@inlined
def _subtract(block: Block, own: Block, peaks: Pointer) -> None:
    sums, winners = per_row(peaks), per_row(peaks)
    _merge_sums(block, _SUMS, sums)
    _merge_sums(block, _WINNERS, winners)
    softmax.take_logs(sums, winners, own[3], 0.0)
    softmax.write_log_probabilities(own, (peaks, sums), peaks, peaks)


softmax_split = _kernel(_write_weights, _divide)
log_softmax_split = _kernel(_count, _subtract)
