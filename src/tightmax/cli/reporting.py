"""What the commands share for `--report`."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightmax.cli.terminal import say
from tightmax.cli.watchdog import watchdog
from tightmax.core.options import Options
from tightmax.core.results import Result
from tightmax.errors import InputError

if TYPE_CHECKING:
    from tightmax.core.regions import Ball
    from tightmax.tasks.radius import Radius

# The longest that tracing the slack may take, after the answer is out.
DIAGNOSIS_SECONDS = 20.0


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
    import_module("tightmax.tasks.report")  # now, since a watchdog may need it in a hurry


def ball_words(norm: float, clip: tuple[float, float] | None) -> str:
    within = f", within [{clip[0]:g}, {clip[1]:g}]" if clip else ""
    return f"the ℓ{norm:g} norm".replace("inf", "∞") + within


def write_radii(
    path: Path,
    net: Any,
    found: Mapping[str, tuple[Radius, Ball]],
    facts: Mapping[str, object],
    options: Options,
) -> None:
    """Radii by name, each with a ball of its shape, and a closer look at the smallest."""
    radii = {name: radius for name, (radius, _) in found.items()}
    name = min(radii, key=lambda name: radii[name].certified)
    weakest, ball = found[name]
    outcome = radii if len(radii) > 1 else weakest
    facts = {**facts, "Distance": ball_words(ball.norm, ball.clip)}
    write(path, outcome, facts)
    heading = f"A closer look at {name}, at its certified radius"
    question = net, replace(ball, radius=weakest.certified), weakest.label
    add_example(path, outcome, facts, heading, question, DIAGNOSIS_SECONDS, options)


def write(path: Path, outcome: Any, facts: Mapping[str, object]) -> None:
    """The report of what is already known."""
    from tightmax.tasks.report import report

    sys.stdout.flush()  # the answer does not wait for the report
    report(outcome, path, facts=facts)
    say(f"The report is in {path}.")


def add_example(
    path: Path,
    outcome: Any,
    facts: Mapping[str, object],
    heading: str,
    question: tuple[Any, ...],
    timeout: float,
    options: Options,
) -> None:
    """Verify `question`, and show it in full under `heading`."""
    from tightmax.tasks.verify import verify

    with _optional("example", timeout):
        found = verify(*question, timeout=timeout, **vars(options))
        add_diagnosis(path, outcome, facts, question, options, (heading, found))


@contextlib.contextmanager
def _optional(part: str, seconds: float) -> Iterator[None]:
    """The answer is out and a first report is written. They stand if this fails or overruns."""

    def warn(cause: object) -> None:
        say(f"warning: the report has no {part}: {cause}")

    end = time.monotonic() + seconds + 2 * DIAGNOSIS_SECONDS
    with watchdog(end, lambda: warn("the time ran out")):
        try:
            yield
        except Exception as error:
            warn(error)


def add_diagnosis(
    path: Path,
    outcome: Any,
    facts: Mapping[str, object],
    question: tuple[Any, ...],
    options: Options,
    example: tuple[str, Result] | None = None,
) -> None:
    """Rewrite the report with the slack and attention for `question`, the arguments of `verify`."""
    from tightmax.tasks.diagnosis import diagnose
    from tightmax.tasks.report import report

    diagnosis = None
    with _optional("slack or attention ranges", 0):
        diagnosis = diagnose(*question, timeout=DIAGNOSIS_SECONDS, **vars(options))
    report(outcome, path, diagnosis, facts=facts, example=example)
