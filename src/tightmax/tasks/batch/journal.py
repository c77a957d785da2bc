"""A CSV file of results that grows row by row and that a later run resumes from.

A row is a dataclass. After its fields come `key`, a digest of all that the result depends on,
`tightmax`, the release that wrote it, and `format`, the version of this layout.
"""

import contextlib
import csv
import dataclasses
import hashlib
import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import tightmax
from tightmax.errors import InputError
from tightmax.readers.files import MEGABYTE, PathLike, read_bytes
from tightmax.tasks.saving import write_file

FORMAT = "1"
MAX_BYTES = 1024 * MEGABYTE
_TRAILER = ["key", "tightmax", "format"]
# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
_ESCAPED = ("=", "+", "-", "@", "'", " ")
_ADVICE = "choose another file for the results, or pass --overwrite to discard it"


def key_of(*parts: object) -> str:
    """The first letter keeps a spreadsheet from reading the digest as a number."""
    return "k" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def read_rows[Row](path: PathLike, kind: type[Row]) -> dict[str, Row]:
    """The finished rows of a results file, by key."""
    return {key: row for key, (row, _) in _read(Path(path), kind).items()}


class Journal[Row]:
    """The rows so far, kept in memory and, given a `file`, on disk."""

    def __init__(self, rows: dict[str, Row], file: Any = None) -> None:
        self.rows, self._file = rows, file
        self.lines: dict[str, str] = {}

    def add(self, key: str, row: Row) -> None:
        self.rows[key] = row
        if self._file:
            cells = [_cell(value) for value in vars(row).values()]
            self.lines[key] = _line([*cells, key, tightmax.__version__, FORMAT])
            self._file.write(self.lines[key])
            self._file.flush()
            os.fsync(self._file.fileno())


@contextlib.contextmanager
def open_journal[Row](
    path: PathLike | None,
    kind: type[Row],
    keys: Sequence[str],
    retry: Callable[[Row], bool],
    overwrite: bool = False,
    migrate: Callable[[str, str], str | None] = lambda key, release: key,
) -> Iterator[Journal[Row]]:
    """Resume the results of `keys` from `path`, without the rows that `retry` picks.

    Other results are refused unless `overwrite` is set, and any other kind of file always is.
    `migrate` gives a stored row's present key, or None if that release's answer cannot stand.
    After a whole run, the rows stand in the order of `keys`.
    """
    if path is None:
        yield Journal({})
        return
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the results need a regular file")
    header = _line(_columns(kind))
    with _exclusive(path):
        stored = {
            present: (row, line)
            for key, (row, line) in _resumable(path, kind, overwrite).items()
            if not retry(row) and (present := migrate(key, _cells(line)[-2]))
        }
        if foreign := stored.keys() - set(keys):
            cause = f"{len(foreign)} row(s) come from other inputs, options or timeouts"
            raise InputError(f"{path}: {cause}; {_ADVICE}")
        lines = {key: line for key, (_, line) in stored.items()}
        _replace(path, [header, *lines.values()])
        with path.open("a", encoding="utf-8", newline="") as file:
            journal = Journal({key: row for key, (row, _) in stored.items()}, file)
            yield journal
        lines |= journal.lines
        _replace(path, [header, *(lines[key] for key in keys if key in lines)])


def _resumable[Row](path: Path, kind: type[Row], overwrite: bool) -> dict[str, tuple[Row, str]]:
    if not path.exists() or not path.stat().st_size:
        return {}
    with path.open("rb") as file:
        if b",".join(map(str.encode, _TRAILER)) not in file.readline(1000):
            raise InputError(f"{path} exists and is not a file of results; choose another name")
    try:
        return {} if overwrite else _read(path, kind)
    except InputError as error:
        raise InputError(f"{error}; {_ADVICE}") from None


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    lock = FileLock(f"{path.resolve()}.lock", timeout=0)
    try:
        with lock:
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(lock.lock_file)
    except Timeout:
        raise InputError(f"{path}: another run is writing to this file") from None
    except OSError as error:
        cause = f"cannot write the results: {error.strerror or error}"
        raise InputError(f"{path}: {cause}; the same command resumes from its rows") from None


def _replace(path: Path, lines: Iterable[str]) -> None:
    write_file(path, "".join(lines).encode())


def _read(path: Path, kind: Any) -> dict[str, tuple[Any, str]]:
    """Each key's row, and its line of text."""
    # A kill can cut a character in two.
    text = read_bytes(path, MAX_BYTES).decode("utf-8-sig", errors="replace")
    header, *lines = text.replace("\r\n", "\n").split("\n")
    columns = _columns(kind)
    if _cells(header) != columns:
        raise InputError(f"{path}, line 1: the header is not {','.join(columns)}")
    rows = {}
    for number, line in enumerate(lines, start=2):
        cells = _cells(line)
        whole = len(cells) == len(columns) and bool(cells[-1])
        # A kill can cut the last line short. Its job simply runs again.
        if not any(cells) or (not whole and number == len(lines) + 1):
            continue
        if whole and cells[-1] != FORMAT:
            raise InputError(f"{path}, line {number}: format {cells[-1]!r} needs a newer tightmax")
        try:
            fields = zip(dataclasses.fields(kind), cells[: -len(_TRAILER)], strict=True)
            rows[cells[-3]] = kind(*(_value(*pair) for pair in fields)), line + "\n"
        except ValueError:
            raise InputError(f"{path}, line {number}: the row is damaged") from None
    return rows


def _columns(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] + _TRAILER


def _cells(line: str) -> list[str]:
    try:
        return next(csv.reader([line]), [])
    except csv.Error:
        return [line]


def _line(cells: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, str):
        text = "".join(c if c.isprintable() else " " for c in value[:4000])
        return "'" + text if text.startswith(_ESCAPED) else text
    # An empty cell stands for the field's default, which is how -inf and NaN are stored.
    return repr(value) if isinstance(value, int | float) and value > -math.inf else ""


def _value(field: dataclasses.Field[Any], cell: str) -> object:
    if field.type is str:
        return cell.removeprefix("'")
    if not cell and field.default is not dataclasses.MISSING:
        return field.default
    return int(cell) if field.type is int else float(cell)
