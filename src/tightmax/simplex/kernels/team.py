"""The worker threads.

Numba's own thread pools are not used. Of those that need no extra package, one aborts the process
when two threads call it, and the other aborts a forked child.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

import numba
import numpy as np

from tightmax.simplex.kernels import driver
from tightmax.simplex.kernels.compiling import cached

_BYTES_PER_THREAD = 1 << 15

_WORD = numba.int64
_RUN = numba.boolean(numba.types.UniTuple(_WORD, 8), numba.float64, _WORD, _WORD)
_run = cached(numba.njit, _RUN, driver.run, nogil=True)
_serve = cached(numba.njit, "void(int64, int64)", driver.serve, nogil=True)


def _most_threads() -> int:
    cores: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, max(int(wanted), 1)) if wanted.isdecimal() else cores


_current_core = (
    getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None
)


def _keep_off_this_core(worker: threading.Thread) -> None:
    """In a virtual machine, Linux often wakes a thread on its waker's core and leaves it there."""
    if sys.platform == "linux" and _current_core and worker.native_id:
        with suppress(OSError):  # there is no other core
            os.sched_setaffinity(worker.native_id, os.sched_getaffinity(0) - {_current_core()})


class _Team:
    """A board and its workers, which serve one caller at a time and sleep when there is none."""

    def __init__(self) -> None:
        self.most = _most_threads()
        self.busy = threading.Lock()
        self.board = np.zeros(driver.board_words(self.most), np.int64)
        self.address = self.board.ctypes.data
        self.workers: list[tuple[threading.Thread, SimpleQueue[None]]] = []
        self.asleep: set[int] = set()

    def wake(self, threads: int) -> None:
        while len(self.workers) < threads - 1:
            number, alarm = len(self.workers) + 1, SimpleQueue[None]()
            worker = threading.Thread(None, self._live, "tightmax", (number, alarm), daemon=True)
            try:
                worker.start()
            except RuntimeError:  # no thread can start, so the caller takes the others' shares
                break
            self.workers.append((worker, alarm))
            self.asleep.add(number)
        for number in range(1, threads) if self.asleep else ():
            if number in self.asleep:
                self.asleep.remove(number)
                worker, alarm = self.workers[number - 1]
                _keep_off_this_core(worker)
                alarm.put(None)

    def _live(self, number: int, alarm: SimpleQueue[None]) -> None:
        while True:
            alarm.get()
            _serve(self.address, number)
            self.asleep.add(number)


_team = _Team()


def renew() -> None:
    """Start again without workers, and with as many threads as the environment now allows."""
    global _team
    _team = _Team()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=renew)


def threads_for(size: int) -> int:
    """How many threads pay on `size` bytes."""
    threads = min(size // _BYTES_PER_THREAD, _team.most)
    if threads > 1 and (torch := sys.modules.get("torch")):
        threads = min(threads, torch.get_num_threads())
    return threads


def work(job: driver.Job, scale: float, threads: int) -> bool:
    """Run a job. False if its kernel declines."""
    if threads < 2 or not _team.busy.acquire(blocking=False):
        return _run(job, scale, 0, 1)
    try:
        _team.wake(threads)
        return _run(job, scale, _team.address, threads)
    finally:
        _team.busy.release()
