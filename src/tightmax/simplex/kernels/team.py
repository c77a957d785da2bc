"""The worker threads.

Numba's own thread pools are not used. Of those that need no extra package, one aborts the process
when two threads call it, and the other aborts a forked child.
"""

import os
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np

from tightmax.simplex.kernels import driver
from tightmax.simplex.kernels.compiling import cached

_BYTES_PER_THREAD = 1 << 15

# Arrays arrive as bytes, so that one compiled driver serves every element type.
_BYTES, _WORD = numba.types.Array(numba.uint8, 1, "C", readonly=True), numba.int64
_RUN = numba.boolean(
    _WORD, _WORD, _BYTES, _BYTES, _BYTES, _WORD, _WORD, numba.float64, _WORD, _WORD
)
_run = cached(numba.njit, _RUN, driver.run, nogil=True)
_serve = cached(numba.njit, "void(int64, int64)", driver.serve, nogil=True)


def _most_threads() -> int:
    cores: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, max(int(wanted), 1)) if wanted.isdecimal() else cores


_MOST_THREADS = _most_threads()


class _Team:
    """A board and its workers, which serve one caller at a time and sleep when there is none."""

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.board = np.zeros(driver.board_words(_MOST_THREADS), np.int64)
        self.address = self.board.ctypes.data
        self.alarms: list[SimpleQueue[None]] = []
        self.asleep: set[int] = set()

    def wake(self, threads: int) -> None:
        with suppress(RuntimeError):  # no thread can start: the caller takes the others' shares
            while len(self.alarms) < threads - 1:
                alarm: SimpleQueue[None] = SimpleQueue()
                arguments = len(self.alarms) + 1, alarm
                threading.Thread(None, self._live, "tightmax", arguments, daemon=True).start()
                self.alarms.append(alarm)
        for thread in range(1, threads):
            if thread in self.asleep:
                self.asleep.remove(thread)
                self.alarms[thread - 1].put(None)

    def _live(self, thread: int, alarm: SimpleQueue[None]) -> None:
        while True:
            _serve(self.address, thread)
            self.asleep.add(thread)
            alarm.get()


_team = _Team()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=lambda: _Team.__init__(_team))


def work(
    kernel: int, traits: int, x: Any, other: Any, out: Any, length: int, inner: int, scale: float
) -> bool:
    """Run a kernel over flat arrays of bytes, on as many threads as pay. False if it declines."""
    threads = min(x.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
    if threads > 1 and (torch := sys.modules.get("torch")):
        threads = min(threads, torch.get_num_threads())
    if threads < 2 or not _team.busy.acquire(blocking=False):
        return _run(kernel, traits, x, other, out, length, inner, scale, 0, 1)
    try:
        _team.wake(threads)
        return _run(kernel, traits, x, other, out, length, inner, scale, _team.address, threads)
    finally:
        _team.busy.release()
