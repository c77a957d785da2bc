"""Lists of instances, and labelled data. Nothing is ever unpickled."""

import array
import csv
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tightmax.errors import InputError
from tightmax.readers.files import MEGABYTE, PathLike, read_bytes, read_text

MAX_TABLE_BYTES = 256 * MEGABYTE
MAX_LINE_BYTES = 16 * MEGABYTE
MAX_LINES = 1_000_000
MAX_CELLS = 100_000_000
MAX_ARRAY_BYTES = 2048 * MEGABYTE
LABEL_NAMES = ("label", "y", "target", "class")

# A row's line number and its cells.
Row = tuple[int, list[str]]
# A number with one mark in it, and one whose mark may group thousands: 1,234 or 1.234.
_MARKED = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

_MINUS = re.compile(r"−(?<![^\s,;\"]−)(?=[\d.,])")


@dataclass(frozen=True)
class Instance:
    """A model and a property, named relative to `folder`."""

    model: str
    property: str
    timeout: float | None = None
    folder: Path = Path()

    def paths(self) -> tuple[Path, Path]:
        return self.folder / self.model, self.folder / self.property


def read_instances(path: PathLike) -> list[Instance]:
    """Rows of model, property and, optionally, a timeout in seconds. A header is optional."""
    (line, first), rows = _read_rows(path)
    if not any(re.search(r"[./\\]", cell) or is_number(cell) for cell in first):
        if re.search("prop|spec|vnnlib|time", first[0], re.IGNORECASE):
            raise InputError(f"{path}, line {line}: the order is model, property, timeout")
        next(rows)
    instances, folder = [], Path(path).parent
    for line, cells in rows:
        if not 2 <= len(cells) <= 3 or not all(cells[:2]):
            raise InputError(f"{path}, line {line}: expected model,property,timeout")
        timeout = None
        if len(cells) == 3:
            timeout = float(cells[2]) if is_number(cells[2]) else math.nan
            if not timeout >= 0:
                cause = f"the timeout {cells[2]!r} is not a number of seconds, such as 60 or 0.5"
                raise InputError(f"{path}, line {line}: {cause}")
        instances.append(Instance(cells[0], cells[1], timeout, folder))
    if not instances:
        raise InputError(f"{path}: the file lists no instances")
    return instances


