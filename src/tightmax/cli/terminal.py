"""What the commands share in talking to a terminal."""

import contextlib
import errno
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tightmax.errors import TightmaxError


def say(message: str) -> None:
    """Write to stderr. Control characters, which may come from a user's file, are spelt out."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    with contextlib.suppress(OSError):  # a full log is no reason to stop
        print(text, file=sys.stderr, flush=True)


def exit_status(command: Callable[[], object]) -> int:
    """Run a command and send off what it printed. A failure becomes one message and status 2."""
    try:
        try:
            command()
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except SystemExit as exit:
        return int(exit.code or 0)
    except TightmaxError as error:
        cause = str(error)
    except MemoryError:
        cause = "there is not enough memory for this input"
    except OSError as error:
        cause = error.strerror or str(error)
        if error.filename:
            cause = f"{error.filename}: {cause}"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            cause = f"cannot write the output: {cause}"
    else:
        return 0
    say(f"error: {cause}")
    return 2


def print_json(value: Any) -> None:
    """Write standard JSON to stdout. It has no infinities, so they become null."""
    print(json.dumps(_finite(value), allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def stop(status: int) -> NoReturn:
    """End the process now, from any thread."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


@contextlib.contextmanager
def progress_bar(resumable: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`. It draws a bar on a terminal, and logs each tenth elsewhere."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=None)
    first = True

    def update(done: int, total: int) -> None:
        nonlocal first
        if first and done:
            say(f"Resuming with {done} of {total} done.")
        elif not console.is_terminal and done and done % math.ceil(total / 10) == 0:
            say(f"{done} of {total} done")
        first = False
        bar.update(task, completed=done, total=total)

    try:
        with bar if console.is_terminal else contextlib.nullcontext():
            yield update
    except KeyboardInterrupt:
        if resumable:
            say("Interrupted. The finished rows are saved, and the same command resumes.")
        raise
