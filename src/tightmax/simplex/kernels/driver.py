"""Cuts an array into blocks, and shares the blocks among threads.

The array is C-contiguous with shape (outer, length, inner), and is normalised along `length`.
A job is the tuple (kernel, traits, x, other, out, outer, length, inner) of addresses and sizes.
A slab is one (length, inner) part. Those that would not fill vectors are gathered in a tile.

Threads meet at a board of int64 words. The caller posts a job, opens it and starts work at once.
Each thread takes blocks from its own share first, so that it meets the same memory in every call,
and then from the others'. A worker that wakes late therefore delays nobody.
"""

from typing import Any

import numpy as np

from tightmax.simplex.kernels.compiling import compiled, inlined
from tightmax.simplex.kernels.native import (
    atomic_add,
    atomic_read,
    call_kernel,
    pointer_to,
    stack_address,
)
from tightmax.simplex.kernels.simd import BLOCK_ROWS, VECTOR_BYTES, Pointer
from tightmax.simplex.kernels.split import RECORD
from tightmax.simplex.kernels.sweeps import LONG_ROW
from tightmax.simplex.kernels.tiles import transpose

# A kernel's traits, as bits.
DOUBLE = 1  # float64, not float32
PAIRED = 2  # `other` is shaped like x
INDEXED = 4  # `other` is one int64 for each row
REDUCES = 8  # `out` is one number for each row
PHASE, CHUNKS = 1 << 4, 1 << 8  # the units of two counts, for the kernels in `split`

_BLOCK_BYTES = 12288  # a block and its result stay in the first-level cache
_TILE_BYTES = 16384
_SHORT_ROW_BYTES = 112  # on shorter rows, summing the lanes costs more than transposing
_SMALL_SLAB_BYTES = 1024

# The board. Words that different threads write are a cache line apart.
_SCALE, _THREADS, _ROUND, _INSIDE, _DECLINED, _SHARES = 8, 9, 16, 24, 32, 40
_LINE = 8
_PATIENCE = 400_000  # looks at the board before a worker sleeps: about 0.2 ms

Job = Any


def board_words(threads: int) -> int:
    return _SHARES + _LINE * threads


@inlined
def _item_bytes(job: Job) -> int:
    return 8 if job[1] & DOUBLE else 4


@inlined
def _is_tiled(job: Job) -> bool:
    outer, length, inner = job[5:]
    item = _item_bytes(job)
    if inner == 1:
        return length * item < _SHORT_ROW_BYTES
    narrow = inner * item < VECTOR_BYTES and length < LONG_ROW
    small = inner < BLOCK_ROWS // 4 and length * inner * item <= _SMALL_SLAB_BYTES
    return outer > 1 and (narrow or small)


