"""A result as one self-contained HTML page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tightmax
from tightmax.core.display import Displayed
from tightmax.core.display.markup import render, stylesheet
from tightmax.core.results import Result
from tightmax.errors import InputError
from tightmax.readers.files import PathLike
from tightmax.tasks.saving import write_file

if TYPE_CHECKING:
    from tightmax.tasks.diagnosis import Diagnosis


def report(
    outcome: Any,
    path: PathLike | None = None,
    diagnosis: Diagnosis | None = None,
    *,
    facts: Mapping[str, object] | None = None,
    example: tuple[str, Result] | None = None,
) -> str:
    """The page for a result of `verify`, `certify` or `certified_radius`, also written to `path`.

    Several radii can be given as a dict by name.
    `diagnosis` adds the slack and the attention ranges. `facts` are listed under the verdict.
    `example` is a heading and one verification to show in full; the diagnosis is then about that.
    """
    # An example of a radius is around the same input, but one of a result is another question.
    own = None if example and isinstance(outcome, Result) else diagnosis
    body = render("report", _macro(outcome), outcome, facts or {}, own)
    if example:
        body += render("report", "example", *example, diagnosis)
    if diagnosis:
        body += render("report", "diagnosis", diagnosis)
    page = str(render("report", "page", stylesheet("report"), body, tightmax.__version__))
    if path is not None:
        write_file(path, page.encode(errors="backslashreplace"))
    return page


def _macro(outcome: Any) -> str:
    if isinstance(outcome, Displayed):
        return outcome.macro
    kind = type(outcome).__name__
    if isinstance(outcome, dict):
        kind += " of " + ", ".join({type(value).__name__ for value in outcome.values()})
    if kind != "dict of Radius":
        raise InputError(
            f"a report needs a result of verify, certify or certified_radius, not {kind}"
        )
    return "radii"