def read_data(path: PathLike, label_column: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Inputs `x`, shaped (N, ...), and labels `y`, shaped (N,), from an .npz or CSV file."""
    suffixes = Path(path).name.lower().removesuffix(".gz")
    if suffixes.endswith((".npy", ".pt", ".pth", ".pkl", ".xlsx")):
        raise InputError(f"{path}: save the data as .npz, with arrays x and y, or as CSV")
    arrays = _read_npz(path) if suffixes.endswith(".npz") else _read_csv(path, label_column)
    return check_data(*arrays, source=str(path))


def check_data(x: Any, y: Any, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Finite inputs, and one class number for each."""
    x, y = np.asarray(x), np.asarray(y)
    for name, values in (("x", x), ("y", y)):
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            found = f"{values.dtype} of shape {list(values.shape)}"
            raise InputError(f"{source}: {name} must be a nonempty array of numbers, not {found}")
    if y.size != len(x) or len(y) != len(x):
        shapes = f"x has shape {list(x.shape)} and y {list(y.shape)}"
        raise InputError(f"{source}: {shapes}, but y must hold one class number for each input")
    y = y.ravel()
    if not (finite := np.isfinite(x).reshape(len(x), -1).all(axis=1)).all():
        raise InputError(f"{source}: input {finite.argmin()} has a NaN or an infinity")
    if not (valid := _is_label(y)).all():
        index = valid.argmin()
        raise InputError(f"{source}: input {index} has the label {y[index]}, not a class number")
    return x if x.dtype.kind == "f" else x.astype(np.float64), y.astype(np.int64)


def _is_label(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    return (values >= 0) & (values < 2**31) & (values == np.floor(values))


def _read_npz(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    content = io.BytesIO(read_bytes(path, MAX_ARRAY_BYTES))
    try:
        with zipfile.ZipFile(content) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist()}
            if not {"x.npy", "y.npy"} <= sizes.keys():
                found = ", ".join(repr(name.removesuffix(".npy")) for name in list(sizes)[:8])
                raise InputError(f"{path}: expected arrays named x and y, but found {found}")
            _check_size(path, sizes["x.npy"] + sizes["y.npy"])
            read = np.lib.format.read_array
            x, y = (read(archive.open(f"{name}.npy"), allow_pickle=False) for name in "xy")
            # Whole numbers become float64.
            _check_size(path, (x.nbytes if x.dtype.kind == "f" else 8 * x.size) + 8 * y.size)
            return x, y
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds on damaged data
        raise InputError(f"{path}: not an intact .npz file of numeric arrays ({error})") from None


def _check_size(path: PathLike, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        limit = MAX_ARRAY_BYTES // MEGABYTE
        raise InputError(f"{path}: the arrays are over the limit of {limit} MB")


def _read_csv(path: PathLike, label_column: str | None) -> tuple[np.ndarray, np.ndarray]:
    (_, first), rows = _read_rows(path)
    width, header = len(first), [cell.lower() for cell in first]
    # Pixel columns are often headed by their numbers.
    is_named = {*LABEL_NAMES, (label_column or "y").lower()}.intersection(header)
    if is_named or not any(map(is_number, header)):
        next(rows)
    else:
        header = []
    lines, values = [], array.array("d")
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(f"{path}, line {line}: {len(cells)} values, but expected {width}")
        lines.append(line)
        values.fromlist(_finite_numbers(cells, path, line))
    if not lines or width < 2:
        raise InputError(f"{path}: expected rows that each hold a label and an input's values")
    table = np.frombuffer(values).reshape(-1, width)
    if header and not header[0]:  # the row numbers that pandas and R write
        header, table = header[1:], table[:, 1:]
    column = _label_index(path, header, table, label_column)
    if not (valid := _is_label(table[:, column])).all():
        cause = f"the label {table[valid.argmin(), column]:g} is not a class number"
        raise InputError(f"{path}, line {lines[valid.argmin()]}: {cause}; see --label-column")
    return np.delete(table, column, axis=1), table[:, column]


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


def _label_index(path: PathLike, header: list[str], table: np.ndarray, wanted: str | None) -> int:
    names = [wanted.lower()] if wanted else LABEL_NAMES
    if named := [name for name in names if name in header]:
        return header.index(named[0])
    if wanted in ("first", "last"):
        return 0 if wanted == "first" else -1
    advice = "pass --label-column with first, last or a name in the header"
    if wanted or header:
        raise InputError(f"{path}: no column is headed {' or '.join(names)}; {advice}")
    if not np.ptp(table[:, 0]) and np.ptp(table[:, -1]) and _is_label(table[:, -1]).all():
        raise InputError(f"{path}: the labels could be the first column or the last; {advice}")
    return 0


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _read_rows(path: PathLike) -> tuple[Row, Iterator[Row]]:
    """The first row of a table, and all its rows, which are split only as they are asked for."""
    lines = _read_lines(path)
    last = next((line.strip() for line in reversed(lines) if line.strip(" \t;,")), "")
    delimiter = next((mark for mark in "\t;," if mark in last), ",")
    if sum(line.count(delimiter) + 1 for line in lines) > MAX_CELLS:
        raise InputError(f"{path}: the table is over the limit of {MAX_CELLS:,} cells")
    split = partial(_split, path, lines, delimiter)
    if delimiter == "," or (delimiter == "\t" and not any("," in line for line in lines)):
        rows = split()
    else:
        rows = with_decimal_points(path, split, delimiter)
    if not (first := next(rows, None)):
        raise InputError(f"{path}: found no rows of values separated by commas, semicolons or tabs")
    return first, chain([first], rows)


def _read_lines(path: PathLike) -> list[str]:
    """With comments and Markdown's fences blanked, and typeset minus signs made plain."""
    text = read_text(path, MAX_TABLE_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: the table is over the limit of {MAX_LINES:,} lines")
    lines = _MINUS.sub("-", text).split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_BYTES:
            limit = MAX_LINE_BYTES // MEGABYTE
            raise InputError(f"{path}, line {number}: the line is over the limit of {limit} MB")
    return ["" if line.lstrip().startswith(("#", "```")) else line for line in lines]


def _split(path: PathLike, lines: list[str], delimiter: str) -> Iterator[Row]:
    """Without titles, empty rows, and empty cells at the ends of rows."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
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
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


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
