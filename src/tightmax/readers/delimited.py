"""Text with commas, semicolons or tabs between its cells, as people and spreadsheets save it."""

import array
import contextlib
import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.files import MEGABYTE, PathLike, read_text

MAX_TABLE_BYTES = 256 * MEGABYTE
MAX_LINE_BYTES = 16 * MEGABYTE
MAX_LINES = 1_000_000
MAX_CELLS = 100_000_000

# A row's line number and its cells.
Row = tuple[int, list[str]]
# A number with one mark in it, and one whose mark may group thousands: 1,234 or 1.234.
_MARKED = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

_MINUS = re.compile(r"−(?<![^\s,;\"]−)(?=[\d.,])")


@dataclass(frozen=True)
class Table:
    """A file's lines, which are split only as they are asked for."""

    path: PathLike
    lines: list[str]
    delimiter: str

    @classmethod
    def read(cls, path: PathLike) -> Table:
        lines = _read_lines(path)
        last = next((line.strip() for line in reversed(lines) if line.strip(" \t;,")), "")
        delimiter = next((mark for mark in "\t;," if mark in last), ",")
        if sum(line.count(delimiter) + 1 for line in lines) > MAX_CELLS:
            raise InputError(f"{path}: the table is over the limit of {MAX_CELLS:,} cells")
        return cls(path, lines, delimiter)

    def first_row(self) -> Row:
        if not (first := next(self._split(), None)):
            cause = "found no rows of values separated by commas, semicolons or tabs"
            raise InputError(f"{self.path}: {cause}")
        return first

    def rows(self) -> Iterator[Row]:
        """Without titles, empty rows, and empty cells at the ends of rows."""
        if self._has_doubtful_marks():
            return with_decimal_points(self.path, self._split, self.delimiter)
        return self._split()

    def numbers(self, start: int, width: int) -> tuple[list[int], np.ndarray]:
        """The rows from line `start` on, as their line numbers and `width` finite numbers each."""
        lines = [n for n in range(start, len(self.lines) + 1) if self.lines[n - 1]]
        if lines and not self._has_doubtful_marks():
            with contextlib.suppress(ValueError):  # NumPy is far faster, but only on clean rows
                text = [self.lines[n - 1] for n in lines]
                table = np.loadtxt(text, delimiter=self.delimiter, comments=None, ndmin=2)
                if table.shape == (len(lines), width) and np.isfinite(table).all():
                    return lines, table
        lines, values = [], array.array("d")
        for line, cells in self.rows():
            if line < start:
                continue
            if len(cells) != width:
                cause = f"{len(cells)} values, but expected {width}"
                raise InputError(f"{self.path}, line {line}: {cause}")
            lines.append(line)
            values.fromlist(_finite_numbers(cells, self.path, line))
        return lines, np.frombuffer(values).reshape(-1, width)

    def _has_doubtful_marks(self) -> bool:
        """Whether a point or a comma in a number could be a decimal mark or group thousands."""
        marks = {",": "", "\t": ",", ";": ".,"}[self.delimiter]
        return any(mark in line for mark in marks for line in self.lines)

    def _split(self) -> Iterator[Row]:
        reader = csv.reader(self.lines, delimiter=self.delimiter, skipinitialspace=True)
        started = False
        try:
            for cells in reader:
                cells = list(map(str.strip, cells))
                while cells and not cells[-1]:
                    cells.pop()
                if cells and (started or len(cells) > 1 or ".onnx" in cells[0]):
                    started = True
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{self.path}, line {reader.line_num}: {error}") from None


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def with_decimal_points(
    path: PathLike, rows: Callable[[], Iterable[Row]], delimiter: str
) -> Iterator[Row]:
    """Decimal commas become points. The numbers that cannot be thousands settle the mark."""
    found = (_MARKED.fullmatch(cell) for _, cells in rows() for cell in cells)
    marks = {match[1] for match in found if match and not _GROUPED.fullmatch(match[0])}
    marks = marks or ({"."} if delimiter == "\t" else set())
    for line, cells in rows():
        for index, cell in enumerate(cells):
            if match := _MARKED.fullmatch(cell):
                if marks != {match[1]} and _GROUPED.fullmatch(cell):
                    advice = "write numbers with no thousands separator, like 1234 or 1.2340"
                    raise InputError(f"{path}, line {line}: {cell!r} is ambiguous; {advice}")
                cells[index] = cell.replace(",", ".")
        yield line, cells


def without_comments(lines: list[str]) -> list[str]:
    """Comments and Markdown's fences become empty lines, so that the rest keep their numbers."""
    return ["" if line.lstrip().startswith(("#", "```")) else line for line in lines]


def _read_lines(path: PathLike) -> list[str]:
    """Without comments, and with typeset minus signs made plain."""
    text = read_text(path, MAX_TABLE_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: the table is over the limit of {MAX_LINES:,} lines")
    lines = _MINUS.sub("-", text).split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_BYTES:
            limit = MAX_LINE_BYTES // MEGABYTE
            raise InputError(f"{path}, line {number}: the line is over the limit of {limit} MB")
    return without_comments(lines)


def _finite_numbers(cells: list[str], path: PathLike, line: int) -> list[float]:
    try:
        numbers = list(map(float, cells))
    except ValueError:
        numbers = [float(cell) if is_number(cell) else math.nan for cell in cells]
    if not math.isfinite(sum(numbers)):
        for column, number in enumerate(numbers):
            if not math.isfinite(number):
                cause = f"{cells[column][:40]!r} is not a finite number, written like 1234.5"
                advice = "every column but the label is part of the input"
                raise InputError(f"{path}, line {line}, column {column + 1}: {cause}; {advice}")
    return numbers
