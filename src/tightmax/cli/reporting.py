"""What the commands share for `--report`."""

import os
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from tightmax.cli.terminal import say
from tightmax.cli.watchdog import watchdog
from tightmax.core.options import Options
from tightmax.core.results import Result
from tightmax.errors import InputError

# The longest that tracing the slack may take, after the answer is out.
DIAGNOSIS_SECONDS = 60.0


def check(path: Path | None, others: Sequence[Path | None] = ()) -> None:
    """Fail before any work if the report cannot be written, or would replace something else."""
    if path is None:
        return
    if os.path.realpath(path) in [os.path.realpath(other) for other in others if other]:
        raise InputError(f"{path}: --report would overwrite another file of this command")
    if (
        os.path.isfile(path)
        and path.stat().st_size
        and path.suffix.lower() not in (".html", ".htm")
    ):
        raise InputError(f"{path}: --report would overwrite a file that is not .html")
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror}") from None
    if not existed:
        path.unlink()
    import_module("tightmax.visual.report")  # now, since a watchdog may need it in a hurry


def write(path: Path, outcome: Any, facts: Mapping[str, object]) -> None:
    """The report of what is already known."""
    from tightmax.visual.report import report

    report(outcome, path, facts=facts)
    say(f"The report is in {path}.")


def add_diagnosis(
    path: Path,
    outcome: Any,
    facts: Mapping[str, object],
    question: tuple[Any, ...],
    options: Options,
    example: tuple[str, Result] | None = None,
) -> None:
    """Rewrite the report with the slack and attention for `question`: a net, a region and a label.

    The answer and the first report stand if this fails or overruns.
    """
    from tightmax.tasks.diagnosis import diagnose
    from tightmax.visual.report import report

    def warn(cause: object) -> None:
        say(f"warning: the report has no slack or attention ranges: {cause}")

    diagnosis = None
    with watchdog(time.monotonic() + 2 * DIAGNOSIS_SECONDS, lambda: warn("the time ran out")):
        try:
            diagnosis = diagnose(*question, timeout=DIAGNOSIS_SECONDS, **vars(options))
        except Exception as error:
            warn(error)
    report(outcome, path, diagnosis, facts=facts, example=example)
