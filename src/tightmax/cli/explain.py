"""`tightmax explain`: softmax step by step in the terminal."""

import csv
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tightmax.cli import flags
from tightmax.cli.terminal import print_json
from tightmax.errors import InputError

if TYPE_CHECKING:
    from tightmax.teaching.explain import Explanation
    from tightmax.teaching.score_lists import ScoreList

# -1.5 and -inf are scores, not options.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}

_SCORES = "Numbers, LABEL=NUMBER pairs, a pasted list or a file. Default: standard input."
_MAPS = "softmax, sparsemax, entmax, stablemax, sigsoftmax, taylor or spherical."


def explain(
    scores: Annotated[list[str] | None, typer.Argument(help=_SCORES, show_default=False)] = None,
    file: Annotated[Path | None, typer.Option(help="A text, CSV or .npy file of scores.")] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Class names, or a file with one a line.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--target", "--class", metavar="CLASS", help="Show this class's cross-entropy."
        ),
    ] = None,
    shift: Annotated[
        float | None, typer.Option(metavar="M", help="Subtract M instead of the largest score.")
    ] = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="Divide the scores by T.")] = 1.0,
    map: Annotated[str, typer.Option(metavar="NAME", help=_MAPS)] = "softmax",
    alpha: Annotated[float | None, typer.Option(help="For entmax. Default: 1.5.")] = None,
    order: Annotated[int | None, typer.Option(help="For taylor. Default: 2.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Show at most K classes.")] = 12,
    json: flags.Json = False,
) -> None:
    """Show softmax step by step, and where the unshifted formula breaks."""
    from tightmax.teaching.explain import explain as work_through

    given = _read(scores or [], file)
    explanation = work_through(
        given.scores,
        given.labels if labels is None else _labels(labels),
        shift=shift,
        temperature=temperature,
        target=target,
        map=map,
        alpha=alpha,
        order=order,
    )
    if json:
        print_json(_fields(explanation))
        return
    from tightmax.teaching.steps import print_steps

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print_steps(explanation, top)


def _read(words: list[str], file: Path | None) -> ScoreList:
    from tightmax.teaching.score_lists import MAX_BYTES, parse_scores, read_scores

    for word in words:
        if word.startswith("--") or word == "-h":
            raise InputError(f"no such option: {word}; see tightmax explain --help")
    if file and words:
        raise InputError("give the scores as arguments or with --file, not both")
    if words == ["-"] or str(file) == "-" or not (words or file):
        asked = bool(words or file)
        text = _standard_input(MAX_BYTES) if sys.stdin and (asked or not sys.stdin.isatty()) else ""
        if not text.strip():
            raise InputError("no scores were given; try: tightmax explain 2 1 0.1")
        return parse_scores(text, "standard input")
    if file:
        return read_scores(file)
    try:
        return parse_scores(" ".join(map(_quoted, words)))
    except InputError:
        if len(words) > 1 or not (os.path.exists(words[0]) or Path(words[0]).suffix[1:].isalpha()):
            raise
    return read_scores(words[0])


def _quoted(word: str) -> str:
    """Put back the quotes that the shell took from "tabby cat=2"."""
    label, equals, score = word.rpartition("=")
    whole = equals and not set(label) & {"=", '"'} and not set(score) & set("[({ )")
    return f'"{label}"={score}' if whole else word


def _standard_input(limit: int) -> str:
    stream = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read(limit + 1)), "utf-8-sig")
    if stream.buffer.getbuffer().nbytes > limit:
        raise InputError(f"standard input is over the limit of {limit >> 20} MB")
    try:
        return stream.read()
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _labels(text: str) -> list[str]:
    from tightmax.readers.files import read_text
    from tightmax.teaching.score_lists import MAX_BYTES

    if os.path.isfile(text):
        return [line.strip() for line in read_text(text, MAX_BYTES).strip().split("\n")]
    cells = next(csv.reader([text.replace("\n", ",").replace("\r", "")], skipinitialspace=True))
    return [cell.strip() for cell in cells] if len(cells) > 1 else text.split()


def _fields(e: Explanation) -> dict[str, Any]:
    import numpy as np

    with np.errstate(over="ignore"):
        weights = None if e.log_weights is None else np.exp(e.log_weights).tolist()
        total = None if e.log_sum is None else float(np.exp(e.log_sum))
    return {
        "map": e.map.name,
        "temperature": e.map.temperature,
        **e.map.options,
        "labels": e.labels,
        "scores": e.scores.tolist(),
        "shift": e.shift,
        "shifted": e.shifted.tolist(),
        "exponentials" if e.map.name == "softmax" else "weights": weights,
        "sum": total,
        "log_sum": e.log_sum,
        "probabilities": e.probabilities.tolist(),
        "log_probabilities": e.log_probabilities.tolist(),
        "odds": e.odds.tolist(),
        "target": e.target,
        "cross_entropy": e.cross_entropy,
        "trials": [vars(t) | {"probabilities": t.probabilities.tolist()} for t in e.trials],
        "notes": e.notes,
    }
