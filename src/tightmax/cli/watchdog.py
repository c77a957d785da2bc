"""A hard stop for work that overruns its time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from tightmax.cli.terminal import exit_status, stop


@contextlib.contextmanager
def watchdog(moment: float, last_words: Callable[[], object]) -> Iterator[None]:
    """If the block is still running at `moment` (monotonic), call `last_words` and exit."""
    first = threading.Lock()  # whoever takes this gives the answer

    def expire() -> None:
        if first.acquire(blocking=False):
            status = 2
            try:
                status = exit_status(last_words)
            finally:
                stop(status)

    timer = threading.Timer(min(moment - time.monotonic(), threading.TIMEOUT_MAX), expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        first.acquire()
        timer.cancel()
