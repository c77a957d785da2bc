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
_MARKED = re.compile(r"[+−-]?\d*([.,])\d+(?:[eE][+−-]?\d+)?")
_GROUPED = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet's error, such as #N/A or #DIV/0!, starts a row of data.
_COMMENT = re.compile(r"\s*(?:```|#(?!N/A|[A-Z/0]+[!?]))")


@dataclass(frozen=True)
class Table:
    """A file's lines, which are split only as they are asked for."""

    path: PathLike
    lines: list[str]
    delimiter: str
    comment: str  # the last one above the rows, without its mark

    @classmethod
    def read(cls, path: PathLike) -> Table:
        text = read_text(path, MAX_TABLE_BYTES)
        if text.count("\n") > MAX_LINES:
            raise InputError(f"{path}: the table is over the limit of {MAX_LINES:,} lines")
        lines = without_comments(written := text.split("\n"))
        for number, line in enumerate(lines, start=1):
            if len(line) > MAX_LINE_BYTES:
                cause = f"the line is over the limit of {MAX_LINE_BYTES // MEGABYTE} MB"
                raise InputError(f"{path}, line {number}: {cause}")
        last = next((line.strip() for line in reversed(lines) if line.strip(" \t;,")), "")
        delimiter = next((mark for mark in "\t;," if mark in last), ",")
        if sum(line.count(delimiter) + 1 for line in lines) > MAX_CELLS:
            raise InputError(f"{path}: the table is over the limit of {MAX_CELLS:,} cells")
        top = next((number for number, line in enumerate(lines) if line.strip()), 0)
        comment = "\n".join(written[:top]).strip().rpartition("\n")[2].lstrip("# ")
        return cls(path, lines, delimiter, comment)

    def first_row(self) -> Row:
        if not (first := next(self._split(), None)):
            cause = "found no rows of values separated by commas, semicolons or tabs"
            raise InputError(f"{self.path}: {cause}")
        return first

    def rows(self) -> Iterator[Row]:
        """Without titles, empty rows, and empty cells at the ends of rows."""
        if self.delimiter == ",":
            return self._split()
        return with_decimal_points(self.path, self._split, self.delimiter)

    def numbers(self, start: int, width: int) -> tuple[list[int], np.ndarray]:
        """The rows from line `start` on, as their line numbers and `width` finite numbers each."""
        lines = [n for n in range(start, len(self.lines) + 1) if self.lines[n - 1]]
        if lines and self.delimiter != ";":  # where a point may group thousands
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
            values.extend(self._number(cell, line, n) for n, cell in enumerate(cells, start=1))
        return lines, np.frombuffer(values).reshape(-1, width)

    def _number(self, cell: str, line: int, column: int) -> float:
        if is_number(plain := cell.replace("−", "-")) and math.isfinite(number := float(plain)):
            return number
        cause = f"{cell[:40]!r} is not a finite number, written like 1234.5"
        advice = "every column but the label is part of the input"
        raise InputError(f"{self.path}, line {line}, column {column}: {cause}; {advice}")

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
    return ["" if _COMMENT.match(line) else line for line in lines]
