"""A result as one self-contained HTML page, or as a notebook's output."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tightmax
from tightmax.core.results import Result
from tightmax.errors import InputError
from tightmax.readers.files import PathLike
from tightmax.tasks.saving import write_file
from tightmax.visual.markup import render, stylesheet

if TYPE_CHECKING:
    from tightmax.tasks.diagnosis import Diagnosis

# The macro of templates/report.html that shows each kind of result.
_MACROS = {
    "Result": "result",
    "Certification": "certification",
    "Radius": "radius",
    "dict of Radius": "radii",
    "Diagnosis": "diagnosis",
    "Explanation": "explanation",
}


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
    body = _body(outcome, diagnosis, facts or {}, example)
    page = str(render("report", "page", _styles(), body, tightmax.__version__))
    if path is not None:
        write_file(path, page.encode(errors="backslashreplace"))
    return page


def display(outcome: Any) -> str:
    """What `_repr_html_` returns: the same content, with styles that reach nothing else."""
    return str(render("report", "cell", _styles(), _body(outcome, None, {}, None)))


def _styles() -> str:
    return stylesheet("parts") + stylesheet("report")


def _body(
    outcome: Any,
    diagnosis: Diagnosis | None,
    facts: Mapping[str, object],
    example: tuple[str, Result] | None,
) -> str:
    kind = type(outcome).__name__
    if isinstance(outcome, dict):
        kind += " of " + ", ".join({type(value).__name__ for value in outcome.values()})
    if kind not in _MACROS:
        raise InputError(
            f"a report needs a result of verify, certify or certified_radius, not {kind}"
        )
    # An example of a radius is around the same input, but one of a result is another question.
    own = None if example and kind == "Result" else diagnosis
    body = render("report", _MACROS[kind], outcome, facts, own)
    if example:
        body += render("report", "example", *example, diagnosis)
    return body + render("report", "diagnosis", diagnosis) if diagnosis else body
