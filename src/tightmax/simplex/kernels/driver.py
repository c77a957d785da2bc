"""Cuts an array into blocks, and shares the blocks among threads.

The array is C-contiguous with shape (outer, length, inner), and is normalised along `length`.
A job is the tuple (kernel, traits, x, other, out, outer, length, inner) of addresses and sizes.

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

# A kernel's traits, as bits.
DOUBLE = 1  # float64, not float32
PAIRED = 2  # `other` is shaped like x
INDEXED = 4  # `other` is one int64 for each row
REDUCES = 8  # `out` is one number for each row

_BLOCK_BYTES = 12288  # a block and its result stay in the first-level cache
_TILE_BYTES = 8192
_SHORT_ROW_BYTES = VECTOR_BYTES  # shorter rows are transposed, so that vectors run across them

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


@compiled
def _plan(job: Job) -> tuple[int, int]:
    """The rows in a block, and the number of blocks."""
    outer, length, inner = job[5:]
    item = _item_bytes(job)
    if inner > 1:
        rows = BLOCK_ROWS
        while rows * item > 4 * VECTOR_BYTES and outer * inner < 4 * rows:
            rows //= 2  # leave some for other threads
        if outer == 1 and inner * item == 4 * VECTOR_BYTES:
            rows = inner // 2
        return rows, outer * ((inner + rows - 1) // rows)
    if length * item < _SHORT_ROW_BYTES:
        rows = _TILE_BYTES // (length * VECTOR_BYTES) * (VECTOR_BYTES // item)
    else:
        rows = max(_BLOCK_BYTES // (length * item), 1)
    rows = min(rows, BLOCK_ROWS)
    return rows, (outer + rows - 1) // rows


@inlined
def _copy_grid(source: Pointer, target: Pointer, rows: int, length: int, steps: Any) -> None:
    source_row, source_item, target_row, target_item = steps
    for k in range(length):
        for row in range(rows):
            target[row * target_row + k * target_item] = source[row * source_row + k * source_item]


@compiled
def _transpose(item: int, source: int, target: int, rows: int, length: int, steps: Any) -> None:
    if item == 8:
        _copy_grid(pointer_to(source, np.int64), pointer_to(target, np.int64), rows, length, steps)
    else:
        _copy_grid(pointer_to(source, np.int32), pointer_to(target, np.int32), rows, length, steps)


@compiled
def _run_block(job: Job, scale: float, most_rows: int, index: int) -> int:
    kernel, traits, x, other, out, outer, length, inner = job
    item = _item_bytes(job)
    if inner > 1:
        slab, part = divmod(index, (inner + most_rows - 1) // most_rows)
        first_row = slab * inner + part * most_rows
        start = (slab * length * inner + part * most_rows) * item
        rows, stride = min(most_rows, inner - part * most_rows), inner
    else:
        first_row = index * most_rows
        start = first_row * length * item
        rows, stride = min(most_rows, outer - first_row), 0
    x += start
    other += 8 * first_row if traits & INDEXED else start
    out += item * first_row if traits & REDUCES else start
    if stride or length * item >= _SHORT_ROW_BYTES:
        return call_kernel(kernel, (x, other, out, rows, length, stride), scale)

    tile, inward = stack_address(_TILE_BYTES), (length, 1, 1, most_rows)
    _transpose(item, x, tile, rows, length, inward)
    if traits & PAIRED:
        other_tile = stack_address(_TILE_BYTES)
        _transpose(item, other, other_tile, rows, length, inward)
        other = other_tile
    elif not traits & INDEXED:
        other = tile
    if traits & REDUCES:
        return call_kernel(kernel, (tile, other, out, rows, length, most_rows), scale)
    done = call_kernel(kernel, (tile, other, tile, rows, length, most_rows), scale)
    _transpose(item, tile, out, rows, length, (1, most_rows, length, 1))
    return done


@compiled
def _take_blocks(board: Pointer, address: int, thread: int) -> None:
    job = board[0], board[1], board[2], board[3], board[4], board[5], board[6], board[7]
    scale, threads = pointer_to(address, np.float64)[_SCALE], board[_THREADS]
    rows, blocks = _plan(job)
    for turn in range(threads if thread < threads else 0):
        share = (thread + turn) % threads
        while True:
            index = atomic_add(board, _SHARES + _LINE * share, 1)
            if index >= blocks * (share + 1) // threads:
                break
            if not _run_block(job, scale, rows, index):
                board[_DECLINED] = 1


def run(
    kernel: int,
    traits: int,
    x: Any,
    other: Any,
    out: Any,
    length: int,
    inner: int,
    scale: float,
    address: int,
    threads: int,
) -> bool:
    """Run a kernel over arrays of bytes, with the board at `address` if threads share it."""
    source, target = np.int64(x.ctypes.data), np.int64(out.ctypes.data)
    outer = x.size // (length * inner * (8 if traits & DOUBLE else 4))
    job = kernel, traits, source, np.int64(other.ctypes.data), target, outer, length, inner
    rows, blocks = _plan(job)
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