@inlined
def _columns(job: Job, threads: int) -> int:
    """How wide to cut slabs: evenly, and among threads only if there are too few to go round."""
    outer, _, inner = job[5:]
    item = _item_bytes(job)
    lanes, sharers = VECTOR_BYTES // item, max(threads // outer, 1)
    parts = sharers * ((inner - 1) // (sharers * BLOCK_ROWS) + 1)
    # Threads that write narrow strips side by side keep taking cache lines from each other.
    narrowest = lanes if job[1] & REDUCES else 2 * lanes
    return max(lanes * ((inner - 1) // (parts * lanes) + 1), narrowest)


@compiled
def _plan(job: Job, threads: int) -> tuple[int, int]:
    """The rows in a block, and the number of blocks."""
    outer, length, inner = job[5:]
    item = _item_bytes(job)
    if job[1] >= CHUNKS:
        return BLOCK_ROWS, job[1] // CHUNKS * outer * ((inner - 1) // BLOCK_ROWS + 1)
    if _is_tiled(job):
        rows = min(_TILE_BYTES // (length * VECTOR_BYTES) * (VECTOR_BYTES // item), BLOCK_ROWS)
        return rows, (outer + rows // inner - 1) // (rows // inner)
    if inner > 1:
        rows = _columns(job, threads)
        return rows, outer * ((inner + rows - 1) // rows)
    rows = min(max(_BLOCK_BYTES // (length * item), 1), BLOCK_ROWS)
    return rows, (outer + rows - 1) // rows


def table_size(chunks: int, outer: int, inner: int) -> int:
    """The numbers in the table that a split job has as its `other`."""
    return RECORD * chunks * outer * ((inner - 1) // BLOCK_ROWS + 1)


@inlined
def _run_chunk(job: Job, scale: float, index: int) -> int:
    kernel, traits, x, table, out, outer, length, inner = job
    item, chunks, parts = _item_bytes(job), traits // CHUNKS, (inner - 1) // BLOCK_ROWS + 1
    chunk, group = divmod(index, outer * parts)
    slab, column = group // parts, group % parts * BLOCK_ROWS
    first, stop = length * chunk // chunks, length * (chunk + 1) // chunks
    start = ((slab * length + first) * inner + column) * item
    header = stack_address(32)
    words = pointer_to(header, np.int64)
    words[0], words[1], words[2] = traits % CHUNKS // PHASE, chunk, chunks
    words[3] = table + group * chunks * RECORD * item
    rows, stride = min(BLOCK_ROWS, inner - column), inner if inner > 1 else 0
    return call_kernel(kernel, (x + start, header, out + start, rows, stop - first, stride), scale)


@compiled
def _run_block(job: Job, scale: float, most_rows: int, index: int) -> int:
    if job[1] >= CHUNKS:
        return _run_chunk(job, scale, index)
    kernel, traits, x, other, out, outer, length, inner = job
    item, tiled, slabs = _item_bytes(job), _is_tiled(job), 1
    if tiled or inner == 1:
        slab, column = index * (most_rows // inner), 0
        slabs = min(most_rows // inner, outer - slab)
        rows, stride = slabs * inner, 0
    else:
        slab, part = divmod(index, (inner + most_rows - 1) // most_rows)
        column = part * most_rows
        rows, stride = min(most_rows, inner - column), inner
    first_row, start = slab * inner + column, (slab * length * inner + column) * item
    x += start
    other += 8 * first_row if traits & INDEXED else start
    out += item * first_row if traits & REDUCES else start
    if not tiled:
        return call_kernel(kernel, (x, other, out, rows, length, stride), scale)

    size, pitch = inner * item, most_rows * item
    tile, other_tile = stack_address(_TILE_BYTES), stack_address(_TILE_BYTES)
    transpose((x, length * size), (tile, pitch), (slabs, length), size)
    if traits & PAIRED:
        transpose((other, length * size), (other_tile, pitch), (slabs, length), size)
        other = other_tile
    elif not traits & INDEXED:
        other = tile
    if traits & REDUCES:
        return call_kernel(kernel, (tile, other, out, rows, length, most_rows), scale)
    done = call_kernel(kernel, (tile, other, tile, rows, length, most_rows), scale)
    transpose((tile, pitch), (out, length * size), (length, slabs), size)
    return done


@compiled
def _take_blocks(board: Pointer, address: int, thread: int) -> None:
    job = board[0], board[1], board[2], board[3], board[4], board[5], board[6], board[7]
    scale, threads = pointer_to(address, np.float64)[_SCALE], board[_THREADS]
    rows, blocks = _plan(job, threads)
    for turn in range(threads if thread < threads else 0):
        share = (thread + turn) % threads
        while True:
            index = atomic_add(board, _SHARES + _LINE * share, 1)
            if index >= blocks * (share + 1) // threads:
                break
            if not _run_block(job, scale, rows, index):
                board[_DECLINED] = 1


def run(job: Job, scale: float, address: int, threads: int) -> bool:
    """Run a job, with the board at `address` if threads share it. False if the kernel declines."""
    rows, blocks = _plan(job, threads)
    if threads == 1:
        index = 0
        while index < blocks and _run_block(job, scale, rows, index):
            index += 1
        return index == blocks
    board = pointer_to(address, np.int64)
    for word in range(len(job)):
        board[word] = job[word]
    pointer_to(address, np.float64)[_SCALE] = scale
    board[_THREADS], board[_DECLINED] = threads, 0
    for share in range(threads):
        board[_SHARES + _LINE * share] = blocks * share // threads
    atomic_add(board, _ROUND, 1)  # odd: open
    _take_blocks(board, address, np.int64(0))
    atomic_add(board, _ROUND, 1)
    while atomic_read(board, _INSIDE):
        pass
    return not board[_DECLINED]


def serve(address: int, thread: int) -> None:
    """Work on the jobs posted at a board, and return when none has come for a while."""
    board = pointer_to(address, np.int64)
    served = idle = 0
    while idle < _PATIENCE:
        current = atomic_read(board, _ROUND)
        idle += 1
        if current & 1 and current != served:
            # Enter, then look again: the caller closes the round, then waits for those inside.
            atomic_add(board, _INSIDE, 1)
            if atomic_read(board, _ROUND) == current:
                _take_blocks(board, address, thread)
            atomic_add(board, _INSIDE, -1)
            served, idle = current, 0
