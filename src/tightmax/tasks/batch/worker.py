"""A child process that runs jobs one by one, so that a hang or a crash costs only one job.

It is a plain subprocess, because Dask's workers may not use `multiprocessing`, and because a
script that calls `tightmax.certify` then needs no `__main__` guard. The pickles on its pipes come
from these two processes alone.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from tightmax.errors import InputError
from tightmax.tasks.batch.build import BUILD
from tightmax.tasks.batch.sources import Source

SETUP_SECONDS = 600
_CHILD = "from tightmax.tasks.batch.worker import serve; serve()"


@dataclass(frozen=True)
class Job:
    """`function(*sources)`, stopped after `limit` seconds. `setup(*sources)` runs off the clock."""

    function: Callable[..., object]
    limit: float
    sources: tuple[Source, ...] = ()
    setup: Callable[..., object] | None = None


@dataclass(frozen=True)
class Failure:
    """Why a job gave no value."""

    reason: str
    seconds: float = 0.0
    timed_out: bool = False
    bad_input: bool = False


def attempt(call: Callable[[], object]) -> object:
    """The call's value, or a `Failure` in place of any exception."""
    started = time.monotonic()
    try:
        return call()
    except InputError as error:
        return Failure(str(error), time.monotonic() - started, bad_input=True)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", time.monotonic() - started)


class Worker:
    """Owns one child process at a time. One thread calls `run`; any thread may call `close`."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def run(self, job: Job) -> object:
        if job.setup:
            outcome = self._call(partial(job.setup, *job.sources), SETUP_SECONDS)
            if isinstance(outcome, Failure):
                return outcome
        return self._call(partial(job.function, *job.sources), job.limit)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
                self._process.wait()

    def _call(self, call: Callable[[], object], limit: float) -> object:
        with self._lock:
            if self._closed:
                return Failure("the run was stopped")
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
        assert process.stdin and process.stdout
        started = time.monotonic()
        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), process.kill)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump(partial(_in_build, BUILD, pickle.dumps(call)), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            seconds = time.monotonic() - started
            process.kill()
            status = process.wait()
            with contextlib.suppress(OSError):  # else what is left in it fails at some later time
                process.stdin.close()
            if seconds >= limit:
                return Failure("the time ran out and the job was stopped", seconds, timed_out=True)
            return Failure(f"the worker process died with status {status}", seconds)
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() - started >= limit:  # the kill may have crossed with the answer
                process.kill()
                process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self._threads))
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | threads | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its children
        )


def _in_build(wanted: str, call: bytes) -> object:
    """A child imports tightmax afresh, and may find an upgrade or another installation."""
    if wanted != BUILD:
        raise InputError(f"a process of {wanted} started a worker of {BUILD}; restart the process")
    return pickle.loads(call)()


def serve() -> None:
    """The child's side. It ends as soon as its parent does, even in the middle of a job."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the answers
    calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(0, "rb"), calls.put), daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        while True:
            pickle.dump(attempt(calls.get()), answers)
            answers.flush()
    os._exit(0)


def _listen(pipe: BinaryIO, deliver: Callable[[Callable[[], object]], None]) -> None:
    try:
        while True:
            deliver(pickle.load(pipe))
    finally:
        os._exit(1)
