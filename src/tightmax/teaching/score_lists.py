"""One list of scores, as people type, paste or save it. Nothing is ever evaluated."""

import contextlib
import csv
import io
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.delimited import Row, is_number, with_decimal_points, without_comments
from tightmax.readers.files import MEGABYTE, PathLike, read_bytes, read_text

MAX_BYTES = 16 * MEGABYTE

# What Python, NumPy and torch print around a number, and around a list of them.
_WRAPPED_NUMBER = re.compile(r"""\b(?:\w+\.)?(?:float|int)\d*\(\s*['"]?([^()'"\s]{1,40})['"]?\)""")
_WRAPPER = re.compile(r"^(?:\w+\s*=\s*)?(?:(?:\w+\.)?(?:tensor|array)\s*\(|c(?=\())?\s*(?=[\[({])")
_KEYWORDS = re.compile(r",\s*(?:dtype|device|grad_fn|requires_grad|shape)=.*", re.DOTALL)
_INFINITY = re.compile(r"∞|\b(?:np|numpy|math|torch)\.inf\b")
_ENTRY = re.compile(
    r"""(?:(?P<label>"[^"]*"|'[^']*'|[^\s,;=:]+)\s*[=:]\s*)?(?P<score>[^\s,;]+)|(?P<gap>[,;])"""
)
_COMMA_INSIDE = re.compile(r"(?<![^\s=:])[+-]?\d+,\d+(?:\.\d+|[eE][+-]?\d+)?(?=,?(?:\s|$))")
_SCORE_HEADING = re.compile(r"(?:raw.?)?(?:score|logit|value|output)s?\b.*|[xz]", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ScoreList:
    """Float64 scores, and a label for each if any were given."""

    scores: np.ndarray
    labels: tuple[str, ...] | None = None


def read_scores(path: PathLike) -> ScoreList:
    """A list or a table in a text file, or an array in an .npy file."""
    if not Path(path).name.lower().endswith(".npy"):
        return parse_scores(read_text(path, MAX_BYTES), str(path))
    content = io.BytesIO(read_bytes(path, MAX_BYTES))
    try:
        array = np.lib.format.read_array(content, allow_pickle=False)
    except Exception as error:  # NumPy raises many kinds on damaged data
        raise InputError(f"{path}: not an intact .npy file of numbers ({error})") from None
    if array.dtype.kind not in "iuf" or array.squeeze().ndim > 1:
        found = f"{array.dtype} of shape {list(array.shape)}"
        raise InputError(f"{path}: expected one row of numbers, not {found}")
    return ScoreList(array.astype(np.float64).ravel())


def parse_scores(text: str, source: str = "the scores") -> ScoreList:
    """Numbers or `label=number` pairs, a printed list, dict, array or tensor, or a small table."""
    text = "\n".join(without_comments(text.split("\n")))
    body = _WRAPPER.sub("", text.strip())
    if body.startswith(("[", "(", "{")) and body.rstrip(",").endswith(("]", ")", "}")):
        return _from_literal(body, source)
    lines = [
        (n, line.strip(" ").rstrip(","))
        for n, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    if len(lines) > 1 or re.search("[;\t]", text):
        return _from_table(lines, source)
    if len(text.split()) > 1 and (match := _COMMA_INSIDE.search(text)):
        raise _ambiguous(match[0], source)
    return _from_entries(text, source)


def _ambiguous(token: str, place: str) -> InputError:
    return InputError(
        f"{place}: {token!r} could be one number or two; write numbers like 1234.5, "
        "and put the scores in one row or one column"
    )


def _from_literal(text: str, source: str) -> ScoreList:
    body = _KEYWORDS.sub("", _WRAPPED_NUMBER.sub(r"\1", text)).lstrip("[({ \n").rstrip("])}, \n")
    if re.search(r"\]\s*,?\s*\[", re.sub(r""""[^"]*"|'[^']*'""", "", body)):
        raise InputError(f"{source}: found several rows of scores; give one row")
    return _from_entries(body, source)


def _from_entries(text: str, source: str) -> ScoreList:
    scores: list[float] = []
    labels, after_gap = [], False
    text = _WRAPPED_NUMBER.sub(r"\1", text).rstrip(", \n")
    for entry in _ENTRY.finditer(text):
        if entry["gap"] and after_gap and entry.end() < len(text):
            raise InputError(f"{source}: a score is missing after the first {len(scores)}")
        after_gap = bool(entry["gap"])
        if entry["score"]:
            scores.append(_score(entry["score"], source))
            labels.append(entry["label"] and _unquoted(entry["label"]))
    if not scores:
        raise InputError(f"{source}: found no numbers")
    if not any(label is not None for label in labels):
        return ScoreList(np.array(scores))
    if None in labels:
        bare = scores[labels.index(None)]
        raise InputError(f"{source}: the score {bare:g} has no label, though others have")
    return ScoreList(np.array(scores), tuple(labels))


def _unquoted(label: str) -> str:
    if label.startswith('"'):
        with contextlib.suppress(ValueError):
            return str(json.loads(label))
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", label)


def _plain(token: str) -> str:
    return _INFINITY.sub("inf", token.replace("−", "-").replace("–", "-"))


def _numeric(token: str) -> bool:
    return is_number(_plain(token))


def _score(token: str, place: str) -> float:
    shown = repr(token[:40])
    if token in ("...", "…"):
        raise InputError(f"{place}: {shown} stands for scores that were left out; paste them all")
    if not _numeric(token) or math.isnan(value := float(_plain(token))):
        raise InputError(f"{place}: {shown} is not a number; write scores like 2.5 or cat=2.5")
    if math.isinf(value) and "inf" not in _plain(token).lower():
        raise InputError(f"{place}: {shown} is too large for float64")
    return value


def _split(lines: list[tuple[int, str]], source: str) -> list[Row]:
    """The cells of each line. The last line tells what separates them."""
    last = next((line for _, line in reversed(lines) if line.strip(" \t;,")), "")
    mark = next((mark for mark in "\t;," if mark in last), None)
    rows: list[Row] = []
    for number, line in lines:
        if mark is None:
            cells = [cell.strip('"') for cell in re.split(r"\s*[=:]\s*(?=\S+$)|\s(?=\S+$)", line)]
            cells = line.split() if all(map(_numeric, line.split())) else cells
        else:
            try:
                cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            except csv.Error as error:
                raise InputError(f"{source}, line {number}: {error}") from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((number, cells))
    if mark in ("\t", ";"):
        return list(with_decimal_points(source, lambda: rows, mark))
    return rows


def _from_table(lines: list[tuple[int, str]], source: str) -> ScoreList:
    """One row, with or without labels above it, or one column, with or without labels beside it."""
    rows = _split(lines, source)
    if not rows:
        raise InputError(f"{source}: found no numbers")
    if len(rows) == 1:
        return _from_entries(" , ".join(rows[0][1]), source)
    for index, (_, cells) in enumerate(rows[:-1]):
        if any(map(_numeric, cells)):
            break
        named = [column for column, cell in enumerate(cells) if _SCORE_HEADING.fullmatch(cell)]
        if len(named) == 1 and (index < len(rows) - 2 or not all(map(_numeric, rows[-1][1]))):
            return _from_column(rows[index + 1 :], named[0], len(cells), source)
    (_, above), (line, below) = rows[-2:]
    titles = all(len(cells) == 1 and not _numeric(cells[0]) for _, cells in rows[:-2])
    labelled = len(above) == len(below) > 1 and not any(map(_numeric, above))
    if titles and labelled and _numeric(below[0]):
        scores = [_score(cell, f"{source}, line {line}") for cell in below]
        return ScoreList(np.array(scores), tuple(above))
    for line, cells in rows:
        if len(cells) > 1 and all(map(_numeric, cells)):
            raise _ambiguous(dict(lines)[line][:40], f"{source}, line {line}")
    return _from_column(rows, int(len(below) > 1 and not _numeric(below[0])), len(below), source)


def _from_column(rows: list[Row], column: int, width: int, source: str) -> ScoreList:
    """The scores are in one column. The labels are the first column of words, or else the first."""
    scores = []
    for line, cells in rows:
        place = f"{source}, line {line}"
        if len(cells) != width:
            found = f"{len(cells)} value(s) in {', '.join(cells)[:40]!r}"
            raise InputError(f"{place}: expected {width}, but found {found}")
        scores.append(_score(cells[column], place))
    others = [other for other in range(width) if other != column]
    if not others:
        return ScoreList(np.array(scores))
    beside = min(others, key=lambda other: _numeric(rows[-1][1][other]))
    labels = tuple(cells[beside] for _, cells in rows)
    if labels[-1].lower() in ("total", "sum") and math.isclose(scores[-1], sum(scores[:-1])):
        raise InputError(f"{place}: {labels[-1]!r} is the sum of the rows above; remove that row")
    return ScoreList(np.array(scores), labels)
